#!/bin/bash
# The linters. It follows tools/test.sh, whose compile commands and virtual environment it uses.
source "$(dirname "$0")/../scripts/common.sh"

need clang-format clang-tidy
sources() { find include src kernels tools tests -type f -regextype egrep -regex ".*\.($1)" -print0; }

say "clang-format"
sources 'c|h|cpp|hpp|cu|cuh' | xargs -0 clang-format --dry-run --Werror

say "ruff (mypy ran with the Python tests)"
.deps/python/bin/ruff check .
.deps/python/bin/ruff format --check .

say "import-linter"
PYTHONPATH=src/python .deps/python/bin/lint-imports --no-cache

say "clang-tidy"
sources 'c|cpp|cuh' | xargs -0 python3 tools/scripts/tidy.py "$build"
