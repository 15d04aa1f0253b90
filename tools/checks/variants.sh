#!/bin/bash
# Compiles the common variants of every attention kernel for every architecture, and fails on a spill or a warning.
# It needs no GPU, and takes about ten minutes.
source "$(dirname "$0")/../scripts/common.sh"

tools/build.sh test_cuda
"$build/bin/test_cuda" '[every_variant]'
