import pytest
import torch
from maskl import flash
from maskl.flash import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from support import (
    assert_attention,
    assert_gradients,
    causal,
    dropout_factors,
    ints,
    learned,
    qkv,
    raises,
    randn,
    reference,
)


def swapped(*tensors):
    return [each.transpose(1, 2) for each in tensors]


@pytest.mark.parametrize(
    ("arguments", "keep"),
    [
        ({}, None),
        ({"causal": True}, causal),
        ({"window_size": (20, 3)}, lambda b, h, q, kv: (kv >= q - 20) & (kv <= q + 3)),
        ({"causal": True, "window_size": (20, 3)}, lambda b, h, q, kv: (kv >= q - 20) & (kv <= q)),
    ],
)
def test_masks_are_aligned_to_the_bottom_right(device, arguments, keep):
    for q_len, kv_len in [(70, 200), (200, 70)]:
        q, k, v = qkv(device, q_len, kv_len)
        out, lse, _ = flash_attn_func(*swapped(q, k, v), return_attn_probs=True, **arguments)
        assert out.is_contiguous()
        assert_attention((out.transpose(1, 2), lse), q, k, v, keep, q_offset=kv_len - q_len)


@pytest.mark.parametrize("shape", [(4,), (2, 4)])
def test_alibi_comes_after_the_soft_cap(device, shape):
    q, k, v = qkv(device, 70, 200)
    slopes = torch.rand(shape, device=device) / 8
    out = flash_attn_func(*swapped(q, k, v), softmax_scale=0.1, softcap=3, alibi_slopes=slopes)

    def score(s, b, h, q, kv):
        return 3 * torch.tanh(s / 3) - slopes.expand(2, 4)[b, h] * (q - kv).abs()

    assert_attention(out.transpose(1, 2), q, k, v, None, score, q_offset=130, scale=0.1)


@pytest.mark.parametrize("paged", [False, True])
def test_varlen_matches_its_sequences(device, paged):
    q, (k, v) = randn(device, 50, 4, 64), randn(device, 2, 160, 2, 64)
    keys = [each.view(10, 16, 2, 64) if paged else each for each in (k, v)]
    table = torch.arange(10, device=device).int().view(2, 5) if paged else None
    layout = ints(device, [0, 49, 50]), ints(device, [0, 80, 150]), 49, 80
    given = torch.empty_like(q)
    out, lse, _ = flash_attn_varlen_func(
        q, *keys, *layout, causal=True, block_table=table, out=given, return_attn_probs=True
    )
    assert out is given
    for rows, columns, offset in [(slice(49), slice(80), 31), (slice(49, 50), slice(80, 150), 69)]:
        got, *inputs = swapped(out[None, rows], q[None, rows], k[None, columns], v[None, columns])
        assert_attention((got, lse[None, :, rows]), *inputs, causal, q_offset=offset)


@pytest.mark.parametrize("form", ["qkvpacked", "kvpacked", "varlen_qkvpacked", "varlen_kvpacked"])
def test_the_packed_forms_train_with_dropout(device, form):
    (packed,) = learned(randn(device, 2, 100, 3, 4, 64))
    given = packed.flatten(0, 1) if "varlen" in form else packed
    arguments = [given] if "qkv" in form else [given.select(-3, 0), given.narrow(-3, 1, 2)]
    if "varlen" in form:
        arguments += [ints(device, [0, 100, 200])] * len(arguments) + [100] * len(arguments)
    factors = dropout_factors(device, (2, 4, 100, 100), 0.2)
    out = getattr(flash, f"flash_attn_{form}_func")(*arguments, 0.2, 0.1, True, deterministic=True)
    out = out.view(2, 100, 4, 64).transpose(1, 2)
    assert_gradients(out, [packed], lambda x: reference(*swapped(*x.unbind(2)), causal, scale=0.1, factors=factors))


def test_a_packed_tensor_of_another_shape_is_refused():
    with raises("argument", r"\[batch, length, 3, heads, dim\].*\(1, 8, 2, 4, 64\)"):
        flash.flash_attn_qkvpacked_func(torch.ones(1, 8, 2, 4, 64))


@pytest.mark.parametrize("layout", ["plain", "indexed", "paged"])
def test_kvcache_appends_and_then_attends(device, layout):
    q, new = randn(device, 2, 3, 4, 64), randn(device, 2, 2, 3, 2, 64)
    caches, lengths, leftpad = randn(device, 2, 3, 96, 2, 64), ints(device, [30, 93]), ints(device, [0, 11])
    rows, given, arguments = [0, 1], caches, {}
    if layout == "indexed":
        rows, arguments = [2, 0], {"cache_batch_idx": ints(device, [2, 0])}
    if layout == "paged":
        rows, given = [1, 2], caches.view(2, 18, 16, 2, 64)
        arguments = {"block_table": torch.arange(6, 18, device=device).int().view(2, 6)}
    expected = caches.clone()
    expected[:, rows[0], 30:33], expected[:, rows[1], 93:] = new[:, 0], new[:, 1]

    out, lse = flash_attn_with_kvcache(
        q, *given, *new, cache_seqlens=lengths, cache_leftpad=leftpad, causal=True, return_softmax_lse=True, **arguments
    )
    assert torch.equal(caches, expected) and lengths.tolist() == [30, 93]
    assert_attention(
        (out.transpose(1, 2), lse),
        *swapped(q, *expected[:, rows]),
        lambda b, h, q, kv: (q >= kv) & (kv >= leftpad[b]),
        q_offset=lengths[:, None, None, None],
    )


def test_kvcache_takes_one_length_or_none(device):
    q, k, v = qkv(device, 1, 100)
    for length in (None, 40):
        out = flash_attn_with_kvcache(*swapped(q, k, v), cache_seqlens=length, num_splits=1)
        assert_attention(out.transpose(1, 2), q, k[:, :, :length], v[:, :, :length])


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        (flash_attn_with_kvcache, "rotary_cos", torch.ones(1)),
        (flash_attn_with_kvcache, "num_splits", 4),
    ],
)
def test_what_is_not_supported_raises(function, name, value):
    with raises("unsupported", name):
        function(*swapped(*qkv("cpu", 8)), **{name: value})
