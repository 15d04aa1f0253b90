#!/usr/bin/env python3
"""Checks that proofs decide nearly every tile of common masks.

A mask passes when the tiles that needed pairwise evaluation number at most twice those that are really partial, plus
one for each row of tiles. The data is synthetic and seeded.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Bindings = dict[str, int | NDArray[np.generic]]

END_OF_TEXT = 2
BLOCK_DIFFUSION = (
    "def blk(i) = i % n // size;q < n ? (kv < n ? blk(q) == blk(kv) : blk(q) > blk(kv)) : kv >= n && blk(q) >= blk(kv)"
)
MULTIMODAL = "(causal && doc[q] == doc[kv] && real[kv]) || (image[q] > 0 && image[q] == image[kv])"


def document_starts(random: np.random.Generator, length: int, median: int) -> NDArray[np.int64]:
    sizes = np.maximum(random.lognormal(np.log(median), 0.8, length), 1).astype(np.int64)
    starts = np.concatenate([[0], np.cumsum(sizes)])
    return np.asarray(starts[starts < length], np.int64)


def run_ids(starts: NDArray[np.int64], length: int) -> NDArray[np.int32]:
    return np.repeat(np.arange(len(starts), dtype=np.int32), np.diff(starts, append=length))


def masks(length: int) -> dict[str, tuple[str, Bindings]]:
    random = np.random.default_rng(0)
    at = np.arange(length)
    starts = document_starts(random, length, 2000)
    doc = run_ids(starts, length)
    short = run_ids(document_starts(random, length, 250), length)
    tokens = random.integers(END_OF_TEXT + 1, 50_000, length)
    tokens[starts[1:] - 1] = END_OF_TEXT
    scales = np.cumsum(np.arange(length) ** 2)
    image = np.where((at % 1900 >= 1000) & (at % 1900 < 1576), at // 1900 + 1, 0)
    layout = (random.random((-(-length // 128), -(-length // 256))) < 0.2).repeat(8, axis=0)
    layout[:, 0] = True
    blocks = -(-length // 64)
    same_document = "causal && doc[q] == doc[kv]"
    return {
        "causal": ("causal", {}),
        "window": ("window(w)", {"w": 1024}),
        "window with sinks": ("causal && (kv < 4 || q - kv < w)", {"w": 2000}),
        "documents from ids": (same_document, {"doc": doc}),
        "short documents": (same_document, {"doc": short}),
        "shuffled ids": ("doc[q] == doc[kv]", {"doc": random.permutation(length)[short]}),
        "documents from offsets": ("causal && segment(starts, q) == segment(starts, kv)", {"starts": starts}),
        "documents from tokens": (
            "def doc(i) = count(tok, eos, i - 1); causal && doc(q) == doc(kv)",
            {"tok": tokens, "eos": END_OF_TEXT},
        ),
        "documents from positions": ("0 <= q - kv <= position[q]", {"position": at - starts[doc]}),
        "prefix": ("prefix(n[b])", {"n": np.array([length // 3])}),
        "left padding": ("causal && real[kv]", {"real": at >= length // 5}),
        "left padding, window": ("q >= start[b] && kv >= start[b] && window(128)", {"start": np.array([2777])}),
        "chunks": ("causal && chunk(n)", {"n": 3000}),
        "next scale": ("level[q] == level[kv] || causal", {"level": run_ids(scales[scales < length], length)}),
        "multimodal": (MULTIMODAL, {"doc": doc, "real": at >= 900, "image": image}),
        "block layout": ("layout[q // 16, kv // 256]", {"layout": layout}),
        "fine layout": ("layout[q // 16, kv // 256]", {"layout": random.random(layout.shape) < 0.01}),
        "neighbourhood": ("abs(q // 128 - kv // 128) <= 6 && abs(q % 128 - kv % 128) <= 6", {}),
        "block diffusion": (BLOCK_DIFFUSION, {"n": length // 2, "size": 32}),
        "listed blocks": ("kv // 64 in top[q // 64]", {"top": random.integers(0, blocks, (blocks, 16))}),
    }


def count_tiles(command: list[str], mask: str, bindings: Bindings) -> tuple[int, int, int]:
    """The rows of tiles, the partial tiles, and the tiles that were evaluated pair by pair."""
    with tempfile.TemporaryDirectory() as folder:
        flags = []
        for name, value in bindings.items():
            path = Path(folder, f"{name}.npy")
            if isinstance(value, np.ndarray):
                np.save(path, value)
            flags += ["--bind", f"{name}={path if isinstance(value, np.ndarray) else value}"]
        result = subprocess.run([*command, mask, *flags], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"masklc failed on '{mask}':\n{result.stdout}{result.stderr}")
    report = json.loads(result.stdout)
    return report["shape"][2], report["partial"], report["evaluated"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("masklc", help="the path to masklc")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--len", type=int, default=131072, dest="length", help="tokens (default: %(default)s)")
    options = parser.parse_args()
    if options.length < 1:
        parser.error("--len must be positive")
    command = [options.masklc, "blocks", "--json", "--len", str(options.length), "--device", options.device]

    failures = 0
    print(f"{'mask':<26}{'partial':>10}{'evaluated':>11}{'allowed':>10}")
    for name, (mask, bindings) in masks(options.length).items():
        rows, partial, evaluated = count_tiles(command, mask, bindings)
        allowed = 2 * partial + rows
        failures += evaluated > allowed
        print(f"{name:<26}{partial:>10}{evaluated:>11}{allowed:>10}{'  FAILED' * (evaluated > allowed)}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
