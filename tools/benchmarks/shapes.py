"""Times MaskL beside the best back end of PyTorch's scaled_dot_product_attention on seeded random shapes, on one GPU.

It prints the shapes on which MaskL is furthest behind, and fails if one is more than 10% and 5 us behind. Processes
prepare their shapes side by side, and then take turns on the GPU.
"""

import argparse
import json
import math
import multiprocessing
import random
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import maskl
import torch
from gpu_trial import time_burst
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

BACK_ENDS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
MOST_ELEMENTS = 1 << 27
MOST_OPERATIONS = 1e12
ALLOWED_RATIO, ALLOWED_MS = 1.1, 0.005
Calls = dict[str, Callable[[], object]]


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    dim: int
    causal: bool  # with the last query on the last key

    def fits(self) -> bool:
        elements = self.batch * self.dim * max(self.heads * self.q_len, self.kv_heads * self.kv_len)
        operations = 4 * self.batch * self.heads * self.q_len * self.kv_len * self.dim
        return elements <= MOST_ELEMENTS and operations <= MOST_OPERATIONS


def draw_shapes(count: int, seed: int) -> list[Shape]:
    draws = random.Random(seed)

    def up_to(most: int) -> int:
        return round(math.pow(most, draws.random()))

    shapes: list[Shape] = []
    while len(shapes) < count:
        kv_heads, group, q_len = draws.choice([1, 2, 4, 8, 12, 16]), draws.choice([1, 1, 2, 4, 7, 8]), up_to(32768)
        kv_len = q_len if draws.random() < 0.4 else up_to(32768)
        dim, causal = draws.choice([32, 64, 80, 96, 128, 192, 256]), q_len <= kv_len and draws.random() < 0.5
        shape = Shape(up_to(4096), kv_heads * group, kv_heads, q_len, kv_len, dim, causal)
        if shape.fits():
            shapes.append(shape)
    return shapes


def tensors_of(shape: Shape, backward: bool) -> list[Tensor]:
    sides = [(shape.q_len, shape.heads), (shape.kv_len, shape.kv_heads), (shape.kv_len, shape.kv_heads)]
    made = [torch.randn(shape.batch, *side, shape.dim, dtype=torch.bfloat16, device="cuda") for side in sides]
    return [each.transpose(1, 2).requires_grad_(backward) for each in made]


def passes(who: str, attend: Callable[[], Tensor], qkv: list[Tensor]) -> tuple[Tensor, Calls]:
    out = attend()
    calls: Calls = {f"forward {who}": attend}
    if out.requires_grad:
        calls[f"backward {who}"] = partial(torch.autograd.grad, out, qkv, torch.randn_like(out), retain_graph=True)
        calls[f"backward {who}"]()
    return out.detach(), calls


def with_maskl(shape: Shape, qkv: list[Tensor]) -> Callable[[], Tensor]:
    attention: Any = maskl.compile("causal" if shape.causal else None)
    return partial(attention, *qkv, q_offset="end", plan=attention.plan(*qkv, q_offset="end"))


def with_sdpa(shape: Shape, qkv: list[Tensor], back_end: SDPBackend) -> Tensor:
    options: dict[str, Any] = {"enable_gqa": shape.heads != shape.kv_heads}
    if shape.causal and shape.q_len == shape.kv_len:
        options["is_causal"] = True
    elif shape.causal and shape.q_len > 1:
        options["attn_mask"] = causal_lower_right(shape.q_len, shape.kv_len)
    with sdpa_kernel(back_end):
        return torch.nn.functional.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], **options)


def calls_for(shape: Shape, backward: bool) -> Calls:
    qkv = tensors_of(shape, backward)
    ours, calls = passes("maskl", with_maskl(shape, qkv), qkv)
    for back_end in BACK_ENDS:
        with suppress(RuntimeError):  # that back end lacks the case
            theirs, more = passes(back_end.name, partial(with_sdpa, shape, qkv, back_end), qkv)
            if not (ours - theirs).float().norm() <= 0.01 * theirs.float().norm():
                raise ArithmeticError(f"MaskL and {back_end.name} disagree on {shape}")
            calls |= more
    return calls


def measure(shapes: list[Shape], rounds: int, backward: bool, together: Any, gpu: Any) -> list[dict[str, Any]]:
    warnings.simplefilter("ignore")
    flush = torch.empty(128 << 20, dtype=torch.int8, device="cuda")
    rows = []
    for turn in range(rounds):
        calls = calls_for(shapes[turn], backward) if turn < len(shapes) else {}
        torch.cuda.synchronize()
        together.wait(timeout=120)
        with gpu:
            times = {name: time_burst(call, flush, rests=False) for name, call in calls.items()}
        for step in ("forward", "backward"):
            of_step = {name.split()[1]: ms for name, ms in times.items() if name.startswith(step)}
            if len(of_step) > 1:
                ours = of_step.pop("maskl")
                rows.append({"shape": asdict(shapes[turn]), "pass": step, "maskl": ours, "sdpa": min(of_step.values())})
        del calls
        torch.cuda.empty_cache()
        together.wait(timeout=120)
    return rows


def report(rows: list[dict[str, Any]], worst: int) -> int:
    """Returns how many are too far behind."""
    failures = 0
    for step in dict.fromkeys(row["pass"] for row in rows):
        ranked = sorted((r for r in rows if r["pass"] == step), key=lambda r: (ALLOWED_MS - r["maskl"]) / r["sdpa"])
        behind = sum(row["maskl"] > ALLOWED_RATIO * row["sdpa"] + ALLOWED_MS for row in ranked)
        mean = math.exp(sum(math.log(row["sdpa"] / row["maskl"]) for row in ranked) / len(ranked))
        print(f"{step}: {mean:.2f} times as fast as SDPA over {len(ranked)} shapes, and too far behind on {behind}")
        for row in ranked[:worst]:
            ratio = row["maskl"] / row["sdpa"]
            print(f"  {ratio:5.2f}: {row['maskl']:.4f} ms against {row['sdpa']:.4f}  {Shape(**row['shape'])}")
        failures += behind
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backward", action="store_true", help="also time the backward pass")
    parser.add_argument("--worst", type=int, default=10, help="how many shapes to print")
    parser.add_argument("--processes", type=int, default=14)
    parser.add_argument("-o", "--output", type=Path, help="write every time there, as JSON")
    args = parser.parse_args()

    shapes, rounds = draw_shapes(args.count, args.seed), math.ceil(args.count / args.processes)
    fork = multiprocessing.get_context("fork")  # nothing has used CUDA yet
    with fork.Manager() as shared, fork.Pool(args.processes) as pool:
        common = (rounds, args.backward, shared.Barrier(args.processes), shared.Lock())
        jobs = [(shapes[i :: args.processes], *common) for i in range(args.processes)]
        rows = [row for share in pool.starmap(measure, jobs, chunksize=1) for row in share]
    if args.output:
        args.output.write_text(json.dumps(rows))
    return int(report(rows, args.worst) > 0)


if __name__ == "__main__":
    raise SystemExit(main())
