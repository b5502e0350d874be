"""Those of Lightning's and transformers' own features that need help on a mesh, or cannot work on one."""

import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ModelPruning, ThroughputMonitor
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_seqpar.distributed.collectives import group_size
from lightning_seqpar.distributed.mesh import Mesh
from lightning_seqpar.layout.tree import map_tensors
from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.trainer import private


def adapt_callbacks(trainer: Trainer, mesh: Mesh, swaps: Swaps) -> None:
    """Call before their `setup`."""
    for callback in vars(trainer)["callbacks"]:
        if isinstance(callback, ModelCheckpoint):
            private.wrap_checkpoint_metrics(callback, swaps, partial(_first_ranks_metrics, trainer))
        elif isinstance(callback, ThroughputMonitor):
            swaps.wrap(callback, _count_groups_as_devices, callback, mesh, method="setup")


def _first_ranks_metrics(trainer: Trainer, read: Callable, *args: Any) -> Any:
    """They decide whether a checkpoint is saved, and under which name."""
    return trainer.strategy.broadcast(map_tensors(read(*args), lambda x: x.cpu()))


def _count_groups_as_devices(
    monitor: ThroughputMonitor, mesh: Mesh, setup: Callable, *args: Any, **kwargs: Any
) -> None:
    setup(*args, **kwargs)
    for throughput in private.throughputs(monitor):
        throughput.world_size = mesh.data_size
        throughput.available_flops = monitor.available_flops and monitor.available_flops * group_size(mesh.peers)


def refuse_pruning(trainer: Trainer) -> None:
    if any(isinstance(callback, ModelPruning) for callback in vars(trainer)["callbacks"]):
        raise NotImplementedError(
            "ModelPruning needs whole parameters, and FSDP or tensor parallelism shards them. Turn `fsdp` and "
            "`tensor_parallel_size` off, or prune the model before it is sharded."
        )


def guard_save_pretrained(root: nn.Module) -> None:
    """For as long as the parameters stay sharded, which is beyond the run."""
    for module in root.modules():
        is_new = hasattr(type(module), "save_pretrained") and "save_pretrained" not in vars(module)
        if module is not root and is_new and any(isinstance(x, DTensor) for x in module.parameters()):
            vars(module)["save_pretrained"] = partial(_save_given_weights, module)


def _save_given_weights(model: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("state_dict") is None and any(isinstance(x, DTensor) for x in model.parameters()):
        raise RuntimeError(
            "`save_pretrained` needs whole parameters, and FSDP or tensor parallelism has sharded them. On every rank, "
            "call your LightningModule's `export_pretrained(model, folder)`."
        )
    return type(model).save_pretrained(model, *args, **kwargs)


def explain_grad_norm(error: BaseException) -> None:
    """It is a plain function that users import, so it can only be recognised once it has failed."""
    codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    if isinstance(error, RuntimeError) and grad_norm.__code__ in codes:
        error.args = (
            "Lightning's `grad_norm` cannot read gradients that FSDP or tensor parallelism has sharded. On every rank, "
            "call `lightning_seqpar.gradient_norm(self.parameters())`.",
        )
