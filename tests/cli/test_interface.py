"""Usage, exit statuses, and the commands that run nothing."""

import os
import pty
import re
import subprocess
from pathlib import Path

import pytest

COMMANDS = ["check", "emit", "explain", "show", "eval", "blocks", "run", "bench", "export", "cache", "doctor"]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_and_the_manual_has_its_flags(masklc, root, command):
    assert command in masklc("--help").stdout
    text = masklc(command, "--help").stdout
    assert f"Example:\n  masklc {command} " in text
    documented = re.findall(r"--[a-z-]+", (root / "docs" / "masklc.md").read_text())
    assert set(re.findall(r"--[a-z-]+", text)) <= set(documented)


def test_the_version_is_the_librarys(masklc):
    assert masklc("--version").stdout == f"masklc {masklc.json('doctor')['version']}\n"


@pytest.mark.parametrize(
    "line, cause",
    [
        ("", "name a command"),
        ("draw causal", "'draw' is not a command"),
        ("check", "MASK"),
        ("check q >= kv", "needs quotes"),
        ("eval causal", "--len"),
        ("run causal --q-len 4", "--kv-len"),
        ("eval causal --len -1", "--len takes a whole number"),
        ("eval causal --len 4x", "--len takes a whole number"),
        ("eval causal --len 2k", "too many to print"),
        ("eval causal --len 4 --bind w", "NAME=VALUE"),
        ("eval window(w) --len 4 --bind w=1 --bind w=2", "bound twice"),
        ("eval causal --len 4 --q-offset last", "end"),
        ("blocks causal --len 4 --block 0x8", "--block"),
        ("run causal --dtype int8", "bf16|fp16|fp32"),
        ("run causal --device tpu", "auto|cpu|cuda"),
        ("run causal --heads 3 --kv-heads 2", "multiple"),
        ("run causal --q q.npy", "all of --q, --k and --v"),
        ("show causal --len 4 -o mask.jpg", "PNG"),
        ("show causal --len 4 --heads 2 --head 2", "less than"),
        ("emit sass causal", "ir|cuda|ptx|cubin|llvm"),
        ("emit cuda causal --trace", "emit ir"),
        ("explain causal --layout packed --page-size 16", "--layout paged"),
        ("explain causal --q-lens 1,2", "one side"),
        ("cache purge", "info|clear"),
    ],
)
def test_wrong_usage_exits_with_2(masklc, line, cause):
    assert cause in masklc.error(*line.split(), status=2)


def test_a_bad_expression_exits_with_1_and_is_pointed_at(masklc):
    done = masklc("check", "q >= kv &&", status=1)
    assert "q >= kv &&\n" in done.stderr and "^" in done.stderr and not done.stdout
    error = masklc.json("check", "causal", "--score", "tanhh(score)", status=1)["error"]
    assert (error["in"], error["begin"]) == ("score", 0) and "tanh" in error["message"]


def test_a_mask_may_start_with_a_minus_sign(masklc):
    assert masklc.json("eval", "-1 <= q - kv <= 1", "--len", 4)["kept"] == 10


def test_check_lists_parameters_with_their_bound_types(masklc):
    report = masklc.json("check", "doc[q] == doc[kv]", "--score", "score * s", "--bind", "doc=[0,0,1]")
    doc, s = report["parameters"]
    assert doc == {"name": "doc", "dtype": "i32", "rank": 1, "in_mask": True, "in_score": False, "shape": [3]}
    assert (s["name"], s["rank"], s["in_mask"], s["in_score"]) == ("s", 0, False, True)
    assert report["unproved"] == []


def test_check_names_what_defeats_the_prover(masklc):
    assert re.search(r"^unproved .*hash", masklc("check", "causal && hash(q, kv) % 2 == 0").stdout, re.MULTILINE)


def test_a_constant_is_baked_in(masklc):
    assert masklc.json("check", "window(w)", "--constant", "w=8") == masklc.json("check", "window(8)")


@pytest.mark.parametrize("command", [["check"], ["eval", "--len", 4]])
def test_a_misspelt_binding_shows_the_right_name(masklc, command):
    message = masklc.error(*command, "window(width)", "--bind", "widht=4")
    assert "widht" in message and "width" in message


def test_emit_prints_each_format(masklc):
    assert "struct Mask" in masklc("emit", "cuda", "causal").stdout
    assert "define " in masklc("emit", "llvm", "causal").stdout
    plain, traced = (masklc("emit", "ir", "!(q < kv) && true", *flags).stdout for flags in ([], ["--trace"]))
    assert traced.startswith("# ") and traced.endswith(plain)


def test_emit_compiles_a_cubin_without_a_gpu(masklc):
    assert not masklc("emit", "cubin", "causal", "--kernel", "plan", "-o", "plan.cubin").stdout
    assert Path("plan.cubin").read_bytes().startswith(b"\x7fELF")
    assert masklc.json("cache", "info")["entries"] > 0
    assert masklc.json("cache", "clear")["bytes"] > 0
    assert masklc.json("cache", "info") == {"directory": os.environ["MASKL_CACHE_DIR"], "entries": 0, "bytes": 0}


def test_without_a_gpu_auto_says_so_and_cuda_says_what_is_missing(masklc, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    gpu = masklc.json("doctor")["gpu"]
    assert not gpu["found"]
    assert "running on the CPU" in masklc("run", "causal", "--len", 8).stderr
    assert not masklc("run", "causal", "--len", 8, "--device", "cpu").stderr
    assert gpu["detail"] in masklc.error("run", "causal", "--device", "cuda")


def test_long_work_shows_progress_on_a_terminal(masklc):
    os.mkfifo("slow.npy")  # writing waits for a reader
    screen, terminal = pty.openpty()
    words = [masklc.program, "eval", "causal", "--len", "2", "--device", "cpu", "-o", "slow.npy"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=terminal):
        os.close(terminal)
        shown = os.read(screen, 100)
        Path("slow.npy").read_bytes()
    os.close(screen)
    assert b"... 1 s" in shown


def test_check_answers_what_an_engine_asks_of_a_mask(masklc):
    known = masklc.json("check", "causal && (kv < 4 || window(w))", "--bind", "w=100")["properties"]
    safe = {"looks_ahead": False, "varies_by_sequence": False, "reads_lengths": False}
    assert known == {**safe, "window": 100, "sink_keys": 4}
    assert masklc.json("check", "kv < n[b]")["properties"] == {**safe, "looks_ahead": True, "varies_by_sequence": True}
