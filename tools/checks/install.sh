#!/bin/bash
# Installs MaskL as a user would, from a wheel and then from git (both of the last commit), each into a new virtual
# environment outside the checkout, and runs the README's Python example and masklc there. It takes several minutes.
#   tools/checks/install.sh
source "$(dirname "$0")/../scripts/common.sh"

checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
awk '/^```/ { inside = /python/; next } inside' "$checkout/README.md" >example.py

# With ccache, the second build reuses the first one's objects, although pip gives each its own temporary folders.
if command -v ccache >/dev/null; then
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR=$work CCACHE_NOHASHDIR=1
  export TMPDIR=$work SKBUILD_BUILD_DIR=build
fi

new_environment() {
  python3 -m venv "$1"
  "$1/bin/pip" install --quiet uv
  "$1/bin/uv" pip install --quiet --python "$1/bin/python" "$(grep '^torch' "$checkout/tools/python/requirements.txt")"
}

try() {
  "$1/bin/python" example.py
  "$1/bin/masklc" run 'window(100)' --len 300 --verify
  "$1/bin/masklc" emit ptx causal -o kernel.ptx
  say "The install from $1 works"
}

say "Building a wheel"
new_environment wheel
git clone --quiet "$checkout" source
wheel/bin/pip wheel --quiet --no-deps --wheel-dir dist ./source
rm -rf source
ls -l dist
wheel/bin/pip install --quiet dist/*.whl
try wheel

say "Installing from git"
new_environment git
git/bin/pip install --quiet --no-cache-dir "git+file://$checkout"
try git
