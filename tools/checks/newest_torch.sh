#!/bin/bash
# Runs the Python tests on the newest torch and transformers.
#   tools/checks/newest_torch.sh [PYTEST_ARGUMENT...]
source "$(dirname "$0")/../scripts/other_torch.sh"

test_on newest 's/^(torch|transformers)==.*/\1/' "$@"
