#!/bin/bash
# Builds the fuzz targets of tests/fuzz under ASan and UBSan, and runs them. The input of a finding is saved, and the
# target runs it again when given that file.
#   tools/checks/fuzz.sh                       a brief run from a fixed seed, as CI does
#   tools/checks/fuzz.sh --build               only builds for that
#   tools/checks/fuzz.sh SECONDS [TARGET...]   that much CPU time for each, on a corpus that grows from run to run
source "$(dirname "$0")/../scripts/common.sh"

seconds=${1:-} targets=("${@:2}")
((${#targets[@]})) || targets=(language bindings stored)

# A brief run takes less time than optimising would.
if [[ -z ${seconds#--build} ]]; then folder=$build/fuzz-brief level=-O0; else folder=$build/fuzz level=-O1; fi
need clang libclang-rt-dev lld
MASKL_BUILD_DIR=$folder CC=clang CXX=clang++ tools/build.sh -DMASKL_FUZZ=ON -DMASKL_CPU=OFF -DCMAKE_BUILD_TYPE=Fuzz \
  -DCMAKE_EXE_LINKER_FLAGS=-fuse-ld=lld \
  -DCMAKE_CXX_FLAGS_FUZZ="$level -gline-tables-only -D_GLIBCXX_ASSERTIONS -fsanitize=address,undefined,fuzzer-no-link \
-fno-sanitize-recover=all" "${targets[@]/#/fuzz_}"
[[ $seconds != --build ]] || exit 0

# libFuzzer's own limit counts the time in which a busy machine does other work.
stop_after_cpu_time() {
  local fields
  while read -ra fields 2>/dev/null <"/proc/$1/stat"; do
    ((fields[13] + fields[14] < seconds * $(getconf CLK_TCK))) || { kill -USR1 "$1" && return; }
    sleep 2
  done
}

for target in "${targets[@]}"; do
  say "Fuzzing $target"
  corpus=$folder/corpus/$target log=$folder/$target.log
  options=(-max_len=1024 -timeout=120 -artifact_prefix="$folder/$target-" -print_final_stats=1)
  [[ ! -f tests/fuzz/$target.dict ]] || options+=(-dict="tests/fuzz/$target.dict")
  [[ -n $seconds ]] || { rm -rf "$corpus" && options+=(-seed=1 -runs=1000); }
  mkdir -p "$corpus"
  "$folder/bin/fuzz_$target" "${options[@]}" "$corpus" "tests/fuzz/seeds/$target" 2>"$log" &
  [[ -z $seconds ]] || stop_after_cpu_time $!
  wait $! || { tail -n 100 "$log" && exit 1; }
  grep -E '^#[0-9]+\s.* cov: ' "$log" | tail -n 1
  grep -E '^(INFO: Loaded . modules|stat::number_of_executed)' "$log"
done
