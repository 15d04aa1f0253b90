import copy
import inspect
import pickle

import pytest
import torch
from maskl import flex
from maskl.flex import AuxRequest, BlockMask, create_block_mask, flex_attention
from support import (
    assert_attention,
    assert_gradients,
    causal,
    grid,
    learned,
    no_new_kernels,
    on_gpu,
    qkv,
    raises,
    reference,
)
from torch.distributed.pipelining.microbatch import split_args_kwargs_into_chunks
from torch.nn.attention import flex_attention as theirs
from torch.utils.checkpoint import checkpoint


def documents(doc, window):
    return lambda b, h, q, kv: (q >= kv) & (doc[b, q] == doc[b, kv]) & (q - kv < window)


def document_ids(device, length=200):
    return (torch.rand(2, length, device=device) < 0.01).cumsum(1)


@pytest.mark.parametrize("function", [flex_attention, create_block_mask])
def test_signatures_are_torchs(function):
    ours, original = (inspect.signature(each).parameters for each in (function, getattr(theirs, function.__name__)))
    ours, original = ([(p.name, p.default, p.kind) for p in each.values()] for each in (ours, original))
    assert ours[: len(original)] == original  # the rest are those of a newer torch


def test_every_name_of_torchs_module_is_there():
    assert sorted(flex.__all__) == sorted(theirs.__all__)
    assert flex._mask_mod_signature == theirs._mask_mod_signature and flex._identity is theirs._identity
    assert not hasattr(flex, "flex_atention")


def test_a_mask_and_a_score_match_the_reference_and_other_closures_reuse_the_kernel(device):
    def check(window, cap):
        q, k, v = qkv(device)
        keep, score = documents(document_ids(device), window), lambda s, b, h, q, kv: cap * torch.tanh(s / cap)
        blocks = create_block_mask(keep, 2, None, 200, 200, device)
        out, aux = flex_attention(q, k, v, score, blocks, 0.1, enable_gqa=True, return_aux=AuxRequest(lse=True))
        assert_attention((out, aux.lse), q, k, v, keep, score, scale=0.1)

    check(150, 20.0)
    with no_new_kernels():
        check(31, 7.0)


def test_gradients_reach_captured_tensors_and_shared_keys(device):
    q, k, v = qkv(device, heads=2)
    inputs = learned(q, k[:1], v[:1], torch.randn(2, 17, device=device))
    blocks = create_block_mask(documents(document_ids(device), 150), 2, None, 200, 200, device)

    def biased(table):
        return lambda s, b, h, q, kv: s + table.tanh()[h, (q - kv).clamp(0, 16)]

    with torch.no_grad():
        flex_attention(*inputs[:3], biased(inputs[3]), blocks)
    results = flex_attention(*inputs[:3], biased(inputs[3]), blocks, return_lse=True)
    assert_gradients(results, inputs, lambda q, k, v, table: reference(q, k, v, blocks.mask_mod, biased(table)))


def test_detach_never_lets_a_gradient_through():
    *inputs, bias = learned(*qkv("cpu", 8, heads=2), torch.randn(8))
    flex_attention(*inputs, lambda s, b, h, q, kv: s + bias.detach()[kv] * bias[q].detach()).sum().backward()
    assert bias.grad is None or not bias.grad.any()


def test_checkpointing_recomputes_what_a_score_does_with_its_tables():
    inputs = learned(*qkv("cpu", 8, heads=2), torch.randn(8))

    def biased(table):
        return lambda s, b, h, q, kv: s.tanh() * table.exp()[kv]

    def attend(q, k, v, table):
        return flex_attention(q, k, v, biased(table))

    out = checkpoint(attend, *inputs, use_reentrant=False)
    assert_gradients(out, inputs, lambda q, k, v, table: reference(q, k, v, None, biased(table)))


def test_max_scores_and_options_that_only_tune(device):
    q, k, v = qkv(device, 40, heads=2)
    blocks, options = create_block_mask(causal, 1, 1, 40, 40, device), {"fwd_BLOCK_M": 32, "BACKEND": "TRITON"}
    out, aux = flex_attention(q, k, v, None, blocks, kernel_options=options, return_aux=AuxRequest(True, True))
    assert_attention((out, aux.lse), q, k, v, causal)
    scores = (q.double() @ k.double().mT / 8).masked_fill(~causal(*grid(device, 1, 1, 40, 40)), -torch.inf)
    torch.testing.assert_close(aux.max_scores, scores.amax(-1).float(), atol=1e-3, rtol=1e-3)
    assert flex_attention(q, k, v, None, blocks, return_aux=AuxRequest(max_scores=True))[1].lse is None


def test_one_batch_of_keys_serves_every_query(device):
    q, k, v = qkv(device, 50, 200, heads=2)
    assert_attention(flex_attention(q, k[:1], v[:1], return_lse=True), q, k[:1], v[:1])


def test_autocast_brings_the_inputs_to_its_dtype(device):
    q, k, v = qkv(device, heads=2, dtype=torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        out = flex_attention(q.float(), k.float(), v)
    assert out.dtype == torch.bfloat16
    assert_attention(out, q, k, v)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_calls_follow_changes_to_captured_tensors(device, mode):
    with mode():
        q, k, v = qkv(device, heads=2)
        doc = document_ids(device)
        blocks = create_block_mask(documents(doc, 150), 2, None, 200, 200, device)
        for _ in range(2):
            assert_attention(flex_attention(q, k, v, block_mask=blocks), q, k, v, blocks.mask_mod)
            doc.data.copy_(document_ids(device))


def test_layers_share_one_plan():
    blocks = create_block_mask(lambda b, h, q, kv: q == kv, 2, None, 4100, 4100, "cpu")
    plans = []
    for _ in range(2):
        flex_attention(*qkv("cpu", 4100, heads=2), block_mask=blocks)
        plans += [plan for _, plan in blocks._plans._plans.values()]
    assert len(plans) == 2 and plans[0] is plans[1]


def test_a_decoding_loop_slices_the_mask_and_replaces_its_mask_mod(device):
    q, k, v = qkv(device, 1, 300, heads=2)
    whole = create_block_mask(causal, None, None, 300, 300, device)
    for position in (5, 128, 299):
        at = torch.tensor([position], device=device)
        step = whole[:, :, at // whole.BLOCK_SIZE[0]]
        step.seq_lengths = (1, 300)
        with raises("argument", "sliced BlockMask"):
            flex_attention(q, k, v, block_mask=step)
        step.mask_mod = lambda b, h, q, kv, at=at: whole.mask_mod(b, h, q + at[0], kv)
        assert_attention(flex_attention(q, k, v, block_mask=step), q, k, v, causal, q_offset=position)
    assert step.shape == (1, 1, 1, 300) and step.to_dense().tolist() == [[[[1, 1, 1]]]]


@pytest.mark.parametrize("block_size", [128, (32, 64)])
def test_the_generator_gives_torchs_own_block_lists(device, block_size):
    arguments = (documents(document_ids(device, 330), 300), 2, 3, 330, 330, device, block_size)
    ours, original = create_block_mask(*arguments).to_torch(), theirs.create_block_mask(*arguments)
    assert type(ours) is theirs.BlockMask and ours.full_kv_num_blocks.shape[:2] == (2, 3)
    for got, expected in zip(ours.as_tuple(), original.as_tuple(), strict=True):
        assert torch.equal(got, expected) if isinstance(got, torch.Tensor) else got == expected
    assert create_block_mask(*arguments).sparsity() == original.sparsity()


def test_torchs_block_mask_is_taken_with_what_its_lists_say(device):
    q, k, v = qkv(device, 128, heads=2)
    counts, indices = (torch.tensor([[each]], dtype=torch.int32, device=device) for each in ([1, 1], [[0, 1], [1, 0]]))
    diagonal = BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=64, mask_mod=causal)
    out = flex_attention(q, k, v, block_mask=diagonal)
    assert_attention(out, q, k, v, lambda b, h, q, kv: (q >= kv) & (q // 64 == kv // 64))
    generated = theirs.create_block_mask(causal, None, None, 128, 128, device, 32)
    assert_attention(flex_attention(q, k, v, block_mask=generated), q, k, v, causal)


def test_the_two_classes_stand_in_for_each_other(device):
    q, k, v = qkv(device, 64, heads=2)
    ours, original = (each.create_block_mask(causal, 1, 1, 64, 64, device, 16) for each in (flex, theirs))
    assert isinstance(ours, theirs.BlockMask) and isinstance(original, BlockMask) and not isinstance(q, BlockMask)
    copies = [BlockMask(**vars(original)), copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), ours.to(device)]
    for mask in [*copies, BlockMask._unflatten(*ours._flatten()), ours.to(device)]:
        assert type(mask) is BlockMask and torch.equal(mask.to_dense(), original.to_dense())
        assert_attention(flex_attention(q, k, v, block_mask=mask), q, k, v, causal)
    assert_attention(flex_attention(q, k, v, block_mask=flex._create_empty_block_mask(q, k)), q, k, v)


def test_a_pipeline_splits_the_mask_with_the_batch(device):
    inputs = qkv(device, heads=2)
    mask = create_block_mask(documents(document_ids(device), 150), 2, None, 200, 200, device)
    chunks = zip(*split_args_kwargs_into_chunks(tuple(inputs), {"block_mask": mask}, 2), strict=True)
    assert_attention(torch.cat([flex_attention(*x, **named) for x, named in chunks]), *inputs, mask.mask_mod)


def test_lists_are_those_of_the_time_of_creation(device):
    masks, size = [], torch.tensor(0, device=device)
    for shift in (0, 16, 48):
        size.data.fill_(16 + shift)
        masks.append(create_block_mask(lambda b, h, q, kv: q // size == kv // (16 + shift), 1, 1, 64, 64, device, 16))  # noqa: B023
    assert [mask.sparsity() for mask in masks] == [75, 50, 0]
    assert masks[1]._adjust(32, 48).to_dense().tolist() == [[[[1, 1, 0], [1, 1, 0]]]]


@pytest.mark.parametrize("edit", ["none", "in place", "through data", "assigned", "assigned unread"])
def test_edited_lists_apply(device, edit):
    q, k, v = qkv(device, 128, heads=2)
    mask = create_block_mask(causal, None, None, 128, 128, device, 64)
    flex_attention(q, k, v, block_mask=mask)
    if edit == "assigned unread":
        mask.full_kv_num_blocks = mask.full_kv_indices = None
    elif edit == "assigned":
        mask.full_kv_num_blocks = mask.full_kv_num_blocks * 0
    else:
        (mask.full_kv_num_blocks.data if edit == "through data" else mask.full_kv_num_blocks).mul_(edit == "none")
    keep = causal if edit == "none" else lambda b, h, q, kv: (q >= kv) & (q // 64 == kv // 64)
    for each in (mask, mask.to(device)):
        assert_attention(flex_attention(q, k, v, block_mask=each), q, k, v, keep)


def test_a_mask_makes_no_lists_to_be_used_sliced_or_moved():
    mask = create_block_mask(causal, 2, 8, 2**29, 2**29, "cpu")
    assert mask[1, 2:5].to("cpu")._adjust(4096, 4096).shape == (1, 3, 4096, 4096)
    small = create_block_mask(causal, 1, 1, 8, 8, "cpu")
    assert "BlockMask" in str(small) + repr(small) and "kv_indices" not in vars(small)


def test_full_blocks_can_stay_among_the_partial_ones():
    mask = create_block_mask(causal, 1, 1, 256, 256, "cpu", separate_full_blocks=False)
    assert mask.full_kv_indices is None and mask.kv_num_blocks.tolist() == [[[1, 2]]]


def test_a_listed_block_that_is_none_is_skipped(device):
    q, k, v = qkv(device, 64, heads=2)
    counts, indices = (torch.tensor([[each]], dtype=torch.int32, device=device) for each in ([2], [[-1, 1]]))
    mask = BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=(64, 32), compute_q_blocks=False)
    assert_attention(flex_attention(q, k, v, block_mask=mask), q, k, v, lambda b, h, q, kv: kv >= 32)


@on_gpu
def test_a_captured_call_follows_captured_tensors(device):
    q, k, v = qkv(device, heads=2)
    doc = document_ids(device)
    blocks = create_block_mask(documents(doc, 150), 2, None, 200, 200, device)
    flex_attention(q, k, v, block_mask=blocks)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = flex_attention(q, k, v, block_mask=blocks)
    doc.copy_(document_ids(device))
    graph.replay()
    assert_attention(out, q, k, v, blocks.mask_mod)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ({"enable_gqa": False}, "argument", "enable_gqa"),
        ({"kernel_options": {"SM_SCALE": 2.0}}, "unsupported", "SM_SCALE"),
        ({"kernel_options": {"BACKEND": "FAST"}}, "argument", "BACKEND"),
        ({"block_mask": create_block_mask(causal, 1, 1, 9, 9, "cpu")}, "argument", r"9, 9\).*8, 8\)"),
        ({"block_mask": create_block_mask(causal, 3, 1, 8, 8, "cpu")}, "argument", r"\(3, 1, .*\(2, 4, "),
        ({"block_mask": create_block_mask(causal, 2, 2, 8, 8, "cpu")}, "argument", r"\(2, 2, .*\(2, 4, "),
        ({"block_mask": torch.ones(8, 8)}, "argument", "must be a BlockMask"),
    ],
)
def test_no_argument_is_ignored(arguments, code, message):
    with raises(code, message):
        flex_attention(*qkv("cpu", 8), **{"enable_gqa": True, **arguments})
