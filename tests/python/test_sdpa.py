"""The drop-in is judged by torch's own function in float64."""

import random
from functools import partial

import maskl
import pytest
import torch
from maskl import scaled_dot_product_attention as ours
from support import assert_attention, assert_gradients, assert_output, causal, learned, qkv, raises, randn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as torchs


def exact(*arguments, **keywords):
    with sdpa_kernel(SDPBackend.MATH):
        return torchs(*arguments, **keywords)


@pytest.mark.parametrize("seed", range(24))
def test_any_ranks_broadcast_as_in_torch(device, seed):
    draw = random.Random(seed)
    outer = [draw.choice([2, 3]) for _ in range(seed % 7)]

    def broadcasting(shape):
        return [size if draw.random() < 0.6 else 1 for size in shape[draw.choice([0, 0, 1]) :]]

    of_keys = broadcasting(outer)
    shapes = [[*(broadcasting(outer) if of_keys == outer else outer), 7], [*of_keys, 11], [*broadcasting(outer), 11]]
    inputs = learned(*[randn(device, *shape, 64) for shape in shapes])
    table = torch.randn(broadcasting([*outer, 7, 11]), device=device)
    if seed % 2:
        inputs += learned(table + torch.arange(11, device=device) / 9)
        assert_gradients(ours(*inputs, scale=0.1), inputs, partial(exact, scale=0.1))
    else:
        keep = table > -0.8
        assert_gradients(ours(*inputs, keep), inputs, lambda *x: exact(*x, keep))


@pytest.mark.parametrize(("k_heads", "v_heads"), [(2, 2), (2, 3), (1, 6)])
def test_heads_are_grouped_and_causality_starts_at_the_top_left(device, k_heads, v_heads):
    inputs = learned(*[randn(device, 2, heads, n, 64) for heads, n in ((6, 9), (k_heads, 30), (v_heads, 30))])
    keywords = {"is_causal": True, "enable_gqa": True}
    assert_gradients(ours(*inputs, **keywords), inputs, partial(exact, **keywords))


@pytest.mark.parametrize("additive", [False, True])
def test_padding_is_read_by_key_alone_even_if_it_was_expanded(device, additive):
    q, k, v = qkv(device, 40, heads=2)
    real = (torch.arange(40, device=device) < torch.tensor([[0], [25]], device=device))[:, None, None]
    table = (torch.where(real, 0.0, -torch.inf) if additive else real).expand(2, 2, 40, 40)
    assert_attention(ours(q, k, v, table), q, k, v, lambda b, h, q, kv: real)
    attention, _ = maskl._sdpa._expression(table, False, table.shape)
    assert attention.mask.startswith("attn_mask[b, kv]")


def test_an_expanded_mask_that_is_learned_has_a_gradient_for_each_entry(device):
    inputs = learned(*qkv(device, 9, heads=2), torch.randn(9, device=device).expand(2, 2, 9, 9))
    assert_gradients(ours(*inputs), inputs, exact)


def test_the_mask_may_be_text_an_attention_or_a_causal_bias(device):
    q, k, v = qkv(device, 9, 30, heads=2)
    assert_attention(ours(q, k, v, "kv < q + n", params={"n": 3}), q, k, v, lambda b, h, q, kv: kv < q + 3)
    assert_attention(ours(q, k, v, maskl.compile("causal", "2 * score")), q, k, v, causal, lambda s, *_: 2 * s)
    assert_attention(ours(q, k, v, causal_upper_left(9, 30)), q, k, v, causal)
    assert_attention(ours(q, k, v, causal_lower_right(9, 30)), q, k, v, causal, q_offset=21)


def test_dropout_autocast_and_empty_inputs(device):
    q, k, v = qkv(device, 9, heads=2, dtype=torch.float32)
    with torch.random.fork_rng([device] if device == "cuda" else []):
        dropped = maskl.attention(q, k, v, dropout=0.5)
    assert torch.equal(ours(q, k, v, None, 0.5), dropped)
    assert not ours(q, k, v, None, 1.0).any()
    with torch.autocast(device, torch.bfloat16):
        assert ours(q, k, v).dtype == torch.bfloat16
    for inputs in [
        (q[:0], k[:0], v[:0]),
        (q[:, :, :0], k, v),
        (q, k[:, :, :0], v[:, :, :0]),
        (q[:0, 0], k[0, 0], v[0, 0]),
    ]:
        assert torch.equal(ours(*inputs), exact(*inputs))


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ({"query": torch.ones(2, 4, 8, 64, dtype=torch.float64)}, "unsupported", "float64"),
        ({"enable_gqa": False}, "argument", "enable_gqa=True"),
        ({"key": torch.ones(3, 2, 8, 64)}, "argument", "do not broadcast"),
        ({"attn_mask": torch.ones(3, 8)}, "argument", "does not broadcast"),
        ({"attn_mask": torch.ones(8, 8, dtype=torch.int64)}, "argument", "bool or a float"),
        ({"attn_mask": "kv < 3", "is_causal": True}, "argument", "is_causal"),
        ({"params": {"n": 1}}, "argument", "params are for"),
    ],
)
def test_a_bad_argument_is_named(arguments, code, message):
    with raises(code, message):
        ours(**dict(zip(["query", "key", "value"], qkv("cpu", 8), strict=True)) | {"enable_gqa": True} | arguments)


def passes_of(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = work()
    return result, sum(event.name in ("maskl.forward", "maskl.backward") for event in profile.events())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_torchs_own_calls_are_routed_inside_the_context_alone(device, mode):
    layer = torch.nn.TransformerEncoderLayer(128, 2, 32, 0.0, batch_first=True, device=device).eval()
    x, padding = torch.randn(2, 20, 128, device=device), torch.rand(2, 20, device=device) < 0.3
    q, k, v = qkv(device, 9, heads=2)

    def work():
        out = layer(x, src_key_padding_mask=padding)
        d_weight = torch.autograd.grad(out[..., 0].sum(), layer.self_attn.in_proj_weight) if out.requires_grad else ()
        return out, d_weight, torchs(q.float(), k.float(), v.float()), torchs(q.double(), k.double(), v.double())

    with mode():
        with maskl.route_sdpa():
            with maskl.route_sdpa():
                pass
            found, passes = passes_of(work)
        expected, later_passes = passes_of(work)
    assert (passes, later_passes) == (2 + len(found[1]), 0)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_compiled_code_follows_the_context(device):
    torch._dynamo.reset()
    q, k, v = qkv(device, 9, heads=2)
    keep = (torch.rand(2, 1, 1, 9, device=device) < 0.7).expand(2, 2, 9, 9)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def attend(q, k, v, keep):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, keep)

    assert passes_of(lambda: attend(q, k, v, keep))[1] == 0
    with maskl.route_sdpa():
        for table in (keep, torch.rand(2, 2, 9, 9, device=device) < 0.7):
            out, passes = passes_of(partial(attend, q, k, v, table))
            assert passes == 1
            assert_output(out, exact(q.double(), k.double(), v.double(), table))
    assert passes_of(lambda: attend(q, k, v, keep))[1] == 0
