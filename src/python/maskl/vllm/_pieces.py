"""Cuts the keys of a step's prompts into pieces, so that MLA expands a bounded number of them at a time."""

from typing import NamedTuple

import numpy as np
import torch

from maskl.vllm._batch import Batch, upload
from maskl.vllm._builder import Step


class Piece(NamedTuple):
    queries: slice  # among the prompts' tokens
    pages: torch.Tensor  # for each key, where it lies in the cache
    rows: torch.Tensor
    batch: Batch


def cut(step: Step, page_size: int, most_keys: int) -> list[Piece]:
    common, paged = step.common, step.paged
    device, skipped = common.seq_lens.device, step.num_decodes
    q_starts = common.query_start_loc_cpu.numpy()[skipped : common.num_reqs + 1].astype(np.int64)
    q_starts = q_starts - q_starts[0]
    lengths = common.seq_lens_cpu_upper_bound.numpy()[skipped : common.num_reqs].astype(np.int64)  # exact for prompts
    kv_starts = np.concatenate([[0], lengths.cumsum()])

    pieces = []
    for begin in range(0, kv_starts[-1], most_keys):
        end = min(begin + most_keys, kv_starts[-1])
        first, stop = int(kv_starts.searchsorted(begin, "right")) - 1, int(kv_starts.searchsorted(end))
        queries, keys = q_starts[first : stop + 1], kv_starts[first : stop + 1].clip(begin, end)
        requests = np.arange(first, stop).repeat(np.diff(keys))
        positions = np.arange(begin, end) - kv_starts[requests]
        on_host = {
            "cu_seqlens_q": queries - queries[0],
            "cu_seqlens_kv": keys - begin,
            "q_offset": lengths[first:stop] - np.diff(queries),
            "kv_offset": keys[:-1] - kv_starts[first:stop],
        }
        layout = {name: upload(values.astype(np.int32), device) for name, values in on_host.items()}
        bounds = {"max_q_len": int(np.diff(queries).max()), "max_kv_len": int(np.diff(keys).max())}
        places = upload(np.stack([requests + skipped, positions // page_size, positions % page_size]), device)
        pieces.append(
            Piece(
                slice(int(queries[0]), int(queries[-1])),
                common.block_table_tensor[places[0], places[1]],
                places[2],
                Batch(paged.causality, layout | bounds, paged.tables_of(skipped + first, skipped + stop)),
            )
        )
    return pieces
