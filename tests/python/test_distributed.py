"""Two and four ranks against one process. Functions that start with `on_rank` run in the ranks."""

import re
from pathlib import Path

import maskl
import pytest
import torch
import torch.distributed as dist
from maskl.experimental import distributed
from ranks import Ranks
from support import BOUNDS, learned, no_new_kernels, qkv, raises, randn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint

DOCUMENTS = "causal && doc[b, q] == doc[b, kv]"
LENGTH = 333
BLOCK = 16


@pytest.fixture(scope="module", params=[2, 4], ids=["2 ranks", "4 ranks"])
def ranks(request, tmp_path_factory):
    group = Ranks(request.param, tmp_path_factory.mktemp("ranks"))
    yield group
    group.close()


def documents(length=LENGTH):
    return {"doc": (torch.rand(2, length) < 1 / 70).cumsum(1)}


def here(tensors):
    """A pickled tensor comes back on the GPU that it left, which need not be this rank's."""
    return [each.to(each.device.type) for each in tensors]


def with_gradients(attend, tensors, names, arriving):
    """The output, the log-sum-exp and every gradient. The tensors after q, k and v are the sinks or parameters."""
    tensors = learned(*tensors)
    params = dict(zip(names, tensors[3:], strict=True))
    results = attend(*tensors[:3], sinks=params.pop("sinks", None), params=params, return_lse=True)
    return [each.detach().cpu() for each in (*results, *torch.autograd.grad(results, tensors, arriving))]


def on_rank_with_dtensors(tensors, arriving, mesh_shape, axes):
    mesh = init_device_mesh(tensors[0].device.type, mesh_shape)
    placements = [Shard(axis) for axis in axes]

    def attend(*qkv, **keywords):
        sharded = [DTensor.from_local(each, mesh).redistribute(placements=placements) for each in qkv]
        return [each.full_tensor() for each in attend_by_place(*sharded, **keywords)]

    return with_gradients(attend, here(tensors), ["sinks", "gain"], here(arriving))


def attend_by_place(q, k, v, **keywords):
    lengths = torch.tensor([40, 25], dtype=torch.int32, device=q.device)
    return maskl.attention(
        q, k, v, "kv <= q + b", "score * gain[h] / num_heads", kv_lens=lengths, q_offset=0, **keywords
    )


def test_dtensors_see_the_whole_batch_and_all_heads(ranks):
    tensors = [*qkv("cpu", 40), torch.rand(4), torch.rand(4)]
    arriving = [randn("cpu", 2, 4, 40, 64), randn("cpu", 2, 4, 40)]
    expected = with_gradients(attend_by_place, tensors, ["sinks", "gain"], arriving)
    for layout in [((2,), [0]), ((2,), [1]), ((2,), [2])] if ranks.size == 2 else [((2, 2), [0, 1]), ((4,), [1])]:
        for found in ranks.run(on_rank_with_dtensors, tensors, arriving, *layout):
            torch.testing.assert_close(found, expected)


def on_rank_attend(mask, mask_params, score, tensors, names, arriving):
    q = tensors[0]
    part = distributed.partition(
        mask, q.shape[2], dist.get_world_size(), params=mask_params, batch=2, heads=4, block_size=BLOCK
    )
    tensors, arriving = here(tensors), here(arriving)
    shards = [distributed.shard(each, part, 2) for each in (*tensors[:3], *arriving)]

    def attend(q, k, v, **keywords):
        return distributed.attention(q, k, v, part, score, **keywords)

    return part.positions(dist.get_rank()), with_gradients(attend, shards[:3] + tensors[3:], names, shards[3:])


def assert_matches_one_process(ranks, tensors, mask, mask_params=None, score=None, named=None):
    mask_params, named, q, v = mask_params or {}, named or {}, tensors[0], tensors[2]
    tensors = [*tensors, *named.values()]
    arriving = [q.new_empty(*q.shape[:3], v.shape[3]).normal_(), torch.randn(q.shape[:3], device=q.device)]

    def attend(q, k, v, params, **keywords):
        on_device = {name: value.to(q.device) for name, value in mask_params.items()}
        return maskl.attention(q, k, v, mask, score, params=params | on_device, **keywords)

    expected = with_gradients(attend, tensors, list(named), arriving)
    answers = ranks.run(on_rank_attend, mask, mask_params, score, tensors, list(named), arriving)
    positions, results = zip(*answers, strict=True)
    order = torch.cat(positions).argsort()
    for index, (wanted, parts) in enumerate(zip(expected, zip(*results, strict=True), strict=True)):
        got = torch.cat(parts, 2)[:, :, order] if index < 5 else sum(parts)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        assert torch.equal(got.isfinite(), wanted.isfinite())  # a row without keys has the log-sum-exp -inf
        got, wanted = (each.double().nan_to_num(neginf=0) for each in (got, wanted))
        bound = BOUNDS[q.dtype] * (1 if index < 2 else 2)
        assert (got - wanted).norm() <= bound * wanted.norm(), f"result {index}"


@pytest.mark.parametrize("mask", ["causal", "window(40)", DOCUMENTS])
def test_outputs_and_gradients_match_one_process(ranks, device, mask):
    assert_matches_one_process(ranks, qkv(device, LENGTH), mask, documents() if mask == DOCUMENTS else None)


def test_a_score_sees_whole_positions_and_its_gradients_add_up(ranks, device):
    score = "softcap(score, 5) + alibi(slope[h]) + gate[kv] * (doc[b, q] % 2) + float(q) / q_len"
    named = {"slope": torch.rand(4) / 20, "gate": torch.randn(LENGTH), "sinks": torch.randn(4)}
    named = {name: value.to(device) for name, value in named.items()}
    assert_matches_one_process(ranks, qkv(device, LENGTH), DOCUMENTS, documents(), score, named)


def test_bfloat16_with_values_of_another_dim(ranks):
    q, k, v = qkv("cpu", LENGTH, dtype=torch.bfloat16)
    assert_matches_one_process(ranks, (q, k, v[..., :24]), "causal")


def test_a_rank_may_hold_no_tokens(ranks, device):
    assert_matches_one_process(ranks, qkv(device, BLOCK - 3), "causal")


def test_a_rank_may_need_no_keys_and_heads_may_differ(ranks, device):
    assert_matches_one_process(ranks, qkv(device, LENGTH), "q < 10 && kv // 80 == h")


def small(device, mask="causal", length=100, **keywords):
    """A partition, and this rank's shards of q, k and v."""
    torch.manual_seed(0)
    part = distributed.partition(mask, length, dist.get_world_size(), block_size=BLOCK, **keywords)
    return part, *[distributed.shard(each, part, 2) for each in qkv(device, length)]


def on_rank_watch_traffic():
    part, q, k, v = small("cpu", "window(40)", LENGTH)
    arrivals, all_to_all = [], dist.all_to_all_single

    def watched(arrived, tokens, received, *rest):
        arrivals.append(sum(received) - received[dist.get_rank()])
        return all_to_all(arrived, tokens, received, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_to_all_single", watched)
        out = distributed.attention(*learned(q, k, v), part)
    assert max(saved.shape[2] for saved in out.grad_fn.saved_tensors if saved.ndim == 4) == q.shape[2]

    distance = part.positions(dist.get_rank())[:, None] - torch.arange(LENGTH)
    kept = ((distance >= 0) & (distance < 40)).any(0).split(BLOCK)
    theirs = sum(len(keys) for at, keys in enumerate(kept) if keys.any() and part.owners[at] != dist.get_rank())
    assert arrivals == [theirs, theirs]
    assert part.received[dist.get_rank()] == theirs
    return theirs


def test_a_rank_receives_only_the_blocks_that_it_keeps_and_saves_none(ranks):
    assert 0 < sum(ranks.run(on_rank_watch_traffic)) < LENGTH * (ranks.size - 1) / 2


def on_rank_reuse(device):
    part, *shards = small(device)
    with torch.inference_mode():
        first = distributed.attention(*shards, part)
    shards = learned(*shards)
    expected = torch.autograd.grad(distributed.attention(*shards, part, deterministic=True).sum(), shards)
    with no_new_kernels(), pytest.MonkeyPatch.context() as patch:
        other, *longer = small(device, length=177)
        distributed.attention(*longer, other)
        patch.setattr(maskl.Attention, "plan", None)
        out = checkpoint(distributed.attention, *shards, part, deterministic=True, use_reentrant=False)
        assert torch.equal(out, first)
        assert all(map(torch.equal, torch.autograd.grad(out.sum(), shards), expected))


def test_layers_share_a_plan_and_lengths_share_a_kernel(ranks, device):
    ranks.run(on_rank_reuse, device)


def on_rank_compile():
    part, *shards = small("cpu")
    shards = learned(*shards)

    def layer(q, k, v):
        return distributed.attention(q * 2, k, v, part).sum()

    runs = layer, torch.compile(layer, backend="eager") if dist.get_rank() == 0 else layer  # compiling is slow
    eager, compiled = (torch.autograd.grad(run(*shards), shards) for run in runs)
    assert all(map(torch.equal, eager, compiled))


def test_a_call_works_inside_torch_compile(ranks):
    ranks.run(on_rank_compile)


def on_rank_drop(device):
    part, q, _, _ = small(device, None, 64)
    q = torch.zeros_like(q)
    (v,) = learned(distributed.shard(torch.eye(64).to(q).expand(2, 4, 64, 64), part, 2))
    weights = distributed.attention(q, q, v, part, dropout=0.25)  # as v is the identity
    (dv,) = torch.autograd.grad(weights.sum(), v)
    seeded = [distributed.attention(q, q, v, part, dropout=0.25, seed=seed) for seed in (7, torch.tensor(7).to(device))]
    assert torch.equal(*seeded)
    assert not torch.equal(seeded[0], weights)
    columns = distributed.unshard(weights.detach(), part, 2).float().sum(2)
    torch.testing.assert_close(
        dv[..., 0].float(), distributed.shard(columns, part, 2), rtol=2 * BOUNDS[q.dtype], atol=0
    )
    return (weights == 0).cpu()


def test_dropout_differs_between_ranks_and_backward_repeats_it(ranks, device):
    dropped = ranks.run(on_rank_drop, device)
    assert torch.cat(dropped, 2).float().mean() == pytest.approx(0.25, abs=0.02)
    assert (dropped[0] & dropped[1]).float().mean() == pytest.approx(0.25**2, abs=0.02)


def on_rank_shard(device):
    part = small(device)[0]
    for whole, dim in ((torch.arange(100), 0), (torch.rand(3, 100) < 0.5, -1), (randn(device, 2, 100, 3), 1)):
        whole = whole.to(device)
        assert torch.equal(distributed.unshard(distributed.shard(whole, part, dim), part, dim), whole)
    (tokens,) = learned(torch.zeros(len(part.positions(dist.get_rank())), device=device))
    distributed.unshard(tokens, part, 0).add_(1).backward(torch.arange(100.0, device=device))
    assert torch.equal(tokens.grad.cpu(), part.positions(dist.get_rank()).float() * part.ranks)


def test_unshard_undoes_shard_and_sums_gradients(ranks, device):
    ranks.run(on_rank_shard, device)


def on_rank_pair_up():
    pair, _ = dist.new_subgroups(2)
    torch.manual_seed(dist.get_rank() // 2)
    whole = qkv("cpu", 100)
    part = distributed.partition("causal", 100, 2, block_size=BLOCK).with_mask("window(40)")
    out = distributed.attention(*[distributed.shard(each, part, 2, group=pair) for each in whole], part, group=pair)
    torch.testing.assert_close(distributed.unshard(out, part, 2, group=pair), maskl.attention(*whole, "window(40)"))


def test_groups_work_apart_and_shards_serve_another_mask(ranks):
    ranks.run(on_rank_pair_up)


def on_rank_disagree():
    part, q, k, v = small("cpu")
    is_odd = dist.get_rank() == 1
    other = distributed.partition("causal", 100, part.ranks, block_size=BLOCK).with_mask("window(40)")
    for what, arguments, keywords in [
        ("the mask", (q, k, v, other), {}),
        ("the score", (q, k, v, part, "score / 2"), {}),
        ("the batch", (q[:1], k[:1], v[:1], part), {}),
        ("the dims", (q, k, v[..., :8], part), {}),
        ("the dtype", (q.half(), k.half(), v.half(), part), {}),
        ("the options", (q, k, v, part), {"scale": 2.0}),
        ("the need for gradients", (*learned(q, k, v), part), {}),
    ]:
        with raises("argument", f"ranks must agree on {what}.*unlike rank"):
            distributed.attention(*arguments, **keywords) if is_odd else distributed.attention(q, k, v, part)
    with raises("argument", "ranks must agree on the call"):
        distributed.unshard(q, part, 2) if is_odd else distributed.attention(q, k, v, part)
    with raises("argument", "ranks must agree on the partition"):
        distributed.unshard(q, other if is_odd else part, 2)
    with raises("argument", "rank 1 holds .* but k has 3" if is_odd else "failed on rank 1"):
        distributed.attention(q, k[:, :, :3] if is_odd else k, v, part)
    distributed.attention(q, k, v, part)


def test_ranks_that_disagree_all_raise_and_can_go_on(ranks):
    ranks.run(on_rank_disagree)


def on_rank_refuse():
    part, q, k, v = small("cpu", "kv < n[b]", params={"n": torch.ones(2, requires_grad=True)}, batch=2)
    for code, message, arguments, keywords in [
        ("argument", "partition must come from", (q, k, v, "causal"), {}),
        ("argument", "is for 7 ranks", (q, k, v, distributed.partition(None, 100, 7)), {}),
        ("argument", "v must be a torch tensor", (q, k, v.numpy(), part), {}),
        ("argument", "made for batch=2, but this call has 1", (q[:1], k[:1], v[:1], part), {}),
        ("argument", "must be a multiple", (q[:, :3], k, v, part), {"check": False}),
        ("unsupported", "q_offset in distributed attention", (q, k, v, part), {"q_offset": 3}),
        ("unsupported", "a gradient for 'n'", (q, k, v, part, "score * n[b]"), {}),
        ("binding", "'n' is the mask's", (q, k, v, part), {"params": {"n": torch.ones(2)}}),
        ("binding", "runs from 0 to 99", (q, k, v, part, "score + t[q]"), {"params": {"t": q[0, 0, :, 0]}}),
        ("type", r"score:1:.*\n.*score \+ q / 2\n", (q, k, v, part, "score + q / 2"), {}),
        ("syntax", "score:1:", (q, k, v, part, "score); (1"), {}),
    ]:
        with raises(code, message):
            distributed.attention(*arguments, **keywords)
    with raises("argument", "the partition has 100 tokens"):
        distributed.shard(q, part, 2)
    with raises("argument", "dim must be an axis"):
        distributed.unshard(q, part, 4)


def test_bad_calls_are_refused(ranks):
    ranks.run(on_rank_refuse)


def test_a_call_needs_a_process_group():
    with raises("argument", "init_process_group"):
        distributed.attention(*qkv("cpu", 8), distributed.partition(None, 8, 1))


def on_rank_follow_the_manual(device):
    page = Path(__file__).parents[2] / "docs/distributed.md"
    names = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.cuda.is_available", lambda: device == "cuda")
        for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
            exec(compile(example, page, "exec"), names)
    return names["whole"].cpu()


def test_the_examples_run(ranks, device):
    first, *rest = ranks.run(on_rank_follow_the_manual, device)
    assert all(torch.equal(first, other) for other in rest)
