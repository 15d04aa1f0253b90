"""One workload of gpu.py: its tensors, the check of each contender's results, and the timing."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from statistics import median
from typing import Any

import torch
from gpu_contenders import CONTENDERS, STRIPE
from gpu_workloads import Workload
from torch import Tensor

SAMPLED_ROWS = 64
OUTPUT_BOUNDS = {torch.bfloat16: 4e-3, torch.float16: 6e-4}  # on the relative L2 error; gradients get twice as much

BURSTS, CALLS_IN_A_BURST = 5, 5
REST_SECONDS, SPIN_CYCLES = 0.03, 50_000_000
FLUSH_BYTES = 256 * 2**20


def indices(workload: Workload, rows: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """b, h, q and kv, which broadcast to [batch, heads, rows, keys]."""
    shape = workload.shape
    b, h, kv = (torch.arange(size, device=rows.device) for size in (shape.batch, shape.heads, shape.length))
    return b.view(-1, 1, 1, 1), h.view(-1, 1, 1), rows.view(-1, 1), kv


def count_kept_pairs(workload: Workload, device: torch.device) -> int:
    shape = workload.shape
    if not workload.mask_mod:
        return shape.batch * shape.heads * shape.length**2
    in_one_head = 0
    for rows in torch.split(torch.arange(shape.length, device=device), STRIPE):
        kept = workload.mask_mod(*indices(workload, rows))
        in_one_head += int(kept.expand(shape.batch, 1, len(rows), shape.length).count_nonzero())
    return in_one_head * shape.heads


class Reference:
    """Attention in float32 for a few rows. Only they get a gradient, so the gradients of all keys are known too."""

    def __init__(self, workload: Workload, qkv: list[Tensor]) -> None:
        shape = workload.shape
        self.bound = OUTPUT_BOUNDS[shape.dtype]
        self.rows = torch.randperm(shape.length, device=qkv[0].device)[:SAMPLED_ROWS]
        q, k, v = (each.detach().float().requires_grad_() for each in (qkv[0][:, :, self.rows], *qkv[1:]))
        grouped = partial(torch.reshape, shape=(shape.batch, shape.kv_heads, -1, shape.dim))
        scores = (grouped(q) @ k.mT).view(*q.shape[:3], -1) / math.sqrt(shape.dim)
        at = indices(workload, self.rows)
        if workload.score_mod:
            scores = workload.score_mod(scores, *at)
        if workload.mask_mod:
            kept = workload.mask_mod(*at)
            weights = scores.where(kept, torch.finfo().min).softmax(-1).where(kept, 0)  # a row with no key gives 0
        else:
            weights = scores.softmax(-1)
        out = (weights.view(shape.batch, shape.kv_heads, -1, shape.length) @ v).view_as(q)
        self.out = out.detach()
        self.d_out = torch.randn_like(out, dtype=shape.dtype)
        self.gradients = torch.autograd.grad(out, (q, k, v), self.d_out.float())

    def output_error(self, out: Tensor) -> float:
        return error_within(self.bound, out.detach()[:, :, self.rows], self.out)

    def gradient_error(self, out: Tensor, qkv: list[Tensor]) -> float:
        d_out = torch.zeros_like(qkv[0])  # laid out like the timed one, because cuDNN keeps the first strides it sees
        d_out[:, :, self.rows] = self.d_out
        dq, dk, dv = torch.autograd.grad(out, qkv, d_out, retain_graph=True)
        return max(map(partial(error_within, 2 * self.bound), (dq[:, :, self.rows], dk, dv), self.gradients))


def error_within(bound: float, got: Tensor, exact: Tensor) -> float:
    error = float(torch.dist(got.float(), exact) / torch.linalg.vector_norm(exact))
    if not error <= bound:
        raise ArithmeticError(f"the relative error is {error:.1e}, and the bound {bound:.1e}")
    return error


def time_burst(call: Callable[[], object], flush: Tensor, rests: bool = True) -> float:
    """Milliseconds on the device for one call. Without the rest, the card lowers its clock to save power."""
    event: Any = partial(torch.cuda.Event, enable_timing=True)
    spans = [(event(), event()) for _ in range(CALLS_IN_A_BURST)]
    time.sleep(REST_SECONDS if rests else 0)
    spin: Any = torch.cuda._sleep
    spin(SPIN_CYCLES // (1 if rests else 8))  # lets the host queue every call before the first one starts
    for before, after in spans:
        flush.fill_(0)
        before.record()
        call()
        after.record()
    torch.cuda.synchronize()
    return float(median(before.elapsed_time(after) for before, after in spans))


class Trial:
    """`results[contender][direction]` gets an `error` and `ms`, or a `failure`."""

    def __init__(self, workload: Workload, contenders: list[str], backward: bool, device: torch.device) -> None:
        shape = workload.shape
        self.workload, self.backward = workload, backward
        self.results: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
        self.calls: dict[tuple[str, str], Callable[[], object]] = {}

        def normal(heads: int) -> Tensor:
            sizes = shape.batch, shape.length, heads, shape.dim
            return torch.randn(sizes, dtype=shape.dtype, device=device).transpose(1, 2)

        self.qkv = [normal(heads).requires_grad_(backward) for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
        self.d_out = normal(shape.heads)
        self.kept_pairs = count_kept_pairs(workload, device)
        reference = Reference(workload, self.qkv)
        for contender in contenders:
            torch.cuda.empty_cache()  # many trials share the card
            self.enter(contender, reference)

    def enter(self, contender: str, reference: Reference) -> None:
        direction = "forward"
        try:
            attend = CONTENDERS[contender](self.workload, self.qkv)
            if not attend:
                return
            forward = partial(attend, *self.qkv)
            out = forward()
            self.results[contender][direction] = {"error": reference.output_error(out)}
            self.calls[contender, direction] = forward
            if self.backward:
                direction = "backward"
                self.results[contender][direction] = {"error": reference.gradient_error(out, self.qkv)}
                backward = partial(torch.autograd.grad, out, self.qkv, self.d_out, retain_graph=True)
                self.calls[contender, direction] = backward
        except Exception as failure:
            self.results[contender][direction] = {"failure": f"{type(failure).__name__}: {failure}"[:500]}

    def time(self) -> None:
        """The contenders take turns, so that a drift in the card's clock touches them all alike."""
        flush = self.d_out.new_empty(FLUSH_BYTES, dtype=torch.uint8)
        bursts = defaultdict(list)
        for _ in range(BURSTS):
            for key, call in self.calls.items():
                bursts[key].append(time_burst(call, flush))
        for (contender, direction), times in bursts.items():
            self.results[contender][direction]["ms"] = median(times)

    def record(self) -> dict[str, Any]:
        workload = self.workload
        return {
            **asdict(workload.shape),
            "dtype": str(workload.shape.dtype).removeprefix("torch."),
            "mask": workload.mask,
            "score": workload.score,
            "kept_pairs": self.kept_pairs,
            "results": self.results,
        }
