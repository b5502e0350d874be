"""The callback through which the mixins take part in a run, under any strategy."""

from collections.abc import Callable
from typing import Any, override

import lightning.pytorch as pl

from lightning_seqpar.step.scope import forget_scope
from lightning_seqpar.trainer.accelerator import refuse_cpu_on_npu_host
from lightning_seqpar.trainer.follower import Follower
from lightning_seqpar.trainer.resume import Resumption, save_position
from lightning_seqpar.trainer.run import TrainerRun


class StepRunner(pl.Callback):
    """Runs each step in a scope in which the module's models are sharded. The mixins add it to the Trainer."""

    def __init__(self) -> None:
        self._run: TrainerRun | None = None
        self._follower: Follower | None = None
        self._has_trained = False

    @property
    def run(self) -> TrainerRun | None:
        return self._run

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._end()
        if hasattr(pl_module, "_seqpar_run"):
            refuse_cpu_on_npu_host(trainer)
            self._follower, self._has_trained = self._follower or Follower(trainer), False
            if stage == "fit":
                self._follower.forget()
            self._run = TrainerRun(trainer, pl_module, self._follower)
            self._run.swaps.wrap(trainer.fit_loop, self._train, trainer, method="run")

    def _train(self, trainer: pl.Trainer, run: Callable[[], None]) -> None:
        self._has_trained, callbacks = True, vars(trainer)["callbacks"]
        # The learning-rate finder runs the loop with a list of its own.
        if self not in callbacks:
            callbacks.append(self)
        assert self._follower is not None
        try:
            run()
        finally:
            self._follower.read_ahead.keep_final_states()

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

    def _end_pass(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._run is not None:
            self._run.end_pass()

    on_train_epoch_end = on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _end_pass

    @override
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._run is not None:
            if self._run.resumption is not None:
                self._run.resumption.start_training()
            self._run.start_loop()

    @override
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._run is not None:
            self._run.plan_ahead()

    @override
    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._follower is not None and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._follower.note_validation()

    @override
    def on_save_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict) -> None:
        save_position(self._follower or Follower(trainer), checkpoint)

    @override
    def on_load_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict) -> None:
        if self._run is None:
            return
        if self._has_trained:
            # The learning-rate finder loads one to undo its search, and puts the loops back itself.
            self._run.follower.forget()
        else:
            self._run.resumption = Resumption.of(self._run.follower, checkpoint)

    def __getstate__(self) -> dict[str, Any]:
        return {"_run": None, "_follower": None, "_has_trained": False}
