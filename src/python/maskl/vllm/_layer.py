"""What every kind of layer does: it finds its text, warms up, and makes its calls."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger
from vllm.v1.attention.backend import AttentionType

from maskl._arrays import QKV
from maskl._attention import Attention
from maskl._error import Error, unsupported
from maskl._torch import TORCH
from maskl.vllm._batch import Batch, Causality
from maskl.vllm._builder import Tables
from maskl.vllm._config import Custom
from maskl.vllm._engine import Engine
from maskl.vllm._plans import Call
from maskl.vllm._program import Program

_logger = init_logger("vllm.maskl")

# The block tables of vLLM are rounded up, and have room for drafts.
_SPARE_KEYS = 1024


class Layer:
    def __init__(
        self, impl: Any, program: Program, attn_type: str, slopes: list[float] | None, unknown: dict[str, Any]
    ) -> None:
        if given := [name for name, value in unknown.items() if value is not None]:
            raise unsupported(f"an attention layer of vLLM's with {given[0]}=")
        self.config = get_current_vllm_config()
        self.engine = Engine.of(self.config)
        self.module: Any = None
        self._impl, self._program, self._slopes, self._type = impl, program, slopes, attn_type
        self._is_draft = self.engine.has_loaded_model  # vLLM builds a draft after it has loaded the model
        self._options = {"scale": impl.scale} | ({"batch_invariant": True} if envs.VLLM_BATCH_INVARIANT else {})
        self._compiled: dict[Hashable, tuple[Hashable, Attention, dict[str, Any]]] = {}
        if attn_type == AttentionType.DECODER and not self._is_draft:
            self.engine.check_for_decoding()

    def bind(self, module: Any = None) -> None:
        """Completes the program from vLLM's module, which is made after this object."""
        if self.module is not None:
            return
        if module is None:
            module = next(each for each in self.engine.layers.values() if getattr(each, "impl", None) is self._impl)
        self.module = module
        self.engine.has_loaded_model = True
        model, is_decoder = self.config.model_config, self._type == AttentionType.DECODER
        if self._is_draft:
            return
        if is_decoder:
            self._program = replace(
                self._program,
                window_after_prompt=model.rswa_window,
                has_images=model.is_mm_prefix_lm and getattr(module, "use_mm_prefix", True),
                images_keep_to_window=getattr(module, "mm_prefix_clamp_sliding_window", False),
            )
        is_own = is_decoder or (self._type == AttentionType.ENCODER_ONLY and model.runner_type == "pooling")
        if is_own and (custom := self.engine.config.for_layer(module.layer_name)) is not None:
            if hasattr(module, "attention_chunk_size"):
                raise unsupported(f"a mask or a score on {module.layer_name}, whose positions restart in each chunk")
            self._program = replace(self._program, custom=custom, heads=self._model_heads())
            _logger.info_once("MaskL applies the mask %r and the score %r", custom.mask, custom.score)
            self._check_tables(custom)
            self._free_pages_behind(custom)

    def _model_heads(self) -> tuple[tuple[str, str], ...]:
        model, local = self.config.model_config, self._impl.num_heads
        shards = self.config.parallel_config.tensor_parallel_size
        if model.use_mla:
            return (("num_kv_heads", "1"), *(_sharded(local, shards) if shards > 1 else ()))
        if shards == 1 or local == model.model_arch_config.total_num_attention_heads:
            return ()
        return (("num_kv_heads", str(model.get_total_num_kv_heads())), *_sharded(local, shards))

    def _check_tables(self, custom: Custom) -> None:
        """A table that is too short for the longest request should fail now."""
        heads = int(dict(self._program.heads).get("num_heads", self._impl.num_heads))
        device = torch.device(self.config.device_config.device)
        q = TORCH.shaped(torch.empty(0, device=device), (1, heads, self.config.model_config.max_model_len, 64))
        params: dict[str, Any] = {name: table.to(device) for name, table in custom.tables.items()}
        params |= {name: self.engine.request_defaults[name] for name in custom.by_request}
        try:
            Attention(custom.mask, custom.score).workspace_bytes(q, q, q, params=params, q_offset=0)
        except Error as problem:
            raise Error(f"for a request as long as --max-model-len allows: {problem}", problem.code) from problem

    def _free_pages_behind(self, custom: Custom) -> None:
        """vLLM frees the pages behind a layer's `sliding_window`, and knows no other rule that would fit."""
        module, program = self.module, self._program
        if custom.mask is None or program.has_images or program.has_top_keys or program.window_after_prompt:
            return
        sharers = [getattr(each, "kv_sharing_target_layer_name", None) for each in self.engine.layers.values()]
        if self._type != AttentionType.DECODER or module.kv_sharing_target_layer_name or module.layer_name in sharers:
            return
        proved = Attention(custom.mask, None).properties()
        reach = module.sliding_window or self.config.model_config.max_model_len
        if proved.window is not None and not proved.sink_keys and proved.window < reach:
            module.sliding_window = max(proved.window, 1)

    def call(self, path: str, qkv: QKV, batch: Batch, **options: Any) -> Call:
        """`path` tells apart the calls of one layer."""
        if (compiled := self._compiled.get((path, batch.causality))) is None:
            compiled = self._compiled[path, batch.causality] = self._compile(path, qkv, batch.causality)
        kind, attention, params = compiled
        return Call(kind, attention, qkv, batch, params, self._options | options)

    def _compile(self, path: str, qkv: QKV, causality: Causality) -> tuple[Hashable, Attention, dict[str, Any]]:
        q, k, v = qkv
        program = self._program
        attention = program.attention(causality)
        params: dict[str, Any] = {}
        if program.custom is not None:
            params |= self.engine.tables_of(program.custom, q.device)
        if "maskl_first_head" in attention.parameters:
            params["maskl_first_head"] = get_tensor_model_parallel_rank() * self._impl.num_heads
        if self._slopes is not None:
            params["maskl_slopes"] = torch.tensor(self._slopes, dtype=torch.float32, device=q.device)
        shapes = (*q.shape[1:], k.shape[1], v.shape[-1], q.dtype, k.dtype)
        kind: Any = (path, causality, program.mask_kind, type(self.module), self._is_draft, shapes)
        return self.engine.kinds.setdefault(kind, len(self.engine.kinds)), attention, params

    def warm_up(
        self, path: str, q: torch.Tensor, keys: tuple[torch.Tensor, torch.Tensor], longest: int, **options: Any
    ) -> None:
        """Prepares for steps of up to len(q) tokens, and `longest` for one request. Keys of 4 axes are a page."""
        config, is_paged = self.config, keys[0].ndim == 4
        tables = Tables(config, self.engine, q.device).all | options.pop("tables", {})
        is_causal = self._type == AttentionType.DECODER and not config.attention_config.use_non_causal
        most, calls = min(config.scheduler_config.max_num_seqs, len(q)), []
        # Many requests need the largest plan. Few and short ones are split the most, which takes scratch.
        for requests, tokens in [(most, len(q)), (1, len(q)), *[(1, min(2**n, len(q))) for n in range(4, 12)]]:
            starts = q.new_empty(requests + 1, dtype=torch.int32)
            layout = {"cu_seqlens_q": starts, "max_q_len": min(tokens, longest), "q_offset": "end"}
            if is_paged:
                width = -(-(config.model_config.max_model_len + _SPARE_KEYS) // keys[0].shape[2])
                layout |= {"page_table": starts.new_empty((requests, width)), "kv_lens": starts[1:]}
            else:
                layout |= {"cu_seqlens_kv": starts, "max_kv_len": len(keys[0])}
            batch = Batch("causal" if is_causal else "bidirectional", layout, tables)
            calls.append(self.call(path, (q[:tokens], *keys), batch, **options))
        self.engine.plans.reserve(calls)


def _sharded(local: int, shards: int) -> tuple[tuple[str, str], ...]:
    """The first head is a parameter, so that all ranks have one kernel."""
    return ("h", "h + maskl_first_head"), ("num_heads", str(local * shards))
