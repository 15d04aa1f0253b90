"""gpu.py's workloads of long sequences. The data is synthetic and seeded, and is made on torch's default device."""

import random
from collections.abc import Callable
from functools import partial

import torch
from gpu_problem import Flags, Shape, Workload, at_or_before
from torch import Tensor


def log_normal_lengths(tokens: int, median: int, seed: int) -> list[int]:
    """Documents that fill the tokens exactly, because the last one is cut."""
    draw = random.Random(seed).lognormvariate
    lengths = []
    while tokens:
        lengths.append(min(max(int(median * draw(0, 0.8)), 1), tokens))
        tokens -= lengths[-1]
    return lengths


def numbered(lengths: list[int]) -> Tensor:
    """For each token, the number of its run."""
    return torch.tensor([run for run, length in enumerate(lengths) for _ in range(length)], dtype=torch.int32)


def dense(shape: Shape) -> Workload:
    return Workload(shape)


def causal(shape: Shape) -> Workload:
    return Workload(shape, "q >= kv", at_or_before, flags=Flags())


def sliding_window(width: int) -> Workload:
    def keep(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return (kv <= q) & (q - kv < width)

    return Workload(Shape(1, 16384), "q >= kv && q - kv < w", keep, params={"w": width}, flags=Flags(window=width))


def packed_documents(median: int) -> Workload:
    shape = Shape(1, 32768)
    lengths = log_normal_lengths(shape.length, median, seed=0)
    doc = numbered(lengths)

    def keep(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return (kv <= q) & (doc[q] == doc[kv])

    flags = Flags(document_lengths=lengths)
    return Workload(shape, "q >= kv && doc[q] == doc[kv]", keep, params={"doc": doc}, flags=flags)


def prefix_lm() -> Workload:
    prompt = torch.tensor([700, 3100], dtype=torch.int32)

    def keep(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return (kv < prompt[b]) | (kv <= q)

    return Workload(Shape(2, 8192), "kv < prompt[b] || q >= kv", keep, params={"prompt": prompt})


def next_scale() -> Workload:
    """Square images of rising size, in which a token sees its own image and the smaller ones."""
    level = numbered([side**2 for side in (1, 2, 4, 6, 8, 12, 16, 20, 24, 32, 40, 48, 64)])

    def keep(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return (level[q] == level[kv]) | (kv <= q)

    return Workload(Shape(2, len(level), 16, 16), "level[q] == level[kv] || q >= kv", keep, params={"level": level})


def padded_window() -> Workload:
    start = torch.tensor([0, 311, 1500, 2777], dtype=torch.int32)

    def keep(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return (q >= start[b]) & (kv >= start[b]) & (kv <= q) & (q - kv < 128)

    text = "q >= start[b] && kv >= start[b] && window(128)"
    return Workload(Shape(4, 8192, 64, 8, 64), text, keep, params={"start": start})


def multimodal() -> Workload:
    """Documents, left padding, and an image of 24 x 24 tokens in every 1,900."""
    shape = Shape(2, 8192)
    doc = torch.stack([numbered(log_normal_lengths(shape.length, 2000, seed)) for seed in (1, 2)])
    real = torch.ones_like(doc, dtype=torch.bool)
    real[1, :900] = False
    image = torch.zeros_like(doc)
    for number, first in enumerate(range(1000, shape.length, 1900), 1):
        image[:, first : first + 24 * 24] = number

    def keep(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        in_document = (kv <= q) & (doc[b, q] == doc[b, kv]) & real[b, kv]
        return in_document | ((image[b, q] > 0) & (image[b, q] == image[b, kv]))

    text = "(causal && doc[b, q] == doc[b, kv] && real[b, kv]) || (image[b, q] > 0 && image[b, q] == image[b, kv])"
    return Workload(shape, text, keep, params={"doc": doc, "real": real, "image": image})


def block_layout() -> Workload:
    """Blocks of 16 x 256: the first column, the diagonal, and a random fifth, which each 128 queries share."""
    drawn = torch.rand(64, 32, generator=torch.Generator().manual_seed(0), device="cpu") < 0.2
    row, column = torch.arange(512)[:, None], torch.arange(32)
    layout = drawn.to(row.device)[row // 8, column] | (column == 0) | (column == row // 16)

    def keep(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return layout[q // 16, kv // 256]

    shape = Shape(4, 8192, 16, 16, 64, torch.float16)
    return Workload(shape, "layout[q // 16, kv // 256]", keep, params={"layout": layout})


def neighbourhood() -> Workload:
    """13 x 13 pixels of an image of 128 x 128."""

    def keep(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        down, across = q // 128 - kv // 128, q % 128 - kv % 128
        return (down.abs() <= 6) & (across.abs() <= 6)

    return Workload(Shape(1, 16384, 16, 16), "abs(q // 128 - kv // 128) <= 6 && abs(q % 128 - kv % 128) <= 6", keep)


def softcap() -> Workload:
    def capped(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return 50 * (score / 50).tanh()

    return Workload(Shape(2, 8192), "causal", at_or_before, score="50 * tanh(score / 50)", score_mod=capped)


def alibi() -> Workload:
    shape = Shape(2, 8192)
    slope = torch.tensor([2 ** (-8 * (head + 1) / shape.heads) for head in range(shape.heads)])

    def sloped(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor, slope: Tensor) -> Tensor:
        return score + slope[h] * (kv - q)

    text = "score + slope[h] * (kv - q)"
    return Workload(shape, "causal", at_or_before, score=text, score_mod=sloped, tables={"slope": slope})


def relative_bias(learned: bool = False) -> Workload:
    def biased(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor, bias: Tensor) -> Tensor:
        return score + bias[h, torch.clamp(kv - q, -128, 128) + 128]

    return Workload(
        Shape(4, 4096, 16, 16, 64),
        score="score + bias[h, clamp(kv - q, -128, 128) + 128]",
        score_mod=biased,
        tables={"bias": torch.randn(16, 257, requires_grad=learned)},
        # Flex's default forward does not fit in shared memory, and its backward is far faster with one stage.
        flex_kernel_options={"fwd_BLOCK_M": 128, "fwd_BLOCK_N": 64, "bwd_num_stages": 1},
    )


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "dense_8k": partial(dense, Shape(2, 8192)),
    "dense_8k_d96": partial(dense, Shape(2, 8192, dim=96)),
    "dense_8k_d256": partial(dense, Shape(2, 8192, 16, 4, 256)),
    "causal_2k": partial(causal, Shape(8, 2048)),
    "causal_8k": partial(causal, Shape(2, 8192)),
    "causal_8k_d64": partial(causal, Shape(2, 8192, dim=64)),
    "causal_8k_d96": partial(causal, Shape(2, 8192, dim=96)),
    "causal_8k_d256": partial(causal, Shape(2, 8192, 16, 4, 256)),
    "window_1k": partial(sliding_window, 1024),
    "documents_long": partial(packed_documents, 2000),
    "documents_short": partial(packed_documents, 250),
    "prefix_lm": prefix_lm,
    "next_scale": next_scale,
    "padded_window": padded_window,
    "multimodal": multimodal,
    "block_layout": block_layout,
    "neighbourhood": neighbourhood,
    "softcap": softcap,
    "alibi": alibi,
    "relative_bias": relative_bias,
}
