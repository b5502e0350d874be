"""Following where training stands in its data, so that a checkpoint from any moment can say where to go on."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_seqpar.rng.ambient import ambient_state
from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.trainer import private
from lightning_seqpar.trainer.accumulation import ReadAhead
from lightning_seqpar.trainer.fast_forward import Order, generator_states, note_order, samples_per_batch
from lightning_seqpar.trainer.strategy import mesh_of


@dataclass(frozen=True)
class Position:
    """The last point whose batches have all reached the weights. It is the same on every rank."""

    epoch: int
    # Those of this epoch, or None if it has not begun.
    batches: int | None
    total_batches: int
    logged_step: int
    # The epoch has no batch left, but has not ended.
    is_exhausted: bool = False
    # What follows a batch, such as a validation that is due, has not run to its end.
    owes_batch_end: bool = False
    # Of a DataLoader whose order is dealt out to the data ranks: those that all have had, and those in one batch each.
    samples: int | None = None
    samples_per_batch: int | None = None
    # If the epoch began on another data or batch size, that data size.
    first_data_size: int | None = None


@dataclass(frozen=True)
class RankPosition:
    """What differs between data ranks."""

    # Of the stateful loaders: at the position, and at the start of its epoch.
    loaders: list[Any] | None = None
    loaders_at_start: list[Any] | None = None
    order: Order | None = None
    # Once an epoch has no batch left: the loader's own, from which the next order is drawn.
    generators: list[Tensor] | None = None
    # The random state at the position, if the checkpoint's is a later one.
    ambient: dict[str, Any] | None = None


@dataclass
class Follower:
    """Outlives ``fit``, for a checkpoint that is saved afterwards."""

    trainer: Trainer
    # Shared by a run and all that resume it.
    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    # Where the current epoch began, or where a loaded one will.
    start: Position | None = None
    loaded: RankPosition | None = None
    order: Order | None = None

    def __post_init__(self) -> None:
        self.read_ahead = ReadAhead(self.trainer)
        self._ambient: dict[str, Any] | None = None
        # The last batch whose end has begun, has had its validation, and is over.
        self._ending = self._validated = self._ended = -1
        self._was_last = False

    def forget(self) -> None:
        self.start = self.loaded = self.order = None

    def follow(self, swaps: Swaps) -> None:
        loop = self.trainer.fit_loop.epoch_loop
        swaps.wrap(self.trainer.strategy, self._before_first_iteration, method="process_dataloader")
        swaps.wrap(loop, self._start_epoch, method="on_run_start")
        swaps.wrap(loop, self._end_batch, method="on_advance_end")
        private.wrap_before_fetch(self.trainer, swaps, self._before_fetch)

    @property
    def _progress(self) -> Any:
        return self.trainer.fit_loop.epoch_loop.batch_progress

    def _before_first_iteration(self, process: Callable, loader: Any) -> Any:
        loader = process(loader)
        if self.trainer.training and self.loaded is None:
            self.order = note_order(loader, self.trainer.strategy.root_device, is_first=True)
        return loader

    def _start_epoch(self, start: Callable, fetcher: Any) -> None:
        trainer, device = self.trainer, self.trainer.strategy.root_device
        self.read_ahead.start_epoch()
        loop = trainer.fit_loop
        # Otherwise Lightning keeps the iterator that it made when it set the loaders up.
        if self.order is None or (
            trainer.current_epoch > 0 and not loop.is_resuming and not loop.epoch_loop.restarting
        ):
            self.order = note_order(self.read_ahead.loaders[0], device, is_first=False)
        start(fetcher)
        self._ambient, self._ending, self._validated = ambient_state(device), -1, -1
        self._ended = batches = self._progress.current.ready
        self._was_last = self._progress.is_last_batch
        if self.loaded is not None and self.start is not None and self.start.batches is not None:
            self._ended -= self.start.owes_batch_end
            self.order = self.loaded.order
            self.read_ahead.know({0: self.loaded.loaders_at_start, batches: self.loaded.loaders})
        else:
            self.order = {**self.order, "at_first_batch": self._ambient}
            self.start = Position(trainer.current_epoch, batches, 0, 0, samples=0 if batches == 0 else None)
        self.loaded = None

    def _before_fetch(self, original: Callable) -> None:
        self.read_ahead.note_position()
        original()

    def _end_batch(self, end: Callable, *args: Any) -> None:
        self._ending, self._was_last = self._progress.current.ready, self._progress.is_last_batch
        self._note_ambient()
        end(*args)
        self._ended = self._ending
        if self._validated == self._ending:
            self._note_ambient()

    def _note_ambient(self) -> None:
        if self._ending % self.trainer.accumulate_grad_batches == 0 or self._progress.is_last_batch:
            self._ambient = ambient_state(self.trainer.strategy.root_device)

    def note_validation(self) -> None:
        self._validated = self._ending

    def position(self) -> tuple[Position | None, RankPosition]:
        trainer, start, progress = self.trainer, self.start, self._progress
        if start is None or self.loaded is not None:
            return start, self.loaded or RankPosition()
        assert start.batches is not None
        done, is_in_step = progress.current.processed, progress.current.ready > progress.current.processed
        # Lightning's flag is the next batch's as soon as that has been loaded.
        is_last = self._was_last if done in (self._ending, start.batches) else progress.is_last_batch
        is_exhausted = not is_in_step and (is_last or done >= trainer.num_training_batches)
        # The gradients of an unfinished accumulation window are not saved, so its batches come again.
        batches = done if is_exhausted else max(done - done % trainer.accumulate_grad_batches, start.batches)
        is_open = batches == done and self._ended < done
        owes = is_open and self._validated < done
        epochs: Any = trainer.fit_loop.epoch_progress.current
        has_ended = epochs.processed > start.epoch
        # After a checkpoint in its last batch's own hooks, Lightning does not end the epoch, and hooks count on that.
        is_over = is_exhausted and (has_ended or (self._ending < done and done > start.batches))
        total, step = progress.total.processed - done + batches, private.logged_step(trainer)
        step += is_open and (is_over or not owes)
        states = self.read_ahead.loader_states(None if is_exhausted else batches)
        loaders = self.read_ahead.loaders
        generators = generator_states(loaders[0]) if is_exhausted else None
        if is_over:
            return Position(start.epoch + 1, None, total, step), RankPosition(states, generators=generators)
        each = samples_per_batch(loaders, mesh_of(trainer).data_size)
        samples = None if each is None or start.samples is None else start.samples + (batches - start.batches) * each
        is_earlier = batches < progress.current.ready or (owes and self._ending == done)
        position = Position(start.epoch, batches, total, step, is_exhausted, owes, samples, each, start.first_data_size)
        ambient = self._ambient if is_earlier else None
        return position, RankPosition(states, self.read_ahead.loader_states(0), self.order, generators, ambient)
