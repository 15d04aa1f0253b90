"""A decoding loop with left padding and a sliding window. The offset stays on the device, so a step can be replayed."""

from collections.abc import Callable, Mapping

import maskl
import torch


class Cache:
    """One layer's keys and values, at fixed addresses."""

    def __init__(self, mask: str, params: Mapping[str, int | torch.Tensor], room: torch.Tensor) -> None:
        """`room` is [2, batch, kv_heads, capacity, dim]. What it holds now is never read."""
        self.attention, self.params = maskl.compile(mask), params
        self.k, self.v = room
        self.offset = torch.zeros((), dtype=torch.int32, device=room.device)
        self.is_prepared = False

    def next_positions(self, count: int) -> torch.Tensor:
        return torch.arange(count, device=self.offset.device) + self.offset

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        """Appends any number of tokens, and attends from them."""
        batch, _, count, _ = q.shape
        positions = self.next_positions(count)
        self.k.index_copy_(2, positions, k)
        self.v.index_copy_(2, positions, v)
        filled = (self.offset + count).repeat(batch)
        if not self.is_prepared:  # Otherwise a later length could pick a kernel that has yet to be compiled.
            self.attention.prepare(q, self.k, self.v, params=self.params, q_offset=self.offset, kv_lens=filled)
            self.is_prepared = True
        out = self.attention(q, self.k, self.v, params=self.params, q_offset=self.offset, kv_lens=filled)
        self.offset += count
        return out

    def captured(self, step: Callable[..., torch.Tensor], *examples: torch.Tensor) -> Callable[..., torch.Tensor]:
        """`step`, which calls `attend`, as a CUDA graph. On the CPU there is nothing to capture."""
        if not self.offset.is_cuda:
            return step
        inputs, offset = [each.clone() for each in examples], self.offset.clone()
        step(*inputs)  # compiles, which a capture cannot
        self.offset.copy_(offset)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = step(*inputs)

        def replay(*given: torch.Tensor) -> torch.Tensor:
            for fixed, each in zip(inputs, given, strict=True):
                fixed.copy_(each)
            graph.replay()
            return out.clone()

        return replay


@torch.no_grad()
def decode(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, prompt: int, padding: torch.Tensor, window: int
) -> torch.Tensor:
    """Attends from the first `prompt` tokens at once, and then from one at a time, as a model would produce them."""
    cache = Cache("window(w) && kv >= padding[b]", {"w": window, "padding": padding}, k.new_empty(2, *k.shape))
    outs = [cache.attend(q[:, :, :prompt], k[:, :, :prompt], v[:, :, :prompt])]
    steps = [[each[:, :, at : at + 1] for each in (q, k, v)] for at in range(prompt, q.shape[2])]
    step = cache.captured(cache.attend, *steps[0])
    outs += [step(*token) for token in steps]
    return torch.cat(outs, 2)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    q, k, v = torch.randn(3, 2, 4, 300, 64, dtype=torch.bfloat16, device=device)
    out = decode(q, k, v, prompt=280, padding=torch.tensor([0, 200], device=device), window=128)
    print("rows that saw a key, by sequence:", out[:, 0].any(-1).sum(1).tolist())


if __name__ == "__main__":
    main()
