#!/bin/bash
# Installs what the build needs and is missing, then builds the named targets, or everything.
#   tools/build.sh [-DCMAKE_OPTION=VALUE...] [TARGET...]
source "$(dirname "$0")/scripts/common.sh"

options=() targets=()
for argument in "$@"; do
  case $argument in
    -D*) options+=("$argument") ;;
    *) targets+=("$argument") ;;
  esac
done

driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -m1 -o '^[0-9]*' || true)
newest_cuda=$((${driver:-580} >= 580 ? 13 : 12))  # CUDA 13 runs on no older driver

# The first toolkit that has cuda.h, and an NVRTC that the driver can use and that does not serialise wgmma.
find_toolkit() {
  local root library version
  for root in "${CUDA_HOME:-}" "${CUDA_PATH:-}" /usr/local/cuda /opt/cuda /usr; do
    [[ -f $root/include/cuda.h ]] || continue
    for library in "$root"/{lib64,lib,lib/*-linux-gnu}/libnvrtc-builtins.so.1[23].*; do
      [[ -f $library ]] || continue
      IFS=. read -ra version <<<"${library##*.so.}"
      if ((version[0] <= newest_cuda && 100 * version[0] + version[1] >= 1208)); then
        cuda_include=$root/include nvrtc_folder=$(dirname "$library")
        return 0
      fi
    done
  done
  return 1
}

fetch_wheels() {
  local folder wheels
  if ((newest_cuda == 13)); then
    folder=$PWD/.deps/cuda-13 wheels=('nvidia-cuda-nvrtc==13.0.*' 'nvidia-cuda-runtime==13.0.*')
    cuda_include=$folder/nvidia/cu13/include nvrtc_folder=$folder/nvidia/cu13/lib
  else
    folder=$PWD/.deps/cuda-12 wheels=('nvidia-cuda-nvrtc-cu12==12.9.*' 'nvidia-cuda-runtime-cu12==12.9.*')
    cuda_include=$folder/nvidia/cuda_runtime/include nvrtc_folder=$folder/nvidia/cuda_nvrtc/lib
  fi
  flock 8  # Another build may be fetching them.
  [[ -f $cuda_include/cuda.h && -d $nvrtc_folder ]] && return
  say "No suitable CUDA toolkit was found"
  unpack_wheels "$folder" "${wheels[@]}"
}

need g++ cmake ninja-build llvm-dev zlib1g-dev libzstd-dev libfmt-dev libxxhash-dev libcli11-dev nlohmann-json3-dev \
  catch2
find_toolkit || fetch_wheels 8<tools/build.sh

say "Building in $build"
[[ -f $build/CMakeCache.txt ]] || options+=(-G Ninja)
cmake -S . -B "$build" --log-level=WARNING -DMASKL_CUDA_INCLUDE_DIR="$cuda_include" -DMASKL_NVRTC_DIR="$nvrtc_folder" \
  -DMASKL_PRECOMPILE=ON "${options[@]}"
cmake --build "$build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target "${targets[@]:-all}"
