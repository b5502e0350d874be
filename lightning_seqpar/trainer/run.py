"""What happens around each step of a module with one of the mixins, under any strategy."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_seqpar.distributed.collectives import gather_objects
from lightning_seqpar.layout.batch import BatchSpec
from lightning_seqpar.layout.host import HostCopies
from lightning_seqpar.models.installation import Installation
from lightning_seqpar.models.plan import Split
from lightning_seqpar.rng.ambient import ambient_checksum
from lightning_seqpar.step.batches import prepare_batch
from lightning_seqpar.step.running import run_step
from lightning_seqpar.step.scope import Step, active_scope
from lightning_seqpar.step.scores import LossSettings
from lightning_seqpar.step.shard import Settings
from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.step.weighting import LossWeigher, Mean
from lightning_seqpar.step.wrappers import fsdp_modules
from lightning_seqpar.trainer import private
from lightning_seqpar.trainer.accumulation import AccumulationWindow, is_last_batch, plausible_counts
from lightning_seqpar.trainer.agreement import Status, agree, align_streams, require_even
from lightning_seqpar.trainer.building import build_on_host
from lightning_seqpar.trainer.decisions import Decisions
from lightning_seqpar.trainer.follower import Follower
from lightning_seqpar.trainer.idle_ranks import FSDPCalls
from lightning_seqpar.trainer.iterable_datasets import RowTally, has_stream
from lightning_seqpar.trainer.plans_ahead import PlansAhead, next_batch
from lightning_seqpar.trainer.precision import keep_rope_precise
from lightning_seqpar.trainer.replicas import count_metrics_once, write_predictions_once
from lightning_seqpar.trainer.results import ordinary_results, require_equal_results, whole_predictions
from lightning_seqpar.trainer.resume import Resumption
from lightning_seqpar.trainer.strategy import SequenceParallelStrategy, mesh_of
from lightning_seqpar.trainer.uploads import has_batch_hook, transfer_batch

_STEPS = ("training_step", "validation_step", "test_step")


class TrainerRun:
    """One call of ``fit``, ``validate``, ``test`` or ``predict``."""

    def __init__(self, trainer: pl.Trainer, module: Any, follower: Follower) -> None:
        self.trainer, self.module, self.swaps = trainer, module, Swaps()
        self.strategy = trainer.strategy if isinstance(trainer.strategy, SequenceParallelStrategy) else None
        self.mesh, self.device = mesh_of(trainer), trainer.strategy.root_device
        self.world = dist.group.WORLD if trainer.world_size > 1 else None
        self.follower = follower
        self.resumption: Resumption | None = None
        self.decisions: Decisions | None = None
        self._tally: dict[Any, RowTally] = {}
        self.window: AccumulationWindow | None = None
        self._installation: Installation | None = None
        self._fsdp_calls = FSDPCalls(module)
        # Holds what a transfer hook shards before the step begins.
        self._early: Step | None = None
        self._host = HostCopies()
        self._logged: dict[str, Any] = {}
        self._in_step = self._may_be_uneven = self._is_announced = self._uses_fsdp = False
        # The last step's real tokens in the whole batch, and the query-key pairs that this rank computed.
        self.latest_tokens = self.latest_pairs = 0
        # Over its calls of attention: the real tokens, and those that a shared prefix has stood for.
        self.latest_attended = self.latest_saved = 0
        self._plans = PlansAhead()

        for name in (*(name for name in _STEPS if is_overridden(name, module, pl.LightningModule)), "predict_step"):
            self.swaps.wrap(module, self.call, name, method=name)
        follower.follow(self.swaps)
        self.swaps.wrap(trainer.fit_loop.epoch_loop, self._start_epoch, method="on_run_start")
        if self.strategy is not None:
            self.decisions = Decisions(trainer, self.strategy, lambda: follower.run, self.swaps)
        self.swaps.wrap(trainer.precision_plugin, keep_rope_precise, method="convert_module")
        self.swaps.wrap(trainer.strategy, self._transfer, method="batch_to_device")
        build_on_host(trainer.strategy, module, self.swaps)
        if self.mesh.peers is not None:
            write_predictions_once(trainer, self.mesh, self.swaps)

    def end(self) -> None:
        if self._installation is not None:
            self._installation.swaps.undo()
        self.swaps.undo()

    @property
    def installation(self) -> Installation:
        """Made as late as possible, and again when one of the module's hooks has added a model."""
        if self._installation is not None and (self._in_step or self._installation.is_current):
            return self._installation
        if self._installation is not None:
            self._installation.swaps.undo()
        module, strategy = self.module, self.strategy
        has_fsdp = bool(fsdp_modules(module))
        self._installation = Installation(
            module,
            self.mesh,
            Settings() if strategy is None else strategy.settings,
            (module.context_parallel_plan() if hasattr(module, "context_parallel_plan") else None) or {},
            module.loss_settings() if hasattr(module, "loss_settings") else LossSettings(),
            updates_in_step=not module.automatic_optimization,
            has_own_fsdp=has_fsdp and (strategy is None or strategy.fsdp is not True),
        )
        return self._installation

    @property
    def batch_spec(self) -> BatchSpec:
        spec: BatchSpec = getattr(self.module, "batch_spec", "auto")
        # The sequences are then those that the model makes, not the batch's.
        has_split = any(isinstance(entry, Split) for entry in self.installation.plan.values())
        return "manual" if has_split and spec in ("auto", "shard") else spec

    @property
    def is_lockstep(self) -> bool:
        """Whether data ranks wait for each other inside the current loop's steps."""
        return self.strategy is not None and (self.trainer.training or self._uses_fsdp)

    @contextmanager
    def logging(self, name: str, value: Any, *, is_synced: bool, is_own: bool) -> Iterator[None]:
        """``is_own`` says that the step knows the value to be this rank's alone."""
        if self._in_step and not is_own:
            self._logged[name] = value
            if is_synced and self.mesh.rendezvous is not None:
                self.mesh.rendezvous.move_on()
        with Swaps() as swaps:
            # Where data ranks may run different numbers of steps, a step's own value must not wait for the others'.
            if self._in_step and self._may_be_uneven and not self.trainer.training:
                swaps.set(self.strategy, "skips_reductions", True)
            yield

    def start_loop(self) -> None:
        trainer = self.trainer
        self._uses_fsdp = self.strategy is not None and self.strategy.uses_fsdp
        if self.mesh.peers is not None:
            count_metrics_once(self.module, self.mesh, self.swaps)
        if self.strategy is not None and (trainer.evaluating or trainer.sanity_checking):
            counts = gather_objects(sum(self._loop.max_batches), self.mesh.data)
            is_unknown = math.inf in counts or has_stream(private.loaders_of(self._loop))
            self._may_be_uneven = self.mesh.data is not None and (len(set(counts)) > 1 or is_unknown)
        if self.is_lockstep and self.mesh.data is not None:
            fetcher = private.fetcher_of(self._loop)
            is_empty = fetcher is not None and fetcher.done and not getattr(fetcher, "batches", None)
            require_even(agree(None, Status(is_empty), self.mesh, self.world, self.device), self.mesh)

    def end_pass(self) -> None:
        """Call when a loop has gone through its loaders."""
        if (tally := self._tally_of_loop()) is not None:
            del self._tally[self._loop]
            tally.require_different()

    def _tally_of_loop(self) -> RowTally | None:
        is_split = self.strategy is not None and self.strategy.splits_loaders and self.mesh.data is not None
        if not is_split or not has_stream(private.loaders_of(self._loop)):
            return None
        return self._tally.setdefault(self._loop, RowTally(self.mesh.data))

    def shard(self, batch: Any, spec: BatchSpec) -> Any:
        """Shard a batch by hand, in a step or before it."""
        scope = active_scope()
        step = self._early or self.installation.new_step(self._host) if scope is None else scope.step
        if not self._in_step:
            self._early = step
        if step.mesh.peers is not None:
            # Floats that each rank computed for itself need not agree to the last bit.
            agree(batch, Status(), self.mesh, self.mesh.peers, self.device, step.host, floats=False)
        return prepare_batch(step, batch, spec, adds_targets=self.installation.adds_targets)

    def call(self, name: str, method: Callable, *args: Any, **kwargs: Any) -> Any:
        if self._in_step or not args:
            return method(*args, **kwargs)
        installation, rendezvous = self.installation, self.mesh.rendezvous
        batch, early, self._early, self._in_step = args[0], self._early, None, True
        try:
            self._agree(batch if early is None else None)
            if (tally := self._tally_of_loop()) is not None:
                tally.add(batch, self._host)
                if tally.batches == 1 and self.trainer.training:
                    tally.require_different()
            step = early or installation.new_step(self._host)
            step.planned = self._plans.take() if self.trainer.training else {}
            step.is_training, step.is_grad_enabled = self.trainer.training, torch.is_grad_enabled()
            if self.strategy is not None and self.strategy.gradient_sync is not None and step.is_training:
                step.reducing = self.strategy.gradient_sync.backward
            if step.is_training and (self.trainer.accumulate_grad_batches > 1 or self.mesh.data is not None):
                step.weigher = LossWeigher(partial(self._weigh, batch, itertools.count()))
            if early is None:
                batch = prepare_batch(step, batch, self.batch_spec, adds_targets=installation.adds_targets)
            installation.override_torch(step, shards_later=self.batch_spec == "manual")
            if rendezvous is not None:
                rendezvous.is_between_steps = False
            with self._fsdp_calls.recording() if self._may_idle else nullcontext():
                output = run_step(step, lambda: self._finish(step, name, method(batch, *args[1:], **kwargs)))
        finally:
            self._in_step, self._host, self._logged = False, HostCopies(), {}
            if rendezvous is not None:
                rendezvous.is_between_steps = True
                rendezvous.move_on()
        self._report(step)
        if self.strategy is not None and not torch.is_grad_enabled():
            self.strategy.release_parameters()
        self._keep_company()
        return output

    def _finish(self, step: Step, name: str, output: Any) -> Any:
        if step.weigher is not None:
            step.weigher.settle(output.get("loss") if isinstance(output, Mapping) else output)
        if name == "predict_step":
            output = whole_predictions(step, output)
        is_read = name == "predict_step" or has_batch_hook(self.trainer, "end")
        if step.settings.verify:
            require_equal_results(step, name, output, self._logged, is_read=is_read)
        return ordinary_results(output, is_read=is_read)

    def _report(self, step: Step) -> None:
        installation, shards = self.installation, step.local_shards
        if self.strategy is not None and not self._is_announced:
            self._is_announced = True
            rank_zero_info(installation.describe(step))
        installation.warn_of_memory(step)
        self.latest_tokens = sum(int(each.real.sum()) for each in {shard.documents for shard in shards or step.shards})
        self.latest_pairs = sum(shard.pairs for shard in shards)
        self.latest_attended = sum(x.attention_calls * int(x.documents.real.sum()) for x in shards)
        self.latest_saved = sum(x.attention_calls * len(x.prefixes.copies) for x in shards if x.prefixes)
        self._plans.note(shards)

    def plan_ahead(self) -> None:
        """Call after a training batch, before the host waits for the device."""
        strategy, mesh = self.strategy, self.mesh
        if strategy is None or strategy.broadcast_batches or mesh.context_size <= strategy.settings.node_size:
            return
        if self.batch_spec == "auto" and (batch := next_batch(self.trainer, self.follower.read_ahead)) is not None:
            self._plans.prepare(batch, mesh.context_size, mesh.context_rank)

    def _transfer(self, move: Callable, *args: Any, **kwargs: Any) -> Any:
        return transfer_batch(self.trainer, self._host, partial(move, *args, **kwargs))

    @property
    def _loop(self) -> Any:
        trainer = self.trainer
        if trainer.training or trainer.predicting or trainer.testing:
            return (
                trainer.fit_loop
                if trainer.training
                else trainer.predict_loop
                if trainer.predicting
                else trainer.test_loop
            )
        return trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else trainer.validate_loop

    def _agree(self, batch: Any) -> None:
        if self.strategy is None:
            return
        trainer = self.trainer
        # A signal must cut a validation short at one batch for all ranks that may log together.
        is_even = trainer.state.fn == "fit" and not self._may_be_uneven
        group = self.world if self.is_lockstep or is_even else self.mesh.peers
        own = Status(trainer.training and is_last_batch(trainer), bool(self.strategy.signals.request))
        statuses = [own]
        if self.world is not None:
            own = own._replace(streams=ambient_checksum(self.device))
            statuses = agree(batch, own, self.mesh, group, self.device, self._host)
        self._heed_signals(statuses)
        require_even(statuses, self.mesh)
        align_streams([status.streams for status in statuses], self.mesh, group, self.device)

    def _heed_signals(self, statuses: list[Status]) -> None:
        if self.decisions is not None and not self.trainer.training and any(each.is_stopping for each in statuses):
            if self.trainer.state.fn != "fit":
                self.decisions.signals.stop()
            self.decisions.cuts_validation = True

    @property
    def _may_idle(self) -> bool:
        return not self.trainer.training and self.is_lockstep and self.mesh.data is not None

    def _keep_company(self) -> None:
        if self.strategy is None or not self._may_idle or not private.fetcher_of(self._loop).done:
            return
        while self.decisions is not None and not self.decisions.cuts_validation:
            statuses = agree(None, Status(is_idle=True), self.mesh, self.world, self.device)
            if all(each.is_idle for each in statuses):
                return
            self._heed_signals(statuses)
            self._fsdp_calls.repeat()
            self.strategy.release_parameters()

    def _weigh(self, batch: Any, calls: Iterator[int], mean: Mean) -> torch.Tensor | float:
        if self.window is None or not self.window.is_current:
            self.window = AccumulationWindow(self.trainer, self.mesh, self.follower.read_ahead, self._count)
        return self.window.weight(mean, batch, next(calls))

    def _count(self, batch: Any, mean: Mean) -> list[int]:
        own = self.module.count_targets(batch) if hasattr(self.module, "count_targets") else None
        return plausible_counts(batch, self.batch_spec, mean, self._host) if own is None else [int(own)]

    def _start_epoch(self, start: Callable, fetcher: Any) -> None:
        resumption, self.resumption, self.window = self.resumption, None, None
        start(fetcher) if resumption is None else resumption.start_epoch(start, fetcher)
