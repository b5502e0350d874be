"""A causal recurrence on shards, by the caller's own kernel.

Heads do not read each other. So for the documents that are cut, the ranks trade a share of the tokens for a share of
the heads. A document that one rank holds whole stays there.
"""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.attention.head_exchange import HeadExchange, Shares, head_shares, kv_head_order, pooling_orders
from lightning_seqpar.distributed.collectives import Group, group_rank, paired
from lightning_seqpar.layout.layout import Layout, ranges
from lightning_seqpar.mixing.batching import DocumentBatches


class Scan[Key: Hashable](NamedTuple):
    """A recurrence's kernel and its operands."""

    # Takes per-token operands, per-head ones, and the documents' offsets in one row if it gets several in one.
    kernel: Callable[[dict[Key, Tensor], dict[Key, Tensor], DocumentBatches | None], Tensor]
    # ``[rows, tokens, heads, ...]``, as is the result. Fewer heads are groups, each read by neighbouring heads.
    per_token: Mapping[Key, Tensor]
    # ``[heads, ...]``
    per_head: Mapping[Key, Tensor]
    takes_offsets: bool

    @property
    def heads(self) -> int:
        return max([*(x.shape[2] for x in self.per_token.values()), *map(len, self.per_head.values())])

    def for_heads(self, rank: int, size: int, arrive: Callable[[Tensor, Shares], Tensor]) -> "Scan[Key]":
        """The operands of one rank of ``size``. ``arrive`` gives that rank's share of a per-token one."""

        def own(x: Tensor, dim: int, take: Callable[[Tensor, Shares], Tensor]) -> Tensor:
            heads, shares = zip(*head_shares(self.heads, x.shape[dim], size), strict=True)
            order, x = kv_head_order(heads[rank], self.heads // x.shape[dim]), take(x, shares)
            return x if len(order) == x.shape[dim] else torch.stack([x.select(dim, at) for at in order], dim)

        return self._replace(
            per_token={key: own(x, 2, arrive) for key, x in self.per_token.items()},
            per_head={key: own(x, 0, lambda x, shares: x[shares[rank]]) for key, x in self.per_head.items()},
        )

    def on_documents(self, batches: DocumentBatches) -> Tensor:
        """The per-token operands are one row of documents."""
        if self.takes_offsets and len(batches.lengths) > 1:
            return self.kernel(dict(self.per_token), dict(self.per_head), batches)
        by_batch = zip(*(batches.padded(x.squeeze(0)) for x in self.per_token.values()), strict=True)
        operands = (dict(zip(self.per_token, each, strict=True)) for each in by_batch)
        return batches.joined([self.kernel(each, dict(self.per_head), None) for each in operands])[None]


class _Split(NamedTuple):
    """A shard's tokens in two sets: those of whole documents, and those of cut ones."""

    # The slots of both sets, end to end, and for each slot its place there; None if that is the shard's own order.
    orders: tuple[Tensor, Tensor] | None
    sizes: list[int]
    whole: DocumentBatches
    # All ranks' cut documents.
    cut: DocumentBatches
    exchange: HeadExchange


def cut_pieces(layout: Layout) -> np.ndarray:
    """For each piece, whether it is a document that several ranks have a part of."""
    return (np.bincount(layout.spans.piece, minlength=len(layout.pieces.place)) > 1) & (layout.pieces.document >= 0)


def _split(layout: Layout, group: Group, device: torch.device) -> _Split:
    spans, pieces, is_cut = layout.spans, layout.pieces, cut_pieces(layout)
    cut, own = is_cut[spans.piece], layout.spans_of(group_rank(group))
    sets = np.where(pieces.document[own.piece] < 0, 2, is_cut[own.piece])
    counts = np.bincount(spans.rank, spans.length * cut, layout.size).astype(int).tolist()
    pooling = pooling_orders(ranges(spans.place[cut], spans.length[cut]), device)
    return _Split(
        pooling_orders(sets.repeat(own.length), device),
        np.bincount(sets, own.length, 3).astype(int).tolist(),
        DocumentBatches(own.length[sets == 0], device),
        DocumentBatches(pieces.length[is_cut], device),
        HeadExchange(group, group_rank(group), counts, pooling),
    )


def recur[Key: Hashable](scan: Scan[Key], layout: Layout, group: Group) -> Tensor:
    """Each document starts from an empty state. Padding gets zeros."""
    if layout.is_plain:
        return scan.kernel(dict(scan.per_token), dict(scan.per_head), None)
    device = next(iter(scan.per_token.values())).device
    split = layout.derived(("recurrence", group, device), lambda: _split(layout, group, device))
    exchange, sets = split.exchange, {key: _in_sets(x, split) for key, x in scan.per_token.items()}
    whole, cut = (scan._replace(per_token={key: each[at] for key, each in sets.items()}) for at in (0, 1))
    shares = tuple(heads for heads, _ in head_shares(scan.heads, 1, layout.size))
    is_pooling, has_heads = any(exchange.counts), shares[exchange.index].stop > shares[exchange.index].start
    if is_pooling:
        cut = cut.for_heads(exchange.index, layout.size, partial(_to_heads, exchange))
    pooled = cut.on_documents(split.cut) if is_pooling and has_heads else None
    results = [whole.on_documents(split.whole)] if split.sizes[0] else []
    if pooled is None and not results:
        # A rank with nothing to run must still reach every operand in backward.
        first = {key: x[:1, :1] for key, x in scan.per_token.items()}
        results = [scan.kernel(first, dict(scan.per_head), None)[:, :0]]
    if is_pooling:
        if pooled is None:
            nothing = torch.stack([x.sum().to(results[0].dtype) for x in cut.per_token.values()]).sum()
            pooled = nothing.expand(1, sum(exchange.counts), 0, *results[0].shape[3:])
        results.append(_to_tokens(exchange, pooled, shares))
    if split.sizes[2]:
        results.append(results[0].new_zeros(1, split.sizes[2], *results[0].shape[2:]))
    result = (torch.cat(results, 1) if len(results) > 1 else results[0]).squeeze(0)
    return (result if split.orders is None else result.index_select(0, split.orders[1])).unflatten(
        0, layout.local_shape
    )


def _in_sets(x: Tensor, split: _Split) -> tuple[Tensor, ...]:
    flat = x.flatten(0, 1)
    return (flat if split.orders is None else flat.index_select(0, split.orders[0]))[None].split(split.sizes, 1)


def _gathered(exchange: HeadExchange, shares: Shares, x: Tensor) -> Tensor:
    return exchange.to_heads([x], [shares])[0]


def _returned(exchange: HeadExchange, shares: Shares, x: Tensor) -> Tensor:
    into = x.new_empty(exchange.counts[exchange.index], max(share.stop for share in shares), *x.shape[2:])
    exchange.to_tokens([x], [shares], [into])
    return into


def _to_heads(exchange: HeadExchange, x: Tensor, shares: Shares) -> Tensor:
    return paired(x.squeeze(0), partial(_gathered, exchange, shares), partial(_returned, exchange, shares))[None]


def _to_tokens(exchange: HeadExchange, x: Tensor, shares: Shares) -> Tensor:
    return paired(x.squeeze(0), partial(_returned, exchange, shares), partial(_gathered, exchange, shares))[None]
