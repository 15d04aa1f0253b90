"""Trains a small transformer on packed documents, with MaskL and with dense-masked SDPA, and compares the losses.

A third run lets attention cross documents. It must fail the comparison, which shows that a wrong mask would.
"""

import argparse
from collections.abc import Callable
from functools import partial

import maskl
import torch
from torch.nn import functional

VOCABULARY, WIDTH, HEADS, LAYERS = 64, 128, 2, 2
BATCH, LENGTH, TYPICAL_DOCUMENT, ALPHABET = 2, 256, 60, 4
SMOOTHING = 10  # steps in each mean
FLOAT32_BOUND, BFLOAT16_BOUND = 1e-3, 2e-2  # on the relative gap between two runs' means

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
DOCUMENTS = maskl.compile("causal && doc[b, q] == doc[b, kv]")


def with_maskl(doc: torch.Tensor) -> Attend:
    shaped = torch.empty(WIDTH // HEADS, device=doc.device, requires_grad=True).expand(BATCH, HEADS, LENGTH, -1)
    params = {"doc": doc}
    return partial(DOCUMENTS, params=params, plan=DOCUMENTS.plan(shaped, shaped, shaped, params=params))


def with_sdpa(doc: torch.Tensor) -> Attend:
    dense = (doc[:, None, :, None] == doc[:, None, None, :]).tril()
    return partial(functional.scaled_dot_product_attention, attn_mask=dense)


def across_documents(doc: torch.Tensor) -> Attend:
    return partial(functional.scaled_dot_product_attention, is_causal=True)


class Block(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_qkv = torch.nn.Sequential(torch.nn.LayerNorm(WIDTH), torch.nn.Linear(WIDTH, 3 * WIDTH))
        self.to_output = torch.nn.Linear(WIDTH, WIDTH)
        self.mlp = torch.nn.Sequential(
            torch.nn.LayerNorm(WIDTH), torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU(), torch.nn.Linear(WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor, attend: Attend) -> torch.Tensor:
        q, k, v = self.to_qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.to_output(attend(q, k, v).transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class Transformer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = torch.nn.ModuleList(Block() for _ in range(LAYERS))
        self.to_logits = torch.nn.Sequential(torch.nn.LayerNorm(WIDTH), torch.nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: torch.Tensor, attend: Attend) -> torch.Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, attend)
        logits: torch.Tensor = self.to_logits(x)
        return logits


def packed_documents() -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens and document ids. Each document uses a few tokens of its own, which only attention can find out."""
    doc = (torch.rand(BATCH, LENGTH + 1) < 1 / TYPICAL_DOCUMENT).cumsum(1)
    alphabets = torch.randint(VOCABULARY, (BATCH, LENGTH + 2, ALPHABET))
    return alphabets[torch.arange(BATCH)[:, None], doc, torch.randint(ALPHABET, doc.shape)], doc[:, :-1]


def train(attention_for: Callable[[torch.Tensor], Attend], args: argparse.Namespace) -> torch.Tensor:
    torch.manual_seed(args.seed)
    model = Transformer().to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    losses = []
    for _ in range(args.steps):
        tokens, doc = (each.to(args.device) for each in packed_documents())
        with torch.autocast(args.device, torch.bfloat16, enabled=args.bfloat16):
            loss = functional.cross_entropy(model(tokens[:, :-1], attention_for(doc)).mT, tokens[:, 1:])
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses, dtype=torch.float64)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--bfloat16", action="store_true", help="train under autocast, as cuda always does")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.steps < SMOOTHING:
        parser.error(f"--steps must be at least {SMOOTHING}")
    args.bfloat16 |= args.device == "cuda"
    bound = BFLOAT16_BOUND if args.bfloat16 else FLOAT32_BOUND

    curves = torch.stack([train(each, args) for each in (with_sdpa, with_maskl, across_documents)])
    means = curves.unfold(1, SMOOTHING, SMOOTHING).mean(-1)
    print("steps to      sdpa     maskl  across documents")
    for index, row in enumerate(means.T.tolist(), 1):
        print(f"{index * SMOOTHING:8}", *[f"{loss:9.5f}" for loss in row])
    _, gap, control = (means / means[0] - 1).abs().amax(1).tolist()
    print(f"largest gap from sdpa: {gap:.1e} of the loss, and {control:.1e} across documents; the bound is {bound}")
    print(f"largest gap in one step: {(curves[1] / curves[0] - 1).abs().max():.1e}")
    return int(not gap <= bound < control)


if __name__ == "__main__":
    raise SystemExit(main())
