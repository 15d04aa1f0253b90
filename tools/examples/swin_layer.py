"""Swin's attention: square windows of an image, shifted or not, with a learned bias for each offset between pixels."""

import maskl
import torch

# A sequence is one window. Shifting rolls the image, and pixels that came round an edge must not meet the others.
SAME_PART = """
def came_down(i) = b // across % down * side + i // side >= down * side - shift;
def came_across(i) = b % across * side + i % side >= across * side - shift;
came_down(q) == came_down(kv) && came_across(q) == came_across(kv)
"""
BY_OFFSET = "score + bias[h, q // side - kv // side + side - 1, q % side - kv % side + side - 1]"


class WindowAttention(torch.nn.Module):
    def __init__(self, width: int, heads: int, side: int, shift: int) -> None:
        super().__init__()
        self.heads, self.side, self.shift = heads, side, shift
        self.attention = maskl.compile(SAME_PART, BY_OFFSET, constants={"side": side, "shift": shift})
        self.bias = torch.nn.Parameter(0.02 * torch.randn(heads, 2 * side - 1, 2 * side - 1))
        self.to_qkv = torch.nn.Linear(width, 3 * width)
        self.to_output = torch.nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """x is [images, rows, columns, width], with whole windows each way."""
        side, shift = self.side, self.shift
        down, across = x.shape[1] // side, x.shape[2] // side
        windows = x.roll((-shift, -shift), (1, 2)).view(len(x), down, side, across, side, -1).transpose(2, 3)
        packed = self.to_qkv(windows).view(-1, side * side, 3, self.heads, x.shape[3] // self.heads)
        q, k, v = packed.permute(2, 0, 3, 1, 4)
        out = self.attention(q, k, v, params={"bias": self.bias, "down": down, "across": across})
        image = out.transpose(1, 2).reshape(windows.shape).transpose(2, 3).reshape(x.shape)
        mixed: torch.Tensor = self.to_output(image.roll((shift, shift), (1, 2)))
        return mixed


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer, x = WindowAttention(64, 2, side=7, shift=3).to(device), torch.randn(2, 14, 21, 64, device=device)
    optimizer = torch.optim.Adam(layer.parameters(), 1e-2)
    for step in range(5):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = (layer(x) - x).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
