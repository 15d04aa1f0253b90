"""MaskL as an attention back end of vLLM: `vllm serve MODEL --attention-backend MASKL`.

vLLM calls `register` in each of its processes, whichever back end it was asked for, so nothing more is imported here.
"""

from typing import TYPE_CHECKING, Any

__all__ = ["RequestParams", "register"]

NAME = "MASKL"


def _member() -> Any:
    """MaskL's member of vLLM's enumeration of back ends."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if NAME not in AttentionBackendEnum.__members__:
        register_backend(NAME, "maskl.vllm._backend.Backend")
        # A process that vLLM spawns unpickles the configuration before it loads any plug-in.
        AttentionBackendEnum[NAME].__reduce_ex__ = lambda _protocol: (_member, ())
    return AttentionBackendEnum[NAME]


def register() -> None:
    """Adds the name MASKL to vLLM's back ends. Installing MaskL makes vLLM call this."""
    try:
        _member()
    except (ImportError, AttributeError, TypeError) as problem:
        # Raising would stop a vLLM that was never going to use MaskL.
        import warnings

        from maskl.vllm._interface import mismatch

        warnings.warn(str(mismatch(f"registering a back end fails with {problem!r}")), stacklevel=2)


if TYPE_CHECKING:
    from maskl.vllm._requests import RequestParams
else:

    def __getattr__(name: str) -> object:
        if name == "RequestParams":
            from maskl.vllm._requests import RequestParams

            return RequestParams
        raise AttributeError(f"module 'maskl.vllm' has no attribute {name!r}")
