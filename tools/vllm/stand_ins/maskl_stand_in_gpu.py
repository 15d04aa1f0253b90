"""vLLM on a GPU, with torch's operators and its own Triton kernels in place of its compiled ones."""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

sys.modules["vllm._C_stable_libtorch"] = ModuleType("vllm._C_stable_libtorch")
vars(torch.accelerator).setdefault("empty_host_cache", lambda: None)  # a newer torch has it

from vllm.platforms.cuda import CudaPlatform  # noqa: E402


def _write_keys_and_values(*arguments: Any) -> None:
    from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash

    triton_reshape_and_cache_flash(*arguments)


def _write_latents(latent: Any, rotated: Any, cache: Any, slots: Any, dtype: str, scale: Any, _skip: bool) -> None:
    rows = torch.cat([latent, rotated], -1)[: len(slots)]
    if dtype.startswith("fp8"):
        rows = (rows.float() / scale).to(torch.float8_e4m3fn).view(cache.dtype)
    slots = slots.clamp(min=0)  # padding lands in page 0, which belongs to no request
    cache[slots // cache.shape[1], slots % cache.shape[1]] = rows


def _define(name: str, schema: str, function: Any = None) -> None:
    torch.library.define(name, schema)
    if function is not None:
        torch.library.impl(name, "default", function)


_define(
    "_C_cache_ops::reshape_and_cache_flash",
    "(Tensor k, Tensor v, Tensor! keys, Tensor! values, Tensor slots, str dtype, Tensor k_scale, Tensor v_scale) -> ()",
    _write_keys_and_values,
)
_define(
    "_C_cache_ops::concat_and_cache_mla",
    "(Tensor latent, Tensor rotated, Tensor! cache, Tensor slots, str dtype, Tensor scale, bool skip) -> ()",
    _write_latents,
)
for _kind in (
    "scaled_mm_supports_fp8",
    "scaled_mm_supports_block_fp8",
    "scaled_mm_supports_fp4",
    "group_gemm_supported",
):
    _define(f"_C::cutlass_{_kind}", "(int capability) -> bool", lambda _: False)
# Layers look these up when they are built, and with custom_ops=["none"] never call them.
for _activation in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"):
    _define(f"_C::{_activation}", "(Tensor! out, Tensor x) -> ()")


class Platform(CudaPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: Any) -> Any:
        from vllm.config.kernel import IrOpPriorityConfig

        return IrOpPriorityConfig.with_default(["native"])

    @classmethod
    def get_accelerator_view_from_cpu_tensor(cls, cpu_tensor: torch.Tensor) -> torch.Tensor:
        """A GPU reads pinned memory at its host address."""
        storage = cpu_tensor.untyped_storage()
        interface = {"data": (storage.data_ptr(), False), "shape": (storage.nbytes(),), "typestr": "|u1", "version": 2}
        holder = SimpleNamespace(__cuda_array_interface__=interface, keeps_alive=cpu_tensor)
        elements = torch.as_tensor(holder, device="cuda").view(cpu_tensor.dtype)
        return elements.as_strided(cpu_tensor.shape, cpu_tensor.stride(), cpu_tensor.storage_offset())
