"""Which versions of vLLM the back end fits. Its interface for back ends changes with most releases."""

import functools
import importlib.metadata
import inspect
import pkgutil
import warnings
from typing import Any

from maskl._error import Error

TESTED = "0.36"

# For each class or function, the members or the parameters that the back end counts on.
_NEEDS = {
    "vllm.v1.attention.backend:AttentionBackend": "forward_includes_kv_cache_update validate_configuration",
    "vllm.v1.attention.backend:AttentionImpl.forward": "layer query key value kv_cache attn_metadata output",
    "vllm.v1.attention.backend:MLAAttentionImpl": "forward_mha forward_mqa reserve_workspace",
    "vllm.v1.attention.backend:AttentionMetadataBuilder": "build_for_cudagraph_capture update_draft_decode_metadata",
    "vllm.v1.attention.backend:CommonAttentionMetadata": "query_start_loc seq_lens block_table_tensor causal req_idx "
    "seq_lens_cpu_upper_bound mm_req_doc_ranges rswa_prefix_lens",
    "vllm.v1.attention.backends.utils:fill_mm_prefix_query_ranges": "out mm_prefix_range query_start_loc_cpu",
    "vllm.v1.kv_cache_interface:KVCacheLayout": "",
}
_BACKEND_DEFINES = {"get_name", "get_impl_cls", "get_builder_cls"}


def _installed() -> str:
    try:
        return importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def mismatch(how: str) -> Error:
    return Error(
        f"MaskL's back end was written for vLLM {TESTED}, and does not fit this vLLM (version {_installed()}): {how}; "
        f"install vllm=={TESTED}.*",
        "unavailable",
    )


def _offers(thing: Any) -> set[str]:
    return set(dir(thing) if isinstance(thing, type) else inspect.signature(thing).parameters)


@functools.cache
def check() -> None:
    for path, needs in _NEEDS.items():
        try:
            missing = set(needs.split()) - _offers(pkgutil.resolve_name(path))
        except (ImportError, AttributeError) as problem:
            raise mismatch(f"{path} cannot be imported ({problem})") from problem
        if missing:
            raise mismatch(f"{path} lacks {', '.join(sorted(missing))}")
    required = pkgutil.resolve_name("vllm.v1.attention.backend:AttentionBackend").__abstractmethods__
    if required - _BACKEND_DEFINES:
        raise mismatch(f"a back end must define {', '.join(sorted(required - _BACKEND_DEFINES))}")
    if not _installed().startswith(f"{TESTED}."):
        warnings.warn(f"MaskL's back end is tested with vLLM {TESTED}, and this is {_installed()}", stacklevel=2)
