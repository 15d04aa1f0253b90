#!/bin/bash
# Builds everything and runs every test: C++, the installed package, masklc, the manual's examples and Python.
# The GPU tests are skipped without a GPU, unless MASKL_REQUIRE_GPU=1.
#   tools/test.sh [-DCMAKE_OPTION=VALUE...]
source "$(dirname "$0")/scripts/common.sh"

options=("$@")

compile() { tools/build.sh "${options[@]}"; }

download() {
  tools/python/check.sh --install
  tools/vllm/run.sh --install
}

test_python() {
  say "Python tests, in a virtual environment under .deps/python"
  tools/python/check.sh --built
}

test_vllm_and_masklc() {
  say "Tests of the vLLM back end, in the real vLLM"
  tools/vllm/run.sh python -m pytest -q tests/vllm

  say "Tests of masklc and of the manual's examples"
  .deps/python/bin/python -m pytest -q tests/cli
}

need python3-venv python3-dev ca-certificates pkg-config
side_by_side compile download
tools/python/check.sh --build

say "C++ tests"
ctest --test-dir "$build" --parallel "$(nproc)" --output-on-failure

# Each suite keeps about one core busy, so torch's idle threads must not spin on the other.
OMP_WAIT_POLICY=passive MASKL_BUILD_DIR=$build side_by_side test_python test_vllm_and_masklc
