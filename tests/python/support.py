"""Random inputs, and attention in float64 to judge results by."""

import math
from contextlib import contextmanager

import maskl
import pytest
import torch

on_gpu = pytest.mark.parametrize("device", ["cuda"], indirect=True)

BOUNDS = {torch.float32: 1e-5, torch.bfloat16: 4e-3, torch.float16: 6e-4}


def randn(device, *shape, dtype=None):
    return torch.randn(*shape, device=device, dtype=dtype or (torch.bfloat16 if device == "cuda" else torch.float32))


def ints(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def qkv(device, q_len=200, kv_len=None, batch=2, heads=4, kv_heads=2, dtype=None):
    """[batch, heads, length, 64], laid out as [batch, length, heads, 64]."""
    sizes = ((q_len, heads), (kv_len or q_len, kv_heads), (kv_len or q_len, kv_heads))
    return [randn(device, batch, length, count, 64, dtype=dtype).transpose(1, 2) for length, count in sizes]


def causal(b, h, q, kv):
    return q >= kv


def grid(device, batch, heads, q_len, kv_len):
    b, h, q, kv = (torch.arange(size, device=device) for size in (batch, heads, q_len, kv_len))
    return b[:, None, None, None], h[:, None, None], q[:, None], kv


def reference(q, k, v, mask_mod=None, score_mod=None, *, q_offset=0, scale=None, sinks=None, factors=1):
    """The output and the log-sum-exp, with gradients. `factors` multiply the weights, as dropout does."""
    k, v = (each.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q.double() @ k.mT * (scale or q.shape[-1] ** -0.5)
    b, h, rows, columns = grid(q.device, *scores.shape)
    if score_mod:
        scores = score_mod(scores, b, h, rows + q_offset, columns)
    if mask_mod:
        scores = scores.masked_fill(~mask_mod(b, h, rows + q_offset, columns), -math.inf)
    empty = scores.isneginf().all(-1)
    lse = scores.masked_fill(empty[..., None], 0).logsumexp(-1).masked_fill(empty, -math.inf)
    if sinks is not None:
        lse = lse.logaddexp(sinks.double()[:, None])
    return ((scores - lse.masked_fill(empty, 0)[..., None]).exp() * factors) @ v, lse


def dropout_factors(device, shape, dropout, seed=None):
    """What dropout multiplies each pair's weight by. Without a seed, for the next call that draws one."""
    batch, heads, q_len, kv_len = shape
    q, v = randn(device, batch, heads, q_len, 64) * 0, torch.eye(64, device=device).expand(batch, heads, 64, 64)
    v, parts = v.to(q.dtype).contiguous(), []
    for first in range(0, kv_len, 64):
        with torch.random.fork_rng([device] if device == "cuda" else []):
            parts.append(maskl.attention(q, v, v, q_offset=0, kv_offset=first, dropout=dropout, seed=seed))
    return (torch.cat(parts, -1)[..., :kv_len] != 0).double() / (1 - dropout)


def turned(x, angles, interleaved):
    """Rotary embedding of [..., heads, dim] by [..., pairs], as a product of complex numbers."""
    pairs = torch.arange(angles.shape[-1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    product = torch.complex(x[..., real].double(), x[..., imaginary].double()) * (1j * angles[..., None, :]).exp()
    x = x.clone()
    x[..., real], x[..., imaginary] = product.real.to(x.dtype), product.imag.to(x.dtype)
    return x


def learned(*tensors):
    return [each.detach().requires_grad_() for each in tensors]


def gradients(results, inputs, arriving):
    return torch.autograd.grad(results, inputs, arriving, retain_graph=True)


def assert_gradients(results, inputs, exact, arriving=None):
    """Judges a result, or an output and its log-sum-exp, and their gradients, by `exact` on the inputs in float64."""
    results = results if isinstance(results, tuple) else (results,)
    arriving = [torch.randn_like(each) for each in results] if arriving is None else [arriving]
    doubles = learned(*[each.double() for each in inputs])
    expected = exact(*doubles)
    expected = expected[: len(results)] if isinstance(expected, tuple) else (expected,)
    bound = max(BOUNDS[each.dtype] for each in (results[0], inputs[0]))
    assert (results[0] - expected[0]).norm() <= bound * expected[0].norm()
    wanted = gradients(expected, doubles, [each.double() for each in arriving])
    for index, (got, gradient) in enumerate(zip(gradients(results, inputs, arriving), wanted, strict=True)):
        assert (got - gradient).norm() <= 2 * bound * gradient.norm(), f"input {index}"


def assert_output(got, expected):
    assert got.shape == expected.shape
    assert (got.double() - expected).norm() <= BOUNDS[got.dtype] * expected.norm()


def assert_e4m3_output(got, expected):
    """Of queries in e4m3, which only a GPU multiplies in that type."""
    assert got.dtype == torch.bfloat16
    assert (got.double() - expected).norm() <= (4e-2 if got.is_cuda else BOUNDS[got.dtype]) * expected.norm()


def assert_attention(got, *args, **keywords):
    """Judges an output, or an output and its log-sum-exp, by `reference` on the other arguments."""
    out, lse = reference(*args, **keywords)
    assert_output(got[0] if isinstance(got, tuple) else got, out)
    if isinstance(got, tuple):
        assert got[1].dtype == torch.float32
        torch.testing.assert_close(got[1].double(), lse, atol=5e-3 if lse.is_cuda else 1e-5, rtol=1e-5)


@contextmanager
def no_new_kernels():
    before = maskl.experimental.counters()
    yield
    assert maskl.experimental.counters() == before


@contextmanager
def raises(code, match):
    with pytest.raises(maskl.Error, match=match) as caught:
        yield
    assert caught.value.code == code
