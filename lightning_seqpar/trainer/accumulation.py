"""Reading ahead in the training loader, to normalise a loss over a whole optimizer step."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from torch import Tensor
from torch.distributed.checkpoint.stateful import Stateful

from lightning_seqpar.distributed.collectives import raw_all_reduce
from lightning_seqpar.distributed.mesh import Mesh
from lightning_seqpar.layout.batch import BatchSpec, find_sequences
from lightning_seqpar.layout.host import HostCopies, to_device
from lightning_seqpar.step.weighting import Mean
from lightning_seqpar.trainer import private


class _Peeked(Iterator):
    def __init__(self, source: Iterator) -> None:
        self.source = source
        self.buffer: deque[Any] = deque()
        self.is_exhausted = False

    def __next__(self) -> Any:
        if self.buffer:
            return self.buffer.popleft()
        if self.is_exhausted:
            raise StopIteration
        return next(self.source)


class ReadAhead:
    """Looks at the next batches without taking them from Lightning, and knows where the loaders stood before each."""

    def __init__(self, trainer: Trainer) -> None:
        self.loop: Any = trainer.fit_loop
        self._states: dict[int, list[Any]] = {}
        self._pulled: int | None = None
        self._counts_batches = True
        self._final: list[Any] | None = None
        # Those of the latest epoch. Lightning lets go of them when another run starts.
        self.loaders: list[Any] = []

    def peek(self, count: int) -> list[Any]:
        fetcher = private.fetcher_of(self.loop)
        if not isinstance(fetcher, private.PrefetchingFetcher):
            raise NotImplementedError(
                "A `training_step` that takes `dataloader_iter` cannot be normalised over accumulated batches. Take "
                "`batch` instead, or set `accumulate_grad_batches=1`."
            )
        assert fetcher.iterator is not None
        if not isinstance(fetcher.iterator, _Peeked):
            fetcher.iterator = _Peeked(fetcher.iterator)
        peeked = fetcher.iterator
        while len(fetcher.batches) + len(peeked.buffer) < count and not (peeked.is_exhausted or fetcher.done):
            self.note_position()
            try:
                peeked.buffer.append(next(peeked.source))
            except StopIteration:
                peeked.is_exhausted = True
        return [batch for batch, _, _ in [*fetcher.batches, *peeked.buffer][:count]]

    def note_position(self) -> None:
        """Call before a batch is pulled from the loaders."""
        fetcher = private.fetcher_of(self.loop)
        assert fetcher is not None
        # A step that takes `dataloader_iter` pulls as many batches as it likes, and none is read ahead.
        self._counts_batches = isinstance(fetcher, private.PrefetchingFetcher)
        pulled = fetcher.fetched + len(getattr(fetcher.iterator, "buffer", ()))
        self._pulled = pulled + 1
        done = self.loop.epoch_loop.batch_progress.current.processed
        first = done - done % self.loop.trainer.accumulate_grad_batches
        self._states = {index: each for index, each in self._states.items() if not index or first <= index <= pulled}
        if pulled not in self._states:
            self._states[pulled] = self._current_states()

    def loader_states(self, batches: int | None) -> list[Any] | None:
        """The stateful loaders' states after so many batches of the epoch, where that is known. For None, now."""
        batches = batches if self._counts_batches else None
        if batches is not None and batches in self._states:
            return self._states[batches]
        return self._current_states() if batches in (None, self._pulled) else None

    def know(self, states: dict[int, list[Any] | None]) -> None:
        """Those of a resumed epoch, from before this run."""
        self._states = {index: each for index, each in states.items() if each is not None}

    def start_epoch(self) -> None:
        self._final = None
        self._states, self._pulled, self.loaders = {}, None, private.training_loaders(self.loop.trainer)

    def keep_final_states(self) -> None:
        """Lightning's teardown resets the loaders, and a checkpoint may be saved after it."""
        self._final = self._current_states()

    def _current_states(self) -> list[Any]:
        if self._final is not None:
            return self._final
        return [copy.deepcopy(loader.state_dict()) for loader in self.loaders if isinstance(loader, Stateful)]


def is_last_batch(trainer: Trainer) -> bool:
    """Of the training epoch, also where a limit ends it."""
    return (
        trainer.is_last_batch
        or trainer.fit_loop.epoch_loop.batch_progress.current.ready == trainer.num_training_batches
    )


def stateful_loaders(trainer: Trainer) -> list[Any]:
    return [loader for loader in private.training_loaders(trainer) if isinstance(loader, Stateful)]


def plausible_counts(batch: Any, spec: BatchSpec, mean: Mean, host: HostCopies) -> list[int]:
    """The numbers of targets, or of samples with targets, that a loss like ``mean`` might find in this batch."""
    counts, found = [], find_sequences(batch, {} if spec == "manual" else spec, host)
    for sequences in [each for each in found if (each.parent, each.prefix) == mean.source] or found:
        for mask in sequences.target_masks():
            if mean.reduction == "sample":
                counts.append(len(np.unique(sequences.documents.numbers[mask.numpy()])))
            else:
                counts.append(int(mask.sum()))
    return counts


class AccumulationWindow:
    """The micro-batches of one optimizer step, from the first that has a loss to weight."""

    def __init__(self, trainer: Trainer, mesh: Mesh, read_ahead: ReadAhead, count: Callable[[Any, Mean], list[int]]):
        self.progress = trainer.fit_loop.epoch_loop.batch_progress.current
        self.mesh, self.device, self.count = mesh, trainer.strategy.root_device, count
        self.accumulation, self.first = trainer.accumulate_grad_batches, self.progress.ready
        left = int(min(-self.first % self.accumulation, trainer.num_training_batches - self.first))
        self.ahead = read_ahead.peek(left) if left > 0 else []
        # For each loss, by its reduction and its turn in the step: its count in each micro-batch, and the total.
        self.losses: dict[tuple[str, int], tuple[list[int], Tensor | int]] = {}

    @property
    def is_current(self) -> bool:
        return self.progress.ready <= self.first + len(self.ahead)

    def weight(self, mean: Mean, batch: Any, call: int) -> Tensor | float:
        """The factor for the gradient of this micro-batch's ``call``-th mean loss."""
        count, reduction = mean.count, mean.reduction
        # Lightning divides by the accumulation count, and gradients are averaged over data ranks.
        if reduction == "batch":
            return self.accumulation / (len(self.ahead) + 1)
        index = self.progress.ready - self.first
        if index == 0:
            counts = [count, *self._counts_ahead(mean, batch)]
            self.losses[reduction, call] = counts, self._total(sum(counts))
        if (reduction, call) not in self.losses or self.losses[reduction, call][0][index] != count:
            raise _miscounted(count, reduction, self.losses.get((reduction, call), ([0] * (index + 1),))[0][index])
        return count * self.accumulation * self.mesh.data_size / self.losses[reduction, call][1]

    def _total(self, count: int) -> Tensor | int:
        """At least 1. The sum over data ranks stays on the device, so that the host does not wait for it."""
        if self.mesh.data is None:
            return max(count, 1)
        return raw_all_reduce(to_device(np.array([count]), self.device), self.mesh.data)[0].clamp(min=1)

    def _counts_ahead(self, mean: Mean, batch: Any) -> list[int]:
        if not self.ahead:
            return []
        plausible = self.count(batch, mean)
        if mean.count not in plausible:
            raise _miscounted(mean.count, mean.reduction, plausible[0] if plausible else 0)
        # Each later micro-batch proves this way of counting right, or raises.
        way = plausible.index(mean.count)
        return [self.count(ahead, mean)[way] for ahead in self.ahead]


def _miscounted(seen: int, reduction: str, expected: int) -> RuntimeError:
    unit = "samples" if reduction == "sample" else "targets"
    return RuntimeError(
        f"The loss sees {seen} {unit} in this micro-batch, but reading ahead counted {expected}, so the optimizer step "
        f"cannot be normalised. If the {unit} are made or changed after loading, define `count_targets(batch)` on your "
        'LightningModule, or set `loss_reduction = "batch"`.'
    )
