#!/bin/bash
# Runs the Python tests on the oldest torch that pyproject.toml allows.
#   tools/checks/oldest_torch.sh [PYTEST_ARGUMENT...]
source "$(dirname "$0")/../scripts/other_torch.sh"

oldest=$(sed -nE 's/^torch = \["torch>=([0-9.]+)"\]$/\1/p' pyproject.toml)
test_on oldest "s/^torch==.*/torch==$oldest/" "$@"
