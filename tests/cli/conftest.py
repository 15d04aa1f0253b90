import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("MASKL_BUILD_DIR", "build")


class Masklc:
    """Runs masklc in a scratch folder, and checks its exit status."""

    program = BUILD / "bin" / "masklc"

    def __call__(self, *words, status=0, stdin=""):
        done = subprocess.run(
            [self.program, *map(str, words)], input=stdin, capture_output=True, text=True, errors="replace", timeout=120
        )
        assert done.returncode == status, done.stderr
        return done

    def json(self, *words, **options):
        return json.loads(self(*words, "--json", **options).stdout)

    def array(self, *words):
        self(*words, "-o", "result.npy")
        return np.load("result.npy")

    def error(self, *words, status=1):
        return self(*words, status=status).stderr


@pytest.fixture
def masklc(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MASKL_CACHE_DIR", str(tmp_path / "cache"))
    return Masklc()


@pytest.fixture
def root():
    return ROOT
