"""Summing a per-token tensor over each row or document."""

from torch import Tensor

from lightning_seqpar.step.boundary import local_part, meet, row_dim_of
from lightning_seqpar.step.shard import Shard
from lightning_seqpar.step.tensor import ShardedTensor, gather


def sequence_sum(x: Tensor, shard: Shard | None, *, per_document: bool) -> Tensor:
    """See ``ContextParallelAttentionMixin.sequence_sum``."""
    if shard is not None and shard.is_local:
        shard.has_pooled = True
        return shard.sum(gather(x), per_document=per_document)
    source = x.parts.placement.shard if isinstance(x, ShardedTensor) else None
    fits = shard is not None and x.shape[:2] == shard.documents.shape
    if source is not None and row_dim_of(x, source, 1) == 0 and (not fits or source.documents.equals(shard.documents)):  # type: ignore[union-attr]
        source = source.unshared
        meet(source, "`sequence_sum`")
        return source.sum(local_part(x, source, 1), per_document=per_document)
    if shard is None or (not fits and shard.documents.is_plain):
        return gather(x, "`sequence_sum`").sum(1)
    return shard.sum(gather(x, "`sequence_sum`"), per_document=per_document)
