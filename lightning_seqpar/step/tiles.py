"""Tiles: cutting a shard's tensors into runs of tokens, and joining the results without a second copy."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.layout.host import to_device
from lightning_seqpar.step.shard import Shard
from lightning_seqpar.step.tensor import gather, stand_in

# Where a tensor has further entries beside the shard's tokens, which go with every tile.
Rest = Literal["before", "after"] | None


class Picked(Shard):
    """What ``current_shard()`` is while a block runs on some of a shard's tokens."""

    def __init__(self, parent: Shard, picks: np.ndarray) -> None:
        super().__init__(parent.documents, parent.settings, parent.mesh, parent.device, parent.host, parent.sequences)
        self.parent, self.picks = parent, picks
        vars(self)["layout"] = parent.layout

    @cached_property
    def _index(self) -> Tensor:
        return to_device(self.picks, self.device)

    @property
    def local_length(self) -> int:
        return len(self.picks)

    @cached_property
    def positions(self) -> Tensor:
        return self.parent.positions[..., self._index]

    @property
    def document_numbers(self) -> Tensor:
        return self.parent.document_numbers[:, self._index]

    @property
    def host_document_numbers(self) -> np.ndarray:
        return self.parent.host_document_numbers[:, self.picks]

    def shard(self, x: Tensor, dim: int = 1, **options: Any) -> Tensor:
        return self.parent.shard(gather(x), dim, **options).index_select(dim, self._index)


class Tiling:
    """Even tiles of at most ``size`` of a shard's ``length`` tokens.

    Where ``parts`` tensor-parallel ranks have split the shard once more, a tile takes a piece from each rank's part.
    """

    def __init__(self, length: int, size: int, parts: int = 1, own_part: int = 0) -> None:
        part = -(-length // parts)
        self.count = max(1, min(-(-length // size), part // parts))
        edges = [part * tile // self.count for tile in range(self.count + 1)]
        ends = [min(rank * part + edge, length) for rank in range(parts) for edge in edges[1:]]
        # The pieces in the shard's order. Tile t has every `count`-th from the t-th on.
        self.pieces = [stop - start for start, stop in pairwise([0, *ends])]
        self._own_part = own_part

    def own_part(self) -> "Tiling":
        """The tiles of a tensor that holds this tensor rank's part alone."""
        own = object.__new__(Tiling)
        own.count, own.pieces = self.count, self.pieces[self._own_part * self.count :][: self.count]
        return own

    def picks(self, tile: int) -> np.ndarray:
        spans = list(pairwise(accumulate(self.pieces, initial=0)))
        return np.concatenate([np.arange(*span) for span in spans[tile :: self.count]])

    def split(self, x: Tensor, dim: int, rest: Rest = None) -> Callable[[int], Tensor]:
        """A function that copies out a tile. A block may then reshape it, or change it in place."""
        pieces = list(x.split(_with_rest(self.pieces, x.shape[dim] - sum(self.pieces), rest), dim))
        further = None if rest is None else pieces.pop(0 if rest == "before" else -1)
        return lambda tile: torch.cat(_with_rest(pieces[tile :: self.count], further, rest), dim).contiguous()


def _with_rest(pieces: list, further: Any, rest: Rest) -> list:
    return pieces if rest is None else [further, *pieces] if rest == "before" else [*pieces, further]


class Join:
    """Puts tiles into one tensor as they come. Further entries are taken from the first tile."""

    def __init__(self, tiling: Tiling, dim: int, rest: Rest = None) -> None:
        self.tiling, self.dim, self.rest = tiling, dim, rest
        self._edges: dict[int, Tensor] = {}

    def add(self, tile: int, x: Tensor) -> None:
        tiling, dim, rest = self.tiling, self.dim, self.rest
        own = tiling.pieces[tile :: tiling.count]
        extra = x.shape[dim] - sum(own)
        if not tile:
            self._sizes = _with_rest(tiling.pieces, extra, rest)
            self._whole = x.new_empty(*x.shape[:dim], sum(self._sizes), *x.shape[dim + 1 :])
            self._rooms = self._whole.split(self._sizes, dim)
        first = int(rest == "before")
        numbers = list(range(first + tile, first + len(tiling.pieces), tiling.count))
        numbers = _with_rest(numbers, None if tile else (0 if first else len(tiling.pieces)), rest)
        parts = x.split(_with_rest(own, extra, rest), dim) if len(numbers) > 1 else [x]
        for number, part in zip(numbers, parts, strict=True):
            if number is not None:
                self._rooms[number].copy_(part.detach())
                self._edges[number] = edge(part)

    def result(self) -> Tensor:
        sizes, dim, edges = self._sizes, self.dim, [self._edges[number] for number in range(len(self._sizes))]
        return attach(self._whole, edges, lambda gradient: gradient.split(sizes, dim))


def edge(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor's place in the graph, without its memory. Gradients that are sent to it add up in ``dtype``."""
    return _Edge.apply(x, dtype or x.dtype)


def attach(value: Tensor, edges: Sequence[Tensor], route: Callable[[Tensor], Sequence[Tensor]]) -> Tensor:
    """``value`` as a result of these edges, whose gradients ``route`` makes from its own."""
    return _Attach.apply([value], route, *edges)


class _Edge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.set_materialize_grads(False)
        return stand_in(x, dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: list[Tensor], route: Callable, *edges: Tensor) -> Tensor:
        ctx.route = route
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.route(gradient)
