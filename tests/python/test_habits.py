"""What torch programs do to any operator: transforms, special tensors, copying, counting and profiling."""

import copy
import os
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import maskl
import pytest
import torch
from support import assert_attention, assert_gradients, causal, ints, learned, qkv, raises, randn, reference
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

CAUSAL = maskl.compile("causal")
GAINED = maskl.compile("causal", "score * gain[h]")
DUPLICATES = [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))]


def gained(q, k, v, gain):
    return reference(q, k, v, causal, lambda s, b, h, q, kv: s * gain[h])


@pytest.mark.parametrize(("mask", "keep"), [("causal", causal), ("q + b >= kv", lambda b, h, q, kv: q + b >= kv)])
def test_vmap_is_a_loop_over_any_axis(device, mask, keep):
    inputs = learned(randn(device, 2, 3, 4, 40, 64), *qkv(device, 40)[1:])
    out = torch.vmap(partial(maskl.attention, mask=mask), (1, None, None))(*inputs)
    assert_gradients(out, inputs, lambda q, k, v: torch.stack([reference(x, k, v, keep)[0] for x in q.unbind(1)]))


def test_each_sample_gets_its_own_gradients(device):
    q, (_, k, v), gain = randn(device, 3, 2, 4, 40, 64), qkv(device, 40), torch.rand(4, device=device)

    def loss(q, gain):
        return GAINED(q, k, v, params={"gain": gain}, deterministic=True).float().square().sum()

    found = torch.vmap(torch.func.grad(loss, (0, 1)), (0, None))(q, gain)
    for sample in range(3):
        leaves = learned(q[sample], gain)
        torch.testing.assert_close([each[sample] for each in found], list(torch.autograd.grad(loss(*leaves), leaves)))
    with raises("unsupported", "second derivatives"):
        torch.func.grad(lambda q: torch.func.grad(loss)(q, gain).sum())(q[0])
    with pytest.raises(NotImplementedError, match="forward mode"):
        torch.func.jvp(loss, (q[0], gain), (q[0], gain))


def test_a_jacobian_maps_over_backward_alone():
    q, k, v = qkv("cpu", 2, batch=1, heads=1, kv_heads=1)
    exact = torch.func.jacrev(lambda q: reference(q, k, v, causal)[0])(q)
    torch.testing.assert_close(torch.func.jacrev(CAUSAL)(q, k, v), exact.float())
    assert_attention(torch.func.functionalize(CAUSAL)(q, k, v), q, k, v, causal)


def test_jagged_tensors_train_and_keep_their_structure(device):
    inputs, offsets = learned(*randn(device, 3, 50, 4, 64)), torch.tensor([0, 9, 9, 50], device=device)
    q, k, v = [torch.nested.nested_tensor_from_jagged(each, offsets).transpose(1, 2) for each in inputs]
    out, lse = CAUSAL(q, k, v, return_lse=True)
    assert out.shape == q.shape and lse.shape == q.shape[:3]

    def exact(*packed):
        rows = [each.transpose(0, 1)[None] for each in packed]
        return reference(*rows, lambda b, h, q, kv: (q >= kv) & ((q < 9) == (kv < 9)))[0][0].transpose(0, 1)

    assert_gradients(out.transpose(1, 2).values(), inputs, exact)
    with raises("argument", "ragged length"):
        CAUSAL(q.transpose(1, 2), k, v)


@pytest.mark.parametrize("name", ["q", "k", "v", "gain", "kv_lens", "out", "d_out"])
def test_a_subclass_without_storage_may_be_any_argument(device, name):
    q, k, v, gain = inputs = learned(*qkv(device, 40), torch.rand(4, device=device))
    given = {"q": q, "k": k, "v": v, "gain": gain, "kv_lens": ints(device, [40, 40]), "out": torch.empty_like(q)}
    given["d_out"] = torch.randn_like(q)
    plain = given[name].detach()
    given[name] = AsyncCollectiveTensor(torch.stack([plain, plain]))[1]
    d_out, params = given.pop("d_out"), {"gain": given.pop("gain")}
    out = GAINED(**given, params=params, q_offset=0)
    assert_attention(out, q, k, v, causal, lambda s, b, h, q, kv: s * gain[h])
    if name == "d_out":
        assert_gradients(out, inputs, gained, d_out)


def test_a_subclass_sees_the_operator():
    q, k, v = qkv("cpu", 8)
    out = CAUSAL(q, k, TwoTensor(v, 2 * v))
    assert_attention(out.a, q, k, v, causal)
    assert_attention(out.b, q, k, 2 * v, causal)


@pytest.mark.parametrize("duplicate", DUPLICATES, ids=["deepcopy", "pickle"])
def test_the_copy_of_a_plan_is_a_plan_of_its_own(device, duplicate):
    inputs, layer = learned(*qkv(device)), torch.nn.Module()
    layer.attention, layer.params = maskl.compile("kv < n"), {"n": torch.tensor(30, device=device)}
    layer.plan = layer.attention.plan(*inputs, params=layer.params)
    twin = duplicate(layer)
    for n in (50, 170):
        twin.params["n"].fill_(n)
        twin.plan.update()
        out = twin.attention(*inputs, params=twin.params, plan=twin.plan)
        assert_gradients(out, inputs, partial(reference, mask_mod=lambda b, h, q, kv, n=n: kv < n))
    assert twin.plan.block_mask().blocks[0, 0, 0].tolist() == [2, 1]
    assert layer.plan.block_mask().blocks[0, 0, 0].tolist() == [1, 0]


@pytest.mark.parametrize("through", [*DUPLICATES, partial(torch.compile, backend="eager", fullgraph=True)])
def test_a_bundle_that_may_not_compile_stays_so(through):
    attention = maskl.load_bundle(Path(__file__).parents[1] / "bundle/version-1.maskl", allow_compiling=False)
    with pytest.raises(maskl.Error, match="compil"):
        through(attention)(*torch.ones(3, 1, 1, 8, 128).bfloat16(), params={"doc": ints("cpu", [0] * 8), "gain": 1.0})


def test_flops_are_counted_as_for_torchs_attention():
    inputs, packed, starts = learned(*qkv("cpu", 8, 20)), randn("cpu", 3, 8, 4, 64), ints("cpu", [0, 3, 8])
    with FlopCounterMode(display=False) as counter:
        CAUSAL(*inputs, q_offset="end").sum().backward()
    assert counter.get_total_flops() == 7 * 2 * (2 * 4 * 8 * 20) * 64
    out = torch.empty_like(packed[0])
    with FlopCounterMode(display=False) as counter:
        CAUSAL(*packed, cu_seqlens_q=starts, cu_seqlens_kv=starts, out=out)
    assert counter.get_total_flops() == 2 * 2 * 4 * (3 * 3 + 5 * 5) * 64
    assert out._version > 0


def test_the_profiler_sees_each_pass():
    inputs = learned(*qkv("cpu", 8))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        CAUSAL(*inputs, plan=CAUSAL.plan(*inputs)).sum().backward()
    assert {"maskl.plan", "maskl.forward", "maskl.backward"} <= {event.key for event in profile.key_averages()}


def test_a_process_keeps_torchs_thread_count_and_counts_its_first_call():
    code = """
import os, maskl, torch
from torch.utils.flop_counter import FlopCounterMode
torch.set_num_threads(1)
x, before = torch.ones(1, 4, 512, 16, requires_grad=True), len(os.listdir("/proc/self/task"))
with torch.no_grad():
    maskl.attention(x, x, x, "causal")
    maskl.compile("causal").plan(x, x, x).update()
assert len(os.listdir("/proc/self/task")) == before
with FlopCounterMode(display=False) as counter:
    maskl.attention(x, x, x, "causal")
assert counter.get_total_flops()
"""
    subprocess.run([sys.executable, "-c", code], check=True, env={**os.environ, "OMP_NUM_THREADS": "2"})
