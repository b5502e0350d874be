"""What happens around each step of a module with one of the mixins, under any strategy."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_seqpar.attention.functional import kernels_used
from lightning_seqpar.distributed.collectives import gather_objects, group_rank, group_size
from lightning_seqpar.layout.batch import BatchSpec
from lightning_seqpar.layout.host import HostCopies
from lightning_seqpar.layout.tree import map_tensors, tensors
from lightning_seqpar.loss.logits import LazyLogits
from lightning_seqpar.models.installation import Installation, install
from lightning_seqpar.rng.randomizer import share_ambient_state
from lightning_seqpar.rng.seeds import CPU, get_state
from lightning_seqpar.step.batches import shard_batch
from lightning_seqpar.step.scope import Step, active_scope, run_step
from lightning_seqpar.step.shard import Settings
from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.trainer.accumulation import ReadAhead, Window, plausible_counts
from lightning_seqpar.trainer.agreement import Status, agree, fingerprint, require_even
from lightning_seqpar.trainer.building import build_on_host
from lightning_seqpar.trainer.precision import keep_rope_precise
from lightning_seqpar.trainer.replicas import count_metrics_once, whole_predictions, write_predictions_once
from lightning_seqpar.trainer.strategy import SequenceParallelStrategy, mesh_of
from lightning_seqpar.trainer.uploads import transfer_batch
from lightning_seqpar.verify.check import FirstStepCheck
from lightning_seqpar.verify.traceless import traceless

_STEPS = ("training_step", "validation_step", "test_step")


class Run:
    """One call of ``fit``, ``validate``, ``test`` or ``predict``."""

    def __init__(self, trainer: pl.Trainer, module: Any, read_ahead: ReadAhead) -> None:
        self.trainer, self.module, self.swaps = trainer, module, Swaps()
        self.strategy = trainer.strategy if isinstance(trainer.strategy, SequenceParallelStrategy) else None
        self.mesh, self.device = mesh_of(trainer), trainer.strategy.root_device
        self.world = dist.group.WORLD if trainer.world_size > 1 else None
        self.read_ahead, self.check = read_ahead, FirstStepCheck(module, self.mesh, self.device)
        self.window: Window | None = None
        self._installation: Installation | None = None
        self._context_lengths: set[int] = set()
        # Holds what a transfer hook shards before the step begins.
        self._early: Step | None = None
        self._host = HostCopies()
        self._in_step = self._counts_once = self._may_be_uneven = self._is_announced = False
        # The last step's real tokens in the whole batch, and the query-key pairs that this rank computed.
        self.latest_tokens = self.latest_pairs = 0

        for name in (*(name for name in _STEPS if is_overridden(name, module, pl.LightningModule)), "predict_step"):
            self.swaps.wrap(module, partial(_call, lambda: self), name, method=name)
        self.swaps.wrap(trainer.fit_loop.epoch_loop, self._before_fetch, method="_on_before_fetch")
        self.swaps.wrap(trainer.precision_plugin, keep_rope_precise, method="convert_module")
        self.swaps.wrap(trainer.strategy, self._transfer, method="batch_to_device")
        build_on_host(trainer.strategy, module, self.swaps)

    @property
    def installation(self) -> Installation:
        """Made as late as possible, to include models that the module's own hooks create."""
        if self._installation is None:
            settings = Settings() if self.strategy is None else self.strategy.settings
            self._installation = install(self.module, self.mesh, settings, self.swaps)
        return self._installation

    @property
    def is_lockstep(self) -> bool:
        """Whether data ranks wait for each other inside the current loop's steps."""
        return self.strategy is not None and (self.trainer.training or bool(self.strategy.fsdp))

    @contextmanager
    def logging(self) -> Iterator[None]:
        """Where data ranks may run different numbers of steps, a step's own value must not wait for the others'."""
        with Swaps() as swaps:
            if self._in_step and self._may_be_uneven and not self.trainer.training:
                swaps.set(self.strategy, "skips_reductions", True)
            yield

    def start_loop(self) -> None:
        if self.mesh.peers is not None and not self._counts_once:
            self._counts_once = True
            count_metrics_once(self.module, self.mesh, self.device, self.swaps)
            write_predictions_once(self.trainer, self.mesh, self.swaps)
        if self.strategy is not None and (self.trainer.evaluating or self.trainer.sanity_checking):
            counts = gather_objects(sum(self.trainer._evaluation_loop.max_batches), self.mesh.data)
            self._may_be_uneven = self.mesh.data is not None and (len(set(counts)) > 1 or math.inf in counts)
        if self.is_lockstep and self.mesh.data is not None:
            fetcher = self._fetcher()
            is_empty = fetcher is not None and fetcher.done and not getattr(fetcher, "batches", None)
            require_even(agree(None, Status(is_empty), self.mesh, self.world, self.device), self.mesh)

    def shard(self, batch: Any, spec: BatchSpec) -> Any:
        """Shard a batch by hand, in a step or before it."""
        scope = active_scope()
        step = self._early or self.new_step() if scope is None else scope.step
        if not self._in_step:
            self._early = step
        if step.mesh.peers is not None and step.probe is None:
            # Floats that each rank computed for itself need not agree to the last bit.
            agree(batch, Status(), self.mesh, self.mesh.peers, self.device, step.host, floats=False)
        return shard_batch(step, batch, spec, adds_targets=self.installation.adds_targets)

    def new_step(self) -> Step:
        return Step(self.mesh, self.installation.settings, self._host, context_lengths=self._context_lengths)

    def call(self, name: str, method: Callable, *args: Any, **kwargs: Any) -> Any:
        if self._in_step or not args:
            return method(*args, **kwargs)
        self._in_step = True
        try:
            batch, early, self._early = args[0], self._early, None
            run = partial(self._step, name, lambda batch: method(batch, *args[1:], **kwargs))
            self._agree(batch if early is None else None)
            if self.strategy is not None and self.strategy.verify and self.mesh.context is not None:
                group = self.world if self.is_lockstep else self.mesh.peers
                self.check.run(name, run, batch, self.new_step, group, is_sharded=early is not None)
            step = early or self.new_step()
            if self.trainer.training:
                step.loss_scale = partial(self._loss_scale, batch, itertools.count())
            try:
                output = run(step, batch)
            finally:
                self._announce(step)
            self._refuse_local_attention(step)
            self.latest_tokens = sum(int(shard.documents.real.sum()) for shard in step.shards)
            self.latest_pairs = sum(shard.pairs for shard in step.shards)
            self._keep_company(partial(run, batch=batch))
            return output
        finally:
            self._in_step, self._host = False, HostCopies()

    def _transfer(self, move: Callable, *args: Any, **kwargs: Any) -> Any:
        return transfer_batch(self.trainer, self._host, partial(move, *args, **kwargs))

    def _announce(self, step: Step) -> None:
        """After the first real forward, since only that shows which kernels run."""
        if self.strategy is not None and not self._is_announced:
            self._is_announced = True
            kernels = {name for shard in step.shards for name in kernels_used(shard.layout)}
            rank_zero_info(self.installation.describe(self.mesh, kernels))

    def _step(self, name: str, method: Callable, step: Step, batch: Any) -> Any:
        installed = self.installation
        if not step.shards:
            batch = shard_batch(step, batch, installed.batch_spec, adds_targets=installed.adds_targets)
        is_plain = bool(step.shards) and all(shard.layout.is_plain for shard in step.shards)
        if installed.always_overrides or (installed.has_plain_modules and not is_plain):
            step.overrides = {**installed.overrides, **step.overrides}

        def body() -> Any:
            output = method(batch)
            if name != "training_step":
                output = map_tensors(output, lambda x: x.materialize() if isinstance(x, LazyLogits) else x)
            return whole_predictions(step, output) if name == "predict_step" else output

        output = run_step(step, body)
        step.ran_model |= not step.ran_unsharded and any(x.requires_grad for x in tensors(output))
        if self.strategy is not None and not torch.is_grad_enabled():
            self.strategy.release_parameters()
        return output

    def _fetcher(self) -> Any:
        loop: Any = self.trainer._active_loop
        return loop and loop._data_fetcher

    def _agree(self, batch: Any) -> None:
        if self.strategy is None or self.world is None:
            return
        group = self.world if self.is_lockstep else self.mesh.peers
        is_last = self.trainer.training and self.trainer.fit_loop.epoch_loop._num_ready_batches_reached()
        streams = fingerprint([get_state(CPU), get_state(self.device)])
        own = Status(is_last, self.strategy.signals.stops_evaluation, streams=streams)
        statuses = agree(batch, own, self.mesh, group, self.device, self._host)
        if any(status.is_stopping for status in statuses):
            self.strategy.signals.stop()
        require_even(statuses, self.mesh)
        # Code that only some ranks ran may have drawn random numbers, and peers must draw the same from here on.
        peers = group_size(self.mesh.peers)
        first = group_rank(group) // peers * peers
        if any(status.streams != streams for status in statuses[first : first + peers]):
            share_ambient_state(self.mesh.peers, self.device)

    def _keep_company(self, run: Callable[[Step], Any]) -> None:
        """Under FSDP a data rank that is out of evaluation batches repeats its last, unseen, until all are."""
        if self.trainer.training or not self.is_lockstep or self.mesh.data is None or not self._fetcher().done:
            return
        while not all(each.is_idle for each in agree(None, Status(is_idle=True), self.mesh, self.world, self.device)):
            with traceless(self.module, self.device):
                run(self.new_step())

    def _refuse_local_attention(self, step: Step) -> None:
        if self.mesh.context is None or not step.ran_model or any(shard.attention_calls for shard in step.shards):
            return
        if not step.shards:
            raise RuntimeError(
                "Nothing was sharded in this step, so every rank ran the whole sequence. Call "
                "`batch = self.shard_batch(batch)` in it, or name the per-token fields in `batch_spec`. To run whole "
                "sequences on purpose, use `with self.unsharded():`."
            )
        raise RuntimeError(
            "The model's attention never reached lightning_seqpar, so each rank attended to its own tokens only. Call "
            "`torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=...)` in its attention layers."
        )

    def _loss_scale(self, batch: Any, calls: Iterator[int], count: int, reduction: str) -> torch.Tensor | float:
        if self.window is None or not self.window.is_current:
            self.window = Window(self.trainer, self.mesh, self.read_ahead, self._count)
        return self.window.loss_scale(count, reduction, batch, next(calls))

    def _count(self, batch: Any, reduction: str) -> list[int]:
        own = self.module.count_targets(batch) if hasattr(self.module, "count_targets") else None
        spec = self.installation.batch_spec
        return plausible_counts(batch, spec, reduction, self._host) if own is None else [int(own)]

    def _before_fetch(self, original: Callable) -> None:
        self.read_ahead.note_position()
        original()


def _call(run: Callable[[], Run], *args: Any, **kwargs: Any) -> Any:
    # The function around the run keeps a deep copy of the module, such as an averaged one, from copying the Trainer.
    return run().call(*args, **kwargs)
