"""Causality, documents, left padding and two-way images, all read from the token ids by one mask.

The first call prepares every kernel, so later prefills of any length and the decode step compile nothing.
"""

import maskl
import torch
from windowed_decoding import Cache

PAD, END_OF_TEXT, IMAGE_START, IMAGE_END = 0, 1, 2, 3

MASK = f"""
def document(i) = count(ids[b], {END_OF_TEXT}, i - 1);
def images_begun(i) = count(ids[b], {IMAGE_START}, i);
def in_image(i) = images_begun(i) > count(ids[b], {IMAGE_END}, i);
let past_left_padding = count(ids[b], {PAD}, kv) <= kv;
let same_image = in_image(q) && in_image(kv) && images_begun(q) == images_begun(kv);
same_image || causal && document(q) == document(kv) && past_left_padding
"""


class Conversation:
    """A cache that also keeps the token ids."""

    def __init__(self, room: torch.Tensor) -> None:
        self.ids = torch.zeros(room.shape[1], room.shape[3], dtype=torch.int64, device=room.device)
        self.cache = Cache(MASK, {"ids": self.ids}, room)

    @torch.no_grad()
    def attend(self, ids: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        """Appends ids of [batch, count]. An image must arrive whole, since its first token sees its last."""
        self.ids.index_copy_(1, self.cache.next_positions(ids.shape[1]), ids)
        return self.cache.attend(q, k, v)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    conversation = Conversation(torch.empty(2, 1, 4, 512, 64, dtype=torch.bfloat16, device=device))

    def tokens(*ids: int) -> list[torch.Tensor]:
        qkv = torch.randn(3, 1, 4, len(ids), 64, dtype=torch.bfloat16, device=device)
        return [torch.tensor([ids], device=device), *qkv]

    def report(what: str) -> None:
        print(f"{what}: {int(conversation.cache.offset)} tokens, {sum(maskl.experimental.counters())} kernels loaded")

    conversation.attend(*tokens(PAD, PAD, 9, IMAGE_START, *[7] * 196, IMAGE_END, 9, END_OF_TEXT))
    report("first prefill")
    conversation.attend(*tokens(*[9] * 37))
    report("second prefill")
    step = conversation.cache.captured(conversation.attend, *tokens(9))
    for token in range(10, 20):
        step(*tokens(token))
    report("decoding")


if __name__ == "__main__":
    main()
