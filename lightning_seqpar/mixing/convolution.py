"""A causal convolution on shards.

It runs on the shard as that is. Only the first few tokens of each span then have wrong neighbours. They run again, each
span's as a row of a small batch, behind their halo: the tokens before them in their document.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.distributed.collectives import Group, group_rank
from lightning_seqpar.distributed.routes import Route
from lightning_seqpar.layout.host import to_device
from lightning_seqpar.layout.layout import Layout, ranges


class _Halos(NamedTuple):
    # Gives each span's row: its halo, its first tokens, and filling.
    route: Route
    # The entries of those rows that replace the shard's, and the row and index of each in the shard.
    taken: Tensor
    replaced: tuple[Tensor, Tensor]


def convolve(function: Callable[[Tensor], Tensor], x: Tensor, reach: int, layout: Layout, group: Group) -> Tensor:
    """``function`` maps ``[rows, tokens, ...]`` to the like, and reads at most ``reach`` tokens before each."""
    result = function(x)
    if not reach or layout.is_plain:
        return result
    halos = layout.derived(("halos", reach, group, x.device), lambda: _halos(layout, reach, group, x.device))
    mended = function(halos.route(x.flatten(0, 1)).unflatten(0, (-1, 2 * reach)))
    return result.index_put(halos.replaced, mended.flatten(0, 1).index_select(0, halos.taken))


def _halos(layout: Layout, reach: int, group: Group, device: torch.device) -> _Halos:
    spans, capacity = layout.spans, layout.local_rows * layout.local_length
    before = np.minimum(spans.place - layout.pieces.place[spans.piece], reach)
    before[layout.pieces.document[spans.piece] < 0] = 0
    first = np.minimum(spans.length, reach)
    # A row begins where its document does, if that is near, so no filling comes before a token that counts.
    places = (spans.place - before)[:, None] + np.minimum(np.arange(2 * reach), (before + first - 1)[:, None])
    by_place = np.argsort(spans.place)
    holder = by_place[np.searchsorted(spans.place[by_place], places.ravel(), "right") - 1]
    sources = (spans.rank * capacity + spans.slot - spans.place)[holder] + places.ravel()
    route = Route.between(sources, spans.rank.repeat(2 * reach), capacity, group, device)
    own = spans.rank == group_rank(group)
    taken = ranges(np.arange(own.sum()) * 2 * reach + before[own], first[own])
    rows, indices = np.divmod(ranges(spans.slot[own], first[own]), layout.local_length)
    return _Halos(route, to_device(taken, device), (to_device(rows, device), to_device(indices, device)))
