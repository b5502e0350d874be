"""Logging what a run spends its time on."""

import time
from typing import Any, override

import lightning.pytorch as pl
import torch
import torch.distributed as dist

from lightning_seqpar.distributed.collectives import raw_all_gather
from lightning_seqpar.distributed.transfer import Traffic, traffic
from lightning_seqpar.trainer import private
from lightning_seqpar.trainer.strategy import mesh_of


class SequenceParallelMonitor(pl.Callback):
    """Logs these to the Trainer's loggers, each over the training batches since the last time:

    - `seqpar/tokens_per_second`: the whole job's, without padding.
    - `seqpar/share_of_tokens_saved`: those that were not computed, because documents have a prefix in common.
    - `seqpar/peak_memory_bytes`: the highest rank's; on a CPU, its resident size.
    - `seqpar/work_imbalance`: the attention work of the busiest rank of a group over the group's mean.
    - `seqpar/bytes_sent`: by attention, per rank and batch.
    - `seqpar/seconds_waiting`: the longest that a rank waited for attention's transfers, per batch.

    Args:
        every_n_batches: By default the Trainer's `log_every_n_steps`.
    """

    def __init__(self, every_n_batches: int | None = None) -> None:
        if every_n_batches is not None and every_n_batches < 1:
            raise ValueError(f"`every_n_batches={every_n_batches}` must be positive.")
        self.every_n_batches = every_n_batches
        self._reset()

    def _reset(self) -> None:
        self._batches = self._tokens = self._pairs = self._sent = self._attended = self._saved = 0
        self._seconds = self._waited = 0.0

    def _traffic(self, trainer: pl.Trainer) -> Traffic:
        group = mesh_of(trainer).context
        return Traffic() if group is None else traffic(group)

    def _now(self, trainer: pl.Trainer, *, waits: bool = True) -> tuple[float, int, float]:
        if waits and trainer.strategy.root_device.type != "cpu":
            torch.accelerator.synchronize(trainer.strategy.root_device)
        meter = self._traffic(trainer)
        return time.perf_counter(), meter.bytes_sent, meter.seconds_waiting

    def _restart_clock(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._start = self._now(trainer)

    # The clock runs from one batch's end to the next one's, so it includes loading but not validation.
    on_train_start = on_train_epoch_start = on_validation_end = _restart_clock

    @override
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        run = pl_module._seqpar_run() if hasattr(pl_module, "_seqpar_run") else None
        if run is None:
            raise TypeError("SequenceParallelMonitor needs a LightningModule with one of the library's mixins.")
        self._batches += 1
        is_due = self._batches >= (self.every_n_batches or trainer.log_every_n_steps)
        start, self._start = self._start, self._now(trainer, waits=is_due)
        self._tokens += run.latest_tokens
        self._pairs += run.latest_pairs
        self._attended += run.latest_attended
        self._saved += run.latest_saved
        self._seconds += self._start[0] - start[0]
        self._sent += self._start[1] - start[1]
        self._waited += self._start[2] - start[2]
        if is_due:
            self._log(trainer)

    @override
    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._batches:
            self._log(trainer)

    def _log(self, trainer: pl.Trainer) -> None:
        mesh, device = mesh_of(trainer), trainer.strategy.root_device
        own = [self._tokens / self._seconds, _peak_memory(device), self._pairs, self._sent, self._waited]
        own += [self._attended, self._saved]
        world = dist.group.WORLD if trainer.world_size > 1 else None
        gathered = raw_all_gather(torch.tensor([own], dtype=torch.float32, device=device), 0, world).cpu()
        speed, memory, pairs, sent, waited, attended, saved = gathered.view(mesh.data_size, -1, len(own)).unbind(-1)
        metrics = {
            "tokens_per_second": speed[:, 0].sum(),
            "share_of_tokens_saved": saved.sum() / attended.sum().clamp(min=1),
            "peak_memory_bytes": memory.max(),
            "work_imbalance": (pairs.amax(1) / pairs.mean(1)).nan_to_num(1.0).max(),
            "bytes_sent": sent.mean() / self._batches,
            "seconds_waiting": waited.max() / self._batches,
        }
        named = {f"seqpar/{name}": value for name, value in metrics.items()}
        trainer.callback_metrics.update(named)
        for logger in trainer.loggers:
            step = private.logged_step(trainer)
            logger.log_metrics({name: float(value) for name, value in named.items()}, step=step)
        self._reset()


def _peak_memory(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated(device)
    import resource
    import sys

    # macOS counts bytes, and Linux kibibytes.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
