#!/bin/bash
# check.sh BUILD_DIR COMPILER: unpacks the CPack archive somewhere else, and uses it as a stranger would.
set -euo pipefail
build=$1 compiler=$2
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp -r "$(dirname "$0")/consumer" "$scratch"
cd "$scratch"
export MASKL_CACHE_DIR=$scratch/cache

# expect FACT WANTED GOT
expect() { [[ $3 == "$2" ]] || { printf 'FAILED: %s\nwanted: %s\ngot:    %s\n' "$@"; exit 1; }; }

cpack --config "$build/CPackConfig.cmake" -B archive
mkdir prefix
tar -xf archive/maskl-*.tar.gz -C prefix --strip-components 1
rm -r archive
library=$(find "$PWD/prefix" -name libmaskl.so)
folder=$(dirname "$library")

cmake -S consumer -B consumer/build -G Ninja -DCMAKE_PREFIX_PATH="$PWD/prefix" -DCMAKE_CXX_COMPILER="$compiler"
cmake --build consumer/build
expect "a program built with find_package runs" "2 3 6 12" "$(consumer/build/consumer)"

read -ra flags < <(PKG_CONFIG_PATH=$folder/pkgconfig pkg-config --cflags --libs maskl)
"$compiler" -std=c++20 consumer/main.cpp "${flags[@]}" -o by_pkg_config
expect "a program built with pkg-config runs" "2 3 6 12" "$(LD_LIBRARY_PATH=$folder ./by_pkg_config)"

expect "masklc finds the library beside it" "$(realpath "$library")" \
  "$(realpath "$(ldd prefix/bin/masklc | awk '/libmaskl/ {print $3}')")"
expect "masklc runs" "10" "$(prefix/bin/masklc eval causal --len 2 --device cpu | sed -n 1p)"
expect "the library has a versioned soname" 1 "$(readelf -d "$library" | grep -c 'SONAME.*libmaskl\.so\.[0-9]')"
expect "the library needs neither CUDA nor LLVM to load" "" "$(ldd "$library" | grep -iE 'libcuda|libnvrtc|libllvm')"
expect "the library exports its API alone" "" "$(nm -DC --defined-only "$library" |
  grep -viE '^[0-9a-f]+ . ((typeinfo|typeinfo name|vtable) for )?maskl(_|::)')"
expect "the library hides its layers" "" "$(nm -DC --defined-only "$library" | grep -E ' maskl::(ir|lang|passes|cpu|cuda)::')"
