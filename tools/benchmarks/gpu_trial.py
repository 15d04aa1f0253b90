"""One workload of gpu.py: its tensors, the check of each contender's results, and the timing."""

import math
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any

import torch
from gpu_census import Census, least_work
from gpu_contenders import CONTENDERS
from gpu_problem import Workload
from torch import Tensor

SAMPLED_ROWS, SAMPLED_PAIRS = 64, 2**24
OUTPUT_BOUNDS = {torch.bfloat16: 4e-3, torch.float16: 6e-4}  # on the relative L2 error; gradients get twice as much
OTHERS_SLACK = 4  # their check only has to show that they compute the same thing

BURSTS, CALLS_IN_A_BURST = 3, 5
REST_SECONDS = 0.03
SPIN_CYCLES = 2_000_000  # for each call of a burst
SLOW_MS = 20  # one call is enough to time this
FLUSH_BYTES = 256 * 2**20


class Reference:
    """Attention in float32 for a few rows of two sequences. Only they get a gradient, so all gradients are known."""

    def __init__(self, workload: Workload, qkv: list[Tensor]) -> None:
        shape, device = workload.shape, qkv[0].device
        self.bound = OUTPUT_BOUNDS[shape.dtype]
        self.sequences = torch.randperm(shape.batch, device=device)[:2]
        count = len(self.sequences)
        rows = min(SAMPLED_ROWS, SAMPLED_PAIRS // (count * shape.heads * shape.kv_len) + 1)
        self.rows = torch.randperm(shape.length, device=device)[:rows]

        def exact(tensor: Tensor) -> Tensor:
            return tensor.detach().float().requires_grad_(tensor.requires_grad)

        q, k, v = exact(self.sampled(qkv[0])), exact(qkv[1][self.sequences]), exact(qkv[2][self.sequences])
        tables = {name: exact(table) for name, table in workload.tables.items()}
        scores = (q.reshape(count, shape.kv_heads, -1, shape.dim) @ k.mT).view(*q.shape[:3], -1) / math.sqrt(shape.dim)
        at = workload.indices(self.sequences, self.rows)
        if workload.score_mod:
            scores = workload.score_mod(scores, *at, **tables)
        if workload.mask_mod:
            kept = workload.mask_mod(*at)
            weights = scores.where(kept, torch.finfo().min).softmax(-1).where(kept, 0)  # a row with no key gives 0
        else:
            weights = scores.softmax(-1)
        out = (weights.view(count, shape.kv_heads, -1, shape.kv_len) @ v).view(*q.shape[:3], -1)
        self.out = out.detach()
        if q.requires_grad:
            self.d_out = torch.randn_like(out, dtype=shape.dtype)
            learned = {id(workload.tables[name]): table for name, table in tables.items() if table.requires_grad}
            found = torch.autograd.grad(out, (q, k, v, *learned.values()), self.d_out.float())
            self.d_qkv, self.d_tables = found[:3], dict(zip(learned, found[3:], strict=True))

    def sampled(self, like_q: Tensor) -> Tensor:
        return like_q[:, :, self.rows][self.sequences]

    def output_error(self, out: Tensor) -> float:
        return relative_error(self.sampled(out.detach()), self.out)

    def gradient_error(self, out: Tensor, qkv: list[Tensor], learned: Sequence[Tensor]) -> float:
        d_out = torch.zeros_like(qkv[0])  # laid out like the timed one, because cuDNN keeps the first strides it sees
        d_out[self.sequences[:, None], :, self.rows] = self.d_out.transpose(1, 2)
        dq, dk, dv, *others = torch.autograd.grad(out, [*qkv, *learned], d_out, retain_graph=True)
        errors = list(map(relative_error, (self.sampled(dq), dk[self.sequences], dv[self.sequences]), self.d_qkv))
        for table, gradient in zip(learned, others, strict=True):
            if id(table) in self.d_tables:
                errors.append(relative_error(gradient, self.d_tables[id(table)]))
        return max(errors)


def relative_error(got: Tensor, exact: Tensor) -> float:
    return float((torch.dist(got.float(), exact) / torch.linalg.vector_norm(exact)).nan_to_num(math.inf))


def within(bound: float, error: float) -> dict[str, Any]:
    if error > bound:
        raise ArithmeticError(f"the relative error is {error:.1e}, and the bound {bound:.1e}")
    return {"error": error}


def time_burst(call: Callable[[], object], flush: Tensor, calls: int = CALLS_IN_A_BURST, rests: bool = True) -> float:
    """Milliseconds on the device for one call. Without the rest, the card lowers its clock to save power."""
    event: Any = partial(torch.cuda.Event, enable_timing=True)
    spans = [(event(), event()) for _ in range(calls)]
    time.sleep(REST_SECONDS if rests else 0)
    spin: Any = torch.cuda._sleep
    spin(SPIN_CYCLES * calls * (2 if rests else 1))  # lets the host queue every call before the first one starts
    for before, after in spans:
        flush.fill_(0)
        before.record()
        call()
        after.record()
    torch.cuda.synchronize()
    return float(median(before.elapsed_time(after) for before, after in spans))


@contextmanager
def interrupted_at(deadline: float | None) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise TimeoutError("it was not ready within --timeout")

    if deadline is not None:
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), 0.001))
    try:
        yield
    finally:
        if deadline is not None:
            signal.setitimer(signal.ITIMER_REAL, 0)


def operands(workload: Workload, trains: bool, device: torch.device) -> list[Tensor]:
    shape, cache = workload.shape, workload.cache

    def normal(length: int, heads: int) -> Tensor:
        return torch.randn(shape.batch, length, heads, shape.dim, dtype=shape.dtype, device=device).transpose(1, 2)

    def cached() -> Tensor:
        tensor = normal(shape.kv_len, shape.kv_heads)
        if cache:
            tensor[1:, :, : cache.shared_keys] = tensor[0, :, : cache.shared_keys]
            tensor.copy_(tensor.to(workload.key_dtype))
        return tensor

    q, k = normal(shape.length, shape.heads), cached()
    return [each.requires_grad_(trains) for each in (q, k, k[..., : shape.latent] if shape.latent else cached())]


class Trial:
    """`results[contender][direction]` gets an `error` and `ms`, or a `failure`."""

    def __init__(
        self,
        workload: Workload,
        contenders: list[str],
        backward: bool,
        device: torch.device,
        deadline: float | None = None,
    ) -> None:
        self.workload, self.backward = workload, backward and workload.trains
        self.results: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
        self.calls: dict[tuple[str, str], Callable[[], object]] = {}
        self.qkv = operands(workload, self.backward, device)
        self.d_out = torch.randn_like(self.qkv[0]) if self.backward else None
        self.census = Census(workload, device)
        reference = Reference(workload, self.qkv)
        for contender in contenders:
            torch.cuda.empty_cache()  # many trials share the card
            try:
                with interrupted_at(deadline):
                    self.enter(contender, reference)
            except Exception as failure:
                direction = "backward" if (contender, "forward") in self.calls else "forward"
                self.results[contender][direction] = {"failure": f"{type(failure).__name__}: {failure}"[:500]}

    def enter(self, contender: str, reference: Reference) -> None:
        entry = CONTENDERS[contender](self.workload, self.qkv, self.census)
        if entry is None:
            return
        results, bound = self.results[contender], reference.bound * (1 if contender == "maskl" else OTHERS_SLACK)
        out = entry.attend()
        results["forward"] = within(bound, reference.output_error(out))
        self.calls[contender, "forward"] = entry.attend
        if self.backward:
            results["backward"] = within(2 * bound, reference.gradient_error(out, self.qkv, entry.learned))
            inputs = [*self.qkv, *entry.learned]
            self.calls[contender, "backward"] = partial(torch.autograd.grad, out, inputs, self.d_out, retain_graph=True)
        if entry.plan:
            results["plan"], self.calls[contender, "plan"] = {}, entry.plan

    def time(self) -> None:
        """The contenders take turns, so that a drift in the card's clock touches them all alike."""
        flush = self.qkv[0].new_empty(FLUSH_BYTES, dtype=torch.uint8)
        plans = [key for key in self.calls if key[1] == "plan"]  # backward refuses a plan that was updated
        for keys in ([key for key in self.calls if key not in plans], plans):
            for key in keys:
                self.calls[key]()  # takes its memory from the driver
            times = {key: time_burst(self.calls[key], flush, calls=1, rests=False) for key in keys}
            bursts: dict[tuple[str, str], list[float]] = {key: [] for key in keys if is_worth_bursts(key, times)}
            for _ in range(BURSTS):
                for key, found in bursts.items():
                    found.append(time_burst(self.calls[key], flush))
            for (contender, direction), ms in (times | {key: median(found) for key, found in bursts.items()}).items():
                self.results[contender][direction]["ms"] = ms

    def record(self) -> dict[str, Any]:
        workload, shape = self.workload, self.workload.shape
        sizes = {name: getattr(shape, name) for name in ("batch", "length", "kv_len", "heads", "kv_heads", "dim")}
        return sizes | {
            "dtype": str(workload.key_dtype).removeprefix("torch."),
            "mask": workload.mask,
            "score": workload.score,
            "density": self.census.density,
            "work": least_work(workload, self.census),
            "results": self.results,
        }


def is_worth_bursts(key: tuple[str, str], rough_ms: dict[tuple[str, str], float]) -> bool:
    """Not if it is slow, or one of several back ends and far behind the best of them."""
    library, direction = key[0].split(".")[0], key[1]
    best = min(ms for other, ms in rough_ms.items() if other[0].split(".")[0] == library and other[1] == direction)
    return rough_ms[key] < min(SLOW_MS, 1.3 * best + 0.01)
