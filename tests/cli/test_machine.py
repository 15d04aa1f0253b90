"""What masklc finds on the machine, and what it must not look for."""

import os
import re
import subprocess
from pathlib import Path


def test_no_library_is_looked_for_in_the_current_folder(masklc):
    traced = subprocess.run(
        [masklc.program, "--version"],
        env={**os.environ, "LD_DEBUG": "libs", "LD_LIBRARY_PATH": "/usr/lib"},
        capture_output=True,
        text=True,
    )
    tried = re.findall(r"trying file=(.*)", traced.stderr)
    assert tried and all(path.startswith("/") for path in tried)


def test_doctor_runs_a_kernel(masklc):
    assert masklc.json("doctor")["cpu"]["found"]
    assert masklc.json("cache", "info")["entries"] > 0


def test_doctor_notices_a_cache_that_cannot_be_written(masklc, monkeypatch):
    assert masklc.json("doctor")["cache"]["obstacle"] == ""
    Path("file").touch()
    monkeypatch.setenv("MASKL_CACHE_DIR", "file/cache")
    assert re.search("cannot be written.*Not a directory", masklc("doctor").stdout)


def test_doctor_counts_entries_that_are_ignored(masklc):
    masklc("run", "true", "--len", 4, "--device", "cpu")
    entry = next(Path("cache").iterdir())
    entry.chmod(0o660)
    assert masklc.json("doctor")["cache"]["ignored"] == 1
