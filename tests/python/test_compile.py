"""torch.compile and torch.export. On the CPU, Inductor would spend many seconds in the C++ compiler."""

import maskl
import pytest
import torch
from maskl.flash import flash_attn_func
from maskl.flex import and_masks, create_block_mask, flex_attention
from support import assert_attention, assert_gradients, causal, dropout_factors, learned, on_gpu, qkv, raises, reference
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint


@pytest.fixture
def backend(device):
    torch._dynamo.reset()
    with torch._functorch.config.patch(donated_buffer=False):  # tests keep a graph for another backward
        yield CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")


def window(w):
    return lambda b, h, q, kv: (q >= kv) & (q - kv < w)


def test_one_graph_serves_every_length_and_number(device, backend):
    @torch.compile(fullgraph=True, backend=backend, dynamic=True)
    def attend(q, k, v, w):
        return maskl.attention(q, k, v, "window(w)", params={"w": w}, q_offset="end", return_lse=True)

    for q_len, kv_len, w in [(70, 200, 30), (33, 90, 8)]:
        q, k, v = qkv(device, q_len, kv_len)
        result = attend(q, k, v, w)
        assert result[0].stride() == q.stride()
        assert_attention(result, q, k, v, window(w), q_offset=kv_len - q_len)
    assert backend.frame_count == 1


def test_floats_that_change_compile_no_new_graph(device, backend):
    @torch.compile(fullgraph=True, backend=backend)
    def attend(q, k, v, gain, scale):
        return maskl.attention(q, k, v, score="score * gain", params={"gain": gain}, scale=scale)

    def exact(q, k, v):
        return reference(q, k, v, None, lambda s, *_: s * gain, scale=gain / 10)

    inputs = learned(*qkv(device, 40))
    for gain in (0.5, 0.6, 0.7, 0.8):
        assert_gradients(attend(*inputs, gain, gain / 10), inputs, exact)
    assert backend.frame_count == 2


def test_plans_pass_into_a_graph_and_are_checked_there(device, backend):
    q, k, v = qkv(device)
    attention = maskl.compile("window(w)")
    attend = torch.compile(
        lambda w, plan: attention(q, k, v, params={"w": w}, plan=plan), fullgraph=True, backend=backend
    )
    for size in (30, 8):
        w = torch.tensor(size, device=device)
        plan = attention.plan(q, k, v, params={"w": w})
        assert_attention(attend(w, plan), q, k, v, window(size))
    assert backend.frame_count == 1
    with raises("argument", "changed in place"):
        attend(w.add_(1), plan)


def test_a_graph_can_compile_plan_and_write_to_out(device, backend):
    @torch.compile(fullgraph=True, backend=backend)
    def attend(q, k, v, out):
        attention = maskl.compile("window(w)", constants={"w": 9})
        return attention(q, k, v, plan=attention.plan(q, k, v), out=out, scale=0.1, batch_invariant=True)

    q, k, v = qkv(device)
    out = torch.empty_like(q)
    assert attend(q, k, v, out) is out
    assert_attention(out, q, k, v, window(9), scale=0.1)


def test_one_graph_trains_at_every_length(device, backend):
    @torch.compile(fullgraph=True, backend=backend, dynamic=True)
    def attend(q, k, v, gain, sinks, w):
        params = {"w": w, "gain": gain}
        return maskl.attention(q, k, v, "window(w)", "score * gain[h]", params=params, sinks=sinks, return_lse=True)

    def exact(q, k, v, gain, sinks):
        return reference(q, k, v, window(w), lambda s, b, h, q, kv: s * gain[h], sinks=sinks)

    for length, w in [(200, 30), (90, 8)]:
        inputs = learned(*qkv(device, length), torch.rand(4, device=device), torch.rand(4, device=device))
        assert_gradients(attend(*inputs, w), inputs, exact)
    assert backend.frame_count == 1


def test_a_graph_trains_with_dropout_checkpointing_and_one_tensor_thrice(device, backend):
    @torch.compile(fullgraph=True, backend=backend)
    def attend(x):
        return checkpoint(lambda x: flash_attn_func(x, x, x, 0.25, 0.02, causal=True), x, use_reentrant=False)

    inputs = learned(qkv(device)[0].transpose(1, 2))
    factors = dropout_factors(device, (2, 4, 200, 200), 0.25)
    with torch._inductor.config.patch(fallback_random=True):  # so that the seed is the one that eager mode draws
        out = attend(*inputs).transpose(1, 2)
    assert_gradients(out, inputs, lambda x: reference(*[x.transpose(1, 2)] * 3, causal, scale=0.02, factors=factors))


def test_a_graph_trains_with_a_plan_and_a_buffer_and_catches_an_update(device, backend):
    inputs, attention = learned(*qkv(device)), maskl.compile("window(w)", constants={"w": 9})
    plan, buffer = attention.plan(*inputs), torch.empty_like(inputs[0])
    out = torch.compile(lambda *x: attention(*x, plan=plan, out=buffer), fullgraph=True, backend=backend)(*inputs)
    assert torch.equal(out, buffer)
    assert_gradients(out, inputs, lambda *x: reference(*x, window(9)))
    plan.update()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_flex_trains_a_captured_tensor_inside_a_graph_under_autocast(device, backend):
    inputs = learned(*[each.float() for each in qkv(device, heads=2, dtype=torch.bfloat16)], torch.randn(9).to(device))

    def biased(table):
        return lambda s, b, h, q, kv: s + 2 * table[(q - kv) % 9]

    @torch.compile(fullgraph=True, backend=backend)
    def attend(q, k, v, table):
        with torch.autocast(device, torch.bfloat16):
            return flex_attention(q, k, v, biased(table), create_block_mask(causal, None, None, 200, 200, device))

    assert_gradients(attend(*inputs), inputs, lambda q, k, v, table: reference(q, k, v, causal, biased(table)))


def test_flex_is_traced_inside_a_graph(device, backend):
    q, k, v = qkv(device, heads=2)
    attend = torch.compile(flex_attention, fullgraph=True, backend=backend)
    create = torch.compile(create_block_mask, fullgraph=True, backend=backend)

    def mods(doc, slope, w):
        keep = and_masks(window(w), lambda b, h, q, kv: ~(doc[b, q] != doc[b, kv]))
        return keep, lambda s, b, h, q, kv: 9 * torch.tanh(s / 9) - slope[h] * (q - kv).abs()

    for w in (150, 40, 41):
        keep, score = mods((torch.rand(2, 200, device=device) < 0.02).cumsum(1), torch.rand(2, device=device) / 8, w)
        assert_attention(attend(q, k, v, score, create(keep, 2, None, 200, 200, device)), q, k, v, keep, score)


def test_after_a_graph_break_the_function_is_traced_as_in_eager_mode():
    def score(s, b, h, q, kv):
        near = s - (q - kv).abs() / 8
        torch._dynamo.graph_break()
        return near * 2

    q, k, v = qkv("cpu", 20, heads=2)
    attend = torch.compile(flex_attention, backend="eager")
    assert_attention(attend(q, k, v, score), q, k, v, None, score)
    with raises("unsupported", "i0"):
        attend(q, k, v, lambda s, b, h, q, kv: s.i0())


@on_gpu
def test_torchs_own_cuda_graphs_follow_new_plans(device, backend):
    q, k, v = qkv(device)
    attention = maskl.compile("window(w)")

    @torch.compile(fullgraph=True, mode="reduce-overhead")
    def attend(q, w, plan):
        return attention(q, k, v, params={"w": w}, plan=plan)

    for size in (30, 8, 100, 55):
        w = torch.tensor(size, device=device)
        assert_attention(attend(q, w, attention.plan(q, k, v, params={"w": w})), q, k, v, window(size))


def test_a_module_can_be_exported():
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            blocks = create_block_mask(causal, None, None, 200, 200, "cpu")
            return maskl.attention(q, k, v, "causal"), flex_attention(q, k, v, block_mask=blocks, enable_gqa=True)

    exported = torch.export.export(Layer(), tuple(qkv("cpu"))).module()
    q, k, v = qkv("cpu")
    for out in exported(q, k, v):
        assert_attention(out, q, k, v, causal)

    inputs = learned(q, k, v)
    for out in exported(*inputs):  # though no example required grad
        assert_gradients(out, inputs, lambda *x: reference(*x, causal))


def test_torch_compile_keeps_the_order_of_operands():
    n, table = torch.tensor(3), torch.arange(36).view(6, 6)

    def score(s, b, h, q, kv):
        arithmetic = (q - n) + (n - kv) * (q / n) + n / kv + q // n + n // kv + q % n + n % kv + s**n + n**s
        bits = (q << n) + (n << kv) + (q >> n) + (n >> kv) + (n & q)
        bits = bits + (9 - q) * (2 << h) + 50 // (q + 1) + 2**h + (3 < kv)  # noqa: SIM300
        order = (n < kv) & (n >= q)
        return arithmetic + bits + order + table[q][kv] + table[n, kv] + n.where(order, q) + q.where(order, n)

    torch._dynamo.reset()
    compiled = torch.compile(lambda x: (x + 1, maskl.trace(score, "cpu").text), fullgraph=True, backend="eager")
    texts = compiled(n)[1], maskl.trace(score, "cpu").text
    assert len({maskl.compile(score=each)._program.native.simplified() for each in texts}) == 1


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


def test_a_graph_traces_rows_grad_mode_and_a_functions_own_backward(device, backend):
    inputs = learned(*qkv(device, 40, heads=2), torch.randn(40, 3, device=device))

    def biased(rows, gain):
        def score(s, b, h, q, kv):
            with torch.no_grad():
                gate = rows[q].sum(-1).sigmoid()
            return (
                s * gain + gate * (rows.tanh()[q] * rows[kv]).sum(-1) + Rounded.apply(rows[kv, 0]) / rows[q].shape[-1]
            )

        return score

    attend = torch.compile(flex_attention, fullgraph=True, backend=backend)
    for gain in (0.5, 0.6, 0.7):
        out = attend(*inputs[:3], biased(inputs[3], gain))
        assert_gradients(out, inputs, lambda q, k, v, rows, gain=gain: reference(q, k, v, None, biased(rows, gain)))
    assert backend.frame_count == 2


def test_a_graph_slices_a_block_mask_and_reads_its_lists(device, backend):
    q, k, v = qkv(device, 1, 300, heads=2)
    whole = create_block_mask(causal, None, None, 300, 300, device)

    @torch.compile(fullgraph=True, backend=backend)
    def step(at):
        mask = whole[:, :, at // 128]
        mask.seq_lengths, mask.mask_mod = (1, 300), lambda b, h, q, kv: whole.mask_mod(b, h, q + at[0], kv)
        return flex_attention(q, k, v, block_mask=mask), mask.full_kv_num_blocks

    for position in (5, 200):
        out, full = step(torch.tensor([position], device=device))
        assert_attention(out, q, k, v, causal, q_offset=position)
        assert full.tolist() == [[[position // 128]]]


def test_a_graph_checkpoints_flex_and_follows_edited_lists(device, backend):
    inputs = learned(*qkv(device, 32, heads=2), torch.randn(32, device=device))
    mask = create_block_mask(causal, None, None, 32, 32, device, 16)

    def layer(q, k, v, table):
        return flex_attention(q, k, v, lambda s, b, h, q, kv: s + table[kv], mask)

    attend = torch.compile(lambda *x: checkpoint(layer, *x, use_reentrant=False), fullgraph=True, backend=backend)
    for keep in (causal, lambda b, h, q, kv: (q >= kv) & (q // 16 == kv // 16)):

        def exact(q, k, v, table, keep=keep):
            return reference(q, k, v, keep, lambda s, b, h, q, kv: s + table[kv])

        assert_gradients(attend(*inputs), inputs, exact)
        mask.full_kv_num_blocks.zero_()


def test_a_refusal_names_the_operation_under_fullgraph():
    torch._dynamo.reset()
    attend = torch.compile(flex_attention, fullgraph=True, backend="eager")
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"cannot trace the operation aten::i0"):
        attend(*qkv("cpu", 8, heads=2), lambda s, b, h, q, kv: s.i0())


@pytest.mark.parametrize("strict", [False, True])
def test_flex_is_exported_with_what_it_captures(strict):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v, doc):
            mask = create_block_mask(
                and_masks(causal, lambda b, h, q, kv: doc.abs()[q] == doc[kv]), 1, 1, 20, 20, "cpu"
            )
            return flex_attention(q, k, v, block_mask=mask)

    inputs, doc = qkv("cpu", 20, heads=2), torch.arange(20) // 7
    exported = torch.export.export(Layer(), (*inputs, doc * 0), strict=strict).module()
    assert_attention(exported(*inputs, doc), *inputs, lambda b, h, q, kv: (q >= kv) & (doc[q] == doc[kv]))
