"""Context parallelism: attention over a sequence that is sharded across the ranks of torch.distributed::

    part = distributed.partition("causal && doc[q] == doc[kv]", length, world_size, params={"doc": doc})
    tokens = distributed.shard(tokens, part, dim=1)     # once a step...
    out = distributed.attention(q, k, v, part)          # ...and in every layer, on this rank's tokens

These names may change in any release.
"""

from maskl.experimental.distributed._attention import attention
from maskl.experimental.distributed._partition import Partition, partition
from maskl.experimental.distributed._sharding import shard, unshard

__all__ = ["Partition", "attention", "partition", "shard", "unshard"]
