"""Which shard a block runs on: one that keeps the rows, one pool of all real tokens, or the tree of their prefixes.

Sharing is decided block by block. A block runs on the tree only if all its inputs agree between a token and its copies,
and it would keep them so. From the first block that would not, the copies have values of their own.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_seqpar.layout.documents import Documents
from lightning_seqpar.layout.host import HostCopies
from lightning_seqpar.layout.prefixes import Prefixes, find_prefixes
from lightning_seqpar.layout.tree import Path
from lightning_seqpar.step.masks import LateMask
from lightning_seqpar.step.scope import Scope
from lightning_seqpar.step.shard import Shard
from lightning_seqpar.step.sharing import agrees_on
from lightning_seqpar.step.tensor import ShardedTensor, gather
from lightning_seqpar.verify.isolation import watched_module
from lightning_seqpar.verify.readings import Reading


def with_pool(scope: Scope, inputs: Mapping[str, Any], layers: Iterable[nn.Module]) -> Scope:
    """The scope of a text model's call, with its rows pooled and its prefixes found where that gains something."""
    step, documents = scope.step, scope.text
    assert documents is not None
    prefixes = prefixes_in(inputs, documents, step.host) if step.settings.share_prefixes else None
    has_rows_to_join = step.mesh.context is not None and len(documents.real) > 1
    if not (prefixes or has_rows_to_join or not documents.real.all()) or not documents.real.any():
        return scope
    # A hook inside a layer may treat each row in its own way.
    if any(map(watched_module, layers)):
        return scope
    step.overrides = step.spare_overrides
    # A policy and its reference, say, then run on one plan.
    earlier = (x for _, _, x in step.inner_shards if prefixes and x and x.documents is documents)
    prefixes = next((x for x in earlier if prefixes and x.key == prefixes.key), prefixes)
    return replace(scope, is_pooled=True, prefixes=prefixes)


def prefixes_in(fields: Mapping[str, Any], documents: Documents, host: HostCopies) -> Prefixes | None:
    ids, positions = fields.get("input_ids"), fields.get("position_ids")
    if not isinstance(ids, Tensor) or ids.shape != documents.shape or np.count_nonzero(documents.begins) < 2:
        return None
    given = [ids, positions] if isinstance(positions, Tensor) and positions.ndim == 2 else [ids]
    return find_prefixes(documents, *(x.numpy() for x in host.read_all([gather(x) for x in given])))


def has_rows(found: dict[Path, Any], reading: Reading, rows: int) -> bool:
    """Whether all that is cut has its rows first, so that each row may be cut in its own way."""
    return all(
        cut.rest is None
        and cut.dim > 0
        and len(found[path]) in (1, rows)
        and (cut.dim == 1 or isinstance(found[path], ShardedTensor))
        for path, cut in reading.cuts.items()
    )


def may_share(shard: Shard, found: dict[Path, Any], reading: Reading) -> bool:
    if shard.prefixes is None or not reading.is_causal_function:
        return False
    try:
        masks = [x.read() for x in found.values() if isinstance(x, LateMask)]
    except NotImplementedError:
        return False
    arguments: list[tuple[Tensor, int]] = [(found[path], cut.dim) for path, cut in reading.cuts.items()]
    return all(map(shard.prefixes.allow, masks)) and all(agrees_on(shard, *each) for each in arguments)
