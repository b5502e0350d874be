"""From whole-shaped tensors to a shard's own, and back."""

import math
import zlib
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.step.moves import moved_rows
from lightning_seqpar.step.placement import Placement
from lightning_seqpar.step.scope import in_backward
from lightning_seqpar.step.shard import Shard
from lightning_seqpar.step.tensor import ShardedTensor, dense_rows, gather, wrap


def meet(shard: Shard, what: str) -> None:
    """Call where sharding starts. Ranks that do not all come, or come with other documents, would wait forever."""
    if shard.mesh.rendezvous is not None and not in_backward():
        documents, layout = shard.documents, shard.layout
        checksum = layout.derived("checksum", lambda: zlib.crc32(np.array(layout.pieces).data))
        shard.mesh.rendezvous.meet(f"{what} on {documents.shape[0]} x {documents.shape[1]} tokens ({checksum:x})")


def row_dim_of(x: Tensor, shard: Shard, dim: int) -> int | None:
    """Where a sharded tensor has its rows, if its sequence lies along ``dim`` and its local part is the shard's."""
    if isinstance(x, ShardedTensor) and x.replacement is None and x.parts.pending is None:
        others = (row_dim for row_dim in range(x.ndim) if row_dim != dim)
        return next((row_dim for row_dim in others if x.parts.placement.is_slots_of(shard, row_dim, dim)), None)
    return None


def index_by_row(x: ShardedTensor, shard: Shard, dim: int) -> np.ndarray | None:
    """The tensor's index as ``[rows, length]``, if it has the shard's whole rows with their sequence along ``dim``."""
    placement = x.parts.placement
    if x.replacement is not None or x.parts.pending is not None or placement.mesh.context is not shard.mesh.context:
        return None
    if placement.index.ndim != 2 or placement.canonical_dim(dim) > 1:
        return None
    index = placement.index if placement.canonical_dim(dim) else placement.index.T
    return index if index.shape == shard.documents.shape else None


def _slots_from(x: ShardedTensor, shard: Shard, dim: int) -> Tensor:
    """The rows of the shard's slots, from a tensor that is held in another way."""
    (placement, rows), layout = dense_rows(x), shard.layout
    index = (placement.index if placement.canonical_dim(dim) else placement.index.T).ravel()
    ranks = np.repeat(np.arange(layout.size), math.prod(layout.local_shape))
    # A slot without a token takes its own rank's first row.
    sources, slots = ranks * placement.capacity, shard.slots.ravel()
    is_held = (slots >= 0) & (index >= 0)
    sources[slots[is_held]] = index[is_held]
    return moved_rows(placement, rows, sources, ranks, "a block's argument")


def local_part(x: Tensor, shard: Shard, dim: int) -> Tensor:
    """This rank's tokens of a tensor whose sequence lies along ``dim``. One on the same shard gives them at no cost.

    Added slots repeat a real token, so that the model computes nothing infinite on them.
    """
    layout = shard.layout
    if isinstance(x, ShardedTensor) and index_by_row(x, shard, dim) is not None:
        rows = _slots_from(x, shard, dim) if row_dim_of(x, shard, dim) is None else dense_rows(x)[1]
        placement, local = x.parts.placement, rows.unflatten(0, layout.local_shape)
        local = local if placement.canonical_dim(dim) else local.transpose(0, 1)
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
    if rows.requires_grad and not with_padding and not shard.settings.remove_padding and not shard.documents.real.all():
        # Padding attends to nothing, so its values may be zeros, of which a later root has no finite gradient.
        rows.register_hook(partial(_zero_at, ~shard.valid.view(-1, *[1] * (rows.ndim - 1))))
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


def _zero_at(is_padding: Tensor, gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.masked_fill(is_padding, 0)
