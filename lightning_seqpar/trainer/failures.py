"""After an exception: saving together if all ranks have had it, and otherwise waiting for none of them."""

import faulthandler
import logging
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from typing import Any, override

import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch import Tensor

from lightning_seqpar.distributed.mesh import new_store
from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.trainer import private

_log = logging.getLogger(__name__)
# How long the other ranks get to fail too, and how long a group that has failed gets to show that it still works.
_COMPANY_SECONDS, _PROBE_SECONDS = 5, 20
_TOGETHER = "together"


def _described(error: BaseException | None) -> tuple[str, str]:
    return type(error).__name__, str(error)


class _Verdict:
    """Reached through the job's key-value store, since the other ranks may be inside a collective."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.store = trainer, new_store(dist.group.WORLD)
        self.rank, self.size = str(trainer.global_rank), trainer.world_size
        # Not the exception itself, whose traceback holds the step's tensors.
        self.error: tuple[str, str] | None = None

    @cached_property
    def writer(self) -> str:
        """The rank that saves alone, or ``_TOGETHER``."""
        (kind, message), deadline = self.error or _described(sys.exc_info()[1]), time.monotonic() + _COMPANY_SECONDS
        place = f"{kind} at batch {self.trainer.fit_loop.total_batch_idx}"
        # Another rank may end the job before this one has printed its traceback.
        _log.error("Rank %s has stopped with %s: %s", self.rank, place, message)
        try:
            count = self.store.add(place, 1)
            while count < self.size and time.monotonic() < deadline:
                time.sleep(0.05)
                count = self.store.add(place, 0)
            writer = self.store.compare_set("writer", "", _TOGETHER if count == self.size else self.rank).decode()
        except dist.DistError:
            # The store has gone with the first rank's process.
            return ""
        if writer == _TOGETHER:
            faulthandler.dump_traceback_later(_PROBE_SECONDS, exit=True, file=sys.__stderr__ or 2)
            try:
                dist.barrier()
            finally:
                faulthandler.cancel_dump_traceback_later()
        return writer

    def wait_for_the_writer(self, timeout: timedelta) -> None:
        """A launcher ends the whole job when one rank exits."""
        if vars(self).get("writer") == self.rank:
            self.store.set("written", "")
        elif vars(self).get("writer", "").isdigit():
            with suppress(dist.DistError):
                self.store.wait(["written"], timeout)


class FailingStrategy(private.DDPBase):
    """On a rank that has failed alone, its collectives are those of a job of one."""

    _verdict: _Verdict | None = None
    _stands_for_first = False

    @property
    def shards_parameters(self) -> bool:
        return False

    def expect_failures(self, trainer: Trainer, swaps: Swaps) -> None:
        self._verdict = _Verdict(trainer) if self.world_size > 1 else None
        for callback in trainer.checkpoint_callbacks:
            is_asked = isinstance(callback, ModelCheckpoint) and callback.save_on_exception
            if is_asked or isinstance(callback, OnExceptionCheckpoint):
                swaps.wrap(callback, self._save_if_possible, method="on_exception")

    def stop_together(self) -> None:
        """Until the next run, any exception is one that all ranks have agreed on."""
        self._verdict = None

    @property
    def is_alone(self) -> bool:
        return self._verdict is not None and self._verdict.trainer.interrupted and self._verdict.writer != _TOGETHER

    @property
    def can_save(self) -> bool:
        return not (self.is_alone and self.shards_parameters)

    @property
    def writes_files(self) -> bool:
        return self._verdict.writer == self._verdict.rank if self._verdict and self.is_alone else self.is_global_zero

    @property
    @override
    def is_global_zero(self) -> bool:
        return self._stands_for_first or super().is_global_zero

    def _save_if_possible(self, save: Callable, *args: Any) -> None:
        if not self.can_save:
            _log.error("No checkpoint is saved: not all ranks have failed alike, and each has a part of the weights.")
        elif self.writes_files or not self.is_alone:
            with Swaps() as swaps:
                swaps.set(self, "_stands_for_first", self.is_alone)
                save(*args)

    @override
    def on_exception(self, exception: BaseException) -> None:
        if self._verdict is not None:
            self._verdict.error = _described(exception)
            self._verdict.wait_for_the_writer(self.timeout or dist.default_pg_timeout)

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if not self.is_alone:
            super().barrier(*args, **kwargs)

    @override
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj if self.is_alone else super().broadcast(obj, src)

    @override
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        return tensor if self.is_alone else super().reduce(tensor, group, reduce_op)

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision if self.is_alone else super().reduce_boolean_decision(decision, all)
