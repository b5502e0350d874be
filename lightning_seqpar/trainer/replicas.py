"""Counting once what every rank of a group computes."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from torch import nn
from torchmetrics import Metric

from lightning_seqpar.distributed.collectives import group_rank
from lightning_seqpar.distributed.mesh import Mesh
from lightning_seqpar.step.metrics import TokenMetric
from lightning_seqpar.step.scope import active_scope
from lightning_seqpar.step.swaps import Swaps


def count_metrics_once(root: nn.Module, mesh: Mesh, swaps: Swaps) -> None:
    """Every rank of a group has seen the same batch, so a metric is summed over the data ranks only."""
    for name, metric in root.named_modules():
        if (
            isinstance(metric, Metric)
            and metric.process_group is None
            and metric.distributed_available_fn is not _never
        ):
            swaps.set(metric, *("process_group", mesh.data) if mesh.data else ("distributed_available_fn", _never))
            if mesh.context is not None and not isinstance(metric, TokenMetric):
                swaps.wrap(metric, _refuse_shards, name, method="update")


def _never() -> bool:
    return False


def _refuse_shards(name: str, update: Callable, *args: Any, **kwargs: Any) -> None:
    if (scope := active_scope()) is not None and scope.is_local:
        raise RuntimeError(
            f"In a step on shards, it is not clear whether the metric {name!r} is given one shard or the whole batch. "
            "In `setup`, set its `process_group` to `self.device_mesh.get_group('data_context')` for a metric of "
            "tokens, or to that of 'data' for one of whole samples. Or remove `batch_spec`."
        )
    update(*args, **kwargs)


def write_predictions_once(trainer: Any, mesh: Mesh, swaps: Swaps) -> None:
    """Every rank of a group has the same predictions, so only the first hands them to the writers."""
    for writer in trainer.callbacks if group_rank(mesh.peers) else ():
        if isinstance(writer, BasePredictionWriter):
            swaps.set(writer, "write_on_batch_end", lambda *args, **kwargs: None)
            # This one may hold a collective, so it still runs.
            swaps.wrap(writer, _write_nothing, method="write_on_epoch_end")


def _write_nothing(write: Callable, trainer: Trainer, module: nn.Module, predictions: Any, indices: Any) -> None:
    write(trainer, module, [], [[] for _ in indices])
