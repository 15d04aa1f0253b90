#!/bin/bash
# The slow sweep: the C++ tests of host code under ASan and UBSan, the concurrent ones under TSan, and each fuzzer for
# ten minutes.
#   tools/checks/sanitize.sh [address] [thread] [fuzz]
source "$(dirname "$0")/../scripts/common.sh"

sweeps=("$@")
((${#sweeps[@]})) || sweeps=(address thread fuzz)

# sweep SANITIZERS FILTER SUITE...: builds those suites, and runs their tests that Catch2's filter selects.
sweep() {
  local folder=$build/sanitize-${1%%,*} suites=("${@:3}") suite failed=()
  MASKL_BUILD_DIR=$folder tools/build.sh -DCMAKE_BUILD_TYPE=Sanitize -DCMAKE_C_FLAGS_SANITIZE="-fsanitize=$1" \
    -DCMAKE_CXX_FLAGS_SANITIZE="-Og -g1 -fsanitize=$1 -fno-sanitize-recover=all" "${suites[@]/#/test_}"
  for suite in "${suites[@]}"; do
    say "$suite, with -fsanitize=$1"
    # Catch2 calls a run of no tests a success.
    [[ $("$folder/bin/test_$suite" "$2" --list-test-names-only) ]] || failed+=("$suite (no test selected)")
    MASKL_CACHE_DIR=$folder/test-cache "$folder/bin/test_$suite" "$2" || failed+=("$suite")
  done
  ((${#failed[@]} == 0)) || { echo "Failed: ${failed[*]}" >&2 && exit 1; }
}

# Some tests ask for more memory than there is.
export ASAN_OPTIONS=allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 TSAN_OPTIONS=halt_on_error=1
for name in "${sweeps[@]}"; do
  case $name in
    address) sweep address,undefined '~[.]' core cache api c_api lang simplify passes cpu limits attention ;;
    # TSan cannot follow a fork of several threads: it takes the parent's for leaks in the child.
    thread) sweep thread '~[fork]*thread*,~[fork][threads]' cache c_api cpu attention ;;
    fuzz) tools/checks/fuzz.sh 600 ;;
    *) echo "There is no sweep '$name'; they are address, thread and fuzz." >&2 && exit 2 ;;
  esac
done
