import functools
import math

import maskl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import grid, raises
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks
from traced import assert_mask_is_torchs, assert_score_is_torchs, on_whole_tensors

SEEDED = torch.Generator().manual_seed(0)
DOC = torch.randint(-3, 4, (2, 24), generator=SEEDED)
FLAG = DOC[0] > 0
REAL = torch.randn(24, generator=SEEDED)
BYTES = torch.randint(0, 256, (24,), generator=SEEDED, dtype=torch.uint8)
WIDE = torch.randint(-(2**31), 2**31, (24,), generator=SEEDED, dtype=torch.int32)
ONE, THIRD = torch.tensor(1), 1 / 3
TIMES = 1.7e9 + 7 * torch.arange(24).double()
PENALTY = torch.where(FLAG, 0, -1e9).bfloat16()
TOP = torch.randint(0, 6, (2, 24, 3), generator=SEEDED, dtype=torch.int32)
STARTS, SPANS = torch.tensor([0, 5, 5, 17]), torch.tensor([[[3, 6], [15, 4]], [[11, 4], [0, 0]]])
PLACES = torch.randint(-2, 3, (24, 3), generator=SEEDED).float().requires_grad_()
GATE = torch.randint(-1, 2, (24,), generator=SEEDED).float().requires_grad_()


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


def aliased(b, h, q, kv):
    distance = q - kv
    view, copy, own = distance[None], distance.clone(), torch.ones((), dtype=torch.bool)
    view.abs_()
    own = own & (copy < 9)
    return own & (distance < 12) & (view[0] > 1)


def loop_over_a_row(b, h, q, kv):
    keep = q >= kv
    for first, count in SPANS[b]:
        keep = keep | ((q >= first) & (kv < first + count))
    return keep


MASKS = {
    "aliases": aliased,
    "a loop over a row": loop_over_a_row,
    "python types": lambda b, h, q, kv: ~DOC[b, kv].to(bool) | ((q / 8).to(int) == (kv / 8).to(float).to(int)),
    "float64": lambda b, h, q, kv: (TIMES[q] >= TIMES[kv]) & (TIMES[q] - TIMES[kv] < 60.5),
    "a fractional divisor": lambda b, h, q, kv: (q // 1.6 == kv // 1.6) | (q % 0.3 > kv % 0.7),
    "any and all": lambda b, h, q, kv: (TOP[b, q] == kv // 4).any() ^ (TOP[b, kv] <= q // 4).all(-1),
    "sums and extremes": lambda b, h, q, kv: (
        (q >= STARTS).sum() + TOP[b, q].amax() + TOP[:, kv].argmin() > TOP[b, kv].prod() + TOP[b, q].min(0).indices
    ),
    "searches": lambda b, h, q, kv: (
        torch.searchsorted(STARTS, q, right=True) + torch.bucketize(kv * 0.7, STARTS.float())
        == torch.searchsorted(STARTS, kv) * 2
    ),
    "parts of rows": lambda b, h, q, kv: (
        TOP[b, q, 1:].flip(0)[kv % 2 - 2] + TOP[..., q, :].flatten()[kv % 6] > torch.stack([q, kv, h])[q % 3] // 2
    ),
    "shapes": lambda b, h, q, kv: DOC[h.new_zeros(h.shape), q] + DOC[b].shape[0] // len(TOP[b, q]) > kv,
    "a number and a tensor as bounds": lambda b, h, q, kv: q.clamp(4, 9) + torch.clamp(q, ONE * 3, kv) > 14,
    "a bound below the dtype's range": lambda b, h, q, kv: BYTES[q].clamp(-100, 200) > BYTES[kv],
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
    expected = assert_mask_is_torchs(MASKS[name])
    assert expected.any() and not expected.all()


def test_bfloat16_rounds_as_in_eager_torch():
    def mask(b, h, q, kv):
        return (PENALTY[kv] > -1e9) ^ ((q * 37).bfloat16() * 0.1 == (q * 37) * 0.1)

    # Under vmap, torch would round the factor too.
    assert_mask_is_torchs(mask, evaluate=on_whole_tensors)


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda x, gain: (x * gain).round())
    setup_context = staticmethod(lambda ctx, inputs, _: ctx.save_for_backward(*inputs))

    @staticmethod
    def backward(ctx, gradient):
        x, gain = ctx.saved_tensors
        return torch.where(x.abs() < 1, gradient * gain, 0), gradient * x / 2


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda x: x.view_as(x))
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Clipped(Reversed):
    backward = staticmethod(lambda ctx, gradient: gradient.clamp(-1, 1))


def gated_without_gradient(s, b, h, q, kv):
    scaled = s * 2
    with torch.no_grad():
        gate = torch.sigmoid(s + GATE[kv])
        scaled += 1
    return scaled * gate + s * s.detach() + GATE[q].detach()


def activated_in_place(s, b, h, q, kv):
    doubled, shifted = s * 2, s + GATE[q]
    F.relu(doubled, inplace=True)
    F.hardtanh(shifted, inplace=True)
    return doubled + shifted


LIBRARY = torch.library.Library("trace_tests", "DEF")
LIBRARY.define("tanh(Tensor x) -> Tensor")
LIBRARY.impl("tanh", lambda x: x.clamp(-1, 1), "CompositeImplicitAutograd")
LIBRARY.define("cos(Tensor x) -> Tensor")
LIBRARY.impl("cos", lambda x: x * x, "CompositeExplicitAutograd")
LIBRARY.define("exp(Tensor x) -> Tensor")
LIBRARY.impl("exp", lambda x: x + 1, "CPU")


@torch.library.custom_op("trace_tests::sin", mutates_args=())
def tripled(x: torch.Tensor) -> torch.Tensor:
    return x * 3


tripled.register_autograd(lambda ctx, gradient: gradient / 2)

SCORES = {
    "functions": lambda s, b, h, q, kv: s.tanh() + torch.sigmoid(s) * s.abs().log1p() - torch.exp2(-h / 2) * s.relu(),
    "powers": lambda s, b, h, q, kv: s**2 / 9 + 2.0**-h + (q + 1) ** -0.5 - (kv + 1).log10() + (kv + 1).reciprocal(),
    "minus infinity": lambda s, b, h, q, kv: torch.where(q >= kv, s + REAL[kv].to(s.dtype), -math.inf),
    "not a float": lambda s, b, h, q, kv: q == kv,
    "grad mode": gated_without_gradient,
    "in place": activated_in_place,
    "own backward": lambda s, b, h, q, kv: Rounded.apply(Reversed.apply(s), GATE[kv] + 2) + Reversed.apply(GATE[q]),
    "kinks": lambda s, b, h, q, kv: (
        GATE[q].relu() + torch.maximum(GATE[kv], s * 0) * 3 + GATE[q].clamp(min=GATE[kv]) * s + F.relu6(GATE[q] * 6)
    ),
    "an infinite slope behind a kink": lambda s, b, h, q, kv: (
        (s + 0.1).clamp(min=0).sqrt() + F.hardtanh(s, 0, 1).sqrt() + (s - 0.1).relu().sqrt()
    ),
    "rows": lambda s, b, h, q, kv: (
        s * torch.dot(PLACES[q], PLACES[kv]) + (PLACES[q] - PLACES[kv]).norm() + PLACES[q].max() * PLACES[kv].mean()
    ),
    "rows that decompose": lambda s, b, h, q, kv: (
        (PLACES[q] * s).logsumexp(0) + F.hardtanh(PLACES[kv]).sum() + (PLACES[:2] @ PLACES[q]).softmax(0)[1]
    ),
    "a row times a matrix": lambda s, b, h, q, kv: (
        ((PLACES[q] * s) @ PLACES[:2].T).tanh().sum() + F.linear(PLACES[kv], PLACES[:2], GATE[:2])[1]
    ),
    "a flat index": lambda s, b, h, q, kv: s * torch.take(PLACES, q + kv - 30),
    "an embedding": lambda s, b, h, q, kv: s + F.embedding((q - kv).abs(), PLACES, padding_idx=2)[h],
}


@pytest.mark.parametrize("name", SCORES)
def test_a_traced_score_matches_torch(name):
    assert_score_is_torchs(SCORES[name], [GATE, PLACES])


def test_a_custom_operator_has_its_own_meaning_whatever_its_name():
    def score(s, b, h, q, kv):
        return torch.ops.trace_tests.tanh(s) * tripled(s + GATE[kv]) + torch.ops.trace_tests.cos(REAL[q])

    assert_score_is_torchs(score, [GATE])


def test_a_tensor_of_the_functions_own_takes_traced_values():
    def mask(b, h, q, kv):
        keep = torch.ones((), dtype=torch.bool)
        keep.logical_and_(q.clamp(3, kv) >= kv)
        return keep

    text, params = maskl.trace(mask, "cpu")
    shape, (_, _, q, kv) = torch.empty(1, 1, 8, 8), grid("cpu", 1, 1, 8, 8)
    blocks = maskl.compile(text).block_mask(shape, shape, params=params, block_size=1).blocks
    assert torch.equal(torch.from_numpy(blocks)[0, 0] != 0, q.clamp(min=3) >= kv)


def test_a_search_of_a_row_has_one_text_for_every_length():
    def texts(count):
        top, starts = torch.zeros(8, count, dtype=torch.int32), torch.arange(count)
        chosen = maskl.trace(lambda b, h, q, kv: (top[q] == (kv // 8).unsqueeze(-1)).any(-1))
        return chosen.text, maskl.trace(lambda b, h, q, kv: torch.searchsorted(starts, q, right=True) > kv).text

    assert texts(3) == texts(5000) == ("((kv // 8) in m0[q])", "((segment(m0, q) + 1) > kv)")


def test_any_number_of_captured_numbers_gives_one_text():
    def spans(shift):
        bounds = [(shift + 3 * n, shift / 2 + n) for n in range(100)]
        return or_masks(*[lambda b, h, q, kv, x=x, y=y: (q * kv == x) & (q > y) for x, y in bounds])

    assert maskl.trace(spans(2), "cpu").text == maskl.trace(spans(3), "cpu").text
    assert assert_mask_is_torchs(spans(3)).any()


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
        (lambda b, h, q, kv: torch.special.i0(q / 2) > 0, "i0"),
        (lambda b, h, q, kv: q.item() > 0, "item"),
        (lambda b, h, q, kv: q >= kv and kv > 0, "Python condition"),
        (lambda b, h, q, kv: [1, 2][b] > q, "Python number"),
        (lambda b, h, q, kv: math.sqrt(q) > 1, "Python number"),
        (lambda b, h, q, kv: DOC[b] == q, "whole tensor"),
        (lambda b, h, q, kv: DOC[b].sort().values[q] > 0, "sort"),
        (lambda b, h, q, kv: REAL[q / 2] > 0, "index of dtype torch.float32"),
        (lambda b, h, q, kv: FLAG[q] - FLAG[kv], "sub"),
        (lambda b, h, q, kv: q.to(torch.complex64) == kv, "complex64"),
        (lambda b, h, q, kv: q.view(torch.float64) > kv, "view"),
        (lambda b, h, q, kv: q**kv > 0, "pow"),
        (lambda b, h, q, kv: q.data_ptr() > kv, "data_ptr"),
        (lambda b, h, q, kv: ONE.add_(q) > kv, "captured tensor"),
        (lambda b, h, q, kv: DOC[b].clone()[:2].add_(q).sum() > kv, "part of a row"),
        (lambda b, h, q, kv: (torch.arange(9999) > q).sum() > kv, "9999 elements"),
        (lambda s, b, h, q, kv: s + torch.rand(()), "random"),
        (lambda s, b, h, q, kv: s + torch.randn_like(REAL)[q], "random"),
        (lambda s, b, h, q, kv: F.dropout(s), "random"),
        (lambda s, b, h, q, kv: torch.ops.trace_tests.exp(s), "trace_tests::exp"),
        (lambda s, b, h, q, kv: Clipped.apply(s), "Clipped.*not linear"),
        (lambda s, b, h, q, kv: Reversed.apply(PLACES[q]).sum(), "Reversed.*row"),
        (lambda s, b, h, q, kv: s.register_hook(print) and s, "register_hook"),
    ],
)
def test_what_cannot_be_traced_is_named(function, named):
    with raises("unsupported", named):
        maskl.trace(function)
