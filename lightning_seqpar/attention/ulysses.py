"""Ulysses: neighbouring ranks trade a share of the tokens for a share of the heads, and trade back."""

import math
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.attention.ring import Ring, run_ring
from lightning_seqpar.distributed.collectives import all_to_all, paired
from lightning_seqpar.distributed.mesh import divisors
from lightning_seqpar.layout.host import to_device
from lightning_seqpar.layout.layout import Layout, ranges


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

    def exposed(ulysses: int) -> float:
        kv_share = max(kv_heads, ulysses)
        exchanged = 4 * (heads + kv_share) * (ulysses - 1) / ulysses
        # K/V go round twice and their gradients once, three quarters of them under a causal mask. Compute hides
        # most of that, and none of an all-to-all.
        return exchanged + 0.25 * 4.5 * kv_share * (size // ulysses - 1)

    sizes = (divisors(size)[1:-1] or [size]) if hybrid else divisors(size)
    even = [ulysses for ulysses in sizes if heads % ulysses == 0 and node_size % ulysses == 0]
    return min(even or sizes[:1], key=exposed)


def run_ulysses(ring: Ring, size: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
    """Attention on ``[slots, heads, size]`` tensors, with a ring between the groups of ``size`` neighbours."""
    assert ring.group is not None
    group, slots, value_size = ring.group, len(q), v.shape[2]
    ring_rank, index = divmod(ring.rank, size)
    shares = head_shares(q.shape[1], k.shape[1], size)
    heads, kv_heads = shares[index]

    def exchange(parts: list[Tensor], widths: list[int]) -> Tensor:
        # The other ranks of the group are sent nothing, so no subgroup is needed.
        before, after = [0] * (ring_rank * size), [0] * (ring.layout.size - (ring_rank + 1) * size)
        sent = [*before, *(part.numel() for part in parts), *after]
        received = [*before, *(slots * width for width in widths), *after]
        return all_to_all(torch.cat([part.flatten() for part in parts]), sent, received, group)

    by_rank = [
        torch.cat([part.flatten(1) for part in parts], dim=1)
        for parts in zip(
            _HeadSlices.apply(q, [share for share, _ in shares]),
            *(_HeadSlices.apply(x, [share for _, share in shares]) for x in (k, v)),
            strict=True,
        )
    ]
    width = by_rank[index].shape[1]
    pooled = exchange(by_rank, [width] * size).view(size * slots, width)

    if width:
        order, inverse = _pooling_order(ring.layout, size, ring_rank, q.device)
        shapes = [(_count(heads), q.shape[2]), (_count(kv_heads), k.shape[2]), (_count(kv_heads), value_size)]
        parts = _permute(pooled, order, inverse).split([math.prod(shape) for shape in shapes], dim=1)
        own_q, own_k, own_v = (part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True))
        repeated = kv_head_order(heads, q.shape[1] // k.shape[1])
        if len(repeated) > own_k.shape[1]:
            own_k, own_v = (torch.stack([each[i] for i in repeated], 1) for each in (own_k.unbind(1), own_v.unbind(1)))
        inner = replace(
            ring,
            layout=ring.layout.merged(size),
            members=ring.members[index::size],
            rank=ring_rank,
            mask=ring.mask if ring.mask is None or ring.mask.shape[1] == 1 else ring.mask[:, heads],
        )
        out = run_ring(inner, own_q, own_k, own_v, None if sinks is None else sinks[heads])
        pooled = _permute(out, inverse, order)
    elif sinks is not None:
        # A rank without heads still owes the sinks a gradient.
        pooled = pooled + sinks[heads].sum().to(pooled.dtype)

    widths = [_count(share) * value_size for share, _ in shares]
    returned = exchange(list(pooled.split(slots)), widths).split([slots * width for width in widths])
    merged = torch.cat([part.view(slots, width) for part, width in zip(returned, widths, strict=True)], dim=1)
    return merged.view(slots, q.shape[1], value_size)


def _count(heads: slice) -> int:
    return heads.stop - heads.start


class _HeadSlices(torch.autograd.Function):
    """Slices of the heads that may overlap. Autograd's own would build a full-size gradient for each one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shares: list[slice]) -> tuple[Tensor, ...]:
        ctx.shape, ctx.shares = x.shape, shares
        return tuple(x[:, share] for share in shares)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        total = gradients[0].new_zeros(ctx.shape)
        for share, gradient in zip(ctx.shares, gradients, strict=True):
            total[:, share] += gradient
        return total, None


def _permute(x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    return paired(x, lambda rows: rows.index_select(0, order), lambda rows: rows.index_select(0, inverse))


def _pooling_order(layout: Layout, size: int, ring_rank: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The permutation from the neighbours' shards, end to end, to their merged shard; and its inverse."""

    def build() -> tuple[Tensor, Tensor]:
        pooled = layout.spans.rank // size == ring_rank
        order = np.argsort(ranges(layout.spans.place[pooled], layout.spans.length[pooled]), kind="stable")
        inverse = np.empty_like(order)
        inverse[order] = np.arange(len(order))
        return to_device(order, device), to_device(inverse, device)

    return layout.derived(("pooling order", size, ring_rank, device), build)
