"""The triangle attention of protein models: each row of a pair tensor attends along itself, with one learned bias."""

import maskl
import torch

# A sequence is one row of one protein's pairs. All the rows of a protein share its bias, and sum its gradient.
TRIANGLE = maskl.compile("real[b, kv]", "score + bias[b // residues, h, q, kv]")


class TriangleAttention(torch.nn.Module):
    def __init__(self, width: int, heads: int, dim: int, around_end: bool = False) -> None:
        """Pair (i, j) attends to each (i, k), with a bias from (j, k). `around_end` swaps rows and columns."""
        super().__init__()
        self.heads, self.around_end = heads, around_end
        self.norm = torch.nn.LayerNorm(width)
        self.to_qkv = torch.nn.Linear(width, 3 * heads * dim, bias=False)
        self.to_bias = torch.nn.Linear(width, heads, bias=False)
        self.to_gate = torch.nn.Linear(width, heads * dim)
        self.to_output = torch.nn.Linear(heads * dim, width)

    def forward(self, pairs: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        """`pairs` is [proteins, residues, residues, width]. `real` is bool, without that last axis."""
        if self.around_end:
            pairs, real = pairs.transpose(1, 2), real.mT
        pairs = self.norm(pairs)
        q, k, v = self.to_qkv(pairs).flatten(0, 1).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        bias = self.to_bias(pairs).permute(0, 3, 1, 2).contiguous()  # keys side by side, so that it loads in tiles
        out = TRIANGLE(q, k, v, params={"real": real.flatten(0, 1), "bias": bias, "residues": pairs.shape[1]})
        gate = self.to_gate(pairs).sigmoid()
        update: torch.Tensor = self.to_output(gate * out.transpose(1, 2).reshape(gate.shape))
        return update.transpose(1, 2) if self.around_end else update


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    pairs = torch.randn(2, 48, 48, 32, device=device)
    residues = torch.arange(48, device=device) < torch.tensor([[48], [37]], device=device)
    real = residues[:, :, None] & residues[:, None]
    layers = [TriangleAttention(32, 2, 32, around_end).to(device) for around_end in (False, True)]
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        for layer in layers:
            pairs = pairs + layer(pairs, real)
    torch.autograd.backward(pairs[real].square().mean())
    gradient = layers[0].to_bias.weight.grad
    assert gradient is not None
    print(f"pairs {list(pairs.shape)}; the bias's weights have a gradient of norm {gradient.norm().item():.2g}")


if __name__ == "__main__":
    main()
