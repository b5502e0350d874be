"""Giving a causal kernel many documents in few calls."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.layout.derived import Memoized
from lightning_seqpar.layout.host import to_device
from lightning_seqpar.layout.layout import ranges

# Kernels pad to a chunk of about this length anyway.
_SHORTEST = 64
# A batch's longest document over its shortest, at most.
_SPREAD = 1.25


class DocumentBatches(Memoized):
    """Documents that lie end to end: their offsets, or else batches of similar lengths with filling on the right."""

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        self.lengths, self.device = lengths, device

    def offsets(self) -> Tensor:
        """Where each document starts, and the last ends."""
        return self.derived("offsets", lambda: to_device(np.cumsum([0, *self.lengths], dtype=np.int32), self.device))

    def numbers(self) -> Tensor:
        """``[1, tokens]``: each token's document."""
        numbers = partial(np.arange(len(self.lengths), dtype=np.int32).repeat, self.lengths)
        return self.derived("numbers", lambda: to_device(numbers(), self.device)[None])

    def padded(self, x: Tensor) -> list[Tensor]:
        """``[tokens, ...]`` as some ``[documents, length, ...]``."""
        if (self.lengths == self.lengths[0]).all():
            return [x.unflatten(0, (len(self.lengths), -1))]
        shapes, taken, _ = self.derived("batches", self._batches)
        parts = x.index_select(0, taken).split([rows * length for rows, length in shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]

    def joined(self, batches: Sequence[Tensor]) -> Tensor:
        """The inverse of :meth:`padded`."""
        if (self.lengths == self.lengths[0]).all():
            return batches[0].flatten(0, 1)
        return torch.cat([x.flatten(0, 1) for x in batches]).index_select(0, self.derived("batches", self._batches)[2])

    def _batches(self) -> tuple[list[tuple[int, int]], Tensor, Tensor]:
        lengths, starts = self.lengths, np.cumsum(self.lengths) - self.lengths
        classes = np.ceil(np.log(np.maximum(lengths / _SHORTEST, 1)) / np.log(_SPREAD))
        shapes, taken, places, filled = [], [], np.empty_like(starts), 0
        for members in (np.flatnonzero(classes == each) for each in np.unique(classes)):
            longest = int(lengths[members].max())
            shapes.append((len(members), longest))
            # The filling repeats a document's last token. No token reads it, so it gets no gradient.
            taken.append((starts[members, None] + np.minimum(np.arange(longest), lengths[members, None] - 1)).ravel())
            places[members] = filled + longest * np.arange(len(members))
            filled += len(members) * longest
        return shapes, to_device(np.concatenate(taken), self.device), to_device(ranges(places, lengths), self.device)
