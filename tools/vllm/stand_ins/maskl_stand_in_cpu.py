"""vLLM's GPU model runner on a CPU, where Triton's interpreter runs its kernels."""

from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform


@torch.library.custom_op("_C::init_cpu_memory_env", mutates_args=())
def _bind_no_memory(nodes: list[int]) -> None:
    pass


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        pass

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """vLLM's own MLA for CPUs can neither cut nor reuse a prompt, so its platform turns both off."""
        scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
        wanted = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching
        super().check_and_update_config(vllm_config)
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = wanted

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, num_heads: Any = None) -> Any:
        """Honours the choice, as the platform for GPUs does."""
        needs = attn_selector_config._asdict()
        if obstacles := selected_backend.get_class().validate_configuration(device_capability=None, **needs):
            raise ValueError(f"{selected_backend.name} cannot serve this layer: {obstacles}")
        return selected_backend.get_path()
