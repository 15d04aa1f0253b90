"""What the layers and the builders of one vLLM worker share."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any
from weakref import WeakValueDictionary

import torch

from maskl._error import Error
from maskl.vllm import _requests
from maskl.vllm._config import Config, Custom
from maskl.vllm._plans import Plans

_engines: WeakValueDictionary[int, Engine] = WeakValueDictionary()


class Engine:
    def __init__(self, vllm_config: Any) -> None:
        self.layers: dict[str, Any] = vllm_config.compilation_config.static_forward_context
        self.request_defaults = _requests.defaults_of(vllm_config)
        self.request_values = _requests.values_by_slot(vllm_config)
        self.plans = Plans()
        self.kinds: dict[Hashable, int] = {}  # numbered, as each call looks its kind up
        self.has_loaded_model = False
        self._vllm_config = vllm_config
        self._tables: dict[Custom, dict[str, torch.Tensor]] = {}

        extra = vllm_config.additional_config
        layer_count = vllm_config.model_config.get_total_num_hidden_layers()
        given = extra.get("maskl") if isinstance(extra, dict) else None
        self.config = Config(given, layer_count, tuple(self.request_defaults))
        self._is_checked = False

    @staticmethod
    def of(vllm_config: Any) -> Engine:
        """A draft has a configuration of its own, but the same table of layers."""
        key = id(vllm_config.compilation_config.static_forward_context)
        return _engines.get(key) or _engines.setdefault(key, Engine(vllm_config))

    def check_for_decoding(self) -> None:
        """Refuses text whose result would depend on what the scheduler does."""
        if self._is_checked:
            return
        config = self._vllm_config
        shares_keys = {
            "pass --no-enable-prefix-caching": config.cache_config.enable_prefix_caching,
            "leave out --kv-transfer-config": config.kv_transfer_config is not None,
        }
        cuts_prompts = {
            "pass --no-enable-chunked-prefill": config.scheduler_config.enable_chunked_prefill,
            "leave out --speculative-config": config.speculative_config is not None,
        }
        for custom in self.config.customs:
            custom.check_steps([flag for flag, is_on in (cuts_prompts | shares_keys).items() if is_on])
        # Only the last stage of a pipeline has logits processors.
        is_pipelined = {"leave out --pipeline-parallel-size": config.parallel_config.pipeline_parallel_size > 1}
        flags = [flag for flag, is_on in (shares_keys | is_pipelined).items() if is_on]
        if flags and self.request_defaults:
            raise Error(f"with RequestParams, equal prompts may have different keys; {' and '.join(flags)}")
        self._is_checked = True

    def tables_of(self, custom: Custom, device: torch.device) -> dict[str, torch.Tensor]:
        """Not made while the weights load: sleep mode discards what is allocated then."""
        if custom not in self._tables:
            self._tables[custom] = {name: table.to(device) for name, table in custom.tables.items()}
        return self._tables[custom]
