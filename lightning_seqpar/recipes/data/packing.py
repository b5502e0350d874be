"""Which tokens go in which row."""

import hashlib
from array import array
from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from lightning_seqpar.layout.fields import IGNORE_INDEX
from lightning_seqpar.recipes.data.corpus import Corpus

Overlong = Literal["truncate", "drop", "split", "error"]


class Cuts(NamedTuple):
    """Pieces of documents: each is `lengths` tokens from `starts` in the corpus, and is part of one of `documents`."""

    documents: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray


@dataclass(frozen=True)
class Rows:
    """Row `i` holds the pieces `bounds[i]:bounds[i + 1]`."""

    corpus: Corpus
    documents: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    bounds: np.ndarray
    pad_id: int
    are_pairs: bool = False

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def digest(self) -> str:
        return hashlib.sha256(np.concatenate([self.starts, self.lengths, self.bounds]).data).hexdigest()[:12]

    def document_lengths(self) -> list[list[int]]:
        return [row.tolist() for row in np.split(self.lengths, self.bounds[1:-1])]

    def batch(self, indices: Sequence[int]) -> dict[str, Any]:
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
        tensors = {name: torch.from_numpy(values) for name, values in batch.items()}
        return {**tensors, "answers": self._answers(pieces)} if self.are_pairs else tensors

    def _answers(self, pieces: list[slice]) -> list[int]:
        """For each document of a batch: 2i if it is of pair i's chosen answer, and 2i + 1 if of its rejected one."""
        documents = [document for row in pieces for document in self.documents[row]]
        pairs = np.unique(self.corpus.records[documents], return_inverse=True)[1]
        return (2 * pairs + self.corpus.is_rejected[documents]).tolist()


def one_per_row(corpus: Corpus, pad_id: int) -> Rows:
    count = len(corpus.lengths)
    return Rows(corpus, np.arange(count), corpus.starts, corpus.lengths, np.arange(count + 1), pad_id)


def fit_to_rows(corpus: Corpus, documents: np.ndarray, row_length: int, overlong: Overlong, are_pairs: bool) -> Cuts:
    """Plain text that is longer than a row is split. `overlong` says what becomes of a document with a prompt."""
    lengths = corpus.lengths[documents]
    if overlong != "split":
        for at in np.flatnonzero(corpus.is_prompted[documents] & (lengths > row_length)):
            first = corpus.starts[documents[at]]
            targets = np.flatnonzero(corpus.targets[first + 1 : first + row_length])
            lengths[at] = targets[-1] + 2 if overlong == "truncate" and len(targets) else 0
    records = corpus.records[documents]
    kept = ~np.isin(records, records[lengths == 0]) if are_pairs else lengths > 0
    documents, lengths = documents[kept], lengths[kept]
    owners, offsets, sizes = cut(lengths, row_length)
    return Cuts(documents[owners], corpus.starts[documents[owners]] + offsets, sizes)


def pack(corpus: Corpus, cuts: Cuts, row_length: int, pad_id: int, are_pairs: bool) -> Rows:
    """Rows in the order of their first document."""
    records = corpus.records[cuts.documents]
    # A pair's loss needs both answers, so they share a row even where that makes it too long.
    bundles = np.unique(records, return_inverse=True)[1] if are_pairs else _bundles(records, cuts.lengths, row_length)
    sizes = np.bincount(bundles, cuts.lengths).astype(np.int64).clip(max=row_length)
    row_of = best_fit(sizes, row_length)[bundles]
    first_piece = np.unique(row_of, return_index=True)[1]
    order = np.argsort(first_piece[row_of], kind="stable")
    bounds = np.concatenate([[0], np.cumsum(np.bincount(row_of)[np.argsort(first_piece)])])
    return Rows(corpus, cuts.documents[order], cuts.starts[order], cuts.lengths[order], bounds, pad_id, are_pairs)


def _bundles(records: np.ndarray, lengths: np.ndarray, row_length: int) -> np.ndarray:
    """A number for each piece. A record's pieces stay together while they fit a row, to share their common prefix."""
    begins, used = np.ones(len(records), bool), 0
    for at in (np.flatnonzero(records[1:] == records[:-1]) + 1).tolist():
        used = lengths[at] + (lengths[at - 1] if begins[at - 1] else used)
        begins[at] = used > row_length
    return np.cumsum(begins) - 1


def cut(lengths: np.ndarray, row_length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pieces that fit a row: the document of each, its offset there, and its length.

    Nothing predicts a piece's first token, so each piece repeats the last token of the one before: no target is lost.
    """
    stride = row_length - 1
    counts = np.maximum(-(-(lengths - 1) // stride), 1)
    offsets = _count_within(counts) * stride
    owners = np.repeat(np.arange(len(lengths)), counts)
    return owners, offsets, np.minimum(lengths[owners] - offsets, row_length)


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
