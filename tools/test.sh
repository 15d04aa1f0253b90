#!/bin/bash
# Builds everything and runs every test: C++, the installed package, masklc, the manual's examples and Python.
# The GPU tests are skipped without a GPU, unless MASKL_REQUIRE_GPU=1.
#   tools/test.sh [-DCMAKE_OPTION=VALUE...]
source "$(dirname "$0")/scripts/common.sh"

need python3-venv python3-dev ca-certificates pkg-config
tools/python/check.sh --install &  # downloads while the compiler works
download=$!
tools/build.sh "$@"
wait $download

say "C++ tests"
ctest --test-dir "$build" --parallel "$(nproc)" --output-on-failure

say "Python tests, in a virtual environment under .deps/python"
tools/python/check.sh "$build"

say "Tests of the vLLM back end, in the real vLLM"
MASKL_BUILD_DIR=$build tools/vllm/run.sh python -m pytest -q tests/vllm

say "Tests of masklc and of the manual's examples"
MASKL_BUILD_DIR=$build .deps/python/bin/python -m pytest -q tests/cli
