"""vLLM's ordinary attention layers: decoders, encoders and cross-attention."""

from typing import Any

import torch
from vllm import _custom_ops
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from maskl._error import unsupported
from maskl.vllm import _cache
from maskl.vllm._builder import Step
from maskl.vllm._interface import mismatch
from maskl.vllm._layer import Layer
from maskl.vllm._program import Program


class Impl(AttentionImpl):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if "kv_lora_rank" not in kwargs:
            return super().__new__(cls)
        from maskl.vllm._latent import LatentImpl, SparseLatentImpl

        return (SparseLatentImpl if "topk_indices_buffer" in kwargs else LatentImpl)(*args, **kwargs)

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        use_alibi_sqrt: bool = False,
        **unknown: Any,
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.num_kv_heads, self.kv_cache_dtype, self.sinks = num_kv_heads or num_heads, kv_cache_dtype, sinks
        self._is_paged = attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER)
        distance = "sqrt(float(max(q - kv, 0)))" if use_alibi_sqrt else "abs(q - kv)"
        program = Program(
            window=sliding_window,
            cap=float(logits_soft_cap) if logits_soft_cap else None,
            alibi=None if alibi_slopes is None else distance,
        )
        self._layer = Layer(self, program, attn_type, alibi_slopes, unknown)

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        self._layer.bind()

    def _keys_and_values(self, kv_cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if kv_cache.shape[1::2] != (self.num_kv_heads, 2 * self.head_size):
            raise mismatch(f"a cache of {tuple(kv_cache.shape)} is not [pages, key heads, page size, 2 * head size]")
        k, v = _cache.typed(kv_cache).chunk(2, -1)
        return k, v

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slot_mapping: torch.Tensor
    ) -> None:
        if not self._is_paged:
            return
        if key.is_cuda:
            pages = kv_cache.transpose(1, 2).chunk(2, -1)
            scales = layer._k_scale, layer._v_scale
            _custom_ops.reshape_and_cache_flash(key, value, *pages, slot_mapping, self.kv_cache_dtype, *scales)
        else:
            k, v = self._keys_and_values(kv_cache)
            _cache.write_on_cpu(k, key, slot_mapping, layer._k_scale)
            _cache.write_on_cpu(v, value, slot_mapping, layer._v_scale)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Step | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise unsupported("quantising the output within attention; turn off vLLM's pass fuse_attn_quant")
        self._layer.bind(layer)
        options: dict[str, Any] = {} if self.sinks is None else {"sinks": self.sinks.float()}
        if self._is_paged and self.kv_cache_dtype.startswith("fp8"):
            options |= {"k_scale": layer._k_scale, "v_scale": layer._v_scale}

        if attn_metadata is None:  # the run in which vLLM measures memory
            if self._is_paged:
                shape = (1, self.num_kv_heads, self._layer.config.cache_config.block_size, self.head_size)
                key = value = query.new_empty(shape, dtype=_cache.dtype_of(self.kv_cache_dtype, query.dtype))
            self._layer.warm_up("", query, (key, value), len(query), **options)
            return output.zero_()

        if self._is_paged:
            call = self._layer.call("", (query, *self._keys_and_values(kv_cache)), attn_metadata.paged, **options)
        else:
            call = self._layer.call("", (query, key, value), attn_metadata.packed, **options)
        self._layer.engine.plans.attend(id(self), call, output)
        return output
