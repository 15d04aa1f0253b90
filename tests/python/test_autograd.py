"""How backward fits into torch: plans, saved tensors, autocast, checkpointing and the generator."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import product

import maskl
import numpy as np
import pytest
import torch
from support import (
    assert_gradients,
    causal,
    dropout_factors,
    gradients,
    ints,
    learned,
    no_new_kernels,
    on_gpu,
    qkv,
    raises,
    randn,
    reference,
)
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

WINDOW = maskl.compile("window(w)")


def windowed(w, **keywords):
    return lambda q, k, v: reference(q, k, v, lambda b, h, q, kv: (q >= kv) & (q - kv < w), **keywords)


def test_a_loss_may_use_the_output_or_the_lse_alone_in_any_layout(device):
    inputs = learned(*qkv(device))
    out, lse = maskl.attention(*inputs, "causal", return_lse=True)
    exact = partial(reference, mask_mod=causal)
    assert_gradients(out, inputs, exact, out.new_ones(()).expand_as(out))
    assert_gradients(out, inputs, exact, randn(device, *out.shape[:3], 65)[..., 1:])
    assert_gradients(lse, inputs[:2], lambda q, k: exact(q, k, inputs[2])[1], lse.new_ones(()).expand_as(lse))


def test_only_what_requires_grad_gets_one_and_in_its_own_dtype(device):
    q, k, v = qkv(device)
    gain, near = learned(torch.rand(4, device=device).bfloat16(), torch.rand(200, device=device))
    params = {"gain": gain, "near": near, "shift": torch.rand(200, device=device)}
    maskl.attention(q, k, v, "near[kv] < 0.9", "score * gain[h] + shift[kv]", params=params).sum().backward()
    assert gain.grad.dtype == torch.bfloat16 and gain.grad.all()
    assert not near.grad.any()
    assert q.grad is None and params["shift"].grad is None


def test_a_host_scalar_tensor_gets_its_gradient_on_the_host(device):
    inputs = learned(*qkv(device), torch.tensor(0.5))
    out = maskl.attention(*inputs[:3], score="score * t", params={"t": inputs[3]})
    assert_gradients(out, inputs, lambda q, k, v, t: reference(q, k, v, None, lambda s, *_: s * t), out.detach())


@pytest.mark.parametrize("planned_with_gradients", [True, False])
def test_any_plan_serves_a_training_step(device, planned_with_gradients):
    inputs, params = learned(*qkv(device)), {"w": torch.tensor(30, device=device)}
    with torch.set_grad_enabled(planned_with_gradients):
        plan = WINDOW.plan(*inputs, params=params)
    assert plan._serves_backward == planned_with_gradients
    for w in (30, 150):
        params["w"].fill_(w)
        plan.update()
        assert_gradients(WINDOW(*inputs, params=params, plan=plan), inputs, windowed(w))


def test_a_change_between_forward_and_backward_is_caught(device):
    inputs, w = learned(*qkv(device)), torch.tensor(30, device=device)
    plan = WINDOW.plan(*inputs, params={"w": 30})
    out = WINDOW(*inputs, params={"w": 30}, plan=plan)
    plan.update(params={"w": 31})
    with raises("argument", "updated between forward and backward"):
        out.sum().backward()

    out = WINDOW(*inputs, params={"w": w})
    w += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_the_result_of_a_call_with_out_has_gradients_until_the_buffer_is_reused(device):
    inputs = learned(*qkv(device))
    buffer = torch.empty_like(inputs[0])
    out = WINDOW(*inputs, params={"w": 30}, out=buffer)
    assert out.data_ptr() == buffer.data_ptr() and not buffer.requires_grad
    assert_gradients(out, inputs, windowed(30))
    WINDOW(*inputs, params={"w": 31}, out=buffer)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_what_has_no_gradient_says_so():
    q, k, v, scale = learned(*qkv("cpu", 16), torch.tensor(0.1))
    with raises("unsupported", "gradient for scale"):
        maskl.attention(q, k, v, scale=scale).sum().backward()

    paged = {"page_table": ints("cpu", [[0], [1]]), "kv_lens": ints("cpu", [16, 9])}
    attention = maskl.compile()
    out = attention(q, k, v, plan=attention.plan(q, k, v, **paged), **paged)
    with raises("unsupported", "paged keys and values are for inference"):
        out.sum().backward()

    with forward_ad.dual_level(), torch.no_grad(), pytest.raises(NotImplementedError, match="forward mode"):
        attention(forward_ad.make_dual(q, q), k, v)


@pytest.mark.parametrize("recorder", [nullcontext, partial(FlopCounterMode, display=False)], ids=["eager", "operator"])
@pytest.mark.parametrize("loss", [torch.sum, lambda out: out.square().sum()], ids=["linear", "square"])
def test_every_way_to_a_second_derivative_is_refused(recorder, loss):
    x, gain = learned(qkv("cpu", 8)[0], torch.ones(4))
    with recorder():
        out = x.square() + maskl.attention(x, x, x, score="score * gain[h]", params={"gain": gain})
        first = torch.autograd.grad(loss(out), (x, gain), create_graph=True)
        torch.testing.assert_close(first, torch.autograd.grad(loss(out), (x, gain), retain_graph=True))
        for gradient, leaf in product(first, (x, gain)):
            with raises("unsupported", "second derivatives"):
                torch.autograd.grad(gradient.square().sum(), leaf, retain_graph=True)


@pytest.mark.parametrize("trains", [False, True])
def test_a_buffer_with_a_history_is_refused(trains):
    inputs = [each.requires_grad_(trains) for each in qkv("cpu", 8)]
    with raises("argument", "out requires grad"):
        maskl.attention(*inputs, out=torch.ones_like(inputs[0], requires_grad=True) * 2)


@pytest.mark.parametrize("form", ["numpy", "data", "checkpoint", "checkpoint and data"])
def test_a_mask_that_changes_unseen_before_backward_never_gives_other_gradients(device, form):
    inputs, w = learned(*qkv(device)), torch.tensor(30, device="cpu" if form == "numpy" else device)
    if form == "checkpoint and data" and device == "cuda":
        pytest.skip("seeing this would wait for the GPU")
    attend = partial(WINDOW, params={"w": w.numpy() if form == "numpy" else w})
    out = checkpoint(attend, *inputs, use_reentrant=False) if "checkpoint" in form else attend(*inputs)
    (w.data if "data" in form else w).fill_(90)
    if form == "data" and device == "cuda":
        assert_gradients(out, inputs, windowed(30))
    else:
        with raises("argument", "w was changed between forward and backward"):
            out.sum().backward()


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_hides_no_update_of_a_plan(device, reentrant):
    inputs, params = learned(*qkv(device)), {"w": torch.tensor(30, device=device)}
    plan = WINDOW.plan(*inputs, params=params)
    step = partial(checkpoint, partial(WINDOW, params=params, plan=plan), *inputs, use_reentrant=reentrant)
    plan.update()
    step().sum().backward()
    out = step()
    params["w"].fill_(90)
    plan.update()
    with raises("argument", "updated between forward and backward"):
        out.sum().backward()
    with ThreadPoolExecutor() as other_thread:
        other_thread.submit(lambda: step().sum().backward()).result()


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_backward_pass_that_raises_hides_no_update_from_the_next(device, reentrant):
    inputs, params = learned(*qkv(device)), {"w": torch.tensor(30, device=device)}
    plan = WINDOW.plan(*inputs, params=params)
    step = partial(checkpoint, partial(WINDOW, params=params, plan=plan), use_reentrant=reentrant)
    too_early = step(*inputs).sum()
    plan.update()
    q = inputs[0].clone()
    q.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        step(q, *inputs[1:]).sum().backward()
    with raises("argument", "updated between forward and backward"):
        too_early.backward()


@pytest.mark.parametrize("depth", [1, 2])
def test_reentrant_checkpoints_may_be_differentiated_on_another_thread_as_on_a_gpu(depth):
    inputs, params = learned(*qkv("cpu")), {"w": torch.tensor(30)}
    plan = WINDOW.plan(*inputs, params=params)
    step = partial(WINDOW, params=params, plan=plan)
    for _ in range(depth):
        step = partial(checkpoint, step, use_reentrant=True)
    too_early = step(*inputs).sum()
    plan.update()
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(step(*inputs).sum().backward).result()
        assert inputs[2].grad.any()
        with raises("argument", "updated between forward and backward"):
            other_thread.submit(too_early.backward).result()


def test_prepare_covers_backward(device):
    attention = maskl.compile("kv <= q + 3", "score * gain")
    *inputs, gain = learned(*qkv(device), torch.ones((), device=device))
    attention.prepare(*inputs, params={"gain": gain}, dropout=0.1)
    with no_new_kernels():
        attention(*learned(*qkv(device, 77)), params={"gain": gain}, dropout=0.2).sum().backward()
    assert gain.grad != 0


def test_autocast_runs_in_its_dtype_and_gradients_return_in_the_inputs(device):
    q, k, v = qkv(device, dtype=torch.bfloat16)
    inputs = learned(q.float(), k.float(), v)
    with torch.autocast(device, torch.bfloat16):
        out = WINDOW(*inputs, params={"w": 30}, plan=WINDOW.plan(*inputs, params={"w": 30}))
    assert out.dtype == torch.bfloat16
    assert_gradients(out, inputs, windowed(30))


def test_dropout_drops_the_same_pairs_in_forward_and_backward(device):
    inputs = learned(*qkv(device))
    factors = dropout_factors(device, (2, 4, 200, 200), 0.25, seed=7)
    assert abs((factors == 0).double().mean() - 0.25) < 0.005
    assert_gradients(WINDOW(*inputs, params={"w": 90}, dropout=0.25, seed=7), inputs, windowed(90, factors=factors))


@pytest.mark.parametrize(
    ("reseed", "convert"), [(torch.manual_seed, torch.clone), (np.random.seed, torch.Tensor.numpy)]
)
def test_dropout_follows_the_generator_of_the_tensors_library(reseed, convert):
    inputs, outs = [convert(each) for each in qkv("cpu", 20)], []
    for _ in range(2):
        reseed(3)
        outs += [maskl.attention(*inputs, dropout=0.5) for _ in range(2)]
    assert np.array_equal(outs[0], outs[2]) and np.array_equal(outs[1], outs[3])
    assert not np.array_equal(outs[0], outs[1])


def saving_attention():
    return create_selective_checkpoint_contexts([torch.ops.maskl.forward.default])


@pytest.mark.parametrize(
    "how",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": saving_attention}],
    ids=["reentrant", "plain", "selective"],
)
def test_checkpointing_changes_no_gradient(device, how):
    def layer(q, k, v):
        params = {"w": torch.full((), 90, device=device)}
        plan = WINDOW.plan(q, k, v, params=params)
        return WINDOW(q * 2, k, v, params=params, plan=plan, dropout=0.25, deterministic=True)

    values, found = qkv(device), []
    for run in (layer, partial(checkpoint, layer, **how)):
        torch.manual_seed(1)
        inputs = learned(*values)
        run(*inputs).square().sum().backward()
        found.append([each.grad for each in inputs])
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_saved_tensors_may_be_moved_and_nothing_else_holds_them(device):
    inputs, w = learned(*qkv(device)), torch.tensor(30, device=device)
    plan = WINDOW.plan(*inputs, params={"w": w})
    q = inputs[0] * 1
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda copy: copy):
        out = WINDOW(q, *inputs[1:], params={"w": w}, plan=plan)
    q = weakref.ref(q)
    gc.collect(0)
    assert q() is None
    assert_gradients(out, inputs, windowed(30))


@on_gpu
def test_each_replay_of_a_captured_step_drops_other_pairs(device):
    inputs, d_out = learned(*qkv(device)), randn(device, 2, 4, 200, 64)

    def step():
        out = WINDOW(*inputs, params={"w": 90}, dropout=0.25)
        return out.detach(), gradients(out, inputs, d_out)[2]

    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, dv = step()
    outs = []
    for _ in range(2):
        graph.replay()
        outs.append(out.clone())
        # The output is linear in v, so the two sides agree only if both passes dropped the same pairs.
        forward, backward = out.double() * d_out, dv.double() * inputs[2]
        assert (forward.sum() - backward.sum()).abs() < 0.02 * forward.norm()
    assert not torch.equal(*outs)
