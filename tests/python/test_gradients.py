"""Gradients against float64, for each kind of mask and score."""

import math
from contextlib import contextmanager

import maskl
import pytest
import torch
from support import assert_gradients, causal, gradients, ints, learned, qkv, randn, reference

LENGTH = 200


@contextmanager
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def masks(device):
    """For each name: the text, its parameters, and the same mask as a function."""
    doc = (torch.rand(2, LENGTH, device=device) < 0.02).cumsum(1)
    start, layout = ints(device, [0, 131]), torch.rand(13, 4, device=device) < 0.5
    top = torch.randint(-1, 4, (4, 4, 2), device=device)
    layout[5] = False
    return {
        "none": (None, {}, None),
        "documents": (
            "causal && doc[b, q] == doc[b, kv]",
            {"doc": doc},
            lambda b, h, q, kv: (q >= kv) & (doc[b, q] == doc[b, kv]),
        ),
        "padded window": (
            "window(w) && kv >= start[b]",
            {"w": 50, "start": start},
            lambda b, h, q, kv: (q >= kv) & (q - kv < 50) & (kv >= start[b]),
        ),
        "layout": ("layout[q // 16, kv // 64]", {"layout": layout}, lambda b, h, q, kv: layout[q // 16, kv // 64]),
        "listed": (
            "kv // 64 in top[h, q // 64]",
            {"top": top},
            lambda b, h, q, kv: (top[h, q // 64] == (kv // 64)[:, None]).any(-1),
        ),
    }


@pytest.mark.parametrize("name", masks("cpu"))
def test_a_mask_has_gradients_through_the_output_and_the_lse(device, name):
    text, params, keep = masks(device)[name]
    inputs = learned(*qkv(device))
    results = maskl.attention(*inputs, text, params=params, return_lse=True)
    assert_gradients(results, inputs, lambda q, k, v: reference(q, k, v, keep))


# For each name: the text, the shapes of its parameters, and the same score as a function that also takes them.
SCORES = {
    "slopes": (
        "score + alibi(slope[h] / 8)",
        {"slope": (4,)},
        lambda s, b, h, q, kv, slope: s - slope[h] / 8 * (q - kv),
    ),
    "NaN where masked": (
        "score - slope[h] * sqrt(q - kv)",
        {"slope": (4,)},
        lambda s, b, h, q, kv, slope: s - slope[h] * (q - kv).abs().double().sqrt(),
    ),
    "soft cap": (
        "softcap(score, 2 + cap)",
        {"cap": ()},
        lambda s, b, h, q, kv, cap: (2 + cap) * (s / (2 + cap)).tanh(),
    ),
    "buckets": (
        "score + table[min(int(log2(abs(q - kv) + 1.5)), 5), h]",
        {"table": (6, 4)},
        lambda s, b, h, q, kv, table: s + table[((q - kv).abs() + 1.5).log2().long().clamp(max=5), h],
    ),
    "dense bias": (
        "score + bias[b, q, kv]",
        {"bias": (2, LENGTH, LENGTH)},
        lambda s, b, h, q, kv, bias: s + bias[b, q, kv],
    ),
    "second product": (
        "def term(i) = x[h, q, i] * y[b, kv, i]; score + term(0) + term(1)",
        {"x": (4, LENGTH, 2), "y": (2, LENGTH, 2)},
        lambda s, b, h, q, kv, x, y: s + (x[h, q] * y[b, kv]).sum(-1),
    ),
    "activation": (
        "log(sigmoid(score) + shift)",
        {"shift": ()},
        lambda s, b, h, q, kv, shift: (s.sigmoid() + shift).log(),
    ),
    "penalties": (
        "where(q // 64 == kv // 64, score + (kv % 7 == 3) * -100000, -inf)",
        {},
        lambda s, b, h, q, kv: torch.where(q // 64 == kv // 64, s - 100000 * (kv % 7 == 3), -math.inf),
    ),
}


@pytest.mark.parametrize("name", SCORES)
def test_a_score_and_its_parameters_have_gradients(device, name):
    text, shapes, score = SCORES[name]
    inputs = learned(*qkv(device), *[torch.rand(shape, device=device) for shape in shapes.values()])
    out = maskl.attention(*inputs[:3], "causal", text, params=dict(zip(shapes, inputs[3:], strict=True)))
    # From a random d_out, a scalar's gradient is a sum that may cancel to nothing, and so have any relative error.
    d_out = out.detach() + torch.randn_like(out) / 8
    assert_gradients(out, inputs, lambda q, k, v, *p: reference(q, k, v, causal, lambda *at: score(*at, *p)), d_out)


@pytest.mark.parametrize("length", [257, 1025])
def test_rows_past_the_end_do_not_leak_into_gradients(device, length):
    inputs = learned(*qkv(device, length, batch=1, heads=1, kv_heads=1, dtype=torch.bfloat16))
    out = maskl.attention(*inputs, "causal", "score + (q - kv)")
    assert_gradients(out, inputs, lambda q, k, v: reference(q, k, v, causal, lambda s, b, h, q, kv: s + (q - kv)))


def test_an_empty_row_gives_zeros_whatever_arrives_through_its_lse(device):
    inputs = learned(*qkv(device, 200, 70))
    out, lse = maskl.attention(*inputs, "causal", q_offset="end", return_lse=True)
    d_out, d_lse = torch.randn_like(out), torch.randn_like(lse)
    clean = gradients((out, lse), inputs, (d_out, d_lse))
    d_lse[:, :, :130] = math.nan  # which is what logaddexp of two empty rows hands back
    assert not clean[0][:, :, :130].any()
    for got, expected in zip(gradients((out, lse), inputs, (d_out, d_lse)), clean, strict=True):
        torch.testing.assert_close(got, expected)


def test_sinks_have_gradients(device):
    inputs = learned(*qkv(device), torch.randn(4, device=device))
    results = maskl.attention(*inputs[:3], "causal", sinks=inputs[3], return_lse=True)
    assert_gradients(results, inputs, lambda q, k, v, sinks: reference(q, k, v, causal, sinks=sinks))


def test_rows_that_are_not_in_use_get_zeros(device):
    inputs, lengths = learned(*qkv(device)), ints(device, [200, 77])
    out = maskl.attention(*inputs, "causal", q_lens=lengths, kv_lens=lengths)
    assert_gradients(out, inputs, lambda *x: reference(*x, lambda b, h, q, kv: (q >= kv) & (q < lengths[b])))


def test_packed_tokens_of_no_sequence_give_zeros_and_get_zeros(device):
    inputs, starts = learned(*randn(device, 3, 200, 2, 64)), ints(device, [0, 130, 150])
    for each in inputs:
        each.detach()[150:] = math.nan
    with deterministic_algorithms():  # under which new memory holds NaN
        out = maskl.attention(*inputs, "causal", cu_seqlens_q=starts, cu_seqlens_kv=starts)
        for each in (out, *gradients(out, inputs, torch.randn_like(out))):
            assert each.isfinite().all() and each[:150].any() and not each[150:].any()


def test_a_nan_in_a_masked_pair_reaches_no_gradient(device):
    inputs = learned(*qkv(device), torch.rand(LENGTH, LENGTH, device=device))
    gain = inputs[3].masked_fill(~inputs[3].new_ones(LENGTH, LENGTH, dtype=torch.bool).tril(), math.nan)
    gain.register_hook(lambda gradient: torch.testing.assert_close(gradient, gradient.tril(), rtol=0, atol=0))
    out = maskl.attention(*inputs[:3], "causal", "score * gain[q, kv]", params={"gain": gain})
    assert_gradients(out, inputs, lambda q, k, v, gain: reference(q, k, v, causal, lambda s, *_: s * gain))


def test_a_narrow_table_of_pairs_needs_no_wider_gradient(device, monkeypatch):
    table = randn(device, 4, LENGTH, LENGTH).bfloat16()
    q, k, v, narrow, wide = learned(*qkv(device), table, table.float())
    backward, written = maskl._passes.backward, []
    monkeypatch.setattr(maskl._passes, "backward", lambda *given: (written.append(given[-1][5]["t"]), backward(*given)))
    for t in (narrow, wide):
        maskl.attention(q, k, v, "causal", "score + t[h, q, kv]", params={"t": t}).square().sum().backward()
    assert written[0].dtype == torch.bfloat16
    assert (narrow.grad - wide.grad).norm() < 4e-3 * wide.grad.norm()


def test_the_deterministic_mode_is_bitwise_repeatable(device):
    inputs = learned(*qkv(device, 700, batch=1, kv_heads=1))
    d_out = randn(device, *inputs[0].shape)
    runs = [gradients(maskl.attention(*inputs, "causal", deterministic=True, threads=n), inputs, d_out) for n in (1, 3)]
    with deterministic_algorithms():
        runs.append(gradients(maskl.attention(*inputs, "causal"), inputs, d_out))
    assert all(torch.equal(x, y) for run in runs[1:] for x, y in zip(run, runs[0], strict=True))
