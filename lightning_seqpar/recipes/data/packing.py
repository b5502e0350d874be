"""Which tokens go in which row."""

from array import array
from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.recipes.data.corpus import Corpus

IGNORE_INDEX = -100


@dataclass(frozen=True)
class Rows:
    """Row `i` holds the pieces `bounds[i]:bounds[i + 1]`; a piece is `lengths` tokens from `starts` in the corpus."""

    corpus: Corpus
    starts: np.ndarray
    lengths: np.ndarray
    bounds: np.ndarray
    pad_id: int

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def document_lengths(self) -> list[list[int]]:
        return [row.tolist() for row in np.split(self.lengths, self.bounds[1:-1])]

    def batch(self, indices: Sequence[int]) -> dict[str, Tensor]:
        """These rows, padded to the longest. With no index, one row of one token and no target."""
        pieces = [slice(self.bounds[index], self.bounds[index + 1]) for index in indices]
        shape = (max(len(pieces), 1), max((int(self.lengths[row].sum()) for row in pieces), default=1))
        input_ids = np.full(shape, self.pad_id, np.int64)
        labels = np.full(shape, IGNORE_INDEX, np.int64)
        position_ids = np.zeros(shape, np.int64)
        attention_mask = np.zeros(shape, np.int64)
        attention_mask[:, 0] = 1
        for row, piece in enumerate(pieces):
            lengths = self.lengths[piece]
            positions = _count_within(lengths)
            source = np.repeat(self.starts[piece], lengths) + positions
            used = len(source)
            input_ids[row, :used] = tokens = self.corpus.tokens[source]
            labels[row, :used] = np.where(self.corpus.targets[source] & (positions > 0), tokens, IGNORE_INDEX)
            position_ids[row, :used] = positions
            # Padding counts on, so that it does not look like a run of one-token documents.
            position_ids[row, used:] = lengths[-1] + np.arange(shape[1] - used)
            attention_mask[row, :used] = 1
        batch = {
            "input_ids": input_ids,
            "labels": labels,
            "position_ids": position_ids,
            "attention_mask": attention_mask,
        }
        return {name: torch.from_numpy(values) for name, values in batch.items()}


def one_per_row(corpus: Corpus, pad_id: int) -> Rows:
    lengths = corpus.lengths
    return Rows(corpus, np.cumsum(lengths) - lengths, lengths, np.arange(len(lengths) + 1), pad_id)


def pack(corpus: Corpus, row_length: int, pad_id: int) -> Rows:
    """Rows in the order of their first document. Only a document longer than a row is cut."""
    starts, lengths = cut(corpus.lengths, row_length)
    row_of = best_fit(lengths, row_length)
    first_piece = np.unique(row_of, return_index=True)[1]
    order = np.argsort(first_piece[row_of], kind="stable")
    counts = np.bincount(row_of)[np.argsort(first_piece)]
    return Rows(corpus, starts[order], lengths[order], np.concatenate([[0], np.cumsum(counts)]), pad_id)


def cut(lengths: np.ndarray, row_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Starts and lengths of pieces that fit a row.

    Nothing predicts a piece's first token, so each piece repeats the last token of the one before: no target is lost.
    """
    stride = row_length - 1
    counts = np.maximum(-(-(lengths - 1) // stride), 1)
    offsets = _count_within(counts) * stride
    starts = np.repeat(np.cumsum(lengths) - lengths, counts) + offsets
    return starts, np.minimum(np.repeat(lengths, counts) - offsets, row_length)


def best_fit(lengths: np.ndarray, row_length: int) -> np.ndarray:
    """Each piece's row: longest piece first, into the fullest row that has room."""
    rows_by_room: dict[int, list[int]] = {}
    rooms: list[int] = []  # the keys of rows_by_room, sorted
    run_rows, run_sizes, opened = array("q"), array("q"), 0
    sizes, counts = np.unique(lengths, return_counts=True)
    for size, left in zip(sizes[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while left:
            at = bisect_left(rooms, size)
            if at == len(rooms):
                row, room = opened, row_length
                opened += 1
            else:
                room = rooms[at]
                row = rows_by_room[room].pop()
                if not rows_by_room[room]:
                    del rows_by_room[room], rooms[at]
            # The row stays the best fit for equal pieces until it is full, so they go in at once.
            taken = min(left, room // size)
            run_rows.append(row)
            run_sizes.append(taken)
            left -= taken
            room -= taken * size
            if room not in rows_by_room:
                insort(rooms, room)
            rows_by_room.setdefault(room, []).append(row)
    row_of = np.empty(len(lengths), np.int64)
    row_of[np.argsort(-lengths, kind="stable")] = np.repeat(run_rows, run_sizes)
    return row_of


def _count_within(sizes: np.ndarray) -> np.ndarray:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
