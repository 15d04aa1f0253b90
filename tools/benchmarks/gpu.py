"""Times attention on a GPU, forward and backward: MaskL, PyTorch's SDPA on each back end, and compiled FlexAttention.

    python tools/benchmarks/gpu.py -o run.json
    python tools/benchmarks/gpu_report.py run.json --chart chart.svg

SDPA gets a flag where it has one, and otherwise a dense mask of up to 1 GiB. A result is timed only if it matches
float32 attention on sampled rows.

Times are the device's, and leave out planning. A figure is the median of three bursts, and a burst the median of five
calls; what takes over 20 ms is timed once. A rest of 40 ms comes before each burst, and L2 is flushed before each call.
Workloads compile side by side, each in its own process, and then have the card one at a time. The exit status is 1 if
MaskL failed; the other results are kept.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import time
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from gpu_contenders import CONTENDERS
from gpu_field import KINDS, WORKLOADS
from gpu_trial import Trial

GRACE_SECONDS = 10  # for a worker to give up on a contender by itself


def describe_machine() -> dict[str, Any]:
    cudnn_version: Any = torch.backends.cudnn.version
    return {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "cudnn": cudnn_version()}


def work(name: str, args: argparse.Namespace, parent: Connection, parents_end: Connection) -> None:
    parents_end.close()  # so that waiting ends if the parent dies
    deadline = time.monotonic() + args.timeout
    warnings.simplefilter("ignore")  # each back end of SDPA says why it cannot run
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with torch.device("cuda") as device:
        workload = WORKLOADS[name]()
    trial = Trial(workload, args.only, not args.forward_only, device, deadline)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    parent.send(describe_machine())
    parent.recv()
    trial.time()
    torch.cuda.empty_cache()
    parent.send({"kind": KINDS.get(name), **trial.record()})
    parent.recv()  # tearing down a CUDA context would disturb the next workload


class Worker:
    """A workload's process. If it crashes or hangs, only that workload is lost."""

    def __init__(self, name: str, args: argparse.Namespace) -> None:
        self.name = name
        self.failure: str | None = None
        context = multiprocessing.get_context("fork")  # safe, because this process never starts CUDA
        self.pipe, other_end = context.Pipe()
        self.process = context.Process(target=work, args=(name, args, other_end, self.pipe), daemon=True)
        self.process.start()
        other_end.close()

    def answer(self, deadline: float) -> Any:
        try:
            if self.pipe.poll(max(deadline - time.monotonic(), 0)):
                return self.pipe.recv()
            self.failure = "no answer within --timeout"
        except (EOFError, OSError):
            self.failure = "its process died"
        self.process.kill()
        self.process.join()
        return None

    def measure(self, seconds: float) -> Any:
        if self.process.is_alive():
            self.pipe.send("your turn")
        record = None if self.failure else self.answer(time.monotonic() + seconds)
        return record or {"failure": self.failure}


def measure_together(names: list[str], args: argparse.Namespace, run: dict[str, Any]) -> Iterator[str]:
    """Adds to `run`, and gives each name when its results are there."""
    workers = [Worker(name, args) for name in names]
    began = time.monotonic()
    for worker in workers:
        run["machine"] = worker.answer(began + args.timeout + GRACE_SECONDS) or run["machine"]
    print(f"Compiled and checked in {time.monotonic() - began:.0f} s", flush=True)
    for worker in workers:
        run["workloads"][worker.name] = worker.measure(args.timeout)
        yield worker.name
    for worker in workers:
        worker.process.kill()
    for worker in workers:
        worker.process.join()


def show(name: str, record: dict[str, Any]) -> bool:
    """Prints a workload's results, and says whether MaskL gave them all."""
    if "failure" in record:
        print(f"{name:16} FAILED: {record['failure']}", flush=True)
        return False
    passed = True
    for contender, directions in record["results"].items():
        line = f"{name:16} {contender:14}"
        for direction, result in directions.items():
            if "failure" in result:
                line += f"  {direction} FAILED: {result['failure']}"
                passed &= contender != "maskl"
            else:
                line += f"  {direction} {result['ms']:7.3f} ms"
                line += f", error {result['error']:.1e}" if "error" in result else ""
        print(line, flush=True)
    return passed


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "names", nargs="*", metavar="WORKLOAD", help=f"{', '.join(WORKLOADS)} (default: the first {len(KINDS)})"
    )
    parser.add_argument(
        "--only",
        type=lambda text: text.split(","),
        default=list(CONTENDERS),
        metavar="A,B",
        help=f"contenders, out of {', '.join(CONTENDERS)}, and sdpa for all its back ends",
    )
    parser.add_argument("--forward-only", action="store_true")
    parser.add_argument(
        "--jobs",
        type=int,
        default=min(len(WORKLOADS), 2 * (os.cpu_count() or 1)),
        help="workloads that are held at once, each in about 3 GiB of the GPU (default: %(default)s)",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=300,
        metavar="SECONDS",
        help="contenders that are still compiling after this are left out (default: %(default)s)",
    )
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="JSON, written anew after each workload")
    args = parser.parse_args()
    args.names = args.names or list(KINDS)
    back_ends = [name for name in CONTENDERS if name.startswith("sdpa.")]
    args.only = [name for given in args.only for name in (back_ends if given == "sdpa" else [given])]
    for kind, given, known in (("workload", args.names, WORKLOADS), ("contender", args.only, CONTENDERS)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"there is no {kind} '{unknown[0]}'; there are {', '.join(known)}")
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    return args


def main() -> int:
    args = parse_arguments()
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asks without starting CUDA
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU")
    if "flex" in args.only:
        importlib.import_module("torch._inductor.compile_fx")  # once, and not in every worker
    run: dict[str, Any] = {"machine": None, "workloads": {}}
    passed = True
    for first in range(0, len(args.names), args.jobs):
        for name in measure_together(args.names[first : first + args.jobs], args, run):
            passed &= show(name, run["workloads"][name])
            if args.output:
                args.output.write_text(json.dumps(run, indent=1) + "\n")
    print(run["machine"])
    return int(not passed)


if __name__ == "__main__":
    raise SystemExit(main())
