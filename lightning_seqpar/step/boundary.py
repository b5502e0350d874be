"""From whole-shaped tensors to a shard's own, and back."""

import zlib
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.step.placement import Placement
from lightning_seqpar.step.scope import in_backward
from lightning_seqpar.step.shard import Shard
from lightning_seqpar.step.tensor import ShardedTensor, dense_rows, gather, wrap


def meet(shard: Shard, what: str) -> None:
    """Call where sharding starts. Ranks that do not all come, or come with other documents, would wait forever."""
    if shard.mesh.rendezvous is not None and not in_backward():
        documents = shard.documents
        checksum = shard.layout.derived(
            "checksum", lambda: zlib.crc32(np.packbits([documents.real, documents.begins]).data)
        )
        shard.mesh.rendezvous.meet(f"{what} on {documents.shape[0]} x {documents.shape[1]} tokens ({checksum:x})")


def row_dim_of(x: Tensor, shard: Shard, dim: int) -> int | None:
    """Where a sharded tensor has its rows, if its sequence lies along ``dim`` and its local part is the shard's."""
    if isinstance(x, ShardedTensor) and x.replacement is None and x.parts.pending is None:
        others = (row_dim for row_dim in range(x.ndim) if row_dim != dim)
        return next((row_dim for row_dim in others if x.parts.placement.is_slots_of(shard, row_dim, dim)), None)
    return None


def local_part(x: Tensor, shard: Shard, dim: int) -> Tensor:
    """This rank's tokens of a tensor whose sequence lies along ``dim``. A sharded one gives them at no cost.

    Added slots repeat a real token, so that the model computes nothing infinite on them.
    """
    layout = shard.layout
    if (row_dim := row_dim_of(x, shard, dim)) is not None:
        placement, rows = dense_rows(x)  # type: ignore[arg-type]
        local = rows.unflatten(0, layout.local_shape)
        local = local if placement.canonical_dim(row_dim) == 0 else local.transpose(0, 1)
        return local if placement.order is None else local.permute(placement.order)
    x = gather(x, "a block's argument")
    tokens = layout.derived(("filled", x.device), lambda: layout.tokens(shard.rank, x.device).clamp(min=0))
    if cuts_rows_alike(shard):
        return x.index_select(dim, tokens[0])
    row_dim = dim - 1 if x.ndim == 3 and dim == 2 else 0
    by_row = x.movedim((row_dim, dim), (0, 1))
    if dim == 0 or len(by_row) not in (1, layout.rows):
        raise ValueError(f"A tensor of shape {tuple(x.shape)} has no rows, so it cannot be cut by {layout}.")
    flat = tokens.flatten() if len(by_row) > 1 else tokens.flatten() % layout.length
    return by_row.flatten(0, 1).index_select(0, flat).unflatten(0, layout.local_shape).movedim((0, 1), (row_dim, dim))


def cuts_rows_alike(shard: Shard) -> bool:
    layout = shard.layout
    is_alike = shard.documents.has_equal_rows or layout.kind in ("zigzag", "contiguous")
    return layout.rows == 1 or (is_alike and layout.local_rows == layout.rows)


def whole_shaped_output(local: Tensor, shard: Shard, row_dim: int, dim: int, *, with_padding: bool = False) -> Tensor:
    """The whole-shaped tensor of which this rank has computed its tokens."""
    placement = Placement.of(shard, with_padding=with_padding)
    rows = local.movedim((row_dim, dim), (0, 1)).flatten(0, 1)
    if (row_dim, dim) != (0, 1):
        order = torch.empty_strided((1,) * local.ndim, tuple(range(local.ndim)), device="meta").movedim(
            (0, 1), (row_dim, dim)
        )
        strides = list(order.stride())
        if row_dim > dim:
            strides[row_dim], strides[dim], placement = 1, 0, replace(placement, index=placement.index.T)
        placement = replace(placement, order=None if strides == sorted(strides) else tuple(strides))
    result = wrap(placement, rows)
    return result if local.ndim > 2 else gather(result, "a block's result")
