"""Judges traced functions by torch, which runs them eagerly on each pair."""

import maskl
import torch
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

BATCH, HEADS, LENGTH = 2, 3, 24


def on_each_pair(function, *arguments):
    pairs = zip(*[each.flatten() for each in arguments], strict=True)
    return torch.stack([function(*pair) for pair in pairs]).view(arguments[0].shape)


def on_whole_tensors(function, *arguments):
    return function(*arguments)


def under_vmap(function, *arguments):
    try:
        with TransformGetItemToIndex():
            return torch.vmap(function)(*[each.flatten() for each in arguments]).view(arguments[0].shape)
    except RuntimeError:  # torch 2.10 cannot map a subscript that has more than tensors
        return on_each_pair(function, *arguments)


def assert_mask_is_torchs(mask_mod, note="", evaluate=under_vmap):
    text, params = maskl.trace(mask_mod, "cpu")
    shape = torch.empty(BATCH, HEADS, LENGTH, 8)
    got = torch.from_numpy(maskl.compile(text).block_mask(shape, shape, params=params, block_size=1).blocks) != 0
    expected = evaluate(mask_mod, *torch.meshgrid(*map(torch.arange, (BATCH, HEADS, LENGTH, LENGTH)), indexing="ij"))
    assert torch.equal(*torch.broadcast_tensors(got, expected)), f"{note}\n{text}"
    return expected


def assert_score_is_torchs(score_mod, learned, note="", tolerance=1e-4, evaluate=on_each_pair):
    """Each query keeps one key, so its log-sum-exp is that pair's score. Many scores sit on a kink."""
    b, h, q = torch.meshgrid(*map(torch.arange, (BATCH, HEADS, LENGTH)), indexing="ij")
    scores = (torch.randint(-6, 7, q.shape) / 4).requires_grad_()
    expected = evaluate(score_mod, scores, b, h, q, (q * 7 + h + b * 5) % LENGTH).float()
    text, params = maskl.trace(score_mod, "cpu")
    keys = torch.eye(8)[0].expand(*q.shape, 8)
    mask = f"kv == (q * 7 + h + b * 5) % {LENGTH}"
    _, got = maskl.attention(scores[..., None] * keys, keys, keys, mask, text, params=params, scale=1, return_lse=True)

    message = {"msg": lambda problem: f"{problem}\n{note}\n{text}", "atol": tolerance, "rtol": tolerance}
    torch.testing.assert_close(got, expected, **message)
    weights = torch.randint(1, 4, q.shape) * expected.isfinite()
    results = [(each + 0 * scores).where(expected.isfinite(), 0) for each in (got, expected)]
    gradients = [torch.autograd.grad(each, [scores, *learned], weights, materialize_grads=True) for each in results]
    torch.testing.assert_close(*gradients, **message)
