"""Bad input that only a tensor's contents show. The CPU raises at once, and a GPU gives NaN and says why later."""

import maskl
import numpy as np
import pytest
import torch
from maskl.flash import flash_attn_varlen_func
from support import assert_attention, causal, ints, on_gpu, qkv, randn


def too_long(attend, device):
    return attend(*qkv(device, 8), kv_lens=ints(device, [8, 9]), q_offset=0)


@pytest.mark.parametrize("trains", [False, True])
def test_an_attention_raises_its_own_fault_once(device, trains):
    attention, bystander, inputs = maskl.compile("causal"), maskl.compile("causal"), qkv(device, 8)
    with pytest.raises(maskl.Error, match="kv_lens"):
        too_long(lambda q, *rest, **options: attention(q.requires_grad_(trains), *rest, **options), device)
        bystander.check()
        maskl.check()
        assert_attention(bystander(*inputs), *inputs, causal)
        attention.check()
    attention.check()
    assert_attention(attention(*inputs), *inputs, causal)


@on_gpu
def test_the_next_call_on_an_attention_raises_and_one_without_a_handle_warns(device):
    attention, inputs = maskl.compile("causal"), qkv(device, 8)
    out = too_long(attention, device)
    assert out[1].isnan().all() and not out[0].isnan().any()
    with pytest.raises(maskl.Error, match="kv_lens"):
        attention(*inputs)

    assert too_long(maskl.attention, device)[1].isnan().all()
    with pytest.warns(RuntimeWarning, match="kv_lens"):
        assert_attention(maskl.attention(*inputs, "causal"), *inputs, causal)
    with pytest.raises(maskl.Error, match="kv_lens"):
        maskl.check()
    maskl.check()


def test_a_plan_notices_a_change_in_inference_mode(device):
    with torch.inference_mode():
        attention, inputs, params = maskl.compile("kv < n[b]"), qkv(device), {"n": ints(device, [30, 30])}
        plan = attention.plan(*inputs, params=params)
        params["n"] += 100
        with pytest.raises(maskl.Error, match="plan"):
            attention(*inputs, params=params, plan=plan)
            plan.check()
        plan.update()
        assert_attention(attention(*inputs, params=params, plan=plan), *inputs, lambda b, h, q, kv: kv < 130)


def test_a_missing_offset_is_refused_each_time(device):
    q, k, v = qkv(device, 1, 100)
    for _ in range(3):
        assert_attention(maskl.attention(q, k, v, "causal", q_offset=0), q, k, v, causal)
        assert_attention(maskl.attention(q, k, v, "kv < 50"), q, k, v, lambda b, h, q, kv: kv < 50)
        with pytest.raises(maskl.Error, match="q_offset"):
            maskl.attention(q, k, v, "causal")


@pytest.mark.parametrize("form", ["eager", "numpy", "compiled", "flash", "out"])
def test_new_results_show_no_old_memory(device, form, monkeypatch):
    if form == "numpy" and device == "cuda":
        pytest.skip("NumPy has no GPU")
    inputs, starts = randn(device, 3, 50, 2, 64), ints(device, [4, 20, 40])
    layout = {"cu_seqlens_q": starts, "cu_seqlens_kv": starts, "return_lse": True}
    monkeypatch.setattr(np, "empty_like", lambda *given, **more: np.full_like(*given, 7, **more))
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    torch.use_deterministic_algorithms(True)  # fills new tensors with NaN
    try:
        if form == "flash":
            out, lse, _ = flash_attn_varlen_func(*inputs, starts, starts, 20, 20, return_attn_probs=True)
            lse = lse.T
        elif form == "compiled":
            out, lse = torch.compile(maskl.attention, backend="eager", fullgraph=True)(*inputs, **layout)
        elif form == "numpy":
            out, lse = map(torch.from_numpy, maskl.attention(*inputs.numpy(), **layout))
        else:
            out, lse = maskl.attention(*inputs, **layout, out=torch.zeros_like(inputs[0]) if form == "out" else None)
    finally:
        torch.use_deterministic_algorithms(False)
    for rows in (slice(4), slice(40, None)):
        assert not out[rows].any() and lse[rows].isneginf().all()
    assert lse[4:40].isfinite().all()
