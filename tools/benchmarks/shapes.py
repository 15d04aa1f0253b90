"""Times MaskL beside the best back end of PyTorch's scaled_dot_product_attention on seeded random shapes, on one GPU.

It prints the shapes on which MaskL is furthest behind, and fails if one is more than 10% and 5 us behind. Processes
compile for their shapes side by side, and then take turns on the GPU. A back end that crashes on a shape is left
out for it; if MaskL does, that is a failure too. Either way a new process goes on with the rest.
"""

import argparse
import json
import math
import multiprocessing
import random
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from itertools import pairwise, takewhile
from multiprocessing.connection import Connection, wait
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
HUNG_SECONDS = 60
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


Faults = dict[tuple[Shape, str], str]
"""What went wrong, by shape and contender."""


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


def flush_buffer() -> Tensor:
    return torch.empty(128 << 20, dtype=torch.int8, device="cuda")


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


class Runner:
    """In a process of its own. A fault on the GPU ends a process's use of it, so each contender is announced first."""

    def __init__(self, backward: bool, left_out: Faults, parent: Connection) -> None:
        self.backward, self.left_out, self.parent = backward, left_out, parent

    @contextmanager
    def running(self, shape: Shape, who: str) -> Iterator[None]:
        self.parent.send(("running", shape, who))
        yield
        torch.cuda.synchronize()

    def calls_for(self, shape: Shape) -> Calls:
        with self.running(shape, "maskl"):
            qkv = tensors_of(shape, self.backward)
            ours, calls = passes("maskl", with_maskl(shape, qkv), qkv)
        agreements = []
        for back_end in [each for each in BACK_ENDS if (shape, each.name) not in self.left_out]:
            with self.running(shape, back_end.name):
                try:
                    theirs, more = passes(back_end.name, partial(with_sdpa, shape, qkv, back_end), qkv)
                except torch.OutOfMemoryError:
                    raise
                except RuntimeError:  # that back end lacks the case, unless waiting for the GPU fails too
                    continue
                agreements.append(bool((ours - theirs).float().norm() <= 0.01 * theirs.float().norm()))
                calls |= more if agreements[-1] else {}
        if agreements and not any(agreements):
            with self.running(shape, "maskl"):
                raise ArithmeticError("it disagrees with every back end")
        return calls

    def rows_of(self, shape: Shape, flush: Tensor) -> Iterator[dict[str, Any]]:
        times: dict[str, dict[str, float]] = {"forward": {}, "backward": {}}
        for name, call in self.calls_for(shape).items():
            step, who = name.split()
            with self.running(shape, who):
                times[step][who] = time_burst(call, flush, calls=3, rests=False)
        for step, of_step in times.items():
            if len(of_step) > 1:
                ours = of_step.pop("maskl")
                yield {"shape": asdict(shape), "pass": step, "maskl": ours, "sdpa": min(of_step.values())}

    def run(self, shapes: list[Shape], deadline: float) -> None:
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        try:
            ready = []
            for shape in takewhile(lambda _: time.monotonic() < deadline, shapes):
                self.calls_for(shape)  # MaskL and cuDNN keep what they compile
                torch.cuda.empty_cache()
                ready.append(shape)
            self.parent.send(("ready",))
            self.parent.recv()
            flush = flush_buffer()
            time_burst(lambda: None, flush)  # loading a burst's own kernels would keep the host from running ahead
            for shape in ready:
                self.parent.send(("timed", shape, list(self.rows_of(shape, flush))))
            torch.cuda.empty_cache()
            self.parent.send(("done",))
            self.parent.recv()  # tearing down a CUDA context would disturb the next process
        except Exception as failure:
            self.parent.send(("failed", f"{type(failure).__name__}: {failure}".splitlines()[0]))


class Share:
    """Some shapes, and the process that measures them now."""

    def __init__(self, shapes: list[Shape], backward: bool, faults: Faults, deadline: float) -> None:
        self.shapes, self.backward, self.faults, self.deadline = shapes, backward, faults, deadline
        self.start()

    def start(self) -> None:
        fork = multiprocessing.get_context("fork")  # this process never starts CUDA
        self.pipe, other_end = fork.Pipe()
        runner = Runner(self.backward, self.faults, other_end)
        self.process = fork.Process(target=runner.run, args=(self.shapes, self.deadline), daemon=True)
        self.process.start()
        other_end.close()
        self.running: tuple[Shape, str] | None = None

    def receive(self, rows: list[dict[str, Any]]) -> str:
        """Takes one message, and gives its kind."""
        rest: list[Any]
        try:
            kind, *rest = self.pipe.recv() if self.pipe.poll(HUNG_SECONDS) else ("failed", "it hangs")
        except (EOFError, OSError):
            kind, rest = "failed", ["its process died"]
        if kind == "running":
            self.running = rest[0], rest[1]
        elif kind == "timed":
            self.shapes.remove(rest[0])
            rows += rest[1]
        elif kind == "failed":
            self.process.kill()
            if self.running is None or self.running in self.faults:
                raise SystemExit(f"A process failed outside of any contender: {rest[0]}")
            self.faults[self.running] = rest[0]
            print(f"{self.running[1]} FAILED on {self.running[0]}: {rest[0]}", flush=True)
            self.shapes = [shape for shape in self.shapes if (shape, "maskl") not in self.faults]
        return str(kind)


def measure(shares: list[Share], rows: list[dict[str, Any]], save: Callable[[], None]) -> None:
    while shares:
        compiling, again = list(shares), []
        while compiling:
            heard = wait([share.pipe for share in compiling], HUNG_SECONDS)
            for share in [each for each in compiling if each.pipe in heard or not heard]:
                kind = share.receive(rows)
                if kind == "ready":
                    compiling.remove(share)
                elif kind == "failed":
                    share.start()
                    save()
        for share in shares:
            share.pipe.send("your turn")
            while (kind := share.receive(rows)) not in ("done", "failed"):
                pass
            again += [share] * (kind == "failed")
            save()
        for share in shares:
            share.process.kill()
        for share in again:
            share.start()
        shares = again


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
    parser.add_argument("--processes", type=int, default=16)
    parser.add_argument("--timeout", type=float, default=600, help="leave out shapes not compiled in so many seconds")
    parser.add_argument("-o", "--output", type=Path, help="write every time there, as JSON")
    args = parser.parse_args()

    # Shapes that need the same kernels go to the same process.
    shapes = sorted(draw_shapes(args.count, args.seed), key=lambda shape: (shape.dim, shape.causal))
    bounds = [len(shapes) * share // args.processes for share in range(args.processes + 1)]
    rows: list[dict[str, Any]] = []
    faults: Faults = {}

    def save() -> None:
        failures = [{"shape": asdict(shape), "contender": who, "failure": why} for (shape, who), why in faults.items()]
        if args.output:
            args.output.write_text(json.dumps(rows + failures))

    deadline = time.monotonic() + args.timeout
    try:
        measure([Share(shapes[a:b], args.backward, faults, deadline) for a, b in pairwise(bounds)], rows, save)
    finally:
        save()
        behind = report(rows, args.worst)
    return int(behind > 0 or any(who == "maskl" for _, who in faults))


if __name__ == "__main__":
    raise SystemExit(main())
