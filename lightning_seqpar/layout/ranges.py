"""Masks in which each query sees one range of keys: prefixes, image blocks, chunks, hidden keys."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lightning_seqpar.layout.documents import Documents
from lightning_seqpar.layout.reach import Reach


class Band(NamedTuple):
    """Queries that see the keys from ``low`` to before ``high``, as far as ``reach`` allows. All count in the batch."""

    start: int
    stop: int
    low: int
    high: int
    reach: Reach


class KeyRanges:
    """A mask as runs of queries whose first and last keys each either stay put or move along with the query."""

    def __init__(self, first: np.ndarray, last: np.ndarray) -> None:
        """``first`` and ``last`` count in the flattened batch, with one entry for each of its tokens."""
        self.first, self.last = first, last
        first_step, last_step = np.diff(first), np.diff(last)
        is_regular = np.isin(first_step, (0, 1)) & np.isin(last_step, (0, 1))
        turns = (np.diff(first_step) != 0) | (np.diff(last_step) != 0)
        is_start = np.concatenate([[True], ~is_regular])
        is_start[2:] |= turns & is_regular[:-1]
        self.starts = np.append(np.flatnonzero(is_start), len(first))

    def bands(self, start: int, stop: int) -> Iterator[Band]:
        """The bands of the queries from ``start`` to before ``stop``."""
        inner = self.starts[np.searchsorted(self.starts, start, "right") : np.searchsorted(self.starts, stop)].tolist()
        for begin, end in zip([start, *inner], [*inner, stop], strict=True):
            low, last_low, first_high, high = (int(x[at]) for x in (self.first, self.last) for at in (begin, end - 1))
            reach = Reach(begin - low if last_low > low else None, first_high - begin if high > first_high else None)
            yield Band(begin, end, low, high + 1, reach)


Mask = Reach | KeyRanges


def mask_of(first: np.ndarray, last: np.ndarray, documents: Documents) -> Mask:
    """The mask in which each query sees the keys of its document from ``first`` to ``last``, counted in its row."""
    (rows, length), real = documents.real.shape, documents.real
    index, (start, end) = np.arange(length), documents.extents
    first, last = np.maximum(first, start), np.minimum(last, end)
    if not real.any():
        return Reach()
    # A side on which no document is cut short has no limit.
    left = int((index - first)[real].max()) if (first > start)[real].any() else None
    right = int((last - index)[real].max()) if (last < end)[real].any() else None
    band_first = start if left is None else np.maximum(index - left, start)
    band_last = end if right is None else np.minimum(index + right, end)
    if min(left or 0, right or 0) >= 0 and ((first == band_first) & (last == band_last))[real].all():
        return Reach(left, right)
    sees_keys, offsets = real & (first <= last), np.arange(rows)[:, None] * length
    return KeyRanges(np.where(sees_keys, first + offsets, 0).ravel(), np.where(sees_keys, last + offsets, -1).ravel())
