"""What all ranks decide together between batches: whether to validate, to stop or to save."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_seqpar.distributed.collectives import Group, raw_all_gather, raw_all_reduce
from lightning_seqpar.layout.host import to_device
from lightning_seqpar.rng.ambient import ambient_checksum, share_ambient_state
from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.trainer import drift, private
from lightning_seqpar.trainer.agreement import align_streams
from lightning_seqpar.trainer.strategy import SequenceParallelStrategy


class _Vote(NamedTuple):
    request: int
    should_stop: bool
    is_time_to_validate: bool
    has_cut_validation: bool
    streams: int
    rates: int


class _ValidationCut(Exception):
    pass


class Decisions:
    """Wraps the Trainer's loops. After a training batch, one exchange settles everything."""

    def __init__(self, trainer: Trainer, strategy: SequenceParallelStrategy, run: Callable[[], str], swaps: Swaps):
        self.trainer, self.strategy, self.run = trainer, strategy, run
        self.mesh, self.device, self.signals = strategy.mesh, strategy.root_device, strategy.signals
        self.world: Group = dist.group.WORLD if trainer.world_size > 1 else None
        # Set by a validation step whose ranks have seen a signal.
        self.cuts_validation = False
        self._request, self._compared_step, self._has_validated = 0, trainer.global_step, False
        self._interval = private.validation_seconds(trainer)
        swaps.set(trainer, private.VALIDATION_SECONDS, None if self._interval is None else math.inf)

        fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._end_training = fit_loop.on_run_end
        swaps.wrap(epoch_loop, self._before_epoch, method="on_run_start")
        swaps.wrap(epoch_loop, self._after_batch, method="on_advance_end")
        swaps.wrap(epoch_loop.val_loop, self._after_validation, method="on_run_end")
        swaps.wrap(fit_loop, self._after_epoch, method="on_advance_end")
        swaps.wrap(fit_loop, self._after_training, method="on_run_end")
        private.wrap_evaluation_batches(trainer, swaps, self._evaluate_batch)
        private.wrap_scheduler_metric(trainer, swaps, self._mean_over_ranks)
        if self.world is not None and is_overridden("on_train_batch_start", trainer.lightning_module):
            swaps.wrap(trainer.lightning_module, self._skip_together, method="on_train_batch_start")

    def _decide(self) -> _Vote:
        trainer, sync = self.trainer, self.strategy.gradient_sync
        is_time = self._interval is not None and time.monotonic() - private.last_validation(trainer) >= self._interval
        own = _Vote(self.signals.request, trainer.should_stop, is_time, self.cuts_validation, 0, 0)
        votes = [own]
        if self.world is not None and sync is not None:
            own = own._replace(streams=ambient_checksum(self.device), rates=drift.rates_checksum(trainer.optimizers))
            steps, self._compared_step = range(self._compared_step + 1, trainer.global_step + 1), trainer.global_step
            row, compares = to_device(np.array(own, dtype=np.int64), self.device), any(map(drift.is_due, steps))
            # Every rank sends a row of one length, even if they have counted different steps.
            sums = drift.weights_checksums(sync, self.device) if compares else row.new_zeros(2)
            rows = raw_all_gather(torch.cat([row, sums])[None], 0, self.world).tolist()
            votes = [_Vote(*each[:-2]) for each in rows]
            drift.require_equal_rates([vote.rates for vote in votes], trainer.optimizers)
            drift.require_equal_weights([each[-2:] for each in rows], sync)
            align_streams([vote.streams for vote in votes], self.mesh, self.world, self.device)
        decided = _Vote(*map(max, zip(*votes, strict=True)))
        self._request, trainer.should_stop = decided.request, bool(decided.should_stop)
        self.signals.request = max(self.signals.request, decided.request)
        return decided

    def _before_epoch(self, start: Callable, *args: Any) -> None:
        share_ambient_state(self.mesh.peers, self.device)
        start(*args)

    def _after_batch(self, validate_if_due: Callable, *args: Any) -> None:
        trainer, loop = self.trainer, self.trainer.fit_loop.epoch_loop
        is_time, self._has_validated = self._decide().is_time_to_validate, False
        try:
            with Swaps() as swaps:
                if is_time:
                    swaps.set(trainer, private.VALIDATION_SECONDS, 0)
                validate_if_due(*args)
        except _ValidationCut:
            self._save_and_stop(is_finished=0 <= trainer.max_steps <= trainer.global_step)
        if self._has_validated:
            self._decide()
        has_stepped = loop.batch_progress.current.ready % trainer.accumulate_grad_batches == 0
        if self._request and has_stepped and not loop.done:
            self._save_and_stop()

    def _evaluate_batch(self, evaluate: Callable, *args: Any) -> None:
        evaluate(*args)
        if self.cuts_validation:
            raise StopIteration
        if (peers := self.mesh.peers) is not None:
            own = to_device(np.array([ambient_checksum(self.device)]), self.device)
            align_streams(raw_all_gather(own, 0, peers).tolist(), self.mesh, peers, self.device)

    def _after_validation(self, end: Callable) -> Any:
        trainer = self.trainer
        if trainer.sanity_checking:
            self.cuts_validation = False
            return end()
        self._has_validated = True
        if not self._decide().has_cut_validation:
            return end()
        # As after a sanity check, hooks put back what they have changed, and nothing acts on the partial metrics.
        trainer.sanity_checking = True
        end()
        trainer.training = True
        raise _ValidationCut

    def _after_epoch(self, end: Callable) -> None:
        end()
        if self._decide().request:
            self._save_and_stop(is_finished=self.trainer.fit_loop.done)

    def _after_training(self, end: Callable) -> None:
        end()
        if self._decide().request:
            self._save_and_stop()

    def _save_and_stop(self, *, is_finished: bool = False) -> None:
        self.signals.save(self._request, self.run())
        if is_finished:
            # A resumed run that has nothing left to train would never call `on_train_end`.
            self._end_training()
        self.strategy.stop_together()
        self.signals.stop()

    def _mean_over_ranks(self, read: Callable, key: str) -> Any:
        """A plateau scheduler's metric, from the ranks that have logged it."""
        value = read(key)
        if self.world is None:
            return value
        own = to_device(np.array([0, 0] if value is None else [float(value), 1], dtype=np.float32), self.device)
        total, count = raw_all_reduce(own, self.world).tolist()
        return torch.tensor(total / count) if count else None

    def _skip_together(self, hook: Callable, *args: Any) -> int | None:
        """This hook ends the epoch by returning -1."""
        own = to_device(np.array([hook(*args) == -1], dtype=np.int32), self.device)
        return -1 if int(raw_all_reduce(own, self.world)) else None
