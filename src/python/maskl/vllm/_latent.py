"""vLLM's MLA layers. The cache holds one latent row for each token, whose front is also the value."""

from dataclasses import replace
from typing import Any

import torch
from vllm.v1.attention.backend import MLAAttentionImpl, max_decode_query_len

import maskl
from maskl._error import unsupported
from maskl.vllm import _cache, _pieces
from maskl.vllm._builder import Step, expands_prompts
from maskl.vllm._layer import Layer
from maskl.vllm._program import Program


class LatentImpl(MLAAttentionImpl):
    supports_pcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        qk_head_dim: int,
        v_head_dim: int,
        kv_b_proj: Any,
        indexer: Any = None,
        sinks: torch.Tensor | None = None,
        **unknown: Any,
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.num_kv_heads, self.kv_cache_dtype, self.sinks = num_kv_heads, kv_cache_dtype, sinks
        self._rank, self._nope_dim, self._qk_dim, self._v_dim = kv_lora_rank, qk_nope_head_dim, qk_head_dim, v_head_dim
        self._up_projection, self._indexer = kv_b_proj, indexer
        program = Program(
            window=sliding_window,
            has_top_keys=self.is_sparse,
            cap=float(logits_soft_cap) if logits_soft_cap else None,
            alibi=None if alibi_slopes is None else "abs(q - kv)",
        )
        self._layer = Layer(self, program, attn_type, alibi_slopes, unknown)
        self._piece_size = self._layer.config.scheduler_config.max_num_batched_tokens

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        self._layer.bind()

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.is_cuda:
            super().do_kv_cache_update(kv_c_normed, k_pe, kv_cache, slot_mapping, kv_cache_dtype, k_scale, skip_scale)
        elif kv_cache.numel():
            rows = torch.cat([kv_c_normed[:, None], k_pe], -1)
            _cache.write_on_cpu(_cache.typed(kv_cache)[:, None], rows, slot_mapping.flatten(), k_scale)

    def _options(self, k_scale: torch.Tensor | None = None) -> dict[str, Any]:
        options: dict[str, Any] = {} if self.sinks is None else {"sinks": self.sinks.float()}
        is_scaled = k_scale is not None and self.kv_cache_dtype.startswith("fp8")
        return options | {"k_scale": k_scale, "v_scale": k_scale} if is_scaled else options

    def _tables(self, tokens: int) -> dict[str, torch.Tensor]:
        return {}

    def forward_mqa(self, q: Any, kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: Step, layer: Any) -> Any:
        """The queries are in the latent space, so all heads read the cache's rows as they are."""
        self._layer.bind(layer)
        query = torch.cat(q, -1) if isinstance(q, tuple) else q
        k, batch = _cache.typed(kv_c_and_k_pe_cache)[:, None], attn_metadata.decodes
        if tables := self._tables(len(query)):
            batch = replace(batch, tables=batch.tables | tables)
        call = self._layer.call("latent", (query, k, k[..., : self._rank]), batch, **self._options(layer._k_scale))
        return self._layer.engine.plans.attend(id(self), call, None, is_shared=not tables), None

    def forward_mha(
        self,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: Step,
        k_scale: torch.Tensor,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
    ) -> None:
        """Prompts, whose keys, old and new, are expanded from the cache a piece at a time."""
        if output_scale is not None:
            raise unsupported("quantising the output within attention; turn off vLLM's pass fuse_attn_quant")
        self._layer.bind()
        cache, plans = _cache.typed(kv_c_and_k_pe_cache), self._layer.engine.plans
        if attn_metadata.pieces is None:
            attn_metadata.pieces = _pieces.cut(attn_metadata, cache.shape[1], self._piece_size)
        out = output.view(len(q), self.num_heads, self._v_dim)
        total = self._empty_sum(out) if len(attn_metadata.pieces) > 1 else None
        for index, piece in enumerate(attn_metadata.pieces):
            rows = cache[piece.pages, piece.rows]
            if rows.dtype != q.dtype:
                rows = (rows.float() * k_scale).to(q.dtype)
            qkv = (q[piece.queries], *self._expanded(rows))
            call = self._layer.call("expanded", qkv, piece.batch, **(self._options() if total is None else {}))
            if total is None:
                plans.attend((id(self), index), call, out[piece.queries])
                return
            so_far = total[0][piece.queries], total[1][piece.queries]
            maskl.merge(so_far, plans.attend((id(self), index), call, None, with_lse=True), into=so_far)
        assert total is not None
        out.copy_(total[0])

    def _empty_sum(self, out: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The output and the log-sum-exp of no keys, where only a sink has weight."""
        lse = out.new_full(out.shape[:2], -torch.inf, dtype=torch.float32)
        return torch.zeros_like(out, dtype=torch.float32), lse if self.sinks is None else lse.copy_(self.sinks)

    def _expanded(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        heads = self._up_projection(rows[:, : self._rank].contiguous())[0].view(len(rows), self.num_heads, -1)
        rotated = rows[:, None, self._rank :].expand(-1, self.num_heads, -1)
        return torch.cat([heads[..., : self._nope_dim], rotated], -1), heads[..., self._nope_dim :]

    def reserve_workspace(self) -> None:
        """vLLM calls this while it measures memory, so what a step holds for a moment is held here too."""
        self._layer.bind()
        config, module = self._layer.config, self._layer.module
        like = module._k_scale.new_empty(0, dtype=config.model_config.dtype)
        tokens = longest = config.scheduler_config.max_num_batched_tokens
        if expands_prompts(module, config):
            q = like.new_zeros(tokens, self.num_heads, self._qk_dim)
            keys = self._expanded(like.new_zeros(self._piece_size, self.head_size))
            self._layer.warm_up("expanded", q, keys, tokens)
            part = like.new_zeros(tokens, self.num_heads, self._v_dim)
            total = self._empty_sum(part)
            maskl.merge(total, (part, total[1].clone()), into=total)
            longest = max_decode_query_len(config)
            tokens = min(tokens, longest * config.scheduler_config.max_num_seqs)
            del q, keys, part, total

        shape = (1, 1, config.cache_config.block_size, self.head_size)
        page = like.new_empty(shape, dtype=_cache.dtype_of(self.kv_cache_dtype, like.dtype))
        q = like.new_empty(tokens, self.num_heads, self.head_size)
        options = self._options(module._k_scale) | {"tables": self._tables(tokens)}
        self._layer.warm_up("latent", q, (page, page[..., : self._rank]), longest, **options)
        like.new_empty(2, tokens, self.num_heads, self._rank)  # vLLM's half of the query, and the output


class SparseLatentImpl(LatentImpl):
    """Each query sees the keys that the model's indexer lists for it."""

    is_sparse = True
    supports_dense_mha_prefill = False

    def __init__(self, *, topk_indices_buffer: Any, index_group_builder: Any = None, **arguments: Any) -> None:
        """The index groups share a translation of positions into rows of the cache, which MaskL does not need."""
        super().__init__(**arguments)
        self._top = topk_indices_buffer

    @property
    def topk_indices_buffer(self) -> Any:
        """vLLM points a draft's indexer at the model's buffer after both are built."""
        return self._top if self._indexer is None else self._indexer.topk_indices_buffer

    @topk_indices_buffer.setter
    def topk_indices_buffer(self, buffer: torch.Tensor) -> None:
        self._top, self._indexer = buffer, None

    def record_logical_topk_ready(self) -> None:
        """The indexer runs on attention's own stream, so there is nothing to wait for."""

    def _tables(self, tokens: int) -> dict[str, torch.Tensor]:
        return {"maskl_top": self.topk_indices_buffer[:tokens]}
