"""The parts of tools/benchmarks/gpu.py that need no GPU: its check of results, and its report."""

import importlib
import json
import re
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

BENCHMARKS = Path(__file__).parents[2] / "tools" / "benchmarks"
CPU = torch.device("cpu")


@pytest.fixture
def gpu(monkeypatch):
    """The names of the benchmark's modules."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    modules = [importlib.import_module(f"gpu_{name}") for name in ("contenders", "workloads", "field", "trial")]
    return SimpleNamespace(**{name: value for module in modules for name, value in vars(module).items()})


def test_only_a_contender_that_matches_the_reference_is_timed(gpu):
    window = replace(gpu.sliding_window(20), shape=gpu.Shape(2, 100, 4, 2, 64))
    right = gpu.Trial(window, ["maskl", "sdpa.cudnn"], True, CPU)
    assert list(right.calls) == [("maskl", "forward"), ("maskl", "backward"), ("maskl", "plan")]
    assert right.record()["work"]["forward"] == {
        "operations": pytest.approx(2 * 4 * (100 * 20 - 190) * 4 * 64),
        "bytes": 2 * 100 * (4 + 4 + 2 + 2) * 64 * 2,
    }

    wrong = gpu.Trial(replace(window, params={"w": 21}), ["maskl"], True, CPU)
    assert not wrong.calls
    assert "relative error" in wrong.results["maskl"]["forward"]["failure"]


def test_a_learned_tables_gradient_is_checked_too(gpu):
    workload = gpu.shared_bias(gpu.Shape(3, 20, 2, 2, 32))
    assert ("maskl", "backward") in gpu.Trial(workload, ["maskl"], True, CPU).calls
    assert torch.equal(gpu.dense_mask(workload, CPU)[0], workload.tables["bias"])
    frozen = gpu.Trial(replace(workload, score="score + detach(bias[h, q, kv])"), ["maskl"], True, CPU)
    assert "relative error" in frozen.results["maskl"]["backward"]["failure"]


def test_a_shared_prefix_in_pages_counts_once(gpu):
    cache = gpu.Cache(dtype=torch.float8_e4m3fn, shared_keys=32)
    trial = gpu.Trial(gpu.served(gpu.Shape(3, 2, 4, 1, 64, keys=48, latent=32), cache), ["maskl"], True, CPU)
    assert list(trial.results["maskl"]) == ["forward", "plan"]
    assert trial.record()["work"]["forward"]["bytes"] == 3 * 2 * 4 * (64 + 32) * 2 + (32 + 3 * 16) * 64


def test_flex_gets_the_block_mask_that_it_would_make(gpu):
    from torch.nn.attention.flex_attention import create_block_mask

    workload = gpu.picked_blocks(gpu.Shape(1, 640, 4, 2, 32), 320, 1)
    ours = gpu.flex_block_mask(workload, *gpu.Census(workload, CPU).blocks)
    theirs = create_block_mask(workload.mask_mod, 1, 4, 640, 640, CPU)
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        assert torch.equal(getattr(ours, name), getattr(theirs, name))


def test_a_contender_that_is_not_ready_in_time_is_left_out(gpu, monkeypatch):
    monkeypatch.setitem(gpu.CONTENDERS, "flex", lambda *_: time.sleep(60))
    trial = gpu.Trial(gpu.dense(gpu.Shape(1, 8, 1, 1, 8)), ["flex"], False, CPU, time.monotonic() + 0.05)
    assert "--timeout" in trial.results["flex"]["forward"]["failure"]


def record(times):
    """At 100 TFLOP/s and 1 TB/s, its floor is 0.01 ms."""
    shape = {"batch": 1, "length": 1, "kv_len": 1024, "heads": 4, "kv_heads": 2, "dim": 128, "dtype": "bfloat16"}
    results = {name: {"forward": {"ms": ms} if ms else {"failure": "refused"}} for name, ms in times.items()}
    work = {"forward": {"operations": 1e9, "bytes": 1e6}}
    return shape | {"mask": "kv < 4 || causal", "score": None, "density": 0.25, "work": work, "results": results}


def test_the_report_merges_runs_and_shows_failures_and_losses(tmp_path):
    machine = {"gpu": "A & B", "torch": "2.11.0", "cudnn": 91900}
    a = record({"maskl": 0.1, "flex": None, "sdpa.cudnn": None, "sdpa.flash": 1, "sdpa.efficient": 0.01})
    first = {"a": a, "b": record({"maskl": 0.025}), "c": {"failure": "it died"}}
    for name, workloads in (("first", first), ("second", {"b": record({"flex": 0.1})})):
        (tmp_path / name).write_text(json.dumps({"machine": machine, "workloads": workloads}))
    arguments = ["first", "second", "--chart", "chart.svg", "--peaks", "100", "1"]
    printed = subprocess.check_output([sys.executable, BENCHMARKS / "gpu_report.py", *arguments], cwd=tmp_path)
    lines = printed.decode().splitlines()

    assert lines[0].startswith("One A & B, with PyTorch 2.11.0 and cuDNN 9.19.")
    assert lines[4:7] == [
        "| `a` | 0.100 | 0.0100 | failed | 0.0100 |  |  |  |  |  |",
        "| `b` | 0.0250 |  | 0.100 | 0.0100 |  |  |  |  |  |",
        "| `c` | failed |  |  |  |  |  |  |  |  |",
    ]
    assert "0.6 times as fast as the better of them, in the geometric mean of 2 workloads, and slower on 1" in lines[10]
    assert lines[-1] == r"| `b` | `kv < 4 \|\| causal` | 1 x 1 x 1,024 | 4/2 x 128 | bfloat16 | 25.0% |"

    chart = ElementTree.parse(tmp_path / "chart.svg")
    marks = chart.findall("{*}path[@class]")[3:]  # after the legend
    floor, tenfold, same, between = [float(re.match(r"M(\S+)", each.get("d"))[1]) for each in marks]
    assert same == tenfold and (between - floor) / (tenfold - floor) == pytest.approx(0.398, abs=0.001)
    fills = {each.text: each.get("fill") for each in chart.findall("{*}text")}
    assert fills["0.100"] != fills["4.00"]
