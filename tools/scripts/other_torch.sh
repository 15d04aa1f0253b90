# What tools/checks/newest_torch.sh and oldest_torch.sh share.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# test_on NAME SED_SCRIPT [PYTEST_ARGUMENT...]: runs the Python tests in .deps/python-NAME, with requirements so edited.
# The package is the one that tools/python/check.sh built, since it links to no torch.
test_on() {
  local venv=$PWD/.deps/python-$1 edit=$2
  shift 2
  if [[ ! -d $build/python/maskl ]]; then
    echo "There is no package in $build/python. Run tools/python/check.sh first." >&2
    exit 1
  fi

  say "Installing another torch (about 3 GB) into $venv"
  [[ -d $venv ]] || .deps/python/bin/python -m venv --without-pip "$venv"
  .deps/python/bin/uv pip install --quiet --upgrade --python "$venv/bin/python" \
    --requirement <(sed -E "$edit" tools/python/requirements.txt)

  say "pytest, on torch $("$venv/bin/python" -c 'from importlib.metadata import version; print(version("torch"))')"
  unset PYTHONDONTWRITEBYTECODE  # uv installs no bytecode, and several tests import torch anew
  PYTHONPATH=$(realpath "$build")/python "$venv/bin/python" -m pytest -q "${@:-tests/python}"
}
