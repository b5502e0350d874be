"""The callback through which the mixins take part in a run, under any strategy."""

from typing import Any

import lightning.pytorch as pl
from typing_extensions import override

from lightning_seqpar.step.scope import forget_scope
from lightning_seqpar.trainer.accelerator import refuse_cpu_on_npu_host
from lightning_seqpar.trainer.accumulation import ReadAhead
from lightning_seqpar.trainer.resume import restore_loader_states, resume_loaders, save_loader_states
from lightning_seqpar.trainer.run import TrainerRun


class StepRunner(pl.Callback):
    """Runs each step in a scope in which the module's models are sharded. The mixins add it to the Trainer."""

    def __init__(self) -> None:
        self._run: TrainerRun | None = None
        # Outlives `fit`, for a checkpoint that is saved afterwards.
        self._read_ahead: ReadAhead | None = None

    @property
    def run(self) -> TrainerRun | None:
        return self._run

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._end()
        if hasattr(pl_module, "_seqpar_run"):
            refuse_cpu_on_npu_host(trainer)
            self._read_ahead = self._read_ahead or ReadAhead(trainer)
            self._run = TrainerRun(trainer, pl_module, self._read_ahead)

    @override
    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._end()

    @override
    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._end()

    def _end(self) -> None:
        if self._run is not None:
            self._run.end()
            forget_scope()
        self._run = None

    def _start_loop(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._run is not None:
            self._run.start_loop()

    on_validation_start = on_test_start = on_predict_start = _start_loop

    @override
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._run is not None:
            resume_loaders(trainer)
            self._run.start_loop()

    @override
    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._run is not None:
            self._run.window = None
            self._run.read_ahead.start_epoch()

    @override
    def on_save_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict) -> None:
        save_loader_states(trainer, checkpoint, self._read_ahead or ReadAhead(trainer))

    @override
    def on_load_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict) -> None:
        restore_loader_states(trainer, checkpoint)

    def __getstate__(self) -> dict[str, Any]:
        return {"_run": None, "_read_ahead": None}
