#!/bin/bash
# Runs the GPU tests on a real card: with its own kernels, with those of lesser cards, and under compute-sanitizer.
# It builds nothing, so a build can be carried to the machine that has the card.
#   tools/check_gpu.sh [own|portable|kib_99|sm_75|memcheck|racecheck|synccheck...]     all of them by default
# MASKL_TEST_FILTER narrows the tests by their tags, as in '[paged]' or '~[dims]'. '[every_kernel]' launches each kernel
# on tiny inputs, and is all that racecheck, which is slow, ever runs. MASKL_TEST_JOBS is the number of processes.
source "$(dirname "$0")/scripts/common.sh"

tests=$build/bin/test_attention_gpu
export MASKL_REQUIRE_GPU=${MASKL_REQUIRE_GPU:-1}
declare -A prefixes=(
  [own]=""
  [portable]="MASKL_KERNEL_FAMILY=portable"
  [kib_99]="MASKL_KERNEL_FAMILY=sm_80 MASKL_SHARED_KIB=99"
  [sm_75]="MASKL_KERNEL_FAMILY=sm_75 MASKL_SHARED_KIB=64"
  [memcheck]="compute-sanitizer --error-exitcode 1 --tool memcheck"
  [racecheck]="MASKL_SANITIZER=1 compute-sanitizer --error-exitcode 1 --tool racecheck"
  [synccheck]="MASKL_SANITIZER=1 compute-sanitizer --error-exitcode 1 --tool synccheck"
)

# run_test PREFIX NAME: a wrong barrier hangs a kernel, so there is a time limit.
run_test() {
  local prefix output began=$SECONDS
  read -ra prefix <<<"$1"
  if output=$(timeout "${MASKL_TEST_SECONDS:-300}" env "${prefix[@]}" "$tests" --warn NoTests "${2//,/\\,}" 2>&1); then
    printf 'passed in %3d s: %s %s\n' $((SECONDS - began)) "$1" "$2"
  else
    printf 'FAILED with status %s: %s %s\n%s\n' $? "$1" "$2" "$(grep -v 'Host Frame' <<<"$output" | sed -n '1,80p')"
    return 1
  fi
}
export -f run_test
export tests

(($#)) || set -- own portable kib_99 sm_75 memcheck racecheck synccheck
for mode in "$@"; do
  [[ -v prefixes[$mode] ]] || { echo "There is no mode '$mode'. There are: ${!prefixes[*]}" >&2; exit 2; }
done

# Compiling takes most of the time, so each test is a process of its own, and those that compile most go first.
names=()
for filter in '[random]' '[dims]~[random]' '~[dims]~[random]'; do
  mapfile -t -O "${#names[@]}" names < <("$tests" --list-test-names-only "${MASKL_TEST_FILTER:-}$filter~[.]")
done
((${#names[@]})) || { echo "No test of $tests matches '${MASKL_TEST_FILTER:-}'." >&2; exit 2; }

# Mode by mode, so that a sanitizer finds the kernels of the mode before it in the cache.
for mode in "$@"; do
  for name in "${names[@]}"; do
    [[ $mode == racecheck && $name != "every kernel "* ]] || printf '%s\0%s\0' "${prefixes[$mode]}" "$name"
  done
done | xargs -0 -r -n 2 -P "${MASKL_TEST_JOBS:-$(getconf _NPROCESSORS_ONLN)}" bash -c 'run_test "$@"' _
