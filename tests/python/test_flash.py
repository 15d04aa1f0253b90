import pytest
import torch
from maskl import flash
from maskl.flash import bert_padding, blocksparse, flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from support import (
    assert_attention,
    assert_gradients,
    assert_output,
    causal,
    dropout_factors,
    ints,
    learned,
    qkv,
    raises,
    randn,
    reference,
    turned,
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


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("is_causal", [True, False])
def test_kvcache_turns_the_queries_and_the_new_keys(device, interleaved, is_causal):
    q, (k, v), caches = randn(device, 2, 3, 4, 64), randn(device, 2, 2, 3, 2, 64), randn(device, 2, 2, 40, 2, 64)
    angles, lengths = torch.rand(40, 16, device=device) * 6, ints(device, [5, 37])
    positions = lengths[:, None] + torch.arange(3, device=device)
    expected, arguments = caches.clone(), {"cache_seqlens": lengths, "causal": is_causal, "num_splits": 4}
    plain = turned(q, angles[positions if is_causal else positions[:, :1]], interleaved), *expected
    wanted = flash_attn_with_kvcache(*plain, turned(k, angles[positions], interleaved), v, **arguments)
    out = flash_attn_with_kvcache(
        q, *caches, k, v, angles.cos(), angles.sin(), rotary_interleaved=interleaved, **arguments
    )
    torch.testing.assert_close(caches, expected)
    assert_output(out, wanted.double())


def test_a_cache_without_room_is_refused_before_it_is_written(device):
    (q, k, v), caches = randn(device, 3, 1, 1, 2, 64), randn(device, 2, 4, 16, 2, 64)
    before, table = caches.clone(), ints(device, [[0]])
    for length, new in [(17, ()), (16, (k, v))]:
        with raises("argument", "17 keys.*block_table"):
            flash_attn_with_kvcache(q, *caches, *new, cache_seqlens=ints(device, [length]), block_table=table)
    if device == "cpu":  # on a GPU these are torch's device-side assertions
        for length, pages in [(16, None), (-1, None), (3, table - 1)]:
            with raises("argument", "outside the cache"):
                flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=length, block_table=pages)
    assert torch.equal(caches, before)


def test_forward_keeps_the_keys_past_max_seqlen_k_and_leaves_unused_tokens_out(device):
    q, (k, v) = randn(device, 10, 4, 64), randn(device, 2, 60, 2, 64)
    layout = ints(device, [0, 3, 10]), ints(device, [0, 10, 60]), 7, 35
    out = flash_attn_varlen_func(q, k, v, *layout, causal=True, seqused_q=ints(device, [3, 5]))
    assert_attention(*swapped(out[None, 3:8], q[None, 3:8], k[None, 10:], v[None, 10:]), causal, q_offset=45)
    assert not out[8:].any()


def test_autocast_changes_nothing(device):
    q, k, v = swapped(*qkv(device, 8, dtype=torch.float16))
    with torch.autocast(device, torch.bfloat16):
        outs = flash_attn_func(q, k, v), flash_attn_with_kvcache(q, k, v)
    for out in outs:
        assert out.dtype == torch.float16
        assert_attention(*swapped(out, q, k, v))


@pytest.mark.parametrize("packed", [False, True])
def test_the_signs_of_the_weights_show_what_dropout_dropped(device, packed):
    q, k, v = qkv(device, 30, 150)
    if packed:
        layout = ints(device, [0, 30, 60]), ints(device, [0, 150, 300]), 30, 150
        tokens = [each.flatten(0, 1) for each in swapped(q, k, v)]
        out, _, weights = flash_attn_varlen_func(*tokens, *layout, 0.3, causal=True, return_attn_probs=True)
    else:
        out, _, weights = flash_attn_func(*swapped(q, k, v), 0.3, causal=True, return_attn_probs=True)
    assert weights.shape == (2, 4, 128, 256)
    torch.testing.assert_close(weights[:, :, :30].abs().sum(-1), q.new_ones(2, 4, 30), atol=1e-2, rtol=0)
    factors = (weights[:, :, :30, :150] >= 0) / 0.7
    assert_attention(out.view(2, 30, 4, 64).transpose(1, 2), q, k, v, causal, q_offset=120, factors=factors)


def test_padding_is_taken_out_and_put_back(device):
    (x,), real = learned(randn(device, 2, 4, 3)), ints(device, [[0, 1, 1, 0], [1, 0, 0, 0]])
    tokens, indices, starts, longest, used = bert_padding.unpad_input(x, real, ints(device, [[0] * 4, [0, 1, 1, 0]]))
    assert (indices.tolist(), starts.tolist(), longest, used.tolist()) == ([1, 2, 4, 5, 6], [0, 2, 5], 3, [2, 1])
    assert starts.dtype == used.dtype == torch.int32 and torch.equal(tokens, x.flatten(0, 1)[indices])
    again = bert_padding.pad_input(*bert_padding.unpad_input(x, real)[:2], 2, 4)
    assert torch.equal(again, x * real[..., None])
    assert torch.equal(torch.autograd.grad(again.sum(), x)[0], real[..., None].expand_as(x).to(x.dtype))
    lengths = ints(device, [[2, 1, 0, 0], [4, 0, 0, 0]])
    _, indices, starts, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), starts.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 2, 3, 7], 4)


def test_a_block_layout_is_converted_as_flash_attn_does():
    converted = blocksparse.convert_blockmask(torch.tensor([[1, 0, 1], [0, 0, 0], [0, 0, 1], [1, 1, 1]]), False)
    assert converted.dtype == torch.int32
    assert converted.tolist() == [[1, 13, -1, -1], [12, -1, -1, -1], [2, 11, 14, -1]]


@pytest.mark.parametrize("converted", [False, True])
def test_blocksparse_trains_on_packed_sequences(device, converted):
    (packed,), layout = learned(randn(device, 320, 3, 2, 64)), torch.rand(32, 2, device=device) < 0.7
    given = blocksparse.convert_blockmask(layout, False) if converted else layout.int()
    out, weights, lse = blocksparse.flash_blocksparse_attn_func(
        packed, ints(device, [0, 20, 320]), given, 0.0, 300, None, True, True, not converted
    )

    def exact(x):
        keep = lambda b, h, q, kv: (q >= kv) & layout[q // 16, kv // 256]  # noqa: E731
        parts = [reference(*swapped(*part[None].unbind(2)), keep)[0] for part in x.split([20, 300])]
        return torch.cat(parts, 2)[0].transpose(0, 1)

    assert_gradients(out, [packed], exact)
    assert weights.shape == (2, 2, 512, 512) and lse.shape == (2, 2, 512)
