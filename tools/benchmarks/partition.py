"""Reports how evenly a partition spreads work over ranks, and how many keys and values it moves.

These are counts from the block mask, so they need neither a GPU nor a process group. Beside each partition stands the
usual zigzag, in which rank r of n holds chunks r and 2n - 1 - r of 2n. The documents are synthetic and seeded. It fails
if a heaviest rank passes the mean by more than 3%.
"""

import argparse
import sys
import time
from typing import Any

import maskl
import numpy as np
from maskl.experimental import distributed
from numpy.typing import NDArray

DOCUMENTS = "causal && doc[q] == doc[kv]"
MOST_IMBALANCE = 1.03
BYTES_PER_TOKEN = 2 * 8 * 128 * 2  # K and V, of 8 heads of dim 128 in bf16


def documents(length: int, median: int, sigma: float, seed: int) -> dict[str, Any]:
    """Ids of documents whose lengths are log-normal."""
    sizes = np.random.default_rng(seed).lognormal(np.log(median), sigma, length)
    return {"doc": np.searchsorted(np.ceil(sizes).cumsum(), np.arange(length), "right").astype(np.int32)}


def zigzag_imbalance(mask: str, params: dict[str, Any], length: int, ranks: int) -> float:
    shaped: NDArray[np.float16] = np.broadcast_to(np.float16(0), (1, 1, length, 64))
    work = np.count_nonzero(maskl.compile(mask).block_mask(shaped, shaped, params=params).blocks[0, 0], axis=1)
    chunks = np.arange(len(work)) * 2 * ranks // len(work)
    loads = np.bincount(np.minimum(chunks, 2 * ranks - 1 - chunks), work, ranks)
    return float(loads.max() / loads.mean())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--len", type=int, default=1 << 20, dest="length")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    length, ranks = options.length, options.ranks
    if length < 1 or ranks < 2:
        parser.error("it takes at least one token and two ranks")
    masks = {
        "Causal": ("causal", {}),
        "Window of 4,096": ("window(4096)", {}),
        "Window of 4,096, with sinks": ("window(4096) || (causal && kv < 4)", {}),
        "Documents (2,000, 0.8)": (DOCUMENTS, documents(length, 2000, 0.8, options.seed)),
        "Documents (1,000, 2)": (DOCUMENTS, documents(length, 1000, 2, options.seed)),
        "Documents (30,000, 1)": (DOCUMENTS, documents(length, 30_000, 1, options.seed)),
    }

    gathered = length * (ranks - 1) / ranks
    print(f"{length:,} tokens, {ranks} ranks; an all-gather brings each {gathered * BYTES_PER_TOKEN / 2**20:,.0f} MiB")
    print("| Mask | Heaviest / mean | Zigzag's | MiB received, mean | Most | Of an all-gather | CPU seconds |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    worst = 1.0
    for name, (mask, params) in masks.items():
        began = time.process_time()
        partition = distributed.partition(mask, length, ranks, params=params)
        seconds = time.process_time() - began
        mebibytes = partition.received * BYTES_PER_TOKEN / 2**20
        worst = max(worst, partition.imbalance)
        print(
            f"| {name} | {partition.imbalance:.3f} | {zigzag_imbalance(mask, params, length, ranks):.3f} "
            f"| {mebibytes.mean():,.0f} | {mebibytes.max():,.0f} | {partition.received.mean() / gathered:.1%} "
            f"| {seconds:.1f} |",
            flush=True,
        )
    return 1 if worst > MOST_IMBALANCE else 0


if __name__ == "__main__":
    sys.exit(main())
