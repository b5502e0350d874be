"""Ulysses: neighbouring ranks trade a share of the tokens for a share of the heads, and trade back."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.attention.ring import Ring
from lightning_seqpar.distributed.collectives import raw_all_to_all
from lightning_seqpar.distributed.mesh import divisors
from lightning_seqpar.kernels.interface import Scoring
from lightning_seqpar.layout.host import to_device
from lightning_seqpar.layout.layout import Layout, ranges

# For each of the neighbours, its heads.
Shares = tuple[slice, ...]


def head_shares(heads: int, kv_heads: int, size: int) -> list[tuple[slice, slice]]:
    """The query heads that each of ``size`` ranks takes, and the K/V heads that those read."""
    per_kv_head = heads // kv_heads
    edges = [-(-heads * rank // size) for rank in range(size + 1)]
    return [
        (slice(first, stop), slice(first // per_kv_head, -(-stop // per_kv_head)) if first < stop else slice(0, 0))
        for first, stop in pairwise(edges)
    ]


def kv_head_order(queries: slice, per_kv_head: int) -> list[int]:
    """A rank's K/V heads, repeated as little as gives each the same number of query heads."""
    readers = Counter(head // per_kv_head for head in range(queries.start, queries.stop))
    each = math.gcd(*readers.values())
    return [index for index, count in enumerate(readers.values()) for _ in range(count // each)]


def choose_ulysses_size(heads: int, kv_heads: int, size: int, node_size: int, *, hybrid: bool = False) -> int:
    """The Ulysses size that leaves the least traffic exposed; 1 is a plain ring. ``hybrid`` asks for both kinds."""

    # A ring that leaves the node runs at the pace of the link between nodes.
    slowdown = 1 if size <= node_size else 6

    def exposed(ulysses: int) -> float:
        kv_share = max(kv_heads, ulysses)
        exchanged = 4 * (heads + kv_share) * (ulysses - 1) / ulysses
        # K/V go round twice and their gradients once, three quarters of them under a causal mask. Compute hides
        # most of that, and none of an all-to-all.
        return exchanged + slowdown * 0.25 * 4.5 * kv_share * (size // ulysses - 1)

    sizes = (divisors(size)[1:-1] or [size]) if hybrid else divisors(size)
    even = [ulysses for ulysses in sizes if heads % ulysses == 0 and node_size % ulysses == 0]
    return min(even or sizes[:1], key=exposed)


class Exchange:
    """The all-to-all among ``size`` neighbours, on ``[slots, heads, size]`` tensors. For one rank it only slices.

    Each tensor comes with its shares: the heads that each of the neighbours takes.
    """

    def __init__(self, ring: Ring, size: int) -> None:
        self.outer, self.size = ring, size
        self.ring_rank, self.index = divmod(ring.rank, size)

    def ring_for(self, heads: slice, scoring: Scoring) -> Ring:
        """The ring between the groups of neighbours, for these query heads."""
        outer = self.outer
        return replace(
            outer,
            layout=outer.layout.merged(self.size),
            members=outer.members[self.index :: self.size],
            rank=self.ring_rank,
            scoring=scoring,
            mask=outer.mask if outer.mask is None or outer.mask.shape[1] == 1 else outer.mask[:, heads],
        )

    def to_heads(self, tensors: Sequence[Tensor], shares: Sequence[Shares]) -> list[Tensor]:
        """This rank's heads of each tensor, for all neighbours' tokens, in one message."""
        by_rank = [[x[:, share[rank]] for x, share in zip(tensors, shares, strict=True)] for rank in range(self.size)]
        own, slots = by_rank[self.index], len(tensors[0])
        if self.size == 1:
            return own
        sizes = [sum(part.numel() for part in parts) for parts in by_rank]
        message = tensors[0].new_empty(sum(sizes))
        for room, parts in zip(message.split(sizes), by_rank, strict=True):
            for place, part in zip(_side_by_side(room, slots, [x.shape[1:] for x in parts]), parts, strict=True):
                place.copy_(part)
        message = self._swap(message, sizes, [sizes[self.index]] * self.size)
        message = self._permuted(message.view(self.size * slots, sizes[self.index] // slots), is_inverse=False)
        return _side_by_side(message, len(message), [x.shape[1:] for x in own])

    def to_tokens(self, parts: Sequence[Tensor], shares: Sequence[Shares], into: Sequence[Tensor]) -> None:
        """The adjoint of :meth:`to_heads`. It overwrites the shares of ``into``; a head that ranks share is summed."""
        by_rank = [[x[:, share[rank]] for x, share in zip(into, shares, strict=True)] for rank in range(self.size)]
        arrived, slots = [list(parts)], len(into[0])
        if self.size > 1:
            sizes = [sum(place.numel() for place in places) for places in by_rank]
            message = self._permuted(torch.cat([part.flatten(1) for part in parts], 1), is_inverse=True)
            message = self._swap(message.flatten(), [sizes[self.index]] * self.size, sizes)
            shapes = ([x.shape[1:] for x in places] for places in by_rank)
            arrived = [
                _side_by_side(room, slots, each) for room, each in zip(message.split(sizes), shapes, strict=True)
            ]
        for number, (target, share) in enumerate(zip(into, shares, strict=True)):
            written = 0
            for heads, part in zip(share, (each[number] for each in arrived), strict=True):
                overlap = max(0, min(written, heads.stop) - heads.start)
                if overlap:
                    target[:, heads.start : heads.start + overlap] += part[:, :overlap]
                target[:, heads.start + overlap : heads.stop] = part[:, overlap:]
                written = max(written, heads.stop)

    def _swap(self, message: Tensor, sent: list[int], received: list[int]) -> Tensor:
        assert self.outer.group is not None
        # The other ranks of the group are sent nothing, so no subgroup is needed.
        before, after = [0] * (self.ring_rank * self.size), [0] * (self.outer.layout.size - self.size)
        after = after[len(before) :]
        return raw_all_to_all(message, [*before, *sent, *after], [*before, *received, *after], self.outer.group)

    def _permuted(self, x: Tensor, *, is_inverse: bool) -> Tensor:
        orders = _pooling_order(self.outer.layout, self.size, self.ring_rank, x.device)
        return x if orders is None else x.index_select(0, orders[is_inverse])


def _side_by_side(memory: Tensor, slots: int, shapes: list[torch.Size]) -> list[Tensor]:
    """Views of ``[slots, *shape]`` whose entries for one slot follow each other."""
    widths = [math.prod(shape) for shape in shapes]
    parts = memory.view(slots, sum(widths)).split(widths, 1)
    return [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]


def _pooling_order(layout: Layout, size: int, ring_rank: int, device: torch.device) -> tuple[Tensor, Tensor] | None:
    """The permutation from the neighbours' shards, end to end, to their merged shard, and its inverse; if any."""

    def build() -> tuple[Tensor, Tensor] | None:
        pooled = layout.spans.rank // size == ring_rank
        order = np.argsort(ranges(layout.spans.place[pooled], layout.spans.length[pooled]), kind="stable")
        if (np.diff(order) == 1).all():
            return None
        inverse = np.empty_like(order)
        inverse[order] = np.arange(len(order))
        return to_device(order, device), to_device(inverse, device)

    return layout.derived(("pooling order", size, ring_rank, device), build)
