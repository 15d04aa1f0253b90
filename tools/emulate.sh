#!/bin/bash
# Runs the GPU tests on the emulator, for each kind of card. It is slow; see docs/testing.md.
#   tools/emulate.sh [CARD...]                 those cards, or all of them
#   tools/emulate.sh CARD -- COMMAND...        any command, on that card
source "$(dirname "$0")/scripts/common.sh"

declare -A settings=(
  [sm_90]="MASKL_EMULATOR_SM=90"
  [sm_75]="MASKL_EMULATOR_SM=75"
  [sm_80]="MASKL_EMULATOR_SM=80"
  [sm_86]="MASKL_EMULATOR_SM=86"
  [sm_120]="MASKL_EMULATOR_SM=120"
  [sm_90_portable]="MASKL_EMULATOR_SM=90 MASKL_KERNEL_FAMILY=portable"
  [sm_90_as_75]="MASKL_EMULATOR_SM=90 MASKL_KERNEL_FAMILY=sm_75"
  [sm_90_64_kib]="MASKL_EMULATOR_SM=90 MASKL_SHARED_KIB=64"
)
mapfile -t all_cards < <(printf '%s\n' "${!settings[@]}" | sort)

if [[ ! -e $build/emulator/libcuda.so.1 ]]; then
  echo "There is no emulator in $build. Build it with tools/build.sh, or set MASKL_BUILD_DIR." >&2
  exit 1
fi
emulator=$(realpath "$build/emulator")

# on CARD COMMAND...
on() {
  if [[ -z ${settings[$1]:-} ]]; then
    echo "There is no card '$1'. There are: ${all_cards[*]}" >&2
    exit 2
  fi
  local variables
  read -ra variables <<<"${settings[$1]}"
  env LD_LIBRARY_PATH="$emulator${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" CUDA_FORCE_PTX_JIT=1 \
    MASKL_REQUIRE_GPU=emulator MASKL_CACHE_DIR="${MASKL_CACHE_DIR:-$emulator/../test-cache}" "${variables[@]}" "${@:2}"
}

if [[ ${2:-} == -- ]]; then
  on "$1" "${@:3}"
  exit
fi

(($#)) || set -- "${all_cards[@]}"
for card in "$@"; do on "$card" true; done
failed=()
for card in "$@"; do
  say "$card"
  on "$card" "$build/bin/test_attention_gpu" '~[.],[every_dim]' || failed+=("$card")
done
if ((${#failed[@]})); then
  say "Failed on: ${failed[*]}"
  exit 1
fi
