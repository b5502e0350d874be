"""Attention over the keys that each query has picked.

A rank fetches the keys of the documents that it has a part of, and keeps them only during the call. Backward fetches
them again, and recomputes one tile of queries at a time.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightning_seqpar.attention.groups import plain_torch
from lightning_seqpar.distributed.dtypes import accumulation_dtype
from lightning_seqpar.mixing.held import HeldDocuments
from lightning_seqpar.mixing.picking import tile_entries
from lightning_seqpar.rng.seeds import derive_seed, seeded

# Copying out a key costs about as much as reading it in a matmul for this many query heads.
_HEADS_IN_A_COPY = 64


class SparseCall(NamedTuple):
    held: HeldDocuments
    # ``[slots, picks]``: positions in the query's document, with -1 for none, the real ones of a short prefix first.
    picks: Tensor
    scale: float
    dropout_p: float = 0.0
    seed: int = 0


class _Tile(NamedTuple):
    slots: slice
    # The picks that count, and the table's rows that all of them lie in, if those are few enough to take whole.
    width: int
    rows: slice | None


def attend_to_picks(call: SparseCall, q: Tensor, keyed: Sequence[Tensor], expansions: Sequence[Tensor] = ()) -> Tensor:
    """Attention on ``[slots, heads, size]`` tensors. ``keyed`` are k and v, or one latent that they are made from.

    ``expansions`` then are ``[heads, rank, size]`` for k and for v. They apply to the latent's first ``rank`` features,
    and its others are the end of every head's key. They are moved to the queries' side, so all heads read one key.
    """
    return _OverPicks.apply(call, len(keyed), q, *keyed, *expansions)


def _tiles(call: SparseCall, q: Tensor, keyed: Sequence[Tensor]) -> Iterator[_Tile]:
    held, heads, entries = call.held, q.shape[1], tile_entries(q.device)
    if not len(held.slot):
        return
    width, copied = call.picks.shape[1], sum(x.shape[1:].numel() for x in keyed)
    most_rows = int(width * min(8, 1 + _HEADS_IN_A_COPY * keyed[0].shape[1] / heads))
    rows = (np.cumsum(held.lengths) - held.lengths)[held.document] + held.position
    # Spans that follow each other in the table, as short documents do, share tiles.
    follows = (rows[1:] == (rows + held.length)[:-1]) & (held.slot[1:] == (held.slot + held.length)[:-1])
    for run in np.split(np.arange(len(rows)), np.flatnonzero(~follows) + 1):
        slot, end = int(held.slot[run[0]]), int((held.slot + held.length)[run[-1]])
        to_row = int(rows[run[0]]) - slot
        while slot < end:
            span = np.searchsorted(held.slot, slot, "right") - 1
            first = int(rows[span] - held.position[span])
            stop = min(end, first + most_rows - to_row, slot + max(1, min(width, entries // (heads * most_rows))))
            if stop > slot:
                yield _Tile(slice(slot, stop), min(width, stop + to_row - first), slice(first, stop + to_row))
            else:
                stop = min(int((held.slot + held.length)[span]), slot + max(1, entries // (width * (copied + heads))))
                yield _Tile(slice(slot, stop), width, None)
            slot = stop


def _keys_of(call: SparseCall, tile: _Tile, tables: Sequence[Tensor]) -> tuple[list[Tensor], Tensor, Tensor]:
    """From ``[heads, rows, size]`` tables: the tile's keys, which of them each query sees, and the picks' rows."""
    picks = call.picks[tile.slots, : tile.width]
    is_real = (picks >= 0) & (picks <= call.held.positions[tile.slots, None])
    rows = call.held.starts[tile.slots, None] + picks * is_real
    if tile.rows is None:
        return [x.index_select(1, rows.flatten()) for x in tables], is_real, rows.flatten()
    count = tile.rows.stop - tile.rows.start
    seen = is_real.new_zeros(len(picks), count + 1).scatter_(1, (rows - tile.rows.start).where(is_real, count), True)
    return [x[:, tile.rows] for x in tables], seen[:, :count], rows


def _attend(
    call: SparseCall, tile: _Tile, q: Tensor, keys: Sequence[Tensor], seen: Tensor, expansions: Sequence[Tensor]
) -> Tensor:
    if expansions:
        rank, size = expansions[0].shape[1:]
        q = torch.cat([torch.einsum("thd,hrd->thr", q[..., :size], expansions[0]), q[..., size:]], 2)
    # Either all queries read one set of keys, or each its own.
    kv_heads, tokens, sets = len(keys[0]), len(q), len(q) if tile.rows is None else 1
    k, v = (x.unflatten(1, (sets, -1)) for x in (keys[0], keys[-1]))
    q = (q * call.scale).unflatten(1, (kv_heads, -1)).transpose(0, 1).reshape(kv_heads, sets, -1, q.shape[2])
    scores = (q @ k.mT).view(kv_heads, tokens, -1, k.shape[2])
    scores = scores + scores.new_zeros(seen.shape).masked_fill_(~seen, -torch.inf)[:, None]
    with seeded(derive_seed(call.seed, tile.slots.start), q.device) if call.dropout_p else nullcontext():
        weights = F.dropout(scores.softmax(3), call.dropout_p)
    out = (weights.view(kv_heads, sets, -1, k.shape[2]) @ v).view(kv_heads, tokens, -1, v.shape[3])
    out = out.transpose(0, 1).flatten(1, 2)
    return torch.einsum("thr,hrd->thd", out[..., :rank], expansions[1]) if expansions else out


def _tables(call: SparseCall, keyed: Sequence[Tensor]) -> list[Tensor]:
    return [call.held.route(x).transpose(0, 1).contiguous() for x in keyed]


class _OverPicks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: SparseCall, count: int, q: Tensor, *others: Tensor) -> Tensor:
        keyed, expansions = others[:count], others[count:]
        # As a saved tensor, checkpointing may drop the picks.
        ctx.save_for_backward(call.picks, q, *others)
        ctx.call, ctx.count = call._replace(picks=q.new_empty(0)), count
        with plain_torch(q.device):
            tables, out = _tables(call, keyed), q.new_zeros(*q.shape[:2], others[-1].shape[2])
            for tile in _tiles(call, q, keyed):
                keys, seen, _ = _keys_of(call, tile, tables)
                out[tile.slots] = _attend(call, tile, q[tile.slots], keys, seen, expansions)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        picks, q, *others = (x.detach() for x in ctx.saved_tensors)
        call, keyed, expansions = ctx.call._replace(picks=picks), others[: ctx.count], others[ctx.count :]
        with plain_torch(q.device):
            tables, dq, wide = _tables(call, keyed), torch.zeros_like(q), accumulation_dtype(q.dtype)
            totals = [torch.zeros_like(x, dtype=wide) for x in (*tables, *expansions)]
            for tile in _tiles(call, q, keyed):
                keys, seen, rows = _keys_of(call, tile, tables)
                inputs = [x.requires_grad_() for x in (q[tile.slots], *keys, *expansions)]
                with torch.enable_grad():
                    out = _attend(call, tile, inputs[0], keys, seen, expansions)
                dq[tile.slots], *parts = torch.autograd.grad(out, inputs, dout[tile.slots])
                for number, (total, part) in enumerate(zip(totals, parts, strict=True)):
                    if number >= ctx.count:
                        total.add_(part)
                    elif tile.rows is None:
                        total.index_add_(1, rows, part.to(wide))
                    else:
                        total[:, tile.rows].add_(part)
            del tables
            returned = [call.held.route.summed_back(x.transpose(0, 1), len(q)) for x in totals[: ctx.count]]
        return None, None, dq, *(x.to(q.dtype) for x in (*returned, *totals[ctx.count :]))
