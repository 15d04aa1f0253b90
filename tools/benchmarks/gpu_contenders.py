"""How gpu.py calls each implementation. Plans, block masks and dense masks are made here, so they are not timed.

Each imports what it needs when it is called, so one that is missing or broken fails alone.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from gpu_census import Census, extent_of, stripes
from gpu_problem import Cache, Shape, Workload
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right  # slow to import, so before the workers fork

LARGEST_DENSE_MASK = 2**30  # bytes


class Entry(NamedTuple):
    attend: Callable[[], Any]
    learned: Sequence[Tensor] = ()
    """What backward differentiates besides q, k and v."""
    plan: Callable[[], object] | None = None


def learned_tables(workload: Workload) -> list[Tensor]:
    return [table for table in workload.tables.values() if table.requires_grad]


def in_pages(shape: Shape, cache: Cache, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
    table = torch.randperm(shape.batch * shape.kv_len // cache.page_size, device=k.device).view(shape.batch, -1)

    def scattered(tensor: Tensor) -> Tensor:
        pages = tensor.transpose(1, 2).reshape(table.numel(), cache.page_size, shape.kv_heads, -1)
        return pages[table.flatten().argsort()].to(cache.dtype or shape.dtype).transpose(1, 2)

    keys = scattered(k)
    values = keys[..., : shape.latent] if shape.latent else scattered(v)
    shared = cache.shared_keys // cache.page_size
    table[1:, :shared] = table[0, :shared]
    lengths = torch.full((shape.batch,), shape.kv_len, dtype=torch.int32, device=k.device)
    return keys, values, {"page_table": table.int(), "kv_lens": lengths}


def with_maskl(workload: Workload, qkv: list[Tensor], census: Census) -> Entry:
    import maskl

    q, k, v = qkv
    options: dict[str, Any] = {}
    if workload.cache:
        k, v, options = in_pages(workload.shape, workload.cache, k, v)
    options.update(params=workload.params | workload.tables, q_offset="end")
    attention = maskl.compile(workload.mask, workload.score)
    plan = attention.plan(q, k, v, **options)
    return Entry(partial(attention, q, k, v, plan=plan, **options), learned_tables(workload), plan.update)


def flex_block_mask(workload: Workload, some: Tensor, full: Tensor) -> Any:
    """What create_block_mask gives. On the whole mask, that takes gigabytes, or a long time to compile."""
    from torch.nn.attention.flex_attention import BlockMask

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        return blocks.sum(-1, dtype=torch.int32), blocks.int().argsort(dim=-1, descending=True, stable=True).int()

    shape = workload.shape
    keep: Any = workload.mask_mod
    offset = shape.kv_len - shape.length
    mask_mod = (lambda b, h, q, kv: keep(b, h, q + offset, kv)) if offset else keep
    lists = *listed(some & ~full), *listed(full)
    return BlockMask.from_kv_blocks(*lists, mask_mod=mask_mod, seq_lengths=(shape.length, shape.kv_len))


def with_flex(workload: Workload, qkv: list[Tensor], census: Census) -> Entry:
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config
    from torch.nn.attention.flex_attention import flex_attention

    autograd_config.donated_buffer = False  # so that one forward call serves many backward calls
    inductor_config.compile_threads = 1  # the workloads' processes already fill the cores
    score_mod, tables = workload.score_mod, workload.tables
    compiled: Any = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    attend = partial(
        compiled,
        *qkv,
        score_mod=score_mod and (lambda score, b, h, q, kv: score_mod(score, b, h, q, kv, **tables)),
        block_mask=census.blocks and flex_block_mask(workload, *census.blocks),
        enable_gqa=workload.shape.kv_heads < workload.shape.heads,
        kernel_options=workload.flex_kernel_options,
    )
    return Entry(attend, learned_tables(workload))


def dense_mask(workload: Workload, device: torch.device) -> Tensor | None:
    """The mask and the score as one additive tensor, if they can be that and it is not too large."""
    shape = workload.shape
    if workload.score_mod and not workload.tables:
        return None

    def added(*at: Tensor) -> Tensor:
        zero = torch.zeros((), dtype=shape.dtype, device=device)
        bias = workload.score_mod(zero, *at, **workload.tables).to(shape.dtype) if workload.score_mod else zero
        return torch.where(workload.mask_mod(*at), bias, -math.inf) if workload.mask_mod else bias

    with torch.no_grad():
        outer, aligned = extent_of(workload, added, device), shape.kv_len + -shape.kv_len % 16
        if math.prod(outer) * aligned * shape.dtype.itemsize > LARGEST_DENSE_MASK:
            return None
        mask = torch.empty(*outer, aligned, dtype=shape.dtype, device=device)[..., : shape.kv_len]
        mask.copy_(torch.cat(list(stripes(workload, added, device)), 2))
    return mask.requires_grad_(bool(learned_tables(workload)))


def with_sdpa(backend: SDPBackend, workload: Workload, qkv: list[Tensor], census: Census) -> Entry | None:
    shape, flags = workload.shape, workload.flags
    q, k, v = qkv
    options: dict[str, Any] = {"enable_gqa": shape.kv_heads < shape.heads}
    is_causal = flags is not None and not (flags.window or flags.document_lengths)
    learned = []
    if census.density == 1 and not workload.score_mod:
        if shape.length == 1 and backend == SDPBackend.EFFICIENT_ATTENTION:  # it lacks GQA, but these can be rows
            q, options = q.reshape(shape.batch, shape.kv_heads, -1, shape.dim), {}
    elif is_causal and shape.length == shape.kv_len:
        options["is_causal"] = True
    elif is_causal and backend == SDPBackend.FLASH_ATTENTION:
        options["attn_mask"] = causal_lower_right(shape.length, shape.kv_len)
    elif backend == SDPBackend.FLASH_ATTENTION or (mask := dense_mask(workload, q.device)) is None:
        return None
    else:
        options["attn_mask"], learned = mask, [mask] * mask.requires_grad

    def attend() -> Tensor:
        with sdpa_kernel(backend):
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)
        return out if q is qkv[0] else out.reshape(shape.batch, shape.heads, 1, -1)

    try:
        attend()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # that back end lacks the case
        return None
    return Entry(attend, learned)


def with_varlen(workload: Workload, qkv: list[Tensor], census: Census) -> Entry | None:
    """PyTorch's other interface to FlashAttention-2, which takes a window and documents."""
    from torch.nn.attention.varlen import varlen_attn

    flags, shape = workload.flags, workload.shape
    if not flags or not (flags.window or flags.document_lengths):
        return None
    lengths = (flags.document_lengths or [shape.length]) * shape.batch
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=qkv[0].device)
    longest, window = max(lengths), (flags.window - 1 if flags.window else -1, 0)

    def attend() -> Any:
        q, k, v = (each.transpose(1, 2).flatten(0, 1) for each in qkv)
        out: Any = varlen_attn(q, k, v, starts, starts, longest, longest, window_size=window)
        return out.unflatten(0, (shape.batch, shape.length)).transpose(1, 2)

    return Entry(attend)


# Each gives None for a workload that it cannot express. Flex compiles longest, so it comes last.
CONTENDERS: dict[str, Callable[[Workload, list[Tensor], Census], Entry | None]] = {
    "maskl": with_maskl,
    "sdpa.cudnn": partial(with_sdpa, SDPBackend.CUDNN_ATTENTION),
    "sdpa.flash": partial(with_sdpa, SDPBackend.FLASH_ATTENTION),
    "sdpa.efficient": partial(with_sdpa, SDPBackend.EFFICIENT_ATTENTION),
    "sdpa.varlen": with_varlen,
    "flex": with_flex,
}
