"""The all-to-all in which neighbouring ranks trade a share of the tokens for a share of the heads."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.distributed.collectives import Group, raw_all_to_all
from lightning_seqpar.layout.host import to_device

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


@functools.cache
def kv_head_order(queries: slice, per_kv_head: int) -> list[int]:
    """A rank's K/V heads, repeated as little as gives each the same number of query heads."""
    readers = Counter(head // per_kv_head for head in range(queries.start, queries.stop))
    each = math.gcd(*readers.values())
    return [index for index, count in enumerate(readers.values()) for _ in range(count // each)]


def pooling_orders(places: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor] | None:
    """The permutation that sorts the neighbours' tokens, given end to end, and its inverse; if they need one."""
    order = np.argsort(places, kind="stable")
    if (np.diff(order) == 1).all():
        return None
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return to_device(order, device), to_device(inverse, device)


@dataclass
class HeadExchange:
    """Works on ``[slots, heads, size]`` tensors. For one rank it only slices.

    Each tensor comes with its shares: the heads that each of the neighbours takes.
    """

    group: Group
    # This rank's place among the neighbours, and the slots that each of them has.
    index: int
    counts: list[int]
    orders: tuple[Tensor, Tensor] | None

    @property
    def size(self) -> int:
        return len(self.counts)

    def to_heads(self, tensors: Sequence[Tensor], shares: Sequence[Shares]) -> list[Tensor]:
        """This rank's heads of each tensor, for all neighbours' tokens, in one message."""
        by_rank = [[x[:, share[rank]] for x, share in zip(tensors, shares, strict=True)] for rank in range(self.size)]
        own, slots = by_rank[self.index], self.counts[self.index]
        if self.size == 1:
            return own
        sizes = [sum(part.numel() for part in parts) for parts in by_rank]
        message = tensors[0].new_empty(sum(sizes))
        for room, parts in zip(message.split(sizes), by_rank, strict=True):
            for place, part in zip(_side_by_side(room, slots, [x.shape[1:] for x in parts]), parts, strict=True):
                place.copy_(part)
        width = sum(math.prod(x.shape[1:]) for x in own)
        message = self._swap(message, sizes, [count * width for count in self.counts])
        message = self._permuted(message.view(sum(self.counts), width), is_inverse=False)
        return _side_by_side(message, len(message), [x.shape[1:] for x in own])

    def to_tokens(self, parts: Sequence[Tensor], shares: Sequence[Shares], into: Sequence[Tensor]) -> None:
        """The adjoint of :meth:`to_heads`. It overwrites the shares of ``into``; a head that ranks share is summed."""
        by_rank = [[x[:, share[rank]] for x, share in zip(into, shares, strict=True)] for rank in range(self.size)]
        arrived, slots = [list(parts)], len(into[0])
        if self.size > 1:
            sizes = [sum(place.numel() for place in places) for places in by_rank]
            message = self._permuted(torch.cat([part.flatten(1) for part in parts], 1), is_inverse=True)
            message = self._swap(message.flatten(), [count * message.shape[1] for count in self.counts], sizes)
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
        assert self.group is not None
        # The other ranks of the group are sent nothing, so no subgroup is needed.
        before = [0] * (self.group.rank() - self.index)
        after = [0] * (self.group.size() - self.size - len(before))
        return raw_all_to_all(message, [*before, *sent, *after], [*before, *received, *after], self.group)

    def _permuted(self, x: Tensor, *, is_inverse: bool) -> Tensor:
        return x if self.orders is None else x.index_select(0, self.orders[is_inverse])


def _side_by_side(memory: Tensor, slots: int, shapes: list[torch.Size]) -> list[Tensor]:
    """Views of ``[slots, *shape]`` whose entries for one slot follow each other."""
    widths = [math.prod(shape) for shape in shapes]
    parts = memory.view(slots, sum(widths)).split(widths, 1)
    return [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]
