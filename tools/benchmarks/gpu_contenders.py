"""How gpu.py calls each implementation. Plans and block masks are made here, so they are not timed.

Each imports what it needs when it is called, so one that is missing or broken fails alone.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from gpu_workloads import Flags, MaskMod, Shape, Workload
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

Attend = Callable[[Tensor, Tensor, Tensor], Any]  # on [batch, heads, length, dim]

STRIPE = 1024  # rows of a dense mask that are held at once; a multiple of Flex's block size


def with_maskl(workload: Workload, qkv: list[Tensor]) -> Attend:
    import maskl

    attention = maskl.compile(workload.mask, workload.score)
    return partial(attention, params=workload.params, plan=attention.plan(*qkv, params=workload.params))


def flex_block_mask(keep: MaskMod, shape: Shape, device: torch.device) -> "BlockMask":
    """What create_block_mask gives. On the whole mask, that takes gigabytes, or a long time to compile."""
    from torch.nn.attention.flex_attention import BlockMask, create_block_mask

    def stripe(first: int) -> BlockMask:
        rows = min(STRIPE, shape.length - first)
        return create_block_mask(lambda b, h, q, kv: keep(b, h, q + first, kv), batch, 1, rows, shape.length, device)

    batch, zero = shape.batch, torch.zeros(1, 1, 1, dtype=torch.int64, device=device)
    if len(keep(zero.expand(batch, 1, 1), zero, zero, zero)) == 1:  # it ignores b
        batch = 1
    stripes = [stripe(first) for first in range(0, shape.length, STRIPE)]
    names = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
    lists: dict[str, Any] = {name: torch.cat([getattr(each, name) for each in stripes], 2) for name in names}
    blocks: BlockMask = BlockMask.from_kv_blocks(**lists, mask_mod=keep, seq_lengths=(shape.length, shape.length))
    return blocks


def with_flex(workload: Workload, qkv: list[Tensor]) -> Attend:
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config
    from torch.nn.attention.flex_attention import flex_attention

    autograd_config.donated_buffer = False  # so that one forward call serves many backward calls
    inductor_config.compile_threads = 1  # the workloads' processes already fill the cores
    shape = workload.shape
    return partial(
        torch.compile(flex_attention, dynamic=False, fullgraph=True),
        score_mod=workload.score_mod,
        block_mask=flex_block_mask(workload.mask_mod, shape, qkv[0].device) if workload.mask_mod else None,
        enable_gqa=shape.kv_heads < shape.heads,
        kernel_options=workload.flex_kernel_options,
    )


def through_sdpa(backend: SDPBackend, flags: Flags | None) -> Attend | None:
    if not flags or flags.window or flags.document_lengths:
        return None

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=flags.causal, enable_gqa=True)

    return attend


def with_cudnn(workload: Workload, qkv: list[Tensor]) -> Attend | None:
    return through_sdpa(SDPBackend.CUDNN_ATTENTION, workload.flags)


def with_flash_attention_2(workload: Workload, qkv: list[Tensor]) -> Attend | None:
    from torch.nn.attention.varlen import varlen_attn

    flags, shape = workload.flags, workload.shape
    if (plain := through_sdpa(SDPBackend.FLASH_ATTENTION, flags)) or not flags:
        return plain
    lengths = (flags.document_lengths or [shape.length]) * shape.batch
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=qkv[0].device)
    longest, window = max(lengths), (flags.window - 1 if flags.window else -1, 0)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        q, k, v = (each.transpose(1, 2).flatten(0, 1) for each in (q, k, v))
        out: Any = varlen_attn(q, k, v, starts, starts, longest, longest, window_size=window)
        return out.unflatten(0, (shape.batch, shape.length)).transpose(1, 2)

    return attend


# Each gives None for a workload that it cannot express.
CONTENDERS: dict[str, Callable[[Workload, list[Tensor]], Attend | None]] = {
    "maskl": with_maskl,
    "flex": with_flex,
    "cudnn": with_cudnn,
    "fa2": with_flash_attention_2,
}
