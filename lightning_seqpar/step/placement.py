"""Where the tokens of a whole-shaped tensor are held."""

import math
import os
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_seqpar.distributed.collectives import all_gather
from lightning_seqpar.distributed.mesh import Mesh
from lightning_seqpar.layout.host import to_device
from lightning_seqpar.layout.layout import ranges, take_rows
from lightning_seqpar.step.scope import in_backward
from lightning_seqpar.step.shard import Shard

READS_PADDING = (
    "The loss reads the model's output at padding, which is not computed. Mask the loss with the batch's "
    "`attention_mask`, or set the labels there to -100. With left padding, so must be each row's first label."
)


def numbers_within(groups: np.ndarray) -> np.ndarray:
    """For each item, how many of its group come before it."""
    counts, numbers = np.bincount(groups), np.empty_like(groups)
    numbers[np.argsort(groups, kind="stable")] = ranges(np.zeros_like(counts), counts)
    return numbers


@dataclass(frozen=True, eq=False)
class Placement:
    """A tensor's dimensions are token dimensions and features. Each rank holds ``[rows, *features]``.

    A place is one position in the token dimensions.
    """

    # For each place, `rank x capacity + row`, or -1 for padding.
    index: np.ndarray
    capacity: int
    mesh: Mesh = field(default_factory=Mesh)
    # The shard that the rows are the slots of, as long as they are.
    shard: Shard | None = None
    # The tensor's dimensions, as a permutation of the token dimensions followed by the features.
    order: tuple[int, ...] | None = None
    # All rows are worth computing on, and no two places have the same row unless `is_shared`.
    is_dense: bool = True
    # A token of a common prefix has one row for all its places.
    is_shared: bool = False
    # One of the parts of a `split`.
    is_piece: bool = False
    # With no more places than this, the tensor has no sequence left and is simply gathered.
    few: int = 1

    @classmethod
    def of(cls, shard: Shard, *, with_padding: bool = False) -> "Placement":
        """That of a ``[rows, length, ...]`` tensor whose rows are the shard's slots."""
        index = shard.slots if with_padding else shard.real_slots
        slots, is_shared = math.prod(shard.layout.local_shape), shard.prefixes is not None
        return cls(index, slots, shard.mesh, shard, is_shared=is_shared, few=len(index))

    @classmethod
    def with_all_padding(cls, shard: Shard) -> "Placement":
        """The same with rows for padding too. What the shard has no slots for is dealt out after them."""
        own, is_left_out = cls.of(shard, with_padding=True), shard.slots < 0
        if not is_left_out.any():
            return own
        rows, ranks = np.divmod(np.arange(is_left_out.sum()), shard.layout.size)
        capacity = own.capacity + int(rows[-1]) + 1
        index = own.index // own.capacity * capacity + own.index % own.capacity
        index[is_left_out] = ranks * capacity + own.capacity + rows
        return replace(own, index=index, capacity=capacity, shard=None)

    @classmethod
    def local(cls, shape: tuple[int, ...]) -> "Placement":
        """That of a tensor which this rank holds all of."""
        return cls(np.arange(math.prod(shape)).reshape(shape), max(math.prod(shape), 1), few=0)

    @property
    def is_small(self) -> bool:
        return self.index.size <= self.few

    def shape(self, features: tuple[int, ...]) -> tuple[int, ...]:
        sizes = (*self.index.shape, *features)
        return sizes if self.order is None else tuple(sizes[dim] for dim in self.order)

    def canonical_dim(self, dim: int) -> int:
        """Where a dimension, counted from the left, lies among the token dimensions and then the features."""
        return dim if self.order is None else self.order[dim]

    def is_slots_of(self, shard: Shard, row_dim: int, dim: int) -> bool:
        """Whether the tensor has the shard's rows and sequence along these dimensions, and the rows are its slots."""
        axes = self.canonical_dim(row_dim), self.canonical_dim(dim)
        if self.shard is not shard or self.index.ndim != 2 or sorted(axes) != [0, 1]:
            return False
        index = self.index if axes == (0, 1) else self.index.T
        choices = shard.real_slots, shard.slots
        return any(index is each for each in choices) or any(np.array_equal(index, each) for each in choices)

    def joined_with(self, other: "Placement") -> "Placement | None":
        """The placement of an elementwise result, if the two have the same rows at the same places."""
        if (self.mesh.context, self.capacity, self.order) != (other.mesh.context, other.capacity, other.order):
            return None
        if self.index is other.index or np.array_equal(self.index, other.index):
            return self
        if self.shard is None or self.shard is not other.shard:
            return None
        with_padding, without = (self, other) if self.index is self.shard.slots else (other, self)
        return without if with_padding.index is self.shard.slots and without.index is self.shard.real_slots else None

    def only(self, is_kept: np.ndarray) -> "Placement":
        return replace(self, index=np.where(is_kept, self.index, -1), is_dense=False)

    @cached_property
    def own_places(self) -> np.ndarray:
        """The flattened places that this rank holds, in order."""
        return np.flatnonzero(self.index.ravel() // self.capacity == self.mesh.context_rank)

    @cached_property
    def own_rows(self) -> np.ndarray:
        return self.index.ravel()[self.own_places] % self.capacity

    def select(self, local: Tensor) -> Tensor:
        """One row for each of this rank's places: the rows of :attr:`compacted`."""
        rows = self.own_rows
        if len(rows) == len(local) and (np.diff(rows) == 1).all():
            return local
        return local.index_select(0, to_device(rows, local.device))

    @cached_property
    def compacted(self) -> "Placement":
        owners = self.index.ravel() // self.capacity
        rows = numbers_within(owners + 1)
        capacity = int(rows[owners >= 0].max(initial=0)) + 1
        index = np.where(owners < 0, -1, owners * capacity + rows).reshape(self.index.shape)
        return replace(self, index=index, capacity=capacity, shard=None, is_dense=True, is_shared=False)

    def spread(self, local: Tensor) -> Tensor:
        """This rank's rows with the tensor's dimensions: the last token dimension holds them all."""
        view = local[(None,) * (self.index.ndim - 1)]
        return view if self.order is None else view.permute(self.order)

    def rows(self, view: Tensor) -> Tensor:
        """The inverse of :meth:`spread`."""
        view = view if self.order is None else view.permute(np.argsort(self.order).tolist())
        return view.flatten(0, self.index.ndim - 1)

    def rows_of_whole(self, x: Tensor, count: int) -> Tensor:
        """``count`` rows from an ordinary tensor that broadcasts against the token dimensions. Dense only."""
        flat, numbers = self._entries(x)
        sources = np.zeros(count, dtype=np.int64)
        sources[self.own_rows] = numbers[self.own_places]
        return flat.index_select(0, to_device(sources, x.device))

    def has_one_entry_a_row(self, x: Tensor) -> bool:
        """Whether broadcasting such a tensor gives all places of a row the very same entry."""
        if not self.is_shared:
            return True
        is_real = self.index.ravel() >= 0
        rows, numbers = self.index.ravel()[is_real], self._entries(x)[1][is_real]
        last = np.empty(self.capacity * self.mesh.context_size, dtype=np.int64)
        last[rows] = numbers
        return np.array_equal(last[rows], numbers)

    def _entries(self, x: Tensor) -> tuple[Tensor, np.ndarray]:
        """``x`` with its token dimensions flattened, and each flattened place's entry in it."""
        x = x if self.order is None else x.permute(np.argsort(self.order).tolist())
        sizes = x.shape[: self.index.ndim]
        numbers = np.broadcast_to(np.arange(math.prod(sizes)).reshape(sizes), self.index.shape)
        return x.flatten(0, len(sizes) - 1), numbers.ravel()

    def meet(self, purpose: str) -> None:
        """Call before a collective."""
        # Backward repeats what all ranks did in forward.
        if self.mesh.rendezvous is not None and not in_backward():
            self.mesh.rendezvous.meet(f"{purpose} of {self.index.size} tokens")

    def gather(self, local: Tensor, purpose: str) -> Tensor:
        """The whole tensor on every rank, with zeros at padding. Dense only. Differentiable."""
        self.meet(purpose)
        features = tuple(local.shape[1:])
        self.require_room(features, local, purpose)
        try:
            padded = F.pad(local, (0, 0) * len(features) + (0, self.capacity - len(local)))
            rows = all_gather(padded, 0, self.mesh.context)
            whole = take_rows(rows, to_device(self.index.flatten(), local.device), 0).view(self.index.shape + features)
        except torch.OutOfMemoryError as error:
            raise self._too_large(features, local, purpose) from error
        return whole if self.order is None else whole.permute(self.order)

    def require_room(self, features: tuple[int, ...], like: Tensor, purpose: str) -> None:
        """A host does not refuse memory that it lacks, but ends the process when that memory is used."""
        if like.is_cpu and self._bytes(features, like) > _host_memory() / (2 * self.mesh.context_size):
            raise self._too_large(features, like, purpose)

    def _bytes(self, features: tuple[int, ...], like: Tensor) -> int:
        return self.index.size * math.prod(features) * like.element_size()

    def _too_large(self, features: tuple[int, ...], like: Tensor, purpose: str) -> torch.OutOfMemoryError:
        return torch.OutOfMemoryError(
            f"There is no room for {purpose}, which needs a whole sharded result of shape {self.shape(features)}, "
            f"{self._bytes(features, like) / 2**30:.1f} GiB, on every rank. Reduce it over its last dimension first, "
            "slice it, or use `F.cross_entropy` or `self.token_log_probs`, which stay sharded."
        )

    def refuse_gradient_at_padding(self, whole: Tensor, among: np.ndarray | bool = True) -> Tensor:
        """Make backward raise if the loss depends on a gathered tensor's padding, at the places ``among``."""
        if whole.requires_grad and (is_padding := (self.index < 0) & among).any():
            is_padding = is_padding.reshape(is_padding.shape + (1,) * (whole.ndim - is_padding.ndim))
            mask = to_device(is_padding, whole.device)
            whole.register_hook(partial(_note_reads, mask if self.order is None else mask.permute(self.order)))
        return whole


# For each running backward pass, whether each gathered tensor's padding has had a gradient.
_reads: dict[int, list[Tensor]] = {}


def _note_reads(is_padding: Tensor, gradient: Tensor | None) -> None:
    """The answers stay on the device until backward ends."""
    task = torch._C._current_graph_task_id()

    def refuse() -> None:
        if torch.stack(_reads.pop(task)).any():
            raise RuntimeError(READS_PADDING)

    if gradient is not None:
        if task not in _reads:
            torch.autograd.Variable._execution_engine.queue_callback(refuse)
        # NaN there comes from arithmetic on the zeros, and is dropped with them.
        _reads.setdefault(task, []).append(((gradient.abs() > 0) & is_padding).any())


def _host_memory() -> float:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
