"""A multi-head layer to train: packed QKV, a layout of 16 x 256 blocks, key padding, causality and dropout."""

import maskl
import torch

# The layout is over the tokens that remain once padding is removed, wherever in a row that padding lies.
LAYOUT = """
def rank(i) = count(real[b], true, i) - 1;
real[b, q] && real[b, kv] && layout[rank(q) // 16, rank(kv) // 256]
"""


class BlockSparseAttention(torch.nn.Module):
    layout: torch.Tensor

    def __init__(self, width: int, heads: int, layout: torch.Tensor, causal: bool, dropout: float) -> None:
        """`layout` is bool [length / 16, length / 256]."""
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.attention = maskl.compile(LAYOUT + ("&& causal" if causal else ""))
        self.register_buffer("layout", layout)
        self.to_qkv = torch.nn.Linear(width, 3 * width)
        self.to_output = torch.nn.Linear(width, width)

    def forward(self, x: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        """x is [batch, length, width]. `real` is bool [batch, length], false for padding."""
        q, k, v = self.to_qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        params = {"layout": self.layout, "real": real}
        out = self.attention(q, k, v, params=params, dropout=self.dropout if self.training else 0.0)
        mixed: torch.Tensor = self.to_output(out.transpose(1, 2).flatten(2))
        return mixed


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = BlockSparseAttention(128, 2, torch.rand(32, 2) < 0.7, causal=True, dropout=0.1).to(device)
    x, real = torch.randn(2, 512, 128, device=device), torch.rand(2, 512, device=device) < 0.9
    optimizer = torch.optim.Adam(layer.parameters(), 1e-2)
    for step in range(5):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = (layer(x, real) - x)[real].square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
