#!/bin/bash
# From a fresh Debian or Ubuntu machine to attention over packed documents, on the GPU if there is one.
#   tools/setup.sh [-DCMAKE_OPTION=VALUE...]
source "$(dirname "$0")/scripts/common.sh"

need python3-dev python3-venv git  # for a later `pip install`
tools/build.sh "$@" masklc packed_documents

say "What MaskL found on this machine"
"$build/bin/masklc" doctor

say "Causal attention within packed documents (tools/examples/packed_documents.cpp)"
"$build/bin/packed_documents" "$build/documents.txt"

mask='q>=kv && doc[q]==doc[kv]'
say "$build/bin/masklc show '$mask' --bind doc=$build/documents.txt --len 32k"
"$build/bin/masklc" show "$mask" --bind "doc=$build/documents.txt" --len 32k
