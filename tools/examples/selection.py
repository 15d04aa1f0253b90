"""Three models' ways of picking each query's keys: NSA's and MoBA's blocks, and DeepSeek's tokens of a latent cache."""

import maskl
import torch

BLOCKS = "causal && (chunk({size}) || kv // {size} in top[b, h // {group}, q])"
TOKENS = maskl.compile("kv in top[b, q]")


def best(affinity: torch.Tensor, allowed: torch.Tensor, count: int) -> torch.Tensor:
    """Each row's `count` best columns among those allowed, padded with -1, which names no key."""
    values, columns = affinity.masked_fill(~allowed, -torch.inf).topk(min(count, affinity.shape[-1]))
    return columns.masked_fill(values == -torch.inf, -1).int()


def block_logits(q: torch.Tensor, k: torch.Tensor, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """[batch, key heads, group, queries, blocks], against each block's mean key; and which blocks lie in the past."""
    blocks = k.shape[2] // size
    means = torch.unflatten(k[:, :, : blocks * size].float(), 2, (blocks, size)).mean(3)
    logits = torch.unflatten(q.float(), 1, (k.shape[1], -1)) @ means[:, :, None].mT * q.shape[-1] ** -0.5
    return logits, torch.arange(blocks, device=q.device) < torch.arange(q.shape[2], device=q.device)[:, None] // size


@torch.no_grad()
def nsa_blocks(q: torch.Tensor, k: torch.Tensor, size: int, count: int) -> torch.Tensor:
    """One list for the heads of a key head: the blocks to which they give most weight together."""
    logits, past = block_logits(q, k, size)
    return best(logits.masked_fill(~past, -1e30).softmax(-1).sum(2), past, count)


@torch.no_grad()
def moba_blocks(q: torch.Tensor, k: torch.Tensor, size: int, count: int) -> torch.Tensor:
    """One list for each head."""
    logits, past = block_logits(q, k, size)
    return best(logits.flatten(1, 2), past, count)


def attend_to_blocks(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, top: torch.Tensor, size: int) -> torch.Tensor:
    """Each query also keeps its own block."""
    return maskl.attention(q, k, v, BLOCKS.format(size=size, group=q.shape[1] // top.shape[1]), params={"top": top})


@torch.no_grad()
def deepseek_tokens(index_q: torch.Tensor, index_k: torch.Tensor, weights: torch.Tensor, count: int) -> torch.Tensor:
    """The indexer has queries [batch, heads, length, dim], one head of keys, and weights [batch, heads, length]."""
    affinity = ((index_q.float() @ index_k.float().mT).relu() * weights[..., None]).sum(1)
    return best(affinity, torch.ones_like(affinity[0], dtype=torch.bool).tril(), count)


def attend_to_tokens(q: torch.Tensor, latent: torch.Tensor, top: torch.Tensor, value_dim: int) -> torch.Tensor:
    """The values are a view of the keys' front, so each listed token is read once."""
    return TOKENS(q, latent, latent[..., :value_dim], params={"top": top})


def main() -> None:
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)

    def randn(heads: int, dim: int) -> torch.Tensor:
        return torch.randn(1, heads, 256, dim, device=device, dtype=dtype)

    q, k, v = randn(16, 64), randn(1, 64), randn(1, 64)
    for name, top in (("NSA", nsa_blocks(q, k, 32, 3)), ("MoBA", moba_blocks(q, k, 32, 3))):
        print(f"{name}: lists {list(top.shape)}, output {list(attend_to_blocks(q, k, v, top, 32).shape)}")
    top = deepseek_tokens(randn(4, 32), randn(1, 32), randn(4, 1)[..., 0], 16)
    out = attend_to_tokens(randn(4, 576), randn(1, 576), top, 512)
    print(f"DeepSeek: lists {list(top.shape)}, output {list(out.shape)}")


if __name__ == "__main__":
    main()
