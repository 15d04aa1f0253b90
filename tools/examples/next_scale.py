"""Next-scale image models: a token sees its own scale and every coarser one. The length needs no padding."""

from collections.abc import Sequence
from itertools import accumulate

import maskl
import torch


class NextScaleAttention(torch.nn.Module):
    ends: torch.Tensor

    def __init__(self, sides: Sequence[int]) -> None:
        """Each scale is a square of that many tokens a side."""
        super().__init__()
        self.attention = maskl.compile("segment(ends, kv) <= segment(ends, q)")
        self.register_buffer("ends", torch.tensor(list(accumulate(side * side for side in sides))))

    def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        """In training, q holds every scale. In generation it holds the newest, and k and v all of them so far."""
        return self.attention(q, k, v, params={"ends": self.ends}, q_offset="end")


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = NextScaleAttention([1, 2, 3, 4, 5, 6, 8, 10, 13, 16]).to(device)
    qkv = torch.randn(3, 2, 4, 680, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(layer(*qkv)[:, :, 1:5].sum(), qkv)
    print("the second scale learns from tokens", gradient[2].any(-1)[0, 0].nonzero().flatten().tolist())


if __name__ == "__main__":
    main()
