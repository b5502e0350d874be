"""Whether a tensor has the same values, and the same history, at a shared token and at its copies."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_seqpar.layout.host import to_device
from lightning_seqpar.step.boundary import index_by_row, row_dim_of
from lightning_seqpar.step.placement import Placement
from lightning_seqpar.step.scope import Scope, active_scope
from lightning_seqpar.step.shard import Shard
from lightning_seqpar.step.tensor import ShardedTensor, gather, wrap


def agrees_on(shard: Shard, x: Tensor, dim: int = 1) -> bool:
    """``x`` has its sequence along ``dim``. An ordinary tensor has its rows, or one for all, first."""
    prefixes = shard.prefixes
    if prefixes is None or row_dim_of(x, shard, dim) is not None:
        return True
    if isinstance(x, ShardedTensor):
        index = index_by_row(x, shard, dim)
        return index is not None and prefixes.agree(index)
    if len(x) == 1 and prefixes.keeps_columns:
        return True
    # Equal values may come from different weights, each of which needs its own gradient.
    if x.requires_grad:
        return False
    known, version = shard.cut_arguments.setdefault(x, {}), None if x.is_inference() else x._version
    if version is None or known.get("agrees", (None,))[0] != version:
        near = shard.host.nearest(x)
        flat = near.expand(shard.documents.shape[0], *near.shape[1:]).flatten(0, 1)
        copies, sources = (flat[to_device(tokens, flat.device)] for tokens in (prefixes.copies, prefixes.sources))
        known["agrees"] = version, torch.equal(copies, sources)
    return known["agrees"][1]


def shard_for(scope: Scope, x: Tensor) -> Shard:
    """The shard of a text model's call on which a function of each token's entry of ``x`` may be computed."""
    shard = scope.text_shard(x.device)
    return shard if agrees_on(shard, x) else scope.text_shard(x.device, shares=False)


def embed(look_up: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
    """Apply a function of each id by itself. On a text model's tokens, this is where sharding and sharing start."""
    scope = active_scope()
    if scope is None or scope.text is None or not scope.cuts_text or ids.shape != scope.text.shape:
        return look_up(ids)
    ids = gather(ids)
    # Code before the layers may read its neighbours' embeddings, those of padding too.
    placement = Placement.with_all_padding(shard_for(scope, ids))
    return wrap(placement, look_up(placement.rows_of_whole(ids, placement.capacity)))
