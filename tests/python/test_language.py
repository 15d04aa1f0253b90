"""The language through the whole stack: precision, reductions, broadcasting, and questions about a text."""

import math

import maskl
import pytest
import torch
import torch.nn.functional as F

LENGTH = 40
ROWS, COLUMNS = torch.arange(LENGTH)[:, None], torch.arange(LENGTH)


def normal(*shape, seed=0, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def kept(mask, params, device):
    q = torch.zeros(1, 1, LENGTH, 64, dtype=torch.float16, device=device)
    params = {name: value.to(device) if torch.is_tensor(value) else value for name, value in params.items()}
    return torch.as_tensor(maskl.compile(mask).block_mask(q, q, params=params, block_size=1).blocks)[0, 0] > 0


def test_times_and_fills_compare_as_in_torch(device):
    seconds = 1.7e9 + 7 * COLUMNS.double()
    fill = torch.where(COLUMNS < 35, 0, -1e9).bfloat16()
    mask = "0 <= t[q] - t[kv] < 60 && stamp[kv] - start > 0 && fill[kv] > -1e9 || q // 1.6 == kv"
    params = {"t": seconds, "stamp": seconds.long(), "start": 1.7e9 + 20.5, "fill": fill}
    gap = seconds[ROWS] - seconds
    expected = (gap >= 0) & (gap < 60) & (seconds > params["start"]) & (fill > -1e9) | (ROWS.double() // 1.6 == COLUMNS)
    assert torch.equal(kept(mask, params, device), expected)


def test_another_row_length_gets_its_own_sum(device):
    for length in (3, 5, 3):
        rows = normal(LENGTH, length, seed=length).mul(4).long()
        assert torch.equal(kept("dot(t[q], t[kv]) > 0", {"t": rows}, device), rows @ rows.T > 0)


def test_a_reduction_is_prepared_for_one_row_length():
    attention, qkv = maskl.compile("sum(t[q]) >= kv + 17"), normal(3, 1, 1, LENGTH, 16)
    attention.prepare(*qkv, params={"t": torch.ones(LENGTH, 3)})
    assert attention.is_prepared(*qkv, params={"t": torch.ones(2 * LENGTH, 3)})
    assert not attention.is_prepared(*qkv, params={"t": torch.ones(LENGTH, 4)})


@pytest.mark.parametrize(
    ("text", "function", "tables"),
    [
        (
            "score + dot(x[q], y[kv]) + max(with_gradient(floor(x[q]), x[q]) * y[kv, 0])",
            lambda s, x, y: s + x @ y.T + ((x.floor().detach() + (x - x.detach()))[:, None] * y[:, :1]).amax(-1),
            [normal(LENGTH, 3, seed=1), normal(LENGTH, 3, seed=2)],
        ),
        (
            "gelu(score) * detach(silu(score)) + atan(x[b, h, q, kv]) + softplus(y[b, h]) * expm1(tan(tanh(score))/4)",
            lambda s, x, y: (
                F.gelu(s) * F.silu(s).detach()
                + x.atan()
                + F.softplus(y)[..., None, None] * (s.tanh().tan() / 4).expm1()
            ),
            [normal(1, 2, LENGTH, LENGTH, seed=1), normal(2, 1, seed=2)],
        ),
        (
            "score - y * abs(x[q] - x[kv]) % 3",
            lambda s, x, y: s - y * (x[:, None] - x).abs() % 3,
            [1.7e9 + normal(LENGTH, seed=1, dtype=torch.float64).cumsum(0), torch.tensor(0.7, dtype=torch.float64)],
        ),
    ],
    ids=["reductions", "functions and broadcasting", "doubles"],
)
def test_scores_and_their_gradients(text, function, tables, device):
    dtype, tolerance = (torch.float32, 2e-5) if torch.device(device).type == "cpu" else (torch.float16, 4e-3)
    given = [*normal(3, 2, 2, LENGTH, 64).to(dtype), *tables]
    mine = [each.detach().to(device).requires_grad_() for each in given]
    exact = [each.detach().double().requires_grad_() for each in given]
    got = maskl.attention(*mine[:3], score=text, params={"x": mine[3], "y": mine[4]})
    expected = function(exact[0] @ exact[1].mT / math.sqrt(64), *exact[3:]).softmax(-1) @ exact[2]
    weights = normal(*got.shape, seed=9).to(dtype)
    gradients = (
        torch.autograd.grad(got, mine, weights.to(device)),
        torch.autograd.grad(expected, exact, weights.double()),
    )
    for ours, theirs in zip([got, *gradients[0]], [expected, *gradients[1]], strict=True):
        assert (ours.cpu() - theirs).norm() < tolerance * theirs.norm()


def test_an_engine_can_ask_about_a_mask():
    attention = maskl.compile("causal && (kv < sinks || q - kv < w)", constants={"sinks": 4})
    assert attention.properties({"w": 100}) == maskl.MaskProperties(False, False, False, 100, 4)
    assert attention.properties().window is None
    assert attention.properties({"w": torch.tensor(100)}).window is None
    assert maskl.compile("causal").properties({"causal": True}).looks_ahead
    learned = maskl.compile("kv < kv_len - 1", "score + t[b]")
    assert learned.properties({"t": torch.ones(2, requires_grad=True)}) == (True, True, True, None, 0)


def test_substitution_reaches_the_prelude_and_captures_no_name():
    substitute = maskl.experimental.substitute
    text = substitute(
        "let first = 2; prefix(first) && q_idx % 3 != h  # q", {"q": "q + first", "h": "1", "b": "slot[b]"}
    )
    expected = ((COLUMNS < 2) | (ROWS + 5 >= COLUMNS)) & ((ROWS + 5) % 3 != 1)
    assert torch.equal(kept(text, {"first": 5}, "cpu"), expected)
    assert substitute("causal  # h", {"h": "h + 1"}) == "causal  # h"
    assert substitute("causal", {"q": "0"}, bound=["causal"]) == "causal"
    with pytest.raises(maskl.Error, match="built-in variable"):
        substitute("q < w", {"w": "1"})
