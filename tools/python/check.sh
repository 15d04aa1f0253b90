#!/bin/bash
# Builds the Python package, checks its types and runs its tests, in a virtual environment under .deps/python.
#   tools/python/check.sh [--install | --build | --built]     stops after making the environment, or after building; or
#                                                             takes the package as it is
source "$(dirname "$0")/../scripts/common.sh"

venv=$PWD/.deps/python
requirements=tools/python/requirements.txt

if ! cmp -s $requirements "$venv/installed.txt"; then
  need python3-venv python3-dev ca-certificates
  say "Installing $requirements (about 3 GB, nearly all of it torch) into $venv"
  python3 -m venv "$venv"
  # uv fetches and unpacks in parallel, several times faster than pip.
  "$venv/bin/python" -m pip install --quiet uv
  "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" --requirement $requirements
  cp $requirements "$venv/installed.txt"
fi
[[ ${1:-} == --install ]] && exit

[[ ${1:-} == --built ]] || tools/build.sh -DMASKL_PYTHON=ON -DPython_EXECUTABLE="$venv/bin/python" maskl_python
[[ ${1:-} == --build ]] && exit

say "mypy and pytest"
unset PYTHONDONTWRITEBYTECODE  # uv installs no bytecode, and several tests import torch anew
run_pytest() { PYTHONPATH=$(realpath "$build")/python "$venv/bin/python" -m pytest -q tests/python; }
side_by_side run_pytest "$venv/bin/mypy"
