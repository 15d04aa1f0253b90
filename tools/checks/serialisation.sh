#!/bin/bash
# Fails if NVRTC 12.8, which torch's cu128 build ships, serialises the wgmma products of Hopper's kernels. It needs no
# GPU. Given the folder of another NVRTC, it tries that one.
#   tools/checks/serialisation.sh [NVRTC_FOLDER]
source "$(dirname "$0")/../scripts/common.sh"

export MASKL_NVRTC_DIR=${1:-$PWD/.deps/nvrtc-12.8/nvidia/cuda_nvrtc/lib}
[[ $# != 0 || -d $MASKL_NVRTC_DIR ]] || unpack_wheels .deps/nvrtc-12.8 'nvidia-cuda-nvrtc-cu12==12.8.*'
# MaskL would go on to another.
compgen -G "$MASKL_NVRTC_DIR/libnvrtc.so.1[23]" >/dev/null || { echo "There is no NVRTC in $MASKL_NVRTC_DIR" >&2 && exit 1; }

nvdisasm=.deps/nvdisasm/nvidia/cu13/bin/nvdisasm
[[ -x $nvdisasm ]] || unpack_wheels .deps/nvdisasm 'nvidia-cuda-nvdisasm==13.2.*'

status=0
# try KERNEL HEAD_DIM MASK [FLAG...]: the library warns of a serialised kernel, so any message fails. In the SASS, only
# a product that ends its group names gsb0, and in a serialised kernel each does.
try() {
  local said cubin=$build/serialisation.cubin
  said=$("$build/bin/masklc" emit cubin --arch sm_90a -o "$cubin" --kernel "$1" --head-dim "${@:2}" 2>&1) || status=1
  $nvdisasm -c "$cubin" | awk '/GMMA/ && !/gsb0/ { overlaps = 1 } END { exit !overlaps }' ||
    said+=" every product in its SASS is waited for"
  [[ -z $said ]] || status=1
  echo "$*: ${said:-ok}"
}

say "Hopper's kernels, with the NVRTC in $MASKL_NVRTC_DIR"
try forward 128 causal
try forward 64 'causal && doc[q] == doc[kv]'
try forward 256 causal --score 'softcap(score, 50)'
try backward 64 'causal && doc[q] == doc[kv]'
try backward 128 causal
try backward 128 causal --score 'softcap(score, 50) * (h + 1)'
try backward 256 causal
# A bundle has every tile, and backward with and without turns.
said=$("$build/bin/masklc" export causal --backward -o /dev/null 2>&1 >/dev/null) || status=1
[[ -z $said ]] || status=1
echo "export: ${said:-ok}"
exit $status
