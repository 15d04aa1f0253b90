#!/bin/bash
# Writes the reference of the C and C++ interfaces, from the comments of include/maskl, to build/reference/cpp.
source "$(dirname "$0")/../scripts/common.sh"

need doxygen
mkdir -p "$build/reference"
{
  cat tools/docs/Doxyfile
  echo "OUTPUT_DIRECTORY = \"$build/reference\""
} | doxygen -
echo "Open $build/reference/cpp/index.html"
