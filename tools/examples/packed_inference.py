"""A packed batch with GQA and unequal query and key lengths, written into the caller's buffer."""

from collections.abc import Sequence
from itertools import accumulate

import maskl
import torch

CAUSAL = maskl.compile("causal")


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    q_lens: Sequence[int],
    kv_lens: Sequence[int],
    bottom_right: bool,
) -> None:
    """Tensors are [tokens, heads, dim], and k and v may have fewer heads.

    Top left, each sequence's first query lines up with its first key. Bottom right, the last ones line up, and a query
    that then comes before every key gets zeros.
    """
    q_starts, kv_starts = (
        torch.tensor([0, *accumulate(lens)], dtype=torch.int32, device=q.device) for lens in (q_lens, kv_lens)
    )
    options: maskl.Options = {
        "cu_seqlens_q": q_starts,
        "cu_seqlens_kv": kv_starts,
        "max_q_len": max(q_lens),
        "max_kv_len": max(kv_lens),
        "q_offset": "end" if bottom_right else 0,
    }
    CAUSAL(q, k, v, out=out, **options)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    q_lens, kv_lens = [100, 1, 150], [100, 90, 70]
    q = torch.randn(sum(q_lens), 8, 64, dtype=torch.bfloat16, device=device)
    k, v = torch.randn(2, sum(kv_lens), 2, 64, dtype=torch.bfloat16, device=device)
    out = torch.empty_like(q)
    for name, bottom_right in (("top left", False), ("bottom right", True)):
        attend(q, k, v, out, q_lens, kv_lens, bottom_right)
        print(f"{name}: {int(out[:, 0].any(-1).sum())} of {len(q)} queries saw a key")


if __name__ == "__main__":
    main()
