#!/bin/bash
# Installs MaskL as a user would, each way into a new folder outside the checkout, and runs attention there.
#   tools/checks/install.sh [WAY...]     all of them by default
#   wheel, archive   what tools/package.sh left in dist/, on its glibc 2.28 and libstdc++ of GCC 7
#   sdist, git       the last commit, built by pip with what tools/setup.sh installs. Each takes several minutes
source "$(dirname "$0")/../scripts/common.sh"

(($#)) || set -- wheel archive sdist git
checkout=$PWD package=$(realpath -m "$build/package")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export MASKL_CACHE_DIR=$work/cache

# With ccache, the second build reuses the first one's objects, although pip gives each its own temporary folders.
if command -v ccache >/dev/null; then
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR=$work CCACHE_NOHASHDIR=1
  export TMPDIR=$work SKBUILD_BUILD_DIR=build
fi

cat >example.py <<'END'
import maskl, numpy as np

zeros, v = np.zeros((1, 1, 4, 1), np.float32), np.float32([2, 4, 8, 16]).reshape(1, 1, 4, 1)
assert np.allclose(maskl.attention(zeros, zeros, v, "window(w)", params={"w": 2}).ravel(), [2, 3, 6, 12])
try:
    maskl.attention(zeros, zeros, v, "q >=")
except maskl.Error:
    print("attention is right, and errors arrive")
else:
    raise SystemExit("a syntax error was accepted")
END

cat >export.py <<'END'
import sys, maskl, numpy as np

x = np.zeros((1, 1, 4, 8), np.float32)
assert b"\x7fELF" in maskl.export_bundle(maskl.compile("causal"), [{"q": x, "k": x, "v": x}], archs="sm_86")
assert any(sys.prefix in line and "libnvrtc" in line for line in open("/proc/self/maps"))
print("the extra's NVRTC compiles GPU kernels")
END

# on_oldest_system PROGRAM ARGUMENT...: with no library of this machine's.
on_oldest_system() {
  local glibc=("$package"/toolchain/*-conda-linux-gnu/sysroot/lib64)
  "${glibc[0]}"/ld-2.28.so --inhibit-cache --library-path "${glibc[0]}:$package/runtime/lib" "$@"
}

try_masklc() {
  "$@" run 'window(100)' --len 300 --device cpu --backward --verify
  "$@" doctor
}

# try_package PYTHON PIP_ARGUMENT...
try_package() {
  "$1" -m venv "$way"
  "$way/bin/pip" install --quiet --no-cache-dir "${@:2}"
  "$way/bin/python" example.py
  try_masklc "$way/bin/masklc"
}

for way in "$@"; do
  say "Installing: $way"
  case $way in
    wheel)
      python_version=${MASKL_PYTHON_VERSION:-3.12}
      wheel=("$checkout"/dist/maskl-*-cp"${python_version/./}"-*.whl)
      try_package "$package/python-$python_version/bin/python" --only-binary :all: "${wheel[0]}[cu12]"
      wheel/bin/python export.py
      PYTHONPATH=$(echo "$work"/wheel/lib/python*/site-packages) \
        on_oldest_system "$package/python-$python_version/bin/python" example.py
      try_masklc on_oldest_system wheel/lib/python*/site-packages/maskl/bin/masklc
      ;;
    archive)
      mkdir archive
      tar -xf "$checkout"/dist/maskl-*.tar.gz -C archive --strip-components 1
      try_masklc on_oldest_system archive/bin/masklc
      # This machine's compiler, and its own C++ runtime.
      cmake -S "$checkout/tests/install/consumer" -B consumer --log-level=WARNING -DCMAKE_PREFIX_PATH="$work/archive"
      cmake --build consumer
      [[ $(consumer/consumer) == "2 3 6 12" ]]
      ;;
    sdist)
      git clone --quiet "$checkout" source
      python3 -m venv builder
      builder/bin/pip install --quiet build
      builder/bin/python -m build --sdist --outdir . source >/dev/null
      rm -rf source
      try_package python3 maskl-*.tar.gz
      ;;
    git) try_package python3 "git+file://$checkout" ;;
    *) echo "There is no way '$way'; they are wheel, archive, sdist and git." >&2 && exit 2 ;;
  esac
  say "It works: $way"
done
