"""CPU time and peak memory of compiling the costliest programs that the limits allow, with an empty cache.

    python3 tools/benchmarks/worst_cases.py build/bin/masklc [--nodes 99000] [--only KIND...] [--stages STAGE...]

A smaller --nodes finds the cost of programs that are just small enough to be compiled without a tape.
"""

import argparse
import os
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Program:
    mask: str = "causal"
    score: str = "score"
    bindings: tuple[str, ...] = ()


def chain(step: str, count: int, start: str) -> str:
    """`step`, a function of x, applied `count` times."""
    text = f"def f0(x) = {step};"
    for level in range(count.bit_length()):
        text += f"def f{level + 1}(x) = f{level}(f{level}(x));" if level + 1 < count.bit_length() else ""
        start = f"f{level}({start})" if count >> level & 1 else start
    return text + start


def spread(term: str, operator: str, count: int) -> str:
    """`term`, a function of i, for each i below `count`, joined by `operator`."""
    text, calls = f"def f0(i) = {term};", []
    for level in range(count.bit_length()):
        if level + 1 < count.bit_length():
            text += f"def f{level + 1}(i) = f{level}(i) {operator} f{level}(i + {1 << level});"
        if count >> level & 1:
            calls.append(f"f{level}({count % (1 << level)})")
    return f"{text}({f' {operator} '.join(calls)})"


def many_tensors(nodes: int) -> Program:
    """Three kinds of read on each of 64 tensors of rank 6, which gives a tape hundreds of kinds of step."""
    count = min(64, nodes // 40)
    row = "[h, q // 64, 0, 0, b]"
    reads = (f"t{i}{row}[kv] > 0 || kv in t{i}{row} || segment(t{i}[h, 0, 0, 0, b], q - kv) > 1" for i in range(count))
    return Program(mask=" || ".join(reads), bindings=tuple(f"t{i}={'[' * 6}0{']' * 6}" for i in range(count)))


TABLE = ("t=[0, 1]",)
KINDS: dict[str, Callable[[int], Program]] = {
    "products": lambda n: Program(mask=chain("x * x + kv", n // 3, "q") + " > 0"),
    "divisions": lambda n: Program(mask=chain("w // x + kv", n // 4, "q") + " > 0", bindings=("w=5",)),
    "searches": lambda n: Program(mask=chain("segment(t, x + kv)", n // 4, "q") + " > 0", bindings=TABLE),
    "reads": lambda n: Program(mask=spread("t[q + i] == t[kv - i]", "||", n // 12), bindings=TABLE),
    "counts": lambda n: Program(mask=spread("count(t, i % 64, q + i) == kv", "||", n // 12), bindings=TABLE),
    "tensors": many_tensors,
    "score-divisions": lambda n: Program(score=chain("w // x + kv", n // 4, "q") + " * score", bindings=("w=5",)),
    "score-functions": lambda n: Program(score=spread("erf(t[q - kv + i]) * score", "+", n // 12), bindings=TABLE),
}

STAGES = {
    "front": ["emit", "cuda", "--kernel", "backward"],
    "plan": ["emit", "cubin", "--kernel", "plan"],
    "forward": ["emit", "cubin", "--kernel", "forward"],
    "decode": ["emit", "cubin", "--kernel", "decode"],
    "backward": ["emit", "cubin", "--kernel", "backward"],
    "llvm": ["run", "--device", "cpu", "--backward", "--len", "1", "--heads", "1"],
}


def measure(masklc: str, stage: str, program: Program) -> str:
    command = [masklc, *STAGES[stage], program.mask, "--score", program.score]
    for binding in program.bindings:
        command += ["--bind", binding]
    with tempfile.TemporaryFile("w+") as errors:
        environment = os.environ | {"MASKL_CACHE_MAX_MIB": "0"}
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        errors.seek(0)
        outcome = f" ({errors.readline().strip()[:200]})" if status else ""
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss >> 10} MiB{outcome}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("masklc")
    parser.add_argument("--nodes", type=int, default=99_000)
    parser.add_argument("--only", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    arguments = parser.parse_args()
    for kind in arguments.only:
        program = KINDS[kind](arguments.nodes)
        for stage in arguments.stages:
            print(f"{kind:16} {stage:9} {measure(arguments.masklc, stage, program)}", flush=True)


if __name__ == "__main__":
    main()
