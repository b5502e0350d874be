"""Counting once what every rank of a group computes."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_seqpar.distributed.collectives import group_rank, raw_all_gather, raw_all_reduce
from lightning_seqpar.distributed.mesh import Mesh
from lightning_seqpar.layout.tree import map_tensors, tensors
from lightning_seqpar.step.scope import Step, active_scope
from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.trainer.agreement import fingerprint


def count_metrics_once(root: nn.Module, mesh: Mesh, device: torch.device, swaps: Swaps) -> None:
    """A metric of tokens is summed over the shards, and a metric of whole samples over data ranks only."""
    for metric in root.modules():
        if isinstance(metric, Metric) and metric.process_group is None:
            swaps.set(metric, "_saw_shards", False)
            swaps.wrap(metric, _update, metric, method="update")
            swaps.wrap(metric, _sync, metric, mesh, device, method="_sync_dist")


def _update(metric: Metric, update: Callable, *args: Any, **kwargs: Any) -> None:
    scope = active_scope()
    for shard in scope.step.shards if scope is not None else ():
        rows, local = shard.layout.local_shape
        if any(x.shape[:2] == (rows, local) or x.shape[:1] == (rows * local,) for x in tensors((args, kwargs))):
            vars(metric)["_saw_shards"] = True
    update(*args, **kwargs)


def _sync(metric: Metric, mesh: Mesh, device: torch.device, sync: Callable, *args: Any, **kwargs: Any) -> None:
    own = torch.tensor([fingerprint(metric.metric_state)], device=device)
    differs = (raw_all_gather(own, 0, mesh.context) != own).any() | vars(metric)["_saw_shards"]
    is_sharded = raw_all_reduce(differs.int(), mesh.data_context, dist.ReduceOp.MAX)
    group = mesh.data_context if is_sharded else mesh.data
    if group is None:
        sync(lambda state, group: [state])
    else:
        sync(*args, **{**kwargs, "process_group": group})


def whole_predictions(step: Step, output: Any) -> Any:
    """Put the per-token tensors of a prediction back into their original rows, order and length."""

    def gather(x: Tensor) -> Tensor:
        fitting = [shard for shard in step.shards if x.shape[:2] == shard.layout.local_shape]
        fitting = [shard for shard in fitting if shard.holds(x)] or fitting
        if not fitting or x.shape[:2] == fitting[0].documents.real.shape:
            return x
        if len(fitting) > 1:
            raise RuntimeError(
                f"A prediction of shape {tuple(x.shape)} fits several of this step's layouts. Return "
                "`self.gather_sequence(x, layout=batch.layout)` instead."
            )
        shard = fitting[0]
        if (original := shard.original(x)) is not None:
            return original
        if any(x is whole for whole in step.whole_inputs):
            return x
        shards = raw_all_gather(x.to(shard.device)[None], 0, shard.group)
        # A pooled result may be as wide as a shard is long. It is the same on every rank.
        if step.has_pooled and shard.layout.size > 1 and bool((shards == shards[0]).all()):
            return x
        return shard.layout.unshard(shards.unbind()).to(x.device)

    return map_tensors(output, gather)


def write_predictions_once(trainer: Any, mesh: Mesh, swaps: Swaps) -> None:
    """Every rank of a group has the same predictions, so only the first hands them to the writers."""
    for writer in trainer.callbacks if group_rank(mesh.peers) else ():
        if isinstance(writer, BasePredictionWriter):
            swaps.set(writer, "write_on_batch_end", lambda *args, **kwargs: None)
            # This one may hold a collective, so it still runs.
            swaps.wrap(writer, _write_nothing, method="write_on_epoch_end")


def _write_nothing(write: Callable, trainer: Trainer, module: nn.Module, predictions: Any, indices: Any) -> None:
    write(trainer, module, [], [[] for _ in indices])
