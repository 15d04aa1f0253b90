#!/bin/bash
# Makes the Python reference from the package's docstrings, with Sphinx, as $build/reference/python/python.html.
source "$(dirname "$0")/../scripts/common.sh"

if [[ ! -d $build/python/maskl ]]; then
  echo "There is no package in $build/python. Run tools/python/check.sh first." >&2
  exit 1
fi
PYTHONPATH=$(realpath "$build")/python .deps/python/bin/uv run --quiet --no-project --python .deps/python/bin/python \
  --with 'sphinx==8.*' python -m sphinx --quiet --fail-on-warning --fresh-env tools/docs "$build/reference/python"
