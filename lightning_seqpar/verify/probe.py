"""Cutting a short probe out of a real batch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.layout.batch import CUMULATIVE_LENGTHS, IGNORE_INDEX, BatchSpec, Sequences, find_sequences
from lightning_seqpar.layout.documents import Documents
from lightning_seqpar.layout.host import to_device
from lightning_seqpar.layout.tree import Path, rebuild
from lightning_seqpar.step.shard import Settings

# A shard's length. It is prime, so that it is not mistaken for a head count or a head size.
_LOCAL_LENGTH = 13
# Sequences that cannot be cut are run as they are, up to this many tokens.
_LONGEST_UNCUT = 1024


class TooLong(Exception):
    """The step makes its sequences in a way that the probe cannot shorten."""


class Probe:
    """Makes the same short batch for the sharded and the unsharded side."""

    def __init__(self, settings: Settings, size: int, *, is_supplied: bool) -> None:
        self.settings, self.size, self.is_supplied = settings, size, is_supplied
        # False once a batch was too short for every rank to hold a few of its tokens.
        self.is_telling = True

    def admit(self, shape: tuple[int, int]) -> None:
        if not self.is_supplied and shape[1] > _LONGEST_UNCUT:
            raise TooLong(f"sharding starts inside the model, on {shape[1]} tokens that it cannot shorten")

    def shorten(self, batch: Any, spec: BatchSpec) -> Any:
        changes: dict[Path, Any] = {}
        for sequences in () if self.is_supplied else find_sequences(batch, spec):
            changes |= self._cut(sequences)
        return rebuild(batch, changes)

    def _cut(self, sequences: Sequences) -> dict[Path, Any]:
        whole = sequences.shape[1]
        # One short of a multiple of the group's size, so that there is an added slot.
        length = min(self.size * _LOCAL_LENGTH - 1, whole if whole % self.size else whole - 1)
        if length <= 2 * self.size:
            self.is_telling = False
            return {}
        starts, ends = (np.stack(each) for each in zip(*_choose_tokens(sequences.documents, length), strict=True))
        real, begins = (
            np.take_along_axis(x, starts, 1) for x in (sequences.documents.real, sequences.documents.begins)
        )
        names = {path: name for name, path in sequences.paths.items()}

        # Positions come from each document's start. The rest comes from its end, where the targets usually are.
        cut: dict[Path, Any] = {}
        for path, (x, field) in sequences.fields.items():
            is_positions = names.get(path) == "position_ids"
            dim = field.dim % x.ndim
            cut[path] = _take(x, starts if is_positions else ends, dim, dim - 1 if is_positions else int(dim == 0))
        for name, value in sequences.known.items():
            path = sequences.paths[name]
            if name in CUMULATIVE_LENGTHS:
                cut[path] = _offsets(torch.as_tensor(value), real, begins)
            elif name == "attention_mask" and value.ndim > 2:
                cut[path] = value[..., -length:, -length:]
            elif name in ("labels", "shift_labels") and path in cut and cut[path].shape == real.shape:
                # The step may read these for more than its loss if it has chosen another fill.
                if sequences.fields[path][1].fill != IGNORE_INDEX:
                    continue
                cut[path] = self._targets(cut[path], value, Documents(real, begins), is_shifted=name != "labels")
        return cut

    def _targets(self, labels: Tensor, whole: Tensor, documents: Documents, *, is_shifted: bool) -> Tensor:
        """Targets on every rank, and fewer on the first, so that a plain mean over each shard is wrong."""
        classes = whole[whole != IGNORE_INDEX][: labels.numel()]
        classes = classes if len(classes) else labels.new_zeros(1)
        filler = classes.repeat(-(-labels.numel() // len(classes)))[: labels.numel()].view_as(labels)
        wanted = to_device(documents.real.copy(), labels.device)
        wanted = documents.shift(wanted, False) if is_shifted else wanted
        first = self.settings.plan(documents, self.size).tokens(0, labels.device).flatten()
        first = first[first >= 0]
        wanted.view(-1)[first[wanted.view(-1)[first]][4:]] = False
        return labels.where(labels != IGNORE_INDEX, filler).masked_fill(~wanted, IGNORE_INDEX)


def _choose_tokens(documents: Documents, length: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each row, ``length`` indices from the starts of its pieces, and as many from their ends."""
    chosen = []
    for real, begins in zip(documents.real, documents.begins, strict=True):
        starts = np.flatnonzero(begins | (np.diff(real.astype(np.int8), prepend=2) != 0))
        sizes, is_document = np.diff(starts, append=len(real)), real[starts]
        by_size = np.argsort(-sizes * is_document, kind="stable")
        # A little padding and two more documents, then as much as fits of the longest, so that it must be cut.
        quota = np.where(is_document, 0, 2)
        quota[by_size[1:3]] = np.where(is_document[by_size[1:3]], length // 8, 2)
        counts = np.minimum(sizes, np.minimum(quota, length // 5))
        for piece in by_size:
            counts[piece] += min(sizes[piece] - counts[piece], length - counts.sum())
            if counts.sum() == length:
                break
        within = np.concatenate([np.arange(count) for count in counts[counts > 0]])
        chosen.append((np.repeat(starts, counts) + within, np.repeat(starts + sizes - counts, counts) + within))
    return chosen


def _take(x: Tensor, indices: np.ndarray, dim: int, row_dim: int) -> Tensor:
    by_row = x.movedim((row_dim, dim), (0, 1))
    rows = torch.arange(len(indices), device=x.device)[:, None].clamp(max=len(by_row) - 1)
    return by_row[rows, to_device(indices, x.device)].movedim((0, 1), (row_dim, dim)).contiguous()


def _offsets(like: Tensor, real: np.ndarray, begins: np.ndarray) -> Tensor:
    if like.ndim == 2 and len(like) > 1:
        rows = [_offsets(like[0], real[row : row + 1], begins[row : row + 1]) for row in range(len(like))]
        width = max(map(len, rows))
        return torch.stack([torch.cat([row, row[-1:].expand(width - len(row))]) for row in rows])
    offsets = np.append(np.flatnonzero(begins), np.flatnonzero(real)[-1] + 1)
    return torch.from_numpy(offsets).to(like).view(*like.shape[:-1], -1)
