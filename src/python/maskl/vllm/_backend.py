"""What MaskL tells vLLM that it can serve."""

from typing import Any, ClassVar

import torch

from maskl.vllm import NAME, _interface

_interface.check()

from vllm.v1.attention.backend import AttentionBackend  # noqa: E402

from maskl.vllm._attention import Impl  # noqa: E402
from maskl.vllm._builder import Builder  # noqa: E402

_WIDEST_VALUE, _WIDEST_LATENT = 512, 576
_YES: Any = staticmethod(lambda *_: True)


class Backend(AttentionBackend):
    """One name serves every kind of layer, MLA too, so a model and its draft need not be of one kind."""

    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]
    forward_includes_kv_cache_update = False
    supports_kv_cache_update_bypass = True

    supports_alibi_sqrt = supports_attn_type = supports_batch_invariance = _YES
    supports_mm_prefix = supports_non_causal = supports_per_head_quant_scales = _YES
    supports_rswa = supports_sink = supports_sliding_window = _YES

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def validate_configuration(cls, *, use_mla: bool, use_sparse: bool, **given: Any) -> list[str]:
        reasons: list[str] = super().validate_configuration(use_mla=False, use_sparse=False, **given)
        # With other dims, a GPU would copy the whole pool for each call.
        step = 16 if str(given["kv_cache_dtype"]).startswith("fp8") else 8
        widest = _WIDEST_LATENT if use_mla else _WIDEST_VALUE
        if given["head_size"] % step or given["head_size"] > widest:
            reasons.append(f"head_size must be a multiple of {step}, and at most {widest}")
        if use_sparse and not use_mla:
            reasons.append("sparse attention without MLA not supported")
        if use_mla and given["use_mm_prefix"]:
            reasons.append("image ranges with MLA not supported")
        return reasons
