#!/bin/bash
# Runs the GPU tests on a real card: with its own kernels, with those of lesser cards, and under compute-sanitizer.
# It builds nothing, so a build can be carried to the machine that has the card.
#   tools/check_gpu.sh [own|portable|kib_99|sm_75|memcheck|synccheck...]     all of them by default
source "$(dirname "$0")/scripts/common.sh"

tests=$build/bin/test_attention_gpu
export MASKL_REQUIRE_GPU=${MASKL_REQUIRE_GPU:-1}
declare -A prefixes=(
  [own]=""
  [portable]="MASKL_KERNEL_FAMILY=portable"
  [kib_99]="MASKL_KERNEL_FAMILY=sm_80 MASKL_SHARED_KIB=99"
  [sm_75]="MASKL_KERNEL_FAMILY=sm_75 MASKL_SHARED_KIB=64"
  [memcheck]="compute-sanitizer --error-exitcode 1 --tool memcheck"
  [synccheck]="compute-sanitizer --error-exitcode 1 --tool synccheck"
)
# Compiling takes most of the time, so groups run side by side. Each test is in the first group whose tag it has.
tags=(large dims backward dropout random pitfalls plan score plain paged decode)

# run_group MODE FILTER: a wrong barrier hangs a kernel, so there is a time limit.
run_group() {
  local prefix output
  read -ra prefix <<<"${prefixes[$1]}"
  output=$(timeout "${MASKL_TEST_SECONDS:-300}" env "${prefix[@]}" "$tests" "$2" 2>&1) && return
  printf '%s, %s: failed with status %s\n%s\n' "$1" "$2" $? "$(tail -n 60 <<<"$output")"
  return 1
}

(($#)) || set -- own portable kib_99 sm_75 memcheck synccheck
failed=0
for mode in "$@"; do
  [[ -v prefixes[$mode] ]] || { echo "There is no mode '$mode'. There are: ${!prefixes[*]}" >&2; exit 2; }
  say "$mode"
  earlier='~[.]' groups=()
  for tag in "${tags[@]}" ""; do
    run_group "$mode" "${tag:+[$tag]}$earlier" &
    groups+=($!) earlier+="~[$tag]"
  done
  for group in "${groups[@]}"; do wait "$group" || failed=1; done
done
exit $failed
