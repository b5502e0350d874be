"""Ulysses: attention on a share of the heads, for the tokens of some neighbouring ranks."""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_seqpar.attention.head_exchange import HeadExchange, pooling_orders
from lightning_seqpar.attention.ring import Ring
from lightning_seqpar.distributed.mesh import divisors
from lightning_seqpar.kernels.interface import Scoring
from lightning_seqpar.layout.layout import ranges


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


class Exchange(HeadExchange):
    """The exchange of whole shards among ``size`` neighbours of a ring."""

    def __init__(self, ring: Ring, size: int, device: torch.device) -> None:
        self.outer, self.ring_rank, layout = ring, ring.rank // size, ring.layout

        def build() -> tuple[Tensor, Tensor] | None:
            pooled = layout.spans.rank // size == self.ring_rank
            return pooling_orders(ranges(layout.spans.place[pooled], layout.spans.length[pooled]), device)

        orders = layout.derived(("pooling order", size, self.ring_rank, device), build) if size > 1 else None
        super().__init__(ring.group, ring.rank % size, [layout.local_rows * layout.local_length] * size, orders)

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
