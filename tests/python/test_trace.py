import functools
import math

import maskl
import numpy as np
import pytest
import torch
from support import assert_attention, grid, qkv, raises
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks

SEEDED = torch.Generator().manual_seed(0)
DOC = torch.randint(-3, 4, (2, 24), generator=SEEDED)
FLAG = DOC[0] > 0
REAL = torch.randn(24, generator=SEEDED)
BYTES = torch.randint(0, 256, (24,), generator=SEEDED, dtype=torch.uint8)
WIDE = torch.randint(-(2**31), 2**31, (24,), generator=SEEDED, dtype=torch.int32)
ONE, THIRD = torch.tensor(1), 1 / 3


def doubled_many_times(b, h, q, kv):
    x = q - kv
    for _ in range(200):
        x = (x * x + x) % 97
    return x > 40


def in_place(b, h, q, kv):
    distance = q - kv
    distance.abs_()
    distance //= 2
    keep = distance < 3
    keep &= FLAG[kv]
    return keep


MASKS = {
    "in place": in_place,
    "true division": lambda b, h, q, kv: (q / 4 >= kv / 3) ^ (7 / (kv + 1) > ONE / (q + 1) + THIRD),
    "floors": lambda b, h, q, kv: ((q - kv) // -5 == (kv - q) % -3) | (17 // (q + 1) > 50 % (kv + 1)),
    "truncation": lambda b, h, q, kv: torch.div(q - kv, 5, rounding_mode="trunc") >= (kv - q).fmod(4),
    "float floors": lambda b, h, q, kv: (
        (REAL[q] * 9) // 2 + (REAL[kv] * 9).trunc() > (q - 12.5) % 4 + REAL[q].fmod(0.5)
    ),
    "bools as numbers": lambda b, h, q, kv: (
        (FLAG[q] + FLAG[kv]) * 2 - FLAG[q] * FLAG[kv] * 1 > (FLAG[q] < FLAG[kv]) + 1
    ),
    "bits": lambda b, h, q, kv: ((q ^ 2) + (~kv & 7) | (1 << h) | FLAG[q]) >> 1 > 2**b + DOC[b, kv] ** 2,
    "logic": lambda b, h, q, kv: torch.logical_xor(DOC[0, q], REAL[kv] > 0) & ~FLAG[q] | (q % 3).logical_not(),
    "narrow ints wrap": lambda b, h, q, kv: (
        (BYTES[q] - BYTES[kv] < 99) ^ (WIDE[q] * 7 + WIDE[kv] > 0) ^ (~BYTES[q] > 9)
    ),
    "conversions": lambda b, h, q, kv: ((REAL[q] * 3).long() + (q * 40).to(torch.int8) > kv.float()) ^ DOC[b, q].bool(),
    "ints become floats": lambda b, h, q, kv: q + 2**24 == (kv + 2**24).float(),
    "choices": lambda b, h, q, kv: (
        torch.where(FLAG[q], q, 3).clamp(max=kv + 2) > kv.where(kv > 9, q).minimum(torch.max(ONE, 20 - q))
    ),
    "a tensor on the left": lambda b, h, q, kv: (ONE - q < ONE * -kv) & (DOC[-1, kv - 24] < ONE + 0) | (ONE & q).bool(),
    "keywords": lambda b, h, q, kv: torch.add(q, other=kv, alpha=2).masked_fill(FLAG[kv], 0) > torch.abs(input=q - 30),
    "membership": lambda b, h, q, kv: torch.isin(q - kv, DOC[1]),
    "numpy numbers": lambda b, h, q, kv: q - kv < np.int64(5),
    "combined": or_masks(and_masks(noop_mask, lambda b, h, q, kv: q >= kv), lambda b, h, q, kv: kv < 3 * b + h),
    "partial": functools.partial(lambda b, h, q, kv, w: abs(q - kv) <= w, w=4),
    "many numbers": or_masks(*[lambda b, h, q, kv, i=i: q * kv == i for i in range(0, 900, 3)]),
    "shared values": doubled_many_times,
}


@pytest.mark.parametrize("name", MASKS)
def test_a_traced_mask_keeps_the_pairs_that_torch_keeps(name):
    text, params = maskl.trace(MASKS[name], "cpu")
    shape = torch.empty(2, 3, 24, 8)
    got = torch.from_numpy(maskl.compile(text).block_mask(shape, shape, params=params, block_size=1).blocks) != 0
    expected = MASKS[name](*grid("cpu", 2, 3, 24, 24))
    assert expected.any() and not expected.all()
    assert torch.equal(*torch.broadcast_tensors(got, expected))


SCORES = {
    "functions": lambda s, b, h, q, kv: s.tanh() + torch.sigmoid(s) * s.abs().log1p() - torch.exp2(-h / 2) * s.relu(),
    "powers": lambda s, b, h, q, kv: s**2 / 9 + 2.0**-h + (q + 1) ** -0.5 - (kv + 1).log10() + (kv + 1).reciprocal(),
    "minus infinity": lambda s, b, h, q, kv: torch.where(q >= kv, s + REAL[kv].to(s.dtype), -math.inf),
    "not a float": lambda s, b, h, q, kv: q == kv,
}


@pytest.mark.parametrize("name", SCORES)
def test_a_traced_score_matches_torch(name):
    q, k, v = qkv("cpu", 24)
    text, params = maskl.trace(SCORES[name], "cpu")
    out = maskl.attention(q, k, v, score=text, params=params)
    assert_attention(out, q, k, v, None, lambda s, *indices: SCORES[name](s, *indices) + torch.zeros_like(s))


def test_a_row_can_be_indexed_again():
    assert maskl.trace(lambda b, h, q, kv: DOC[b][q]).text == maskl.trace(lambda b, h, q, kv: DOC[b, q]).text


def test_captured_values_become_parameters_and_written_numbers_do_not():
    def closure(doc, window):
        return lambda b, h, q, kv: (doc[q // 2] == doc[kv // 2]) & (q - kv < window)

    first, second = maskl.trace(closure(WIDE, 5)), maskl.trace(closure(~WIDE, 700))
    assert first.text == second.text == "((m0[(q // 2)] == m0[(kv // 2)]) && ((q - kv) < m1))"
    assert first.params["m0"] is WIDE and second.params["m1"] == 700


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda b, h, q, kv: torch.atan(q) > 0, "atan"),
        (lambda b, h, q, kv: q.item() > 0, "item"),
        (lambda b, h, q, kv: q >= kv and kv > 0, "Python condition"),
        (lambda b, h, q, kv: [1, 2][b] > q, "Python number"),
        (lambda b, h, q, kv: math.sqrt(q) > 1, "Python number"),
        (lambda b, h, q, kv: DOC[b] == q, "whole tensor"),
        (lambda b, h, q, kv: DOC[b].shape[0] > q, "shape"),
        (lambda b, h, q, kv: DOC[:, q] > 0, "slice"),
        (lambda b, h, q, kv: REAL[q > 0] > 0, "index of dtype torch.bool"),
        (lambda b, h, q, kv: FLAG[q] - FLAG[kv], "sub of torch.bool"),
        (lambda b, h, q, kv: q.to(torch.half) > kv, "torch.float16"),
        (lambda b, h, q, kv: q**kv > 0, "pow"),
        (lambda b, h, q, kv: torch.max(q) > 0, "max with these arguments"),
        (lambda b, h, q, kv: torch.round(q / 3, decimals=1) > 0, "round with these arguments"),
    ],
)
def test_what_cannot_be_traced_is_named(function, named):
    with raises("unsupported", named):
        maskl.trace(function)
