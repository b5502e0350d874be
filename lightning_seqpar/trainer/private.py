"""Every private name of Lightning that the library uses. Each has a contract test."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import lightning.fabric.strategies as fabric_strategies
import lightning.pytorch as pl
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.fabric.utilities.init import _materialize_distributed_module
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.loops.fetchers import _PrefetchDataFetcher
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher, _SubprocessScriptLauncher
from lightning.pytorch.utilities.data import _update_dataloader
from torch import nn
from typing_extensions import override

from lightning_seqpar.step.swaps import Swaps

BackwardSyncControl = _BackwardSyncControl
PrefetchingFetcher = _PrefetchDataFetcher
materialize_meta_tensors = _materialize_distributed_module
set_sampler_epoch = _set_sampler_epoch
with_sampler = _update_dataloader
# Where a LightningModule keeps its `device_mesh`.
DEVICE_MESH = "_device_mesh"


class DDPBase(DDPStrategy):
    """Gives DDPStrategy's private settings and hooks public names."""

    @property
    def start_method(self) -> str:
        return self._start_method

    @property
    def timeout(self) -> timedelta | None:
        return self._timeout

    @property
    def ddp_options(self) -> dict[str, Any]:
        return self._ddp_kwargs

    def make_launcher(self) -> Any:
        """The last call while the Trainer is built."""
        raise NotImplementedError

    def wrap_in_ddp(self, model: nn.Module) -> Any:
        raise NotImplementedError

    @override
    def _configure_launcher(self) -> None:
        self._launcher = self.make_launcher()

    @override
    def _setup_model(self, model: nn.Module) -> Any:
        return self.wrap_in_ddp(model)

    def hide_optimizers(self, swaps: Swaps) -> None:
        """Teardown then leaves their state where it is."""
        swaps.set(self, "_optimizers", [])


class FabricDDPBase(fabric_strategies.DDPStrategy):
    """The same for Fabric's."""

    @property
    def timeout(self) -> timedelta | None:
        return self._timeout

    @property
    def ddp_options(self) -> dict[str, Any]:
        return self._ddp_kwargs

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
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def take_unloaded_states(trainer: pl.Trainer) -> list[Any]:
    """The checkpoint's loader states that Lightning has not loaded."""
    loop = trainer.fit_loop
    states, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
    return states


def wrap_before_fetch(trainer: pl.Trainer, swaps: Swaps, wrapper: Callable) -> None:
    swaps.wrap(trainer.fit_loop.epoch_loop, wrapper, method="_on_before_fetch")


def logged_step(trainer: pl.Trainer) -> int:
    """The step under which the Trainer's own values reach the loggers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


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


def next_signal_checkpoint(trainer: pl.Trainer) -> str:
    return trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir)


def fix_signal_checkpoint(trainer: pl.Trainer, swaps: Swaps, path: str) -> None:
    swaps.set(trainer._checkpoint_connector, "hpc_save_path", lambda _: path)
