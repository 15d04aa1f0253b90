"""Times the CPU back end beside PyTorch's scaled_dot_product_attention, on the same threads.

The problem is 4,096 tokens, 8 heads and dim 64. MaskL's time includes planning. PyTorch gets is_causal for the
causal mask, and for the others a dense mask that is built beforehand. The two take turns, and each figure is the least
wall time of its rounds.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import maskl
import torch
from torch.nn.functional import scaled_dot_product_attention

TOKENS, HEADS, DIM = 4096, 8, 64
DOCUMENTS = "causal && doc[q] == doc[kv]"
IMAGE = "abs(q // 64 - kv // 64) <= 6 && abs(q % 64 - kv % 64) <= 6"
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2}


def least_ms(calls: list[Callable[[], object]], rounds: int) -> list[float]:
    least = [float("inf")] * len(calls)
    for _ in range(rounds):
        for i, call in enumerate(calls):
            time.sleep(0.02)  # PyTorch's idle threads spin for a while, and would slow what comes next.
            began = time.perf_counter()
            call()
            least[i] = min(least[i], (time.perf_counter() - began) * 1e3)
    return least


def document_ids(tokens: int, mean_length: int) -> torch.Tensor:
    return (torch.rand(tokens) < 1 / mean_length).cumsum(0).int()


def compare_forward(dtype: torch.dtype, doc: torch.Tensor, threads: int, rounds: int) -> None:
    q, k, v = torch.randn(3, 1, HEADS, TOKENS, DIM, dtype=dtype)
    positions = torch.arange(TOKENS)
    distance = positions[:, None] - positions
    in_rows, in_columns = ((axis[:, None] - axis).abs() <= 6 for axis in (positions // 64, positions % 64))
    cases: list[tuple[str, dict[str, Any], dict[str, Any]]] = [
        ("true", {}, {}),
        ("causal", {}, {"is_causal": True}),
        ("window(256)", {}, {"attn_mask": (distance >= 0) & (distance < 256)}),
        (DOCUMENTS, {"doc": doc}, {"attn_mask": (distance >= 0) & (doc[:, None] == doc)}),
        (IMAGE, {}, {"attn_mask": in_rows & in_columns}),
    ]
    print(f"{dtype!s:60} {'MaskL ms':>9} {'PyTorch ms':>11} {'speed-up':>9}")
    for mask, params, options in cases:
        ours = partial(maskl.compile(mask), q, k, v, params=params, threads=threads)
        theirs = partial(scaled_dot_product_attention, q, k, v, **options)
        torch.testing.assert_close(ours(), theirs(), atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])
        our_ms, their_ms = least_ms([ours, theirs], rounds)
        print(f"{mask:60} {our_ms:9.1f} {their_ms:11.1f} {their_ms / our_ms:9.2f}", flush=True)


def time_block_mask(threads: int, rounds: int) -> None:
    tokens = 1 << 20
    shape = torch.empty(1, 1, 1, DIM).expand(1, 1, tokens, DIM)
    params = {"doc": document_ids(tokens, 2000)}
    blocks = partial(maskl.compile(DOCUMENTS).block_mask, shape, shape, params=params, threads=threads)
    print(f"128 x 128 blocks of causal documents at 2^20 tokens: {least_ms([blocks], rounds)[0]:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    print(f"PyTorch {torch.__version__}, {args.threads} threads")
    doc = document_ids(TOKENS, 200)
    for dtype in TOLERANCES:
        compare_forward(dtype, doc, args.threads, args.rounds)
    time_block_mask(args.threads, args.rounds)


if __name__ == "__main__":
    main()
