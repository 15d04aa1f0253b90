"""Packed batches, paged caches, workspaces, streams and CUDA graphs."""

import math
from itertools import pairwise

import maskl
import pytest
import torch
from support import (
    assert_attention,
    assert_e4m3_output,
    assert_output,
    causal,
    ints,
    no_new_kernels,
    on_gpu,
    qkv,
    raises,
    randn,
    reference,
)


def as_batch(packed):
    return packed.transpose(0, 1)[None]


def test_a_packed_batch_matches_its_sequences(device):
    q_ends, kv_ends = [0, 130, 130, 131, 170], [0, 130, 140, 300, 390]
    q, k, v = randn(device, 170, 4, 64), randn(device, 390, 2, 64), randn(device, 390, 2, 64)
    layout = {"cu_seqlens_q": ints(device, q_ends), "cu_seqlens_kv": ints(device, kv_ends)}
    out, lse = maskl.attention(q, k, v, "causal", q_offset="end", max_kv_len=160, return_lse=True, **layout)
    for rows, keys in zip(pairwise(q_ends), pairwise(kv_ends), strict=True):
        offset = keys[1] - keys[0] - rows[1] + rows[0]
        rows, keys = slice(*rows), slice(*keys)
        got = as_batch(out[rows]), as_batch(lse[rows])
        assert_attention(got, as_batch(q[rows]), as_batch(k[keys]), as_batch(v[keys]), causal, q_offset=offset)


def test_rows_past_the_used_lengths_are_zero_in_a_new_output_and_kept_in_a_given_one(device):
    q, k, v = qkv(device)
    k[1, :, 90:] = v[1, :, 90:] = math.nan
    lengths = {"q_lens": ints(device, [200, 50]), "kv_lens": ints(device, [200, 90]), "q_offset": 0}
    out, lse = maskl.attention(q, k, v, "causal", return_lse=True, **lengths)
    assert_attention(out[1:, :, :50], q[1:, :, :50], k[1:, :, :90], v[1:, :, :90], causal)
    assert (out[1, :, 50:] == 0).all() and (lse[1, :, 50:] == -math.inf).all()
    assert (maskl.attention(q, k, v, "causal", out=torch.ones_like(q), **lengths)[1, :, 50:] == 1).all()


class PagedCache:
    def __init__(self, device):
        self.q = randn(device, 2, 4, 1, 64)
        self.k, self.v = randn(device, 2, 40, 16, 2, 64).transpose(2, 3)
        self.table = torch.randperm(40, device=device).int().view(2, 20)
        self.lengths = ints(device, [37, 300])
        self.options = {"page_table": self.table, "kv_lens": self.lengths, "q_offset": "end"}

    def expected(self, k, v, window=math.inf):
        k, v = (pages[self.table].transpose(1, 2).flatten(2, 3) for pages in (k, v))
        last = self.lengths[:, None, None, None] - 1
        return reference(self.q, k, v, lambda b, h, q, kv: (q >= kv) & (q - kv < window), q_offset=last)[0]


def test_a_paged_cache_matches_its_gathered_pages(device):
    cache = PagedCache(device)
    assert_output(
        maskl.attention(cache.q, cache.k, cache.v, "causal", **cache.options), cache.expected(cache.k, cache.v)
    )


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_pages_are_scaled(device, dtype):
    cache = PagedCache(device)
    k, v = cache.k.to(dtype), cache.v.to(dtype)
    v_scale = torch.tensor([0.5, 3.0], device=device)
    out = maskl.attention(cache.q, k, v, "causal", k_scale=0.75, v_scale=v_scale, **cache.options)
    assert_output(out, cache.expected(k.float() * 0.75, v.float() * v_scale[:, None, None]))


def test_e4m3_queries_are_scaled_by_sequence_and_give_bfloat16(device):
    q, k, v = (each.to(torch.float8_e4m3fn) for each in qkv(device, 70))
    scales = {name: torch.rand(2, 1, device=device) + 0.5 for name in ("q_scale", "k_scale", "v_scale")}
    scaled = [each.double() * scale[..., None, None] for each, scale in zip((q, k, v), scales.values(), strict=True)]
    assert_e4m3_output(maskl.attention(q, k, v, "causal", **scales), reference(*scaled, causal)[0])
    with raises("argument", r"'q_scale' must broadcast to \[batch, kv_heads\] = \[2, 2\]; got \[4\]"):
        maskl.attention(q, k, v, q_scale=torch.ones(4, device=device))
    with raises("argument", "'q' holds e4m3, so 'k' must too"):
        maskl.attention(q, k.bfloat16(), v.bfloat16())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sinks_join_the_softmax(device, dtype):
    q, k, v = qkv(device)
    sinks = torch.randn(4, device=device, dtype=dtype)
    assert_attention(maskl.attention(q, k, v, "causal", sinks=sinks, return_lse=True), q, k, v, causal, sinks=sinks)


def test_the_caller_can_own_all_memory(device):
    q, k, v = qkv(device)
    attention = maskl.compile("causal")
    home, scratch = (
        torch.empty(size(q, k, v) + 1, dtype=torch.uint8, device=device)[1:]
        for size in (attention.plan_bytes, attention.workspace_bytes)
    )
    plan = attention.plan(q, k, v, workspace=home)
    assert_attention(attention(q, k, v, plan=plan, workspace=scratch), q, k, v, causal)
    with raises("argument", "workspace"):
        attention.plan(q, k, v, workspace=home[:1])


@on_gpu
def test_a_captured_step_follows_new_lengths_and_parameters(device):
    cache, w = PagedCache(device), torch.tensor(100, device=device)
    attention = maskl.compile("window(w)")
    arguments = {"params": {"w": w}, **cache.options}
    plan = attention.plan(cache.q, cache.k, cache.v, **arguments)
    attention(cache.q, cache.k, cache.v, plan=plan, **arguments)
    graph = torch.cuda.CUDAGraph()
    with no_new_kernels(), torch.cuda.graph(graph):
        plan.update()
        planned = attention(cache.q, cache.k, cache.v, plan=plan, **arguments)
        unplanned = attention(cache.q, cache.k, cache.v, **arguments)
    for lengths, window in [([38, 301], 100), ([320, 5], 17)]:
        cache.lengths.copy_(ints(device, lengths))
        w.fill_(window)
        graph.replay()
        for out in (planned, unplanned, attention(cache.q, cache.k, cache.v, plan=plan, **arguments)):
            assert_output(out, cache.expected(cache.k, cache.v, window))


@on_gpu
def test_work_is_queued_on_the_current_stream(device):
    q, k, v = qkv(device)
    attention = maskl.compile("causal")
    plan = attention.plan(q, k, v)
    attention(q, k, v, plan=plan)
    late = torch.zeros_like(v)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        out = attention(q, k, late.copy_(v), plan=plan)
    del plan
    torch.cuda.synchronize()
    assert_attention(out, q, k, v, causal)


@on_gpu
def test_a_plan_lives_in_torchs_memory_and_calls_leave_none_behind(device):
    q, k, v = qkv(device)
    attention = maskl.compile("causal")
    before = torch.cuda.memory_stats()["allocation.all.allocated"], torch.cuda.memory_stats()["allocation.all.freed"]
    attention(q, k, v, plan=attention.plan(q, k, v))
    after = torch.cuda.memory_stats()
    assert 2 <= after["allocation.all.allocated"] - before[0] <= after["allocation.all.freed"] - before[1]


def test_one_plan_serves_every_batch_within_its_capacity(device):
    cache, attention = PagedCache(device), maskl.compile("window(width[b])")
    sizes = {"heads": 4, "kv_heads": 2, "head_dim": 64, "batch": 5, "max_q_len": 1, "max_kv_len": 999, "page_size": 16}
    shapes = {"width": torch.empty(5, dtype=torch.int32, device="meta")}
    capacity = maskl.Capacity(dtype=cache.q.dtype, device=device, params=shapes, **sizes)
    home, scratch = (
        torch.empty(size(capacity), dtype=torch.uint8, device=device)
        for size in (attention.plan_bytes_for, attention.workspace_bytes_for)
    )
    plan, params = attention.plan_for(capacity, workspace=home), {"width": ints(device, [100] * 5)}
    expected = cache.expected(cache.k, cache.v, 100)
    for batch in (2, 1):
        step = {
            "params": params,
            "page_table": cache.table[:batch],
            "kv_lens": cache.lengths[:batch],
            "q_offset": "end",
        }
        plan.update(**step)
        assert_output(
            attention(cache.q[:batch], cache.k, cache.v, plan=plan, workspace=scratch, **step), expected[:batch]
        )
    plan.check()
    with raises("argument", "made with 'width' as"):
        plan.update(params={"width": params["width"][:1]})
