"""Times top-k selection on a GPU at one length and at ten times that, with lists of the same width.

Times are the device's, taken as gpu.py takes them. Memory is the most that a plan, a forward and a backward hold at
once, besides q, k, v, the lists and the output's gradient.
"""

import argparse
from dataclasses import dataclass
from functools import partial
from statistics import median

import maskl
import torch
from gpu_trial import BURSTS, FLUSH_BYTES, time_burst

GROWTH = 10


@dataclass(frozen=True)
class Selection:
    """Each query picks `count` earlier blocks of `size` keys, once for each key head."""

    length: int
    heads: int
    kv_heads: int
    size: int
    count: int
    dim: int = 128
    latent: int = 0  # v is so many of k's columns

    def mask(self) -> str:
        picked = f"kv // {self.size} in picked[h // {self.heads // self.kv_heads}, q]"
        return picked if self.size == 1 else f"causal && (chunk({self.size}) || {picked})"


SELECTIONS = {
    "tokens": Selection(12288, heads=32, kv_heads=2, size=1, count=512),
    "latent_tokens": Selection(4096, heads=64, kv_heads=1, size=1, count=512, dim=576, latent=512),
    "blocks_by_group": Selection(12288, heads=32, kv_heads=2, size=64, count=15),
    "blocks_by_head": Selection(16384, heads=8, kv_heads=8, size=512, count=3),
}


def draw_lists(selection: Selection, length: int) -> torch.Tensor:
    """One block from each of `count` equal stretches of a query's past, so none repeats once there are enough."""
    blocks = torch.arange(length, device="cuda")[:, None] // selection.size + 1
    ends = blocks * torch.arange(selection.count + 1, device="cuda") // selection.count
    within = torch.rand(selection.kv_heads, length, selection.count, device="cuda") * ends.diff()
    picked = ends[:, :-1] + within.long()
    return picked[..., torch.randperm(selection.count, device="cuda")].int()


def measure(selection: Selection, length: int) -> dict[str, float]:
    def normal(heads: int, dim: int = selection.dim) -> torch.Tensor:
        return torch.randn(1, length, heads, dim, dtype=torch.bfloat16, device="cuda").transpose(1, 2)

    q, k = normal(selection.heads), normal(selection.kv_heads)
    v = k[..., : selection.latent] if selection.latent else normal(selection.kv_heads)
    qkv = [each.requires_grad_() for each in (q, k, v)]
    d_out, params = normal(selection.heads, v.shape[-1]), {"picked": draw_lists(selection, length)}
    flush = q.new_empty(FLUSH_BYTES, dtype=torch.uint8)
    attention = maskl.compile(selection.mask())

    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    plan = partial(attention.plan, *qkv, params=params)
    forward = partial(attention, *qkv, params=params, plan=plan())
    backward = partial(torch.autograd.grad, forward(), qkv, d_out, retain_graph=True)
    backward()
    memory = {"MiB": (torch.cuda.max_memory_allocated() - held) / 2**20}
    calls = {"plan": plan, "forward": forward, "backward": backward}
    return {name: median(time_burst(call, flush) for _ in range(BURSTS)) for name, call in calls.items()} | memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=[[], *SELECTIONS], metavar="SELECTION", help=", ".join(SELECTIONS))
    names = parser.parse_args().names or list(SELECTIONS)
    torch.manual_seed(0)
    print(torch.cuda.get_device_name(), "in ms")
    for name in names:
        selection = SELECTIONS[name]
        short, long = (measure(selection, length) for length in (selection.length, GROWTH * selection.length))
        figures = (f"{what} {short[what]:.4g} to {long[what]:.4g} ({long[what] / short[what]:.1f}x)" for what in short)
        print(f"{name:16}", ", ".join(figures), flush=True)


if __name__ == "__main__":
    main()
