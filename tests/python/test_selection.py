"""Top-k selection and MLA, as their callers bring them."""

from types import SimpleNamespace

import maskl
import pytest
import torch
from support import assert_attention, assert_gradients, causal, learned, raises, randn, reference


@pytest.mark.parametrize(("keyword", "size"), [("indices", 1), ("block_indices", 2)])
def test_the_lists_of_a_transformers_model_cost_what_they_hold(device, keyword, size):
    """As tiles, this would search 2^36 pairs."""
    from maskl.hf._attend import attend

    length = 1 << 18
    q, k, v = (randn(device, 1, 1, length, 8) for _ in range(3))
    top = (torch.rand(1, length, 1, device=device) * (torch.arange(length, device=device)[:, None] // size)).int()
    module = SimpleNamespace(is_causal=True, config=SimpleNamespace(index_block_size=size))
    out, _ = attend(module, q, k, v, None, **{keyword: top})
    for row in (5, 70_001, length - 1):
        keys = slice(int(top[0, row]) * size, (int(top[0, row]) + 1) * size)
        assert_attention(out[:, row, :, None], q[:, :, row, None], k[:, :, keys], v[:, :, keys])


def test_both_parts_of_a_query_count_and_get_gradients(device):
    front, tail, k = learned(randn(device, 1, 16, 9, 512), randn(device, 1, 16, 9, 64), randn(device, 1, 1, 9, 576))

    def exact(front, tail, k):
        return reference(torch.cat([front, tail], -1), k, k[..., :512], causal)

    assert_gradients(maskl.attention(front, k, k[..., :512], "causal", q_tail=tail), [front, tail, k], exact)
    with torch.no_grad():
        out = maskl.attention(front, k, k[..., :512], "causal", q_tail=tail)
        assert_attention(out, torch.cat([front, tail], -1), k, k[..., :512], causal)
    with raises("argument", "q_tail must be"):
        maskl.attention(front, k, k[..., :512], "causal", q_tail=tail[:, :1])


def test_rows_of_656_bytes_are_values_scales_and_a_tail(device):
    values = randn(device, 2, 1, 80, 512).to(torch.float8_e4m3fn)
    scales = torch.rand(2, 1, 80, 4, device=device) + 0.5
    tail, q = randn(device, 2, 1, 80, 64).bfloat16(), randn(device, 2, 16, 2, 576).bfloat16()
    rows = torch.cat([part.view(torch.uint8) for part in (values, scales, tail)], -1)
    exact = torch.cat([(values.float() * scales.repeat_interleave(128, -1)).bfloat16(), tail], -1)
    out = maskl.attention(q, rows, rows[..., :512], "causal", q_offset="end")
    assert_attention(out, q, exact, exact[..., :512], causal, q_offset=78)
