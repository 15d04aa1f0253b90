#!/bin/bash
# Cross-compiles for aarch64 on Debian, and runs the CPU's tests under qemu-user. By default it runs the code
# generator's and the arithmetic's, and a part of attention's, in about ten minutes.
#   tools/checks/aarch64.sh [SUITE[:FILTER]...]     as in lang, or 'attention:[packed]'
source "$(dirname "$0")/../scripts/common.sh"

# qemu 7.2 aborts when a forked child starts a thread, and takes three minutes over the largest mask.
(($#)) || set -- core 'cpu:~[fork]~a mask too large*' \
  'attention:[packed]~[large],[paged]~[large],[dropout],[sinks],[nan],[merge]'
folder=$(realpath -m "$build/aarch64")
root=$folder/root

need g++-aarch64-linux-gnu qemu-user llvm
llvm=llvm-$(llvm-config --version | cut -d. -f1)

# LLVM's packages for two architectures cannot be installed together, so these are only unpacked.
if [[ ! -d $root ]]; then
  say "Unpacking Debian's arm64 libraries into $root"
  mkdir -p "$folder"/apt/{lists,archives}/partial
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State="$folder/apt"
    -o Dir::State::status=/dev/null -o Dir::Cache="$folder/apt" -o APT::Sandbox::User="$(id -un)" -o Debug::NoLocking=1)
  "${apt[@]}" update || echo "Some package lists could not be updated; trying with those at hand." >&2
  "${apt[@]}" install --download-only --no-install-recommends "$llvm-dev" zlib1g-dev libzstd-dev libfmt-dev
  rm "$folder"/apt/archives/libc6-dev_*  # the cross-compiler has its own
  for package in "$folder"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root.partial"; done
  find "$root.partial" -lname '/*' -printf '%l\0%p\0' |
    while read -rd '' target && read -rd '' link; do ln -sfn "$root$target" "$link"; done
  sed -i "s|;/usr/lib/|;$root/usr/lib/|g" "$root.partial/usr/lib/$llvm/lib/cmake/llvm/LLVMExports.cmake"
  mv "$root.partial" "$root"
  rm -r "$folder/apt"
fi

# qemu is slow, so the library is optimised a little. The vector arithmetic always is in full.
suites=("${@%%:*}")
libraries=$root/lib/aarch64-linux-gnu:$root/usr/lib/aarch64-linux-gnu
MASKL_BUILD_DIR=$folder/cmake CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-g++ tools/build.sh \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_FIND_ROOT_PATH="$root" -DMASKL_WERROR=ON \
  -DCMAKE_{EXE,SHARED}_LINKER_FLAGS="-Wl,-rpath-link,$libraries" -DLLVM_DIR="$root/usr/lib/$llvm/lib/cmake/llvm" \
  -DCMAKE_BUILD_TYPE=Emulated -DCMAKE_CXX_FLAGS_EMULATED=-Og masklc "${suites[@]/#/test_}"

# The processor is a Neoverse, as Grace is.
run() { MASKL_CACHE_DIR=$folder/cache qemu-aarch64 -cpu neoverse-n1 -L "$root" "$folder/cmake/bin/$1" "${@:2}"; }

say "masklc"
run masklc run 'kv < 4 || window(50)' --score 'softcap(score, 5)' --len 200 --heads 2 --backward --verify
failed=()
for suite in "$@"; do
  say "$suite"
  [[ $suite == *:* ]] || suite+=':~[.]'
  run "test_${suite%%:*}" --warn NoTests --min-duration 5 "${suite#*:}" || failed+=("$suite")
done
((${#failed[@]} == 0)) || { echo "Failed: ${failed[*]}" >&2 && exit 1; }
