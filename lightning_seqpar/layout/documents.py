"""Where a batch's documents and padding lie, read before anything is sharded."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.layout.host import to_device
from lightning_seqpar.layout.layout import Layout
from lightning_seqpar.layout.planning import plan_layout


@dataclass(frozen=True, eq=False)
class Documents:
    real: np.ndarray  # [rows, length]: not padding
    begins: np.ndarray  # [rows, length]: a document's first token

    @classmethod
    def read(
        cls,
        shape: tuple[int, int],
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cu_seqlens: Any = None,
    ) -> "Documents":
        real, begins = np.ones(shape, dtype=bool), np.zeros(shape, dtype=bool)
        if attention_mask is not None:
            mask = attention_mask.long().cpu().numpy()
            if mask.min() < 0:
                raise ValueError("`attention_mask` must be 1 on tokens and 0 on padding, but it has negative values.")
            real &= mask > 0
            # Some collators number the packed documents 1, 2, 3, ... here.
            begins[:, 1:] |= mask[:, 1:] != mask[:, :-1]
        if position_ids is not None:
            begins[:, 1:] |= _restarts(position_ids.cpu().numpy())
        if cu_seqlens is not None:
            _mark_cumulative(torch.as_tensor(cu_seqlens).cpu().numpy(), real, begins)
        opens = np.diff(real.astype(np.int8), prepend=0) == 1
        if (holed := np.flatnonzero(opens.sum(1) > 1)).size:
            raise ValueError(
                f"`attention_mask` hides tokens in the middle of row {holed[0]}. Padding may only come before or after "
                "a row's tokens: remove the gap, or give a full [rows, 1, length, length] mask."
            )
        return cls(real, (begins & real) | opens)

    @property
    def shape(self) -> tuple[int, int]:
        return self.real.shape[0], self.real.shape[1]

    @cached_property
    def is_packed(self) -> bool:
        return bool((self.begins.sum(1) > 1).any())

    @cached_property
    def is_plain(self) -> bool:
        """Whether each row is one document with no padding."""
        return bool(self.real.all()) and not self.is_packed

    @cached_property
    def has_equal_rows(self) -> bool:
        return bool((self.real == self.real[0]).all() and (self.begins == self.begins[0]).all())

    def equals(self, other: "Documents") -> bool:
        return self is other or (np.array_equal(self.real, other.real) and np.array_equal(self.begins, other.begins))

    @cached_property
    def ends(self) -> np.ndarray:
        """``[rows, length]``: the next token is not in this one's document."""
        is_last = np.roll(self.begins | ~self.real, -1, axis=1) | ~self.real
        is_last[:, -1] = True
        return is_last

    @cached_property
    def extents(self) -> tuple[np.ndarray, np.ndarray]:
        """``[rows, length]``: where in its row each token's document has its first token, and its last."""
        index = np.arange(self.shape[1])
        last = np.minimum.accumulate(np.where(self.ends, index, self.shape[1])[:, ::-1], axis=1)[:, ::-1]
        return np.maximum.accumulate(self.begins * index, axis=1), last

    @cached_property
    def numbers(self) -> np.ndarray:
        """``[rows, length]``: each token's document, -1 on padding."""
        return np.where(self.real, self.begins.cumsum().reshape(self.real.shape) - 1, -1)

    def plan(self, size: int, **options: Any) -> Layout:
        before = self.real.argmax(1)
        ends = before + self.real.sum(1)
        lengths = [np.diff(np.flatnonzero(row), append=end) for row, end in zip(self.begins, ends, strict=True)]
        return plan_layout(lengths, size, padding_before=before, padding_after=self.real.shape[1] - ends, **options)

    def positions(self, device: torch.device) -> Tensor:
        """From 0 in each packed document. Rows that are not packed count their padding too, as transformers does."""
        return to_device(np.arange(self.shape[1]) - self.extents[0] * self.is_packed, device)

    def shift(self, x: Tensor, fill: float, dim: int = 1) -> Tensor:
        """Give each token the next one's value, and ``fill`` where the next is not in its document."""
        last = to_device(self.ends, x.device)
        axes = (int(dim == 0), dim)
        by_row = x.movedim(axes, (0, 1)).roll(-1, 1)
        return by_row.masked_fill(last.view(*last.shape, *[1] * (x.ndim - 2)), fill).movedim((0, 1), axes)


def _restarts(positions: np.ndarray) -> np.ndarray:
    if positions.ndim == 3:
        # Multimodal positions repeat and step back inside an image; only a new document returns on every axis.
        return (positions[..., 1:] <= positions.min(axis=(0, 2), keepdims=True)).all(0)
    return positions[..., 1:] <= positions[..., :-1]


def _mark_cumulative(offsets: np.ndarray, real: np.ndarray, begins: np.ndarray) -> None:
    rows, length = real.shape
    if offsets.ndim == 2 and len(offsets) == rows > 1:
        for row in range(rows):
            _mark_cumulative(offsets[row], real[row : row + 1], begins[row : row + 1])
        return
    if offsets.ndim == 2 and len(offsets) == 1:
        offsets = offsets[0]
    if offsets.ndim != 1 or offsets.dtype.kind not in "iu" or len(offsets) < 2 or offsets[0] != 0:
        raise ValueError(f"`cu_seqlens` must be integers that start at 0, such as [0, 5, 32], but it is {offsets}.")
    if (falls := np.flatnonzero(np.diff(offsets.astype(np.int64)) < 0)).size:
        raise ValueError(
            f"`cu_seqlens` falls from {offsets[falls[0]]} to {offsets[falls[0] + 1]}. It must hold the running total "
            "of the document lengths."
        )
    if offsets[-1] > real.size:
        raise ValueError(f"`cu_seqlens` ends at {offsets[-1]}, but the batch has only {real.size} tokens.")
    if not np.isin(np.arange(0, real.size, length), offsets[offsets < offsets[-1]]).all():
        raise ValueError(
            f"`cu_seqlens` must start a document at the start of each of the {rows} rows of {length} tokens. "
            "Count through the flattened batch, or give one row of offsets for each row."
        )
    begins.flat[offsets[offsets < real.size]] = True
    real.flat[offsets[-1] :] = False
