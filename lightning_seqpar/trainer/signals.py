"""Taking note of a signal to stop, and saving for it."""

import signal
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.trainer import private
from lightning_seqpar.trainer.signal_files import SignalFiles

_TERMINATE, _REQUEUE = 1, 2


class StopSignals:
    """Lightning's handlers start collectives at whatever point the signal finds each rank. Ours only take a note."""

    def __init__(self, trainer: Trainer, swaps: Swaps) -> None:
        self.trainer, self.request = trainer, 0
        self._save_and_requeue = private.take_over_signals(trainer, swaps, self._on_terminate, self._on_requeue)

    def _on_terminate(self, number: int, frame: Any) -> None:
        was_noted, self.request = self.request, max(self.request, _TERMINATE)
        # In evaluation the data ranks may not talk to each other, so each must get the signal.
        if not was_noted and not self.trainer.training and self.trainer.strategy.launcher is not None:
            self.trainer.strategy.launcher.kill(number)

    def _on_requeue(self, number: int, frame: Any) -> None:
        self.request = _REQUEUE

    def save(self, request: int, run: str) -> None:
        """Every rank must call this, with the request that they have agreed on."""
        trainer, files = self.trainer, SignalFiles(self.trainer.default_root_dir)
        path = trainer.strategy.broadcast(files.claim_next(run) if trainer.is_global_zero else "")
        if request == _REQUEUE:
            with Swaps() as swaps:
                # Requeueing ends the job, so that must come last.
                swaps.set(trainer, "save_checkpoint", lambda _: self._save(files, path, run))
                self._save_and_requeue(signal.SIGUSR1, None)
        else:
            self._save(files, path, run)
        rank_zero_info(f"Stopped on a signal after step {trainer.global_step}. Resume with `ckpt_path={path!r}`.")

    def _save(self, files: SignalFiles, path: str, run: str) -> None:
        type(self.trainer).save_checkpoint(self.trainer, path)
        # A plugin may still be writing in the background.
        self.trainer.strategy.checkpoint_io.teardown()
        if self.trainer.is_global_zero:
            files.remove_earlier(path, run)

    def stop(self) -> None:
        private.note_sigterm(self.trainer)
        raise SIGTERMException
