#!/bin/bash
# Draws the pictures of docs/gallery.md again, by running the commands on that page.
source "$(dirname "$0")/../scripts/common.sh"

PATH=$(realpath "$build/bin"):$PATH
mkdir -p docs/gallery
cd docs/gallery
sed -n '/^```sh$/,/^```$/{/^```/!p}' ../gallery.md | bash -e >/dev/null
