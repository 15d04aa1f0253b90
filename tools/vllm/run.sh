#!/bin/bash
# Runs a command on the real vLLM without its compiled parts, which need another torch than the tests have. See
# docs/vllm.md. The first run installs it, into .deps/vllm, for the `python` that tools/python/check.sh made.
#   tools/vllm/run.sh python -m pytest tests/vllm
#   tools/vllm/run.sh --gpu python tools/benchmarks/vllm_serving.py
#   tools/vllm/run.sh --install
source "$(dirname "$0")/../scripts/common.sh"

version=0.36.0
site=${MASKL_VLLM_DIR:-$PWD/.deps/vllm}
export PATH=$PWD/.deps/python/bin:$PATH

wanted=$(echo "vllm $version"; cat tools/vllm/requirements.txt)
if [[ $(cat "$site/installed.txt" 2>/dev/null) != "$wanted" ]]; then
  say "Installing vLLM $version (a download of about 300 MB) into $site"
  rm -rf "$site"
  uv pip install --quiet --python "$(command -v python)" --no-deps --target "$site" "vllm==$version" \
    --requirement tools/vllm/requirements.txt
  find "$site/vllm" -name '*.so' ! -name '_vllm_fa3_C.*' -delete
  echo "$wanted" >"$site/installed.txt"
fi
[[ ${1:-} == --install ]] && exit

# The package in the build folder is not installed, so its entry point is copied from pyproject.toml.
mkdir -p "$site/maskl_stand_ins-0.dist-info"
printf 'Metadata-Version: 2.1\nName: maskl-stand-ins\nVersion: 0\n' >"$site/maskl_stand_ins-0.dist-info/METADATA"
cat >"$site/maskl_stand_ins-0.dist-info/entry_points.txt" <<END
[vllm.platform_plugins]
stand_ins = maskl_stand_ins:platform
[vllm.general_plugins]
stand_ins = maskl_stand_ins:start_quickly
$(sed -n '/^\[project.entry-points."vllm.general_plugins"\]/{n;s/"//g;p}' pyproject.toml)
END

# vLLM would otherwise report its usage, and look for this machine's outside address.
export VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
export VLLM_ENABLE_V1_MULTIPROCESSING=0 VLLM_USE_FLASHINFER_SAMPLER=0
PYTHONPATH=$site:$PWD/tools/vllm/stand_ins:$(realpath "$build")/python
export PYTHONPATH
unset PYTHONDONTWRITEBYTECODE
if [[ $1 == --gpu ]]; then
  shift
else
  export TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES=
fi
exec "$@"
