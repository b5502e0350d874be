"""Stopping on a signal, with every rank at the same step."""

import signal
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_seqpar.distributed.collectives import raw_all_reduce
from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.trainer import private
from lightning_seqpar.trainer.accumulation import is_last_batch

_TERMINATE, _REQUEUE = 1, 2


class StopSignals:
    """Lightning's handlers start collectives at whatever point the signal finds each rank. Ours only take a note."""

    def __init__(self, trainer: Trainer, swaps: Swaps) -> None:
        self.trainer, self.request = trainer, 0
        self._save_and_requeue = private.take_over_signals(trainer, swaps, self._on_terminate, self._on_requeue)
        loop = trainer.fit_loop
        swaps.wrap(loop.epoch_loop, self._after_batch, method="on_advance_end")
        swaps.wrap(loop, self._after_epoch, method="on_advance_end")

    def _on_terminate(self, number: int, frame: Any) -> None:
        was_noted, self.request = self.request, max(self.request, _TERMINATE)
        # Outside training the data ranks do not talk to each other, so each must get the signal.
        if not was_noted and self.stops_evaluation and self.trainer.strategy.launcher is not None:
            self.trainer.strategy.launcher.kill(number)

    def _on_requeue(self, number: int, frame: Any) -> None:
        self.request = _REQUEUE

    @property
    def stops_evaluation(self) -> bool:
        return bool(self.request) and self.trainer.state.fn != TrainerFn.FITTING

    def stop(self) -> None:
        private.note_sigterm(self.trainer)
        raise SIGTERMException

    def _after_batch(self, original: Callable, *args: Any) -> None:
        original(*args)
        trainer = self.trainer
        has_stepped = trainer.fit_loop.epoch_loop.batch_progress.current.ready % trainer.accumulate_grad_batches == 0
        if has_stepped and not is_last_batch(trainer):
            self._save_and_stop_if_asked()

    def _after_epoch(self, original: Callable) -> None:
        original()
        if not self.trainer.fit_loop.done:
            self._save_and_stop_if_asked()

    def _save_and_stop_if_asked(self) -> None:
        trainer = self.trainer
        own = torch.full((), self.request, device=trainer.strategy.root_device)
        request = int(raw_all_reduce(own, dist.group.WORLD, dist.ReduceOp.MAX))
        if not request:
            return
        # Every rank lists the folder to find the next name, so none may write before all have looked.
        path = trainer.strategy.broadcast(private.next_signal_checkpoint(trainer))
        if request == _REQUEUE:
            with Swaps() as swaps:
                private.fix_signal_checkpoint(trainer, swaps, path)
                self._save_and_requeue(signal.SIGUSR1, None)
        else:
            trainer.save_checkpoint(path)
        rank_zero_info(f"Stopped on a signal after step {trainer.global_step}. Resume with `ckpt_path={path!r}`.")
        self.stop()
