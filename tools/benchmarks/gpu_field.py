"""The workloads of the README's chart: a few of each kind of attention that models use, at those models' sizes."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

import gpu_workloads as long
import torch
from gpu_problem import Cache, Flags, Shape, Workload, at_or_before
from torch import Tensor


def padded_sentences() -> Workload:
    shape = Shape(64, 512, 16, 16, 64)
    real = torch.randint(50, 513, (shape.batch,))
    return Workload(shape, "kv < real[b]", lambda b, h, q, kv: kv < real[b], {"real": real})


def shared_bias(shape: Shape) -> Workload:
    """One learned table of pairs serves the whole batch."""
    bias = torch.randn(shape.heads, shape.length, shape.length, dtype=shape.dtype, requires_grad=True)

    def biased(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor, bias: Tensor) -> Tensor:
        return score + bias[h, q, kv]

    return Workload(shape, score="score + bias[h, q, kv]", score_mod=biased, tables={"bias": bias})


def pair_bias() -> Workload:
    shape = Shape(2, 2048, 16, 16, 64)
    bias = torch.randn(shape.batch, shape.heads, shape.length, shape.length, dtype=shape.dtype, requires_grad=True)

    def biased(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor, bias: Tensor) -> Tensor:
        return score + bias[b, h, q, kv]

    return Workload(shape, score="score + bias[b, h, q, kv]", score_mod=biased, tables={"bias": bias})


def neighbours(sides: tuple[int, ...], radii: tuple[int, ...], heads: int, dim: int) -> Workload:
    """A box of tokens around each, cut off at the borders. The last side is the innermost."""
    axes = [(math.prod(sides[at + 1 :]), side, radii[at]) for at, side in enumerate(sides)]

    def keep(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        near = [(q // step % side - kv // step % side).abs() <= radius for step, side, radius in axes]
        return reduce(torch.logical_and, near)

    def along(token: str, step: int, side: int) -> str:
        return token + f" // {step}" * (step > 1) + f" % {side}" * (step * side < math.prod(sides))

    terms = [f"abs({along('q', step, side)} - {along('kv', step, side)}) <= {radius}" for step, side, radius in axes]
    return Workload(Shape(1, math.prod(sides), heads, heads, dim), " && ".join(terms), keep)


def dilated() -> Workload:
    def keep(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return ((q - kv).abs() <= 2048) & ((q - kv) % 4 == 0)

    return Workload(Shape(1, 16384, 16, 16), "abs(q - kv) <= 2048 && (q - kv) % 4 == 0", keep)


def pick(count: int, allowed: Tensor) -> tuple[Tensor, Tensor]:
    """Up to `count` random places of each row of `allowed`: as lists that -1 pads, and as a table like `allowed`."""
    ranks, places = torch.rand(allowed.shape).where(allowed, -1).topk(count)
    return places.where(ranks >= 0, -1).int(), torch.zeros_like(allowed).scatter(-1, places, ranks >= 0)


def picked_blocks(shape: Shape, size: int, count: int) -> Workload:
    """A query sees its own block, and earlier ones that it picks for each key head."""
    group, own = shape.heads // shape.kv_heads, torch.arange(shape.length)[:, None] // size
    picked, table = pick(count, (torch.arange(shape.length // size) < own).repeat(shape.kv_heads, 1, 1))

    def keep(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return (kv <= q) & ((q // size == kv // size) | table[h // group, q, kv // size])

    head = f"h // {group}" if group > 1 else "h"
    text = f"causal && (chunk({size}) || kv // {size} in picked[{head}, q])"
    return Workload(shape, text, keep, {"picked": picked}, heads_alike=group)


def picked_tokens() -> Workload:
    shape = Shape(1, 8192, 64, 1, 576, latent=512)
    picked, table = pick(2048, torch.ones(shape.length, shape.length, dtype=torch.bool).tril())
    return Workload(shape, "kv in picked[q]", lambda b, h, q, kv: table[q, kv], {"picked": picked}, trains=False)


def served(shape: Shape, cache: Cache) -> Workload:
    return Workload(shape, "causal", at_or_before, flags=Flags(), cache=cache, trains=False)


def picked_pages() -> Workload:
    shape = Shape(8, 1, keys=32768)
    picked, table = pick(256, torch.ones(shape.batch, shape.kv_heads, shape.kv_len // 16, dtype=torch.bool))

    def keep(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return table[b, h // 4, kv // 16]

    workload = Workload(shape, "kv // 16 in picked[b, h // 4]", keep, {"picked": picked}, heads_alike=4)
    return replace(workload, cache=Cache(), trains=False)


FIELD: dict[str, dict[str, Callable[[], Workload]]] = {
    "Long masks": {name: long.WORKLOADS[name] for name in ("causal_8k", "window_1k", "documents_long", "multimodal")},
    "Short sequences": {
        "image_patches": partial(long.dense, Shape(128, 257, 16, 16, 64)),
        "padded_sentences": padded_sentences,
        "cross_attention": partial(long.dense, Shape(8, 4096, 20, 20, 64, keys=77)),
        "one_prompt": partial(long.causal, Shape(1, 1024)),
    },
    "Learned biases": {
        "image_windows": partial(shared_bias, Shape(2048, 49, 6, 6, 32)),
        "triangle": partial(shared_bias, Shape(512, 512, 4, 4, 32)),
        "pair_bias": pair_bias,
        "distance_bias": partial(long.relative_bias, learned=True),
    },
    "Images and video": {
        "image_neighbours": partial(neighbours, (128, 128), (8, 8), 16, 64),
        "video_neighbours": partial(neighbours, (12, 30, 52), (3, 7, 7), 12, 128),
        "dilated": dilated,
    },
    "Selection": {
        "blocks_by_group": partial(picked_blocks, Shape(1, 16384, 64, 4), 64, 15),
        "blocks_by_head": partial(picked_blocks, Shape(1, 32768, 8, 8), 512, 3),
        "picked_tokens": picked_tokens,
        "picked_pages": picked_pages,
    },
    "Serving": {
        "decode": partial(served, Shape(32, 1, keys=8192), Cache()),
        "decode_fp8": partial(served, Shape(32, 1, keys=8192), Cache(dtype=torch.float8_e4m3fn)),
        "speculate": partial(served, Shape(16, 8, 64, keys=8192), Cache()),
        "shared_prefix": partial(served, Shape(48, 1, keys=4352), Cache(shared_keys=4096)),
        "decode_latent": partial(served, Shape(96, 1, 128, 1, 576, keys=4096, latent=512), Cache(64)),
    },
}
KINDS = {name: kind for kind, workloads in FIELD.items() for name in workloads}
WORKLOADS = {name: FIELD[kind][name] for name, kind in KINDS.items()} | long.WORKLOADS
