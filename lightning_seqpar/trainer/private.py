"""Every private name of Lightning that the library uses. Each has a contract test."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, override

import lightning.fabric.strategies as fabric_strategies
import lightning.pytorch as pl
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.fabric.utilities.init import _materialize_distributed_module
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint, ThroughputMonitor
from lightning.pytorch.loops.fetchers import _PrefetchDataFetcher
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher, _SubprocessScriptLauncher
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.utilities.data import _update_dataloader

from lightning_seqpar.step.swaps import Swaps

BackwardSyncControl = _BackwardSyncControl
PrefetchingFetcher = _PrefetchDataFetcher
materialize_meta_tensors = _materialize_distributed_module
set_sampler_epoch = _set_sampler_epoch
with_sampler = _update_dataloader
# Where a LightningModule keeps its `device_mesh`.
DEVICE_MESH = "_device_mesh"
# Where a Trainer keeps a `val_check_interval` that is a time.
VALIDATION_SECONDS = "_val_check_time_interval"


class _SharedSettings:
    _timeout: timedelta | None
    _ddp_kwargs: dict[str, Any]

    @property
    def timeout(self) -> timedelta | None:
        return self._timeout

    @property
    def ddp_options(self) -> dict[str, Any]:
        return self._ddp_kwargs


class DDPBase(DDPStrategy, _SharedSettings):
    """Gives DDPStrategy's private settings and hooks public names."""

    @property
    def start_method(self) -> str:
        return self._start_method

    def make_launcher(self) -> Any:
        """The last call while the Trainer is built."""
        raise NotImplementedError

    @property
    def communication_hook(self) -> Callable | None:
        """DDP's, as a function of the bucket alone."""
        if self._ddp_comm_hook is None:
            return None
        hook = self._ddp_comm_hook if self._ddp_comm_wrapper is None else self._ddp_comm_wrapper(self._ddp_comm_hook)
        return partial(hook, self._ddp_comm_state)

    @property
    def averages_models(self) -> bool:
        return self._model_averaging_period is not None

    @property
    def syncs_batch_norm(self) -> bool:
        return self._layer_sync is not None

    def leave_batch_norm(self, swaps: Swaps) -> None:
        """Teardown then converts no module back."""
        swaps.set(self, "_layer_sync", None)

    @override
    def _configure_launcher(self) -> None:
        self._launcher = self.make_launcher()

    def hide_optimizers(self, swaps: Swaps) -> None:
        """Teardown then leaves their state where it is."""
        swaps.set(self, "_optimizers", [])


class FabricDDPBase(fabric_strategies.DDPStrategy, _SharedSettings):
    """The same for Fabric's."""

    def use_sync_control(self, control: _BackwardSyncControl) -> None:
        self._backward_sync_control = control


class ScriptLauncherBase(_SubprocessScriptLauncher):
    def before_children_start(self) -> None:
        raise NotImplementedError

    @override
    def _call_children_scripts(self) -> None:
        self.before_children_start()
        super()._call_children_scripts()


class ProcessLauncherBase(_MultiProcessingLauncher):
    def collect(self, original: Callable[[], Any], trainer: pl.Trainer) -> Any:
        """In each child, when its run is over."""
        raise NotImplementedError

    def before_recovery(self, trainer: pl.Trainer, has_weights: bool) -> None:
        """In the parent, before the children's weights are loaded."""
        raise NotImplementedError

    @override
    def _collect_rank_zero_results(self, trainer: pl.Trainer, results: Any) -> Any:
        original = super()._collect_rank_zero_results
        return self.collect(lambda: original(trainer, results), trainer)

    @override
    def _recover_results_in_main_process(self, worker_output: Any, trainer: pl.Trainer) -> None:
        self.before_recovery(trainer, worker_output.weights_path is not None)
        super()._recover_results_in_main_process(worker_output, trainer)


def attached_trainer(module: pl.LightningModule) -> pl.Trainer | None:
    return module._trainer


def was_given_an_accelerator_instance(trainer: pl.Trainer) -> bool:
    return isinstance(trainer._accelerator_connector._accelerator_flag, Accelerator)


def injects_samplers(trainer: pl.Trainer) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler


def stop_injecting_samplers(trainer: pl.Trainer, swaps: Swaps) -> None:
    swaps.set(trainer._accelerator_connector, "use_distributed_sampler", False)


def fetcher_of(loop: Any) -> Any:
    return loop._data_fetcher


def training_loaders(trainer: pl.Trainer) -> list[Any]:
    return loaders_of(trainer.fit_loop)


def loaders_of(loop: Any) -> list[Any]:
    return [] if loop._combined_loader is None else loop._combined_loader.flattened


def wrap_before_fetch(trainer: pl.Trainer, swaps: Swaps, wrapper: Callable) -> None:
    swaps.wrap(trainer.fit_loop.epoch_loop, wrapper, method="_on_before_fetch")


def logged_step(trainer: pl.Trainer) -> int:
    """The step under which the Trainer's own values reach the loggers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def saved_logged_step(loop_state: dict[str, Any]) -> int:
    return loop_state["epoch_loop.state_dict"]["_batches_that_stepped"]


def set_saved_logged_step(loop_state: dict[str, Any], step: int) -> None:
    loop_state["epoch_loop.state_dict"]["_batches_that_stepped"] = step


def wrap_evaluation_batches(trainer: pl.Trainer, swaps: Swaps, wrapper: Callable) -> None:
    """Each batch's step with its hooks. A StopIteration from there ends the loop."""
    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        swaps.wrap(loop, wrapper, method="_evaluation_step")
    swaps.wrap(trainer.predict_loop, wrapper, method="_predict_step")


def wrap_scheduler_metric(trainer: pl.Trainer, swaps: Swaps, wrapper: Callable) -> None:
    swaps.wrap(trainer.fit_loop.epoch_loop, wrapper, method="_get_monitor_value")


def wrap_checkpoint_metrics(callback: ModelCheckpoint, swaps: Swaps, wrapper: Callable) -> None:
    swaps.wrap(callback, wrapper, method="_monitor_candidates")


def throughputs(monitor: ThroughputMonitor) -> list[Any]:
    return list(monitor._throughputs.values())


def validation_seconds(trainer: pl.Trainer) -> float | None:
    return getattr(trainer, VALIDATION_SECONDS, None)


def last_validation(trainer: pl.Trainer) -> float:
    """By the monotonic clock."""
    return vars(trainer)["_last_val_time"]


def take_over_signals(trainer: pl.Trainer, swaps: Swaps, on_terminate: Callable, on_requeue: Callable) -> Callable:
    """Returns Lightning's own handler, which saves and requeues a SLURM job."""
    connector = trainer._signal_connector
    save_and_requeue = connector._slurm_sigusr_handler_fn
    swaps.set(connector, "_sigterm_notifier_fn", on_terminate)
    swaps.set(connector, "_slurm_sigusr_handler_fn", on_requeue)
    swaps.set(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None)
    return save_and_requeue


def note_sigterm(trainer: pl.Trainer) -> None:
    trainer._signal_connector.received_sigterm = True


class ChoosingConnector(_CheckpointConnector):
    """Lets a function decide what ``ckpt_path`` stands for, given Lightning's choice without `hpc_ckpt_*` files."""

    choose: Callable[[pl.Trainer, Any, Callable[[], Any]], Any]
    _hpc_resume_path = None

    @override
    def _parse_ckpt_path(self, state_fn: Any, ckpt_path: Any, model_provided: bool, model_connected: bool) -> Any:
        own = partial(super()._parse_ckpt_path, state_fn, ckpt_path, model_provided, model_connected)
        return self.choose(self.trainer, ckpt_path, own)


def choose_checkpoints_with(trainer: pl.Trainer, choose: Callable) -> None:
    trainer._checkpoint_connector.__class__ = ChoosingConnector
    vars(trainer._checkpoint_connector)["choose"] = choose
