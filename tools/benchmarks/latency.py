"""Measures what MaskL costs the host, from Python, beside FlexAttention and cuDNN.

Host time is the median, over bursts of 100 calls on small tensors, of the wall time to queue one call. The device is
idle before each burst, and the queue never fills. Time to the first result runs from the text to a synchronised output,
in a new process whose device is already initialised: once with an empty disk cache, and again with what that left.
Time to the first gradients is what a forward and backward pass then add.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import maskl
import torch

BURST = 100
NEW_MASKS = ["causal", "causal && doc[q] == doc[kv]", "window(w) || (doc[q] > 2 && doc[q] == doc[kv])"]


class Problem:
    def __init__(self, device: str) -> None:
        self.device = device
        self.length, heads = (256, 8) if device == "cuda" else (2, 1)
        self.q, self.k, self.v = torch.randn(3, 1, heads, self.length, 128, dtype=torch.bfloat16, device=device)
        self.params: dict[str, Any] = {"doc": torch.arange(self.length, device=device) // 50, "w": 100}
        self.synchronize()

    def synchronize(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def params_of(self, attention: maskl.Attention) -> dict[str, Any]:
        return {name: self.params[name] for name in attention.parameters}

    def host_us(self, call: Callable[[], object]) -> float:
        times = []
        for _ in range(31):
            began = time.perf_counter()
            for _ in range(BURST):
                call()
            times.append((time.perf_counter() - began) / BURST * 1e6)
            self.synchronize()
        return median(times)


def report(what: str, figure: float, unit: str) -> None:
    print(f"{what:78} {figure:9.1f} {unit}", flush=True)


def time_maskl(problem: Problem) -> None:
    q, k, v = problem.q, problem.k, problem.v

    def time_mask(mask: str) -> None:
        attention = maskl.compile(mask)
        params = problem.params_of(attention)
        plan, out = attention.plan(q, k, v, params=params), torch.empty_like(q)
        workspace = q.new_empty(attention.workspace_bytes(q, k, v, params=params), dtype=torch.uint8)
        calls: dict[str, Callable[[], object]] = {
            "planned": lambda: attention(q, k, v, params=params, plan=plan),
            "planned, with out= and workspace=": lambda: attention(
                q, k, v, params=params, plan=plan, out=out, workspace=workspace
            ),
            "maskl.attention, without a plan": lambda: maskl.attention(q, k, v, mask, params=params),
        }
        for name, call in calls.items():
            report(f"host time, {mask}: {name}", problem.host_us(call), "us")

    for mask in NEW_MASKS[:2]:
        time_mask(mask)
    blocks = maskl.flex.create_block_mask(is_causal, None, None, problem.length, problem.length, problem.device)
    through_flex = problem.host_us(lambda: maskl.flex.flex_attention(q, k, v, block_mask=blocks))
    report("host time, causal: maskl.flex", through_flex, "us")
    doc = problem.params["doc"]
    same = maskl.flex.and_masks(is_causal, lambda b, h, q, kv: doc[q] == doc[kv])
    documents = maskl.flex.create_block_mask(same, None, None, problem.length, problem.length, problem.device)
    through_flex = problem.host_us(lambda: maskl.flex.flex_attention(q, k, v, block_mask=documents))
    report(f"host time, {NEW_MASKS[1]}: maskl.flex", through_flex, "us")


def is_causal(b: torch.Tensor, h: torch.Tensor, q: torch.Tensor, kv: torch.Tensor) -> torch.Tensor:
    return q >= kv


def time_peers(problem: Problem) -> None:
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    q, k, v = problem.q, problem.k, problem.v
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        cudnn = problem.host_us(lambda: torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True))
    report("host time, causal: cuDNN", cudnn, "us")

    began = time.perf_counter()
    blocks = create_block_mask(is_causal, None, None, problem.length, problem.length, problem.device)
    flex = torch.compile(flex_attention, dynamic=False)
    flex(q, k, v, block_mask=blocks)
    problem.synchronize()
    report("first result, causal: FlexAttention, with its caches as found", (time.perf_counter() - began) * 1e3, "ms")
    report("host time, causal: FlexAttention", problem.host_us(lambda: flex(q, k, v, block_mask=blocks)), "us")


def first_results_ms(problem: Problem) -> dict[str, float]:
    def time_call(mask: str, q: torch.Tensor) -> float:
        began = time.perf_counter()
        attention = maskl.compile(mask)
        out = attention(q, problem.k, problem.v, params=problem.params_of(attention))
        if q.requires_grad:
            torch.autograd.grad(out, q, out)
        problem.synchronize()
        return (time.perf_counter() - began) * 1e3

    results = {f"first result, {mask}": time_call(mask, problem.q) for mask in NEW_MASKS}
    learned = problem.q.clone().requires_grad_()
    torch.autograd.grad(learned.clone(), learned, problem.q)  # starts autograd, which is no part of MaskL's time
    problem.synchronize()
    return results | {f"first gradients, {mask}": time_call(mask, learned) for mask in NEW_MASKS}


def time_first_results(device: str) -> None:
    with tempfile.TemporaryDirectory() as cache:
        for state in ("compiled", "from disk"):
            command = [sys.executable, __file__, "--device", device, "--child"]
            printed = subprocess.check_output(command, env={**os.environ, "MASKL_CACHE_DIR": cache})
            for what, ms in json.loads(printed).items():
                report(f"{what}: {state}", ms, "ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="on the CPU, calls also compute")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()

    problem = Problem(args.device)
    if args.child:
        print(json.dumps(first_results_ms(problem)))
        return
    print(torch.cuda.get_device_name() if args.device == "cuda" else "CPU", "with torch", torch.__version__)
    time_maskl(problem)
    time_first_results(args.device)
    if args.device == "cuda" and not args.no_peers:
        time_peers(problem)


if __name__ == "__main__":
    main()
