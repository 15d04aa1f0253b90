#!/bin/bash
# Runs the Python tests on the newest torch and transformers, in an environment of their own under .deps/python-newest.
# The package is the one that tools/python/check.sh built, since it links to no torch.
#   tools/checks/newest_torch.sh [PYTEST_ARGUMENT...]
source "$(dirname "$0")/../scripts/common.sh"

venv=$PWD/.deps/python-newest
if [[ ! -d $build/python/maskl ]]; then
  echo "There is no package in $build/python. Run tools/python/check.sh first." >&2
  exit 1
fi

say "Installing the newest torch and transformers (about 3 GB) into $venv"
[[ -d $venv ]] || .deps/python/bin/python -m venv --without-pip "$venv"
.deps/python/bin/uv pip install --quiet --upgrade --python "$venv/bin/python" \
  --requirement <(sed -E 's/^(torch|transformers)==.*/\1/' tools/python/requirements.txt)

say "pytest, on $("$venv/bin/python" -c 'from importlib.metadata import version; print("torch", version("torch"))')"
unset PYTHONDONTWRITEBYTECODE  # uv installs no bytecode, and several tests import torch anew
PYTHONPATH=$(realpath "$build")/python "$venv/bin/python" -m pytest -q "${@:-tests/python}"
