"""The layout: which spans of which document each rank holds."""

from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.layout.derived import Memoized
from lightning_seqpar.layout.host import to_device


class Pieces(NamedTuple):
    """The planned rows, end to end, as documents, padding and added slots. One array entry a piece.

    Where documents share prefixes, the pieces are the nodes of their tree, each before its descendants. A node's
    `token` and `document` are those of the first document that has it.
    """

    place: np.ndarray  # where it starts in the planned rows
    length: np.ndarray
    token: np.ndarray  # row x length + position of its first token in the batch; -1 for added slots
    document: np.ndarray  # its number in the batch; -1 for padding and added slots
    depth: np.ndarray  # the tokens of its ancestors
    descendants: np.ndarray  # how many pieces after it

    @classmethod
    def unrelated(cls, length: np.ndarray, token: np.ndarray, document: np.ndarray) -> "Pieces":
        return cls(np.cumsum(length) - length, length, token, document, np.zeros_like(length), np.zeros_like(length))

    @property
    def roots(self) -> np.ndarray:
        """For each piece, the first of its tree."""
        return np.maximum.accumulate(np.where(self.depth == 0, np.arange(len(self.depth)), 0))


class Spans(NamedTuple):
    """Runs of one piece on one rank, ordered by rank and then by place. One array entry a span."""

    rank: np.ndarray
    slot: np.ndarray  # where it starts in the rank's flattened shard
    place: np.ndarray
    length: np.ndarray
    piece: np.ndarray


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """``arange(start, start + length)`` for each pair, end to end."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def cut_spans(pieces: Pieces, run_places: np.ndarray, run_ranks: np.ndarray, size: int) -> Spans:
    """Cut runs, given by their ascending starts and their ranks, at the pieces' edges."""
    total = int(pieces.length.sum())
    place = np.sort(np.concatenate([run_places[run_places < total], pieces.place]), kind="stable")
    rank = run_ranks[np.searchsorted(run_places, place, "right") - 1]
    piece = np.searchsorted(pieces.place, place, "right") - 1
    begins = np.concatenate([[True], (rank[1:] != rank[:-1]) | (piece[1:] != piece[:-1])])
    place, rank, piece = place[begins], rank[begins], piece[begins]
    order = np.argsort(rank, kind="stable")
    length = np.diff(place, append=total)[order]
    slot = (np.cumsum(length) - length) % (total // size)
    return Spans(rank[order], slot, place[order], length, piece[order])


# Not a dataclass: FSDP's mixed precision copies those among a block's arguments, and a layout is known by identity.
class Layout(Memoized):
    """How a ``[rows, length]`` batch is split over ``size`` ranks. Made by :func:`plan_layout`.

    Every rank's shard is ``[local_rows, local_length]``, with its tokens in their original order. ``local_rows`` is
    ``rows``, or 1 when padding was removed. A token that documents share is held once.
    """

    # Tokens of the flattened batch that are not held, and those that stand for them.
    shared: tuple[np.ndarray, np.ndarray] | None = None

    def __init__(
        self, kind: str, size: int, shape: tuple[int, int], local_shape: tuple[int, int], pieces: Pieces, spans: Spans
    ) -> None:
        self.kind: Final = kind
        self.size: Final = size
        self.rows: Final = shape[0]
        self.length: Final = shape[1]
        self.local_rows: Final = local_shape[0]
        self.local_length: Final = local_shape[1]
        self.pieces: Final = pieces
        self.spans: Final = spans

    def __repr__(self) -> str:
        return (
            f"Layout({self.kind}, {self.rows} x {self.length} tokens in {self.document_count} documents, "
            f"{self.local_rows} x {self.local_length} on each of {self.size} ranks)"
        )

    @property
    def document_count(self) -> int:
        return int(self.pieces.document.max()) + 1

    @property
    def local_shape(self) -> tuple[int, int]:
        return self.local_rows, self.local_length

    @property
    def is_plain(self) -> bool:
        """Whether one rank holds everything, and each row is one document with no padding."""
        return self.size == 1 and len(self.pieces.place) == self.document_count == self.rows and self.keeps_shape

    @property
    def keeps_shape(self) -> bool:
        return self.local_shape == (self.rows, self.length)

    def spans_of(self, rank: int) -> Spans:
        if not 0 <= rank < self.size:
            raise ValueError(f"Rank {rank} is outside a layout of {self.size} ranks.")
        first, last = np.searchsorted(self.spans.rank, [rank, rank + 1])
        return Spans(*(column[first:last] for column in self.spans))

    def indices(self, rank: int) -> Tensor:
        """``[rows, local]``: each slot's index in its row, -1 for an added slot."""
        tokens = self.tokens(rank)
        return torch.where(tokens < 0, -1, tokens % self.length)

    def tokens(self, rank: int, device: torch.device | str = "cpu") -> Tensor:
        """``[rows, local]``: each slot's index in the flattened batch, -1 for an added slot."""

        def build() -> Tensor:
            spans = self.spans_of(rank)
            first = self.pieces.token[spans.piece]
            tokens = ranges(first + spans.place - self.pieces.place[spans.piece], spans.length)
            tokens[np.repeat(first < 0, spans.length)] = -1
            return to_device(tokens, device).view(self.local_shape)

        return self.derived(("tokens", rank, device), build)

    def documents(self, rank: int, device: torch.device | str = "cpu") -> Tensor:
        """``[rows, local]``: each slot's document, numbered through the batch; -1 for padding and added slots."""

        def build() -> Tensor:
            spans = self.spans_of(rank)
            documents = np.repeat(self.pieces.document[spans.piece], spans.length)
            return to_device(documents, device).view(self.local_shape)

        return self.derived(("documents", rank, device), build)

    def shard(self, x: Tensor, rank: int, dim: int = 1, *, fill: float = 0, row_dim: int | None = None) -> Tensor:
        """The part of ``x`` that ``rank`` holds, with ``fill`` in added slots.

        Rows lie along ``row_dim``: by default dimension 0, or 1 for ``[length, rows, ...]``. With ``dim=0``, a packed
        ``[rows x length, ...]`` tensor works too.
        """
        flat, restore = _flatten(x, dim, row_dim, (self.rows, self.length), "the whole batch's")
        if self.size == 1 and self.keeps_shape:
            return restore(flat, self.local_shape)
        return restore(take_rows(flat, self.tokens(rank, x.device).flatten(), fill), self.local_shape)

    def unshard(self, shards: Sequence[Tensor], dim: int = 1, *, fill: float = 0, row_dim: int | None = None) -> Tensor:
        """Put every rank's shard back into the original rows, order and length. Removed padding becomes ``fill``."""
        if len(shards) != self.size:
            raise ValueError(f"This layout has {self.size} ranks, but {len(shards)} shards were given.")
        flats, restores = zip(*(_flatten(x, dim, row_dim, self.local_shape, "a shard's") for x in shards), strict=True)
        device = shards[0].device
        slots = self.derived(("slots", device), lambda: to_device(self.slots().flatten(), device))
        return restores[0](take_rows(torch.cat(flats), slots, fill), (self.rows, self.length))

    def slots(self) -> Tensor:
        """``[rows, length]`` on the host: each token's slot, counting through all ranks' shards; -1 if removed."""

        def build() -> Tensor:
            spans = Spans(*(column[self.pieces.token[self.spans.piece] >= 0] for column in self.spans))
            tokens = self.pieces.token[spans.piece] + spans.place - self.pieces.place[spans.piece]
            first = spans.rank * self.local_rows * self.local_length + spans.slot
            slots = np.full(self.rows * self.length, -1)
            slots[ranges(tokens, spans.length)] = ranges(first, spans.length)
            if self.shared is not None:
                slots[self.shared[0]] = slots[self.shared[1]]
            return torch.from_numpy(slots).view(self.rows, self.length)

        return self.derived("slots", build)

    def merged(self, factor: int) -> "Layout":
        """The layout in which each ``factor`` neighbouring ranks have pooled their tokens."""

        def build() -> Layout:
            order, size = np.argsort(self.spans.place), self.size // factor
            spans = cut_spans(self.pieces, self.spans.place[order], self.spans.rank[order] // factor, size)
            local_shape = self.local_rows, self.local_length * factor
            return Layout(self.kind, size, (self.rows, self.length), local_shape, self.pieces, spans)

        return self if factor == 1 else self.derived(("merged", factor), build)

    def chunked(self, chunk: int) -> "Layout":
        """The same shards, with each document split into separate ones of ``chunk`` tokens."""

        def build() -> Layout:
            old = self.pieces
            counts = np.where(old.document < 0, 1, -(-old.length // chunk))
            parent = np.repeat(np.arange(len(counts)), counts)
            offset = ranges(np.zeros_like(counts), counts) * chunk
            place, is_document = old.place[parent] + offset, old.document[parent] >= 0
            pieces = Pieces.unrelated(
                np.diff(place, append=old.length.sum()),
                old.token[parent] + offset,
                np.where(is_document, np.cumsum(is_document) - 1, -1),
            )
            order = np.argsort(self.spans.place)
            spans = cut_spans(pieces, self.spans.place[order], self.spans.rank[order], self.size)
            return Layout(self.kind, self.size, (self.rows, self.length), self.local_shape, pieces, spans)

        return self.derived(("chunked", chunk), build)


def take_rows(flat: Tensor, index: Tensor, fill: float) -> Tensor:
    """The rows at ``index``, with ``fill`` where that is negative."""
    missing = (index < 0).view(-1, *[1] * (flat.ndim - 1))
    return flat.index_select(0, index.clamp(min=0)).masked_fill_(missing, fill)


def _flatten(
    x: Tensor, dim: int, row_dim: int | None, shape: tuple[int, int], expected: str
) -> tuple[Tensor, Callable[[Tensor, tuple[int, int]], Tensor]]:
    """``x`` as ``[rows x length, ...]``, and the function that undoes this for other rows and length."""
    rows, length = shape
    if -x.ndim <= dim < x.ndim:
        dim %= x.ndim
        if dim == 0 and row_dim is None and len(x) == rows * length:
            return x, lambda flat, _: flat
        axes = (int(dim == 0) if row_dim is None else row_dim, dim)
        if x.ndim > 1 and x.shape[dim] == length and x.shape[axes[0]] in (1, rows):
            by_row = x.movedim(axes, (0, 1))
            flat = by_row.expand(rows, *by_row.shape[1:]).flatten(0, 1)
            return flat, lambda flat, shape: flat.unflatten(0, shape).movedim((0, 1), axes)
    raise ValueError(
        f"A tensor of shape {tuple(x.shape)}, with its sequence along dimension {dim}, does not have {expected} "
        f"shape of {rows} x {length}."
    )
