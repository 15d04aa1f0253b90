"""Turns vLLM's description of a step into MaskL's. It plans nothing: a CUDA graph has to hold the planning."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from vllm import envs
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from maskl.vllm import _requests
from maskl.vllm._batch import Batch, Causality, upload
from maskl.vllm._engine import Engine


class Tables:
    """Memory that stays in place, since a replayed graph reads it."""

    def __init__(self, vllm_config: Any, engine: Engine, device: torch.device) -> None:
        model, scheduler = vllm_config.model_config, vllm_config.scheduler_config
        self._engine, self._device = engine, device
        self._has_images = False
        self.all: dict[str, torch.Tensor] = {}
        for name, default in engine.request_defaults.items():
            values = np.full(scheduler.max_num_seqs, default, _requests.type_of(default))
            self.all[f"maskl_request_{name}"] = upload(values, device)
        if model.rswa_window is not None:
            self.all["maskl_prompt"] = torch.zeros(scheduler.max_num_seqs, dtype=torch.int32, device=device)
        if model.is_mm_prefix_lm:
            shape = (scheduler.max_num_batched_tokens, 2)
            self.all["maskl_images"] = torch.full(shape, -1, dtype=torch.int32, device=device)

    def fill(self, common: CommonAttentionMetadata) -> dict[str, torch.Tensor]:
        tables = dict(self.all)
        for name in self._engine.request_defaults:
            if common.req_idx is None:
                del tables[f"maskl_request_{name}"]  # a draft, which does not read it
            else:
                values = self._engine.request_values[name][common.req_idx]
                tables[f"maskl_request_{name}"][: len(values)] = upload(values, self._device)
        if "maskl_prompt" in tables:
            lengths = common.rswa_prefix_lens
            tables["maskl_prompt"][: common.num_reqs] = 2**30 if lengths is None else lengths[: common.num_reqs]
        if "maskl_images" in tables:
            self._fill_images(tables["maskl_images"], common)
        return tables

    def _fill_images(self, table: torch.Tensor, common: CommonAttentionMetadata) -> None:
        """For each token, the first and the last position of its image."""
        if self._has_images:
            table.fill_(-1)
        ranges = np.empty((common.num_actual_tokens, 2), np.int32)
        count = fill_mm_prefix_query_ranges(
            ranges, common.mm_req_doc_ranges, common.query_start_loc_cpu, common.seq_lens_cpu_upper_bound
        )
        self._has_images = count > 0
        if self._has_images:
            table[:count] = upload(ranges[:count], self._device)


class Step:
    """vLLM's `attn_metadata`. Its MLA layers read the plain attributes, and send the first tokens to `forward_mqa`."""

    prefill = shardq = None
    decode = True

    def __init__(self, common: CommonAttentionMetadata, tables: dict[str, torch.Tensor]) -> None:
        self.common = common
        self.num_actual_tokens = self.num_decode_tokens = common.num_actual_tokens
        self.num_decodes, self.num_prefills = common.num_reqs, 0
        self.query_start_loc = common.query_start_loc[: common.num_reqs + 1]
        self.max_decode_len = common.max_query_len
        self.pieces: list[Any] | None = None
        self._max_kv_len: int | None = common.max_seq_len
        self._tables = tables
        self._causality: Causality = "by request"
        if isinstance(common.causal, torch.Tensor):
            tables["maskl_is_causal"] = common.causal
        else:
            self._causality = "causal" if common.causal else "bidirectional"

    def allow_any_length(self) -> None:
        """For a step that will run again with longer sequences."""
        self._max_kv_len = None
        for name in ("paged", "decodes"):
            vars(self).pop(name, None)

    def split_off_prompts(self, longest_decode: int) -> None:
        """vLLM puts the short requests first."""
        starts = self.common.query_start_loc_cpu.numpy()[: self.common.num_reqs + 1]
        prompts = np.flatnonzero(np.diff(starts) > longest_decode)
        if len(prompts):
            self.num_decodes, self.num_prefills = int(prompts[0]), self.common.num_reqs - int(prompts[0])
            self.num_decode_tokens, self.max_decode_len = int(starts[prompts[0]]), longest_decode

    @cached_property
    def paged(self) -> Batch:
        common = self.common
        layout = {
            "cu_seqlens_q": self.query_start_loc,
            "max_q_len": common.max_query_len,
            "page_table": common.block_table_tensor[: common.num_reqs],
            "kv_lens": common.seq_lens[: common.num_reqs],
            "max_kv_len": self._max_kv_len,
            "q_offset": "end",
        }
        return Batch(self._causality, layout, self._tables)

    @cached_property
    def decodes(self) -> Batch:
        if not self.num_prefills:
            return self.paged
        return self.paged.of_requests(0, self.num_decodes, max_q_len=self.max_decode_len)

    @cached_property
    def packed(self) -> Batch:
        """For encoders, whose keys are the step's own tokens."""
        starts, longest = self.query_start_loc, self.common.max_query_len
        layout = {"cu_seqlens_q": starts, "cu_seqlens_kv": starts, "max_q_len": longest, "max_kv_len": longest}
        return Batch("bidirectional", layout | {"q_offset": 0}, self._tables)


class Builder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._engine = Engine.of(vllm_config)
        self._tables = Tables(vllm_config, self._engine, device)
        layers = [self._engine.layers[name] for name in layer_names if name in self._engine.layers]
        self._longest_decode = None
        if layers and all(expands_prompts(layer, vllm_config) for layer in layers):
            self._longest_decode = max_decode_query_len(vllm_config)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        """With MLA, the host decides which requests are prompts."""
        return (
            AttentionCGSupport.UNIFORM_BATCH if isinstance(kv_cache_spec, MLAAttentionSpec) else cls._cudagraph_support
        )

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        self._engine.plans.begin_step()
        step = Step(common_attn_metadata, self._tables.fill(common_attn_metadata))
        if self._longest_decode is not None and common_attn_metadata.max_query_len > self._longest_decode:
            step.split_off_prompts(self._longest_decode)
        return step

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Step:
        step = self.build(0, common_attn_metadata)
        step.allow_any_length()
        return step

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        self._engine.plans.forget()
        metadata.allow_any_length()


def expands_prompts(layer: Any, vllm_config: Any) -> bool:
    """Whether an MLA layer's prompts get a key and a value for each head, which takes a third of the arithmetic."""
    return (
        hasattr(layer, "forward_impl")  # other models have prefill code of their own, for vLLM's own metadata
        and not layer.impl.is_sparse
        and vllm_config.lora_config is None  # an adapter goes by the step's tokens, and cached keys are not among them
        and not envs.VLLM_BATCH_INVARIANT
    )
