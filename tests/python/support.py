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


def reference(q, k, v, mask_mod=None, score_mod=None, *, q_offset=0, scale=None, sinks=None):
    """The output and the log-sum-exp."""
    k, v = (each.detach().double().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q.detach().double() @ k.mT * (scale or q.shape[-1] ** -0.5)
    b, h, rows, columns = grid(q.device, *scores.shape)
    if score_mod:
        scores = score_mod(scores, b, h, rows + q_offset, columns)
    if mask_mod:
        scores = scores.masked_fill(~mask_mod(b, h, rows + q_offset, columns), -math.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = lse.logaddexp(sinks.double()[:, None])
    return (scores - lse[..., None]).exp().nan_to_num(0) @ v, lse


def assert_output(got, expected):
    assert got.shape == expected.shape
    assert (got.double() - expected).norm() <= BOUNDS[got.dtype] * expected.norm()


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
