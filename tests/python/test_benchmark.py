"""The parts of tools/benchmarks/gpu.py that need no GPU: its check of results, and its report."""

import importlib
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

BENCHMARKS = Path(__file__).parents[2] / "tools" / "benchmarks"


def test_only_a_contender_that_matches_the_reference_is_timed(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    workloads, trials = importlib.import_module("gpu_workloads"), importlib.import_module("gpu_trial")
    window = replace(workloads.sliding_window(20), shape=workloads.Shape(2, 100, 4, 2, 64))

    right = trials.Trial(window, ["maskl", "cudnn"], True, torch.device("cpu"))
    assert list(right.calls) == [("maskl", "forward"), ("maskl", "backward")]
    assert right.kept_pairs == 2 * 4 * (100 * 20 - 190)

    wrong = trials.Trial(replace(window, params={"w": 21}), ["maskl"], True, torch.device("cpu"))
    assert not wrong.calls
    assert "relative error" in wrong.results["maskl"]["forward"]["failure"]


def record(**times):
    """Its forward takes 2^29 operations."""
    shape = {"batch": 1, "length": 1024, "heads": 4, "kv_heads": 2, "dim": 128, "dtype": "bfloat16"}
    results = {name: {"forward": {"ms": ms} if ms else {"failure": "refused"}} for name, ms in times.items()}
    return shape | {"mask": "kv < 4 || causal", "score": None, "kept_pairs": 2**20, "results": results}


def test_the_report_merges_runs_and_shows_failures(tmp_path):
    machine = {"gpu": "A & B", "torch": "2.11.0", "cudnn": 91900}
    first = {"a": record(maskl=0.001, flex=0.002, cudnn=None), "b": record(maskl=0.004), "c": {"failure": "it died"}}
    second = {"b": record(flex=0.032, Other=0.005)}
    for name, workloads in (("first", first), ("second", second)):
        (tmp_path / name).write_text(json.dumps({"machine": machine, "workloads": workloads}))
    command = [sys.executable, BENCHMARKS / "gpu_report.py", "first", "second", "--chart", "chart.svg"]
    lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()

    assert lines[:8] == [
        "One A & B, with PyTorch 2.11.0 and cuDNN 9.19.",
        "",
        "| Forward, ms | MaskL | FlexAttention | cuDNN | Other | MaskL's TFLOP/s | Speed-up over Flex |",
        "|---|--:|--:|--:|--:|--:|--:|",
        "| `a` | 0.001 | 0.002 | failed |  | 537 | 2.00 |",
        "| `b` | 0.004 | 0.032 |  | 0.005 | 134 | 8.00 |",
        "| `c` | failed | failed | failed | failed |  |  |",
        "| Geometric mean |  |  |  |  |  | 4.00 |",
    ]
    assert lines[-1] == r"| `b` | `kv < 4 \|\| causal` | 1 x 1,024 | 4 over 2 | 128, bfloat16 | 25.0% |"

    widths = [float(each.get("width")) for each in ElementTree.parse(tmp_path / "chart.svg").findall("{*}rect")]
    bars = widths[2:]  # after the legend
    assert [width / bars[0] for width in bars] == pytest.approx([1, 1 / 2, 1 / 4, 1 / 32], rel=0.01)
