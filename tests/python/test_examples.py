"""The Python programs in tools/examples, against dense masks that are built here from each pattern's meaning."""

import copy
import importlib
import math
from itertools import accumulate, pairwise
from pathlib import Path

import pytest
import torch
from support import (
    BOUNDS,
    assert_attention,
    assert_gradients,
    causal,
    dropout_factors,
    gradients,
    ints,
    learned,
    no_new_kernels,
    qkv,
    randn,
    reference,
)


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools" / "examples")
    return importlib.import_module


def looked_up(dense):
    return lambda b, h, q, kv: dense.to(q.device)[b, q, kv]


def assert_layer(got, inputs, expected, exact_inputs):
    d_out = torch.randn_like(got)
    ours, theirs = gradients(got, inputs, d_out), gradients(expected, exact_inputs, d_out.double())
    for one, other in zip((got, *ours), (expected, *theirs), strict=True):
        assert (one - other).norm() <= 3 * BOUNDS[got.dtype] * other.norm()  # the two projections round too


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("block_sparse_layer", "step 4: loss 0."),
        ("triangle_attention", "pairs [2, 48, 48, 32]"),
        ("swin_layer", "step 4: loss 0."),
        ("next_scale", "tokens [0, 1, 2, 3, 4]"),
        ("windowed_decoding", "[300, 100]"),
        ("multimodal_decoding", "decoding: 250 tokens"),
        ("packed_inference", "171 of 251"),
        ("selection", "DeepSeek: lists [1, 256, 16]"),
    ],
)
def test_an_example_runs(device, example, name, printed, monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.is_available", lambda: device == "cuda")
    example(name).main()
    assert printed in capsys.readouterr().out


@pytest.mark.parametrize(("is_causal", "dropout"), [(True, 0.2), (False, 0)])
def test_the_block_layout_applies_after_padding_is_removed(device, example, is_causal, dropout):
    layout, real = torch.rand(25, 2) < 0.6, torch.stack([torch.arange(400) >= 77, torch.rand(400) < 0.8])
    dense = torch.zeros(2, 400, 400, dtype=torch.bool)
    for row, kept in zip(dense, real, strict=True):
        at = kept.nonzero()
        pairs = layout.repeat_interleave(16, 0).repeat_interleave(256, 1)[: len(at), : len(at)]
        row[at, at.T] = pairs.tril() if is_causal else pairs

    (x,) = learned(randn(device, 2, 400, 128))
    layer = example("block_sparse_layer").BlockSparseAttention(128, 2, layout, is_causal, dropout).to(x)
    factors = dropout_factors(device, (2, 2, 400, 400), dropout)
    got = layer(x, real.to(device))

    exact, (exact_x,) = copy.deepcopy(layer).double(), learned(x.double())
    q, k, v = (part.view(2, 400, 2, 64).transpose(1, 2) for part in exact.to_qkv(exact_x).chunk(3, -1))
    expected = exact.to_output(reference(q, k, v, looked_up(dense), factors=factors)[0].transpose(1, 2).flatten(2))
    assert_layer(got, [x, *layer.parameters()], expected, [exact_x, *exact.parameters()])


@pytest.mark.parametrize("around_end", [False, True])
def test_a_pair_attends_over_its_triangles(device, example, around_end):
    (x,), real = learned(randn(device, 2, 24, 24, 32)), torch.rand(2, 24, 24, device=device) < 0.8
    layer = example("triangle_attention").TriangleAttention(32, 2, 32, around_end).to(x)
    exact, (exact_x,) = copy.deepcopy(layer).double(), learned(x.double())
    pairs = exact.norm(exact_x)
    q, k, v = exact.to_qkv(pairs).view(2, 24, 24, 3, 2, 32).unbind(3)
    # For pair ij and each third residue k: the pair that gives the key, and the one that gives the bias.
    key, third = ("kj", "ki") if around_end else ("ik", "jk")
    ones = torch.ones_like(q[0, :, :, 0, 0])
    logits = torch.einsum(f"bijhd,b{key}hd->bijhk", q, k) / math.sqrt(32)
    logits = logits + torch.einsum(f"b{third}h,ij->bijhk", exact.to_bias(pairs), ones)
    kept = torch.einsum(f"b{key},ij->bijk", real.double(), ones)[:, :, :, None] > 0
    out = torch.einsum(f"bijhk,b{key}hd->bijhd", logits.masked_fill(~kept, -math.inf).softmax(-1), v)
    expected = exact.to_output(exact.to_gate(pairs).sigmoid() * out.flatten(3))
    assert_layer(layer(x, real), [x, *layer.parameters()], expected, [exact_x, *exact.parameters()])


@pytest.mark.parametrize("shift", [0, 3])
def test_a_pixel_attends_to_its_shifted_window_of_the_whole_image(device, example, shift):
    (x,) = learned(randn(device, 2, 14, 21, 64))
    layer = example("swin_layer").WindowAttention(64, 2, 7, shift).to(x)
    torch.nn.init.normal_(layer.bias)
    exact, (exact_x,) = copy.deepcopy(layer).double(), learned(x.double())
    q, k, v = exact.to_qkv(exact_x).view(2, 14 * 21, 3, 2, 32).permute(2, 0, 3, 1, 4)

    def same_window(b, h, q, kv):
        return ((q // 21 - shift) // 7 == (kv // 21 - shift) // 7) & ((q % 21 - shift) // 7 == (kv % 21 - shift) // 7)

    def biased(score, b, h, q, kv):
        return score + exact.bias[h, (q // 21 - kv // 21).clamp(-6, 6) + 6, (q % 21 - kv % 21).clamp(-6, 6) + 6]

    expected = exact.to_output(reference(q, k, v, same_window, biased)[0].transpose(1, 2).reshape(x.shape))
    assert_layer(layer(x), [x, *layer.parameters()], expected, [exact_x, *exact.parameters()])


def test_a_scale_sees_itself_and_coarser_ones_in_training_and_in_generation(device, example):
    sides = [1, 2, 3, 5, 8, 13]
    scale = torch.arange(len(sides)).repeat_interleave(torch.tensor(sides) ** 2).to(device)
    layer, inputs = example("next_scale").NextScaleAttention(sides).to(device), learned(*qkv(device, len(scale)))
    assert_gradients(layer(*inputs), inputs, lambda *x: reference(*x, lambda b, h, q, kv: scale[q] >= scale[kv]))

    q, k, v = inputs[0][:, :, 39:103], inputs[1][:, :, :103], inputs[2][:, :, :103]
    assert_attention(layer(q, k, v), q, k, v)


def test_decoding_gives_the_rows_of_one_dense_call(device, example):
    (q, k, v), padding = qkv(device, 140, batch=3), ints(device, [0, 100, 124])
    out = example("windowed_decoding").decode(q, k, v, 125, padding, 32)
    for rows in (slice(0, 125), slice(125, 140)):
        assert_attention(
            out[:, :, rows],
            *(q[:, :, rows], k, v),
            lambda b, h, q, kv: (kv <= q) & (kv > q - 32) & (kv >= padding[b]),
            q_offset=rows.start,
        )


def multimodal_mask(ids, module):
    """Walks one row of ids."""
    dense = torch.zeros(len(ids), len(ids), dtype=torch.bool)
    first, image = next(at for at, token in enumerate(ids) if token != module.PAD), None
    for at, token in enumerate(ids):
        dense[at, first : at + 1] = True
        if token == module.END_OF_TEXT:
            first = at + 1
        elif token == module.IMAGE_START:
            image = at
        elif token == module.IMAGE_END:
            dense[image:at, image:at] = True
    return dense


def test_prefills_and_decode_steps_follow_the_token_ids_with_one_kernel(device, example):
    module, ids = example("multimodal_decoding"), torch.randint(10, 99, (2, 230))
    ids[1, :33] = ids[1, 70:73] = module.PAD
    ids[0, [3, 160, 181]] = ids[1, 40] = module.IMAGE_START
    ids[0, [140, 180, 200]] = ids[1, 60] = module.IMAGE_END
    ids[0, [145, 224]] = ids[1, 100] = module.END_OF_TEXT
    keep = looked_up(torch.stack([multimodal_mask(row.tolist(), module) for row in ids]))
    q, k, v = qkv(device, 230)
    conversation = module.Conversation(k.new_full((2, 2, 2, 256, 64), math.nan))

    def tokens(first, end):
        return ids[:, first:end].to(device), *[each[:, :, first:end] for each in (q, k, v)]

    def check(attend, first, end):
        assert_attention(attend(*tokens(first, end)), q[:, :, first:end], k, v, keep, q_offset=first)

    check(conversation.attend, 0, 150)
    with no_new_kernels():
        check(conversation.attend, 150, 157)
        check(conversation.attend, 157, 221)
        step = conversation.cache.captured(conversation.attend, *tokens(221, 222))
        for at in range(221, 230):
            check(step, at, at + 1)


@pytest.mark.parametrize("bottom_right", [False, True])
def test_packed_sequences_fill_the_buffer_under_either_alignment(device, example, bottom_right):
    q_lens, kv_lens = [100, 1, 0, 150, 50], [100, 90, 10, 70, 150]
    q, (k, v) = randn(device, 301, 6, 64), randn(device, 2, 420, 2, 64)
    out = torch.full_like(q, math.nan)
    example("packed_inference").attend(q, k, v, out, q_lens, kv_lens, bottom_right)
    spans = [[slice(*ends) for ends in pairwise([0, *accumulate(lens)])] for lens in (q_lens, kv_lens)]
    for rows, keys, q_len, kv_len in zip(*spans, q_lens, kv_lens, strict=True):
        sequence = [each[None].transpose(1, 2) for each in (out[rows], q[rows], k[keys], v[keys])]
        assert_attention(*sequence, causal, q_offset=kv_len - q_len if bottom_right else 0)


def among_best(affinity, allowed, count):
    """By counting the allowed columns that beat each one."""
    beaten_by = ((affinity[..., None, :] > affinity[..., None]) & allowed[..., None, :]).sum(-1)
    return allowed & (beaten_by < count)


@pytest.mark.parametrize("picker", ["nsa_blocks", "moba_blocks"])
def test_each_query_keeps_its_own_block_and_its_best_earlier_ones(device, example, picker):
    selection, (q, k, v) = example("selection"), learned(*qkv(device, 200, batch=1))
    at = torch.arange(200, device=device)
    means = torch.stack([k[:, :, first : first + 32].float().mean(2) for first in range(0, 192, 32)], 2)
    affinity = q.float() @ means.repeat_interleave(2, 1).mT / 8
    past = at[:6] < at[:, None] // 32
    if picker == "nsa_blocks":
        affinity = affinity.masked_fill(~past, -1e30).softmax(-1).view(1, 2, 2, 200, 6).sum(2).repeat_interleave(2, 1)
    chosen = torch.nn.functional.pad(among_best(affinity, past, 2), (0, 1))

    def keeps(b, h, q, kv):
        return (q >= kv) & ((q // 32 == kv // 32) | chosen[b, h, q, kv // 32])

    out = selection.attend_to_blocks(q, k, v, getattr(selection, picker)(q, k, 32, 2), 32)
    assert_gradients(out, [q, k, v], lambda *exact: reference(*exact, keeps))


def test_each_query_keeps_the_latent_tokens_that_the_indexer_ranks_first(device, example):
    selection = example("selection")
    q, latent = learned(randn(device, 1, 4, 90, 576), randn(device, 1, 1, 90, 576))
    index_q, index_k, weights = (randn(device, 1, *shape).float().abs() for shape in ((3, 90, 8), (1, 90, 8), (3, 90)))
    affinity = torch.einsum("bhqd,bkd,bhq->bqk", index_q, index_k[:, 0], weights)
    dense = among_best(affinity, torch.ones(90, 90, dtype=torch.bool, device=device).tril(), 10)
    out = selection.attend_to_tokens(q, latent, selection.deepseek_tokens(index_q, index_k, weights, 10), 512)
    assert_gradients(out, [q, latent], lambda q, k: reference(q, k, k[..., :512], looked_up(dense)))
