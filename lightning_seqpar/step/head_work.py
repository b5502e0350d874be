"""Which rank scores which of a head's rows: each row and target once, and as many on every rank."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.layout.host import to_device
from lightning_seqpar.step.moves import evened, moved_rows
from lightning_seqpar.step.placement import Placement, numbers_within

# Rows move if the busiest rank is this share above the mean, and by this many multiplications.
_UNEVEN, _WORTH_MOVING = 0.02, 2**22


class HeadWork:
    """``placement`` has a row for each pair of a source's row and a target, and no place that lacks a target."""

    def __init__(self, source: Placement, pairs: np.ndarray, rows: np.ndarray, ranks: np.ndarray) -> None:
        """``pairs`` has each counted place's pair; ``rows`` and ``ranks`` each pair's row and its new owner."""
        capacity, index = int(np.bincount(ranks).max()), np.full_like(source.index, -1)
        index[source.index >= 0] = (ranks * capacity + numbers_within(ranks))[pairs]
        self.source, self.placement = source, replace(source, index=index, capacity=capacity, shard=None)
        by_rank = np.argsort(ranks, kind="stable")
        self._rows, self._ranks = rows[by_rank], ranks[by_rank]
        self._count = int((ranks == source.mesh.context_rank).sum())

    @classmethod
    def of(cls, source: Placement, targets: np.ndarray, weights_a_row: int) -> "HeadWork | None":
        """``None`` if each rank may as well score its own places. ``source`` has only those with a target."""
        size, is_counted = source.mesh.context_size, source.index >= 0
        if (size == 1 and not source.is_shared) or not is_counted.any():
            return None
        rows, pairs = source.index[is_counted], np.arange(is_counted.sum())
        if source.is_shared:
            classes = int(targets[is_counted].max()) + 1
            keys, pairs = np.unique(rows * classes + targets[is_counted], return_inverse=True)
            rows = keys // classes
        owners = rows // source.capacity
        share = -(-len(rows) // size)
        excess = int(np.bincount(owners).max()) - share
        if excess > _UNEVEN * share and excess * weights_a_row >= _WORTH_MOVING:
            return cls(source, pairs, rows, evened(owners, size))
        return cls(source, pairs, rows, owners) if len(rows) < len(pairs) else None

    def rows(self, local: Tensor) -> Tensor:
        return moved_rows(self.source, local, self._rows, self._ranks, "a loss")

    def targets(self, by_place: np.ndarray) -> np.ndarray:
        """From one for each of this rank's places to one for each of its rows."""
        by_row = np.empty(self._count, dtype=by_place.dtype)
        by_row[self.placement.own_rows] = by_place
        return by_row

    def weights(self, by_place: Tensor) -> Tensor:
        rows = to_device(self.placement.own_rows, by_place.device)
        return torch.index_add(by_place.new_zeros(self._count), 0, rows, by_place)
