"""The package as a new process sees it, and the examples in the manual."""

import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import maskl
import pytest

ROOT = Path(__file__).parents[2]

RUN = """
import numpy
x = numpy.ones((1, 1, 4, 8), numpy.float32)
assert numpy.allclose(maskl.attention(x, x, x, "causal"), 1)
"""


def python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    "imports",
    [
        "import sys; sys.modules['torch'] = None; import maskl",
        "import maskl, sys; assert 'torch' not in sys.modules; import triton, torch",
        "import torch, triton, maskl; torch.ops.maskl.attention",
    ],
    ids=["without torch", "before torch and triton", "after torch and triton"],
)
def test_the_package_imports_and_runs(imports):
    result = python(imports + RUN)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_package_carries_masklc():
    launch = "from maskl._masklc import main; main()"
    assert maskl.__version__ in python(launch, "--version").stdout
    assert python(launch, "check", "q >=").returncode == 1


def test_every_public_name_is_in_the_reference_with_a_docstring():
    page = (ROOT / "tools/docs/python.rst").read_text()
    found = [getattr(maskl, name) for name in re.findall(r"auto(?:function|class):: maskl\.(\w+)$", page, re.MULTILINE)]
    for module in map(importlib.import_module, re.findall(r"automodule:: (\S+)", page)):
        found += [getattr(module, name) for name in module.__all__]
    exported = re.findall(r"import (\w+) as \1$", inspect.getsource(maskl), re.MULTILINE)
    assert [name for name in exported if f"maskl.{name}\n" not in page] == []
    assert [each for each in found if not each.__doc__] == []


@pytest.mark.parametrize(
    "page",
    ["README.md", *[f"docs/{name}.md" for name in ("flash", "flex", "python", "serving", "training", "transformers")]],
)
def test_the_examples_run(device, page, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: device == "cuda")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    names = {}
    for example in examples:
        exec(compile(example, page, "exec"), names)
