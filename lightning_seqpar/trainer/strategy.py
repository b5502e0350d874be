"""The Lightning strategy."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Literal, override

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.accelerators import MPSAccelerator
from lightning.pytorch.strategies import StrategyRegistry
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_seqpar.distributed.collectives import broadcast_object, gather_objects
from lightning_seqpar.distributed.mesh import Mesh, build_mesh
from lightning_seqpar.model_parallel.gradient_sync import GradientSync
from lightning_seqpar.model_parallel.sharding import move_to_device, shard_parameters
from lightning_seqpar.rng.ambient import restoring_ambient, share_ambient_state
from lightning_seqpar.step.shard import Settings
from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.step.wrappers import fsdp_modules
from lightning_seqpar.trainer import loaders, private
from lightning_seqpar.trainer.averaging import Averagers
from lightning_seqpar.trainer.batch_norm import sync_batch_norms
from lightning_seqpar.trainer.data_ranks import DataRanks
from lightning_seqpar.trainer.launching import GatheringLauncher, JobGuard, ScriptLauncher
from lightning_seqpar.trainer.memory import advise_on_memory, host_memory, room_for_activations
from lightning_seqpar.trainer.optimizers import prepare_optimizer
from lightning_seqpar.trainer.options import check_options, check_ulysses_size
from lightning_seqpar.trainer.precision import adapt_to_shards, autocast_dtype, readable_matmul_precision
from lightning_seqpar.trainer.saving import SavingStrategy
from lightning_seqpar.trainer.signals import StopSignals
from lightning_seqpar.trainer.stock_features import (
    adapt_callbacks,
    explain_grad_norm,
    guard_save_pretrained,
    refuse_pruning,
)


class SequenceParallelStrategy(DataRanks, SavingStrategy):
    """Splits each sequence over several devices, and optionally the model too.

    Args:
        attention: "ring", "ulysses", "hybrid", or "auto" to choose from head counts and topology.
        context_parallel_size: The devices that share a sequence; "auto" takes all. The rest is data parallel.
        tensor_parallel_size: The devices that share each layer.
        ulysses_size: Under "hybrid", the ranks in each Ulysses group; the ring runs between the groups.
        layout: "contiguous", "zigzag", "varlen", "balanced" or "auto".
        tensor_sequence_parallel: Split norms and residuals along the sequence over the tensor group too.
        fsdp: Shard parameters over data x context ranks; a module may also call `fully_shard` itself.
        fsdp_shard_size: Shard within groups of this many ranks, and replicate between them.
        activation_checkpointing: Recompute blocks in backward, in tiles. "fast" keeps attention's result, "lean" not.
        activation_offload: What that keeps waits in host memory.
        optimizer_offload: FSDP's shards, their gradients and the optimizer stay on the host.
        tile_size: The tokens in a tile.
        share_prefixes: Compute tokens that documents start with in common only once.
        remove_padding: For a step that asks for shards, join a padded batch into one packed row first.
        verify: Check that each block treats every token by itself outside attention, and raise if one does not.
        kernel: The attention kernel's name, or "auto".
        broadcast_batches: Let one rank of each group read the data and send it to the others.
        sharded_checkpoints: Save a folder in which every rank writes its own shards.
    """

    # Set while a value is logged in an evaluation step that other data ranks may not have.
    skips_reductions = False

    def __init__(
        self,
        *,
        attention: str = "auto",
        context_parallel_size: int | Literal["auto"] = "auto",
        tensor_parallel_size: int = 1,
        ulysses_size: int | Literal["auto"] = "auto",
        layout: str = "auto",
        tensor_sequence_parallel: bool = False,
        fsdp: bool | Literal["manual"] = False,
        fsdp_shard_size: int | None = None,
        activation_checkpointing: Literal[False, "fast", "lean"] = False,
        activation_offload: bool = False,
        optimizer_offload: bool = False,
        tile_size: int | Literal["auto"] = "auto",
        share_prefixes: bool = True,
        remove_padding: bool = False,
        verify: bool = True,
        kernel: str = "auto",
        broadcast_batches: bool = False,
        sharded_checkpoints: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.settings = Settings(
            attention,
            ulysses_size,
            layout,
            kernel,
            remove_padding,
            pools_rows=True,
            share_prefixes=share_prefixes,
            verify=verify,
            activation_checkpointing=activation_checkpointing,
            tile_size=tile_size,
            activation_offload=activation_offload,
        )
        self.context_parallel_size, self.tensor_parallel_size = context_parallel_size, tensor_parallel_size
        self.tensor_sequence_parallel = tensor_sequence_parallel
        self.fsdp, self.fsdp_shard_size = fsdp, fsdp_shard_size
        self.verify, self.broadcast_batches, self.sharded_checkpoints = verify, broadcast_batches, sharded_checkpoints
        self.optimizer_offload = optimizer_offload
        check_options(self)
        if self.averages_models:
            raise ValueError("`model_averaging_period` lets replicas drift apart between averages. Remove it.")
        self._forget_run()
        self.mesh = Mesh()

    def _forget_run(self) -> None:
        self._swaps, self._has_failed = Swaps(), False
        self.gradient_sync: GradientSync | None = None
        self.signals: Any = None
        self._averagers = Averagers(self._swaps)
        self._hooks: list[RemovableHandle] = []

    @property
    @override
    def shards_parameters(self) -> bool:
        return self.uses_fsdp or self.tensor_parallel_size > 1

    @property
    def uses_fsdp(self) -> bool:
        return bool(self.fsdp) or self.has_own_fsdp

    @property
    def has_own_fsdp(self) -> bool:
        """Whether the module has called ``fully_shard`` itself."""
        module = self.lightning_module
        return self.fsdp is not True and module is not None and bool(fsdp_modules(module))

    @override
    def make_launcher(self) -> Any:
        # Bad settings fail here, before any process starts.
        if isinstance(self.accelerator, MPSAccelerator):
            raise ValueError("MPS devices cannot communicate with each other. Use `accelerator='cpu'` on a Mac.")
        check_ulysses_size(self.settings, self._shape[1])
        assert self.cluster_environment is not None
        if self.start_method == "popen":
            return ScriptLauncher(self.cluster_environment, self.num_processes, self.num_nodes)
        return GatheringLauncher(self, start_method=self.start_method)  # type: ignore[arg-type]

    @override
    def connect(self, model: pl.LightningModule) -> None:
        if not hasattr(model, "context_parallel_plan"):
            name = type(model).__name__
            raise TypeError(
                f"{name} would not be sharded. Add the mixin: "
                f"`class {name}(lightning_seqpar.SequenceParallelMixin, L.LightningModule)`."
            )
        super().connect(model)

    @override
    def setup_environment(self) -> None:
        if (previous := vars(self).get("_guard")) is not None:
            previous.release()
        self._guard = JobGuard(self.launcher)
        self.stop_together()
        # Lightning reseeds here, but not on one device, and the streams should run as they do there.
        with restoring_ambient(self.root_device), readable_matmul_precision():
            super().setup_environment()
        module: Any = self.lightning_module
        self.mesh = build_mesh(self.root_device, self._shape, self.fsdp_shard_size, self.timeout)
        self.settings = replace(self.settings, node_size=max(1, self.num_processes // self.tensor_parallel_size))
        setattr(module, private.DEVICE_MESH, self.mesh.device_mesh)
        # Dataset splits and initial weights must agree, whether or not the user has set a seed.
        share_ambient_state(dist.group.WORLD, self.root_device)
        self.sampler_seed: int = broadcast_object(torch.initial_seed(), dist.group.WORLD)

        trainer = module.trainer
        self.splits_loaders = private.injects_samplers(trainer)
        if trainer.state.fn != TrainerFn.PREDICTING or self.data_size == 1:
            private.stop_injecting_samplers(trainer, self._swaps)
        self.signals = StopSignals(trainer, self._swaps)
        self._averagers.hold_back(trainer)
        self.expect_failures(trainer, self._swaps)
        adapt_callbacks(trainer, self.mesh, self._swaps)

    @override
    def process_dataloader(self, dataloader: Any) -> Any:
        assert self.lightning_module is not None
        trainer: Any = self.lightning_module.trainer
        # Lightning starts the loader next, which may shuffle.
        share_ambient_state(self.mesh.peers, self.root_device)
        if isinstance(dataloader, loaders.BroadcastLoader):
            return dataloader
        if self.splits_loaders and trainer.state.fn != TrainerFn.PREDICTING:
            epoch = trainer.fit_loop.epoch_progress.current.processed
            is_training = not (trainer.evaluating or trainer.sanity_checking)
            split = partial(loaders.split_by_data_rank, seed=self.sampler_seed, epoch=epoch, pad=is_training)
            dataloader = split(dataloader, self.mesh)
        loaders.prepare_workers(dataloader, self.mesh, outlive_sigterm=True)
        if self.broadcast_batches and self.mesh.peers is not None:
            return loaders.BroadcastLoader(dataloader, self.mesh, self.root_device)
        return dataloader

    def apply_tensor_parallelism(self) -> None:
        """Split the layers now. Under `fsdp="manual"`, call this in `configure_model` before `fully_shard`."""
        module: Any = self.lightning_module
        wanted = self.mesh.tensor_mesh, self.tensor_sequence_parallel, self.fsdp, self.optimizer_offload
        gathered = autocast_dtype(self.precision_plugin) if self.fsdp is True else None
        if "_seqpar_sharding" not in vars(module):
            self.precision_plugin.convert_module(module)
            if self.has_own_fsdp:
                private.materialize_meta_tensors(module, self.root_device)
            shard_parameters(
                module,
                self.mesh,
                self.root_device,
                module.tensor_parallel_plan(),
                splits_sequence=self.tensor_sequence_parallel,
                fsdp=self.fsdp is True,
                gathered=gathered,
                offloads=self.optimizer_offload,
            )
            module._seqpar_sharding = wanted, gathered
            guard_save_pretrained(module)
        elif module._seqpar_sharding not in ((wanted, gathered), (wanted, None)):
            raise RuntimeError(
                "This module's parameters are already sharded for another mesh, mixed precision or offload. Save a "
                "checkpoint and load it into a new module."
            )

    @override
    def setup(self, trainer: pl.Trainer) -> None:
        module = self.lightning_module
        assert module is not None and self.accelerator is not None
        self.accelerator.setup(trainer)
        is_sharded = self.shards_parameters or "_seqpar_sharding" in vars(module)
        if is_sharded:
            refuse_pruning(trainer)
            self.apply_tensor_parallelism()
        move_to_device(self.precision_plugin.convert_module(module), self.root_device)
        if self.fsdp == "manual" and not self.has_own_fsdp:
            raise ValueError("`fsdp='manual'` needs `configure_model` to call `fully_shard`, but nothing is sharded.")
        self.gradient_sync = sync = GradientSync(module, self.mesh, self.ddp_options, self.communication_hook)
        if not is_sharded:
            sync.share_weights()
        self._averagers.set_up(module)
        if self.syncs_batch_norm:
            sync_batch_norms(module, self.mesh.data, self._swaps)
            self.leave_batch_norm(self._swaps)
        if trainer.state.fn == TrainerFn.FITTING:
            room = room_for_activations(module.parameters(), host_memory() / self.num_processes)
            self.settings = replace(self.settings, host_room=room)
            self.setup_optimizers(trainer)
            self._hooks = [hook for each in self.optimizers for hook in prepare_optimizer(each, [sync])]
        self.setup_precision_plugin()
        # Inside `on_before_backward` and `on_after_backward`, so that the second sees finished gradients.
        self._swaps.wrap(self.precision_plugin, sync.run, method="backward")
        if is_sharded:
            adapt_to_shards(self.precision_plugin, self._swaps)
            # FSDP keeps buffers from one forward to the next, and training cannot use those of inference mode.
            for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
                self._swaps.set(loop, "inference_mode", False)

    @override
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        if self.skips_reductions:
            return tensor
        # Lightning rounds the mean of integers down, and weights logged values by the mean of the ranks' sample counts.
        is_mean = reduce_op in ("mean", "avg") and isinstance(tensor, Tensor) and not tensor.is_floating_point()
        return super().reduce(tensor.float() if is_mean else tensor, group, reduce_op)

    @override
    def block_backward_sync(self) -> Any:
        return nullcontext() if self.gradient_sync is None else self.gradient_sync.blocked()

    def release_parameters(self) -> None:
        """Return parameters that FSDP has kept whole after a forward to their shards."""
        if self.gradient_sync is not None:
            self.gradient_sync.release_parameters()

    @override
    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        # Lightning restores weights before `setup`, and each rank should read only its own part.
        if self.shards_parameters:
            self.apply_tensor_parallelism()
        super().load_model_state_dict(checkpoint, strict)
        # Callbacks are restored next.
        assert self.lightning_module is not None
        self._averagers.set_up(self.lightning_module)

    @override
    def on_exception(self, exception: BaseException) -> None:
        advise_on_memory(exception, self)
        super().on_exception(exception)
        if self.shards_parameters:
            explain_grad_norm(exception)
        # In `fit`, all ranks stop on a signal together.
        is_fit = self.signals is not None and self.signals.trainer.state.fn == TrainerFn.FITTING
        self._has_failed = not (isinstance(exception, SIGTERMException) and is_fit)

    @override
    def teardown(self) -> None:
        if (guard := vars(self).get("_guard")) is not None and self.world_size > 1:
            if self._has_failed:
                guard.fail()
            else:
                # Rank 0's process must not end while another data rank still has batches to go.
                self.barrier()
                guard.release()
        if self.mesh.rendezvous is not None:
            self.mesh.rendezvous.is_closed = True
        if self.gradient_sync is not None and "_seqpar_sharding" in vars(self.lightning_module):
            # Shards stay on their devices, where their meshes expect them.
            self.gradient_sync.release_parameters()
            self._swaps.set(self.lightning_module, "cpu", lambda: None)
            self.hide_optimizers(self._swaps)
        elif self.lightning_module is not None and any(x.is_meta for x in self.lightning_module.parameters()):
            # The run failed before this rank got its weights. Moving them would raise, and hide that error.
            self._swaps.set(self.lightning_module, "cpu", lambda: None)
        for hook in self._hooks:
            hook.remove()
        super().teardown()
        self._swaps.undo()
        self._forget_run()

    @override
    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in super().__getstate__().items() if key not in ("_guard", "_verdict")}
        return state | {"mesh": Mesh()}


def mesh_of(trainer: pl.Trainer) -> Mesh:
    """Under any other strategy, every rank is a data rank with a context group of one."""
    if isinstance(trainer.strategy, SequenceParallelStrategy):
        return trainer.strategy.mesh
    world = dist.group.WORLD if trainer.world_size > 1 and dist.is_initialized() else None
    return Mesh(data=world, data_context=world)


def from_each_data_rank(trainer: pl.Trainer, own: Any) -> list[Any]:
    """The value of each group's first rank. A rank that saves alone has None for the other groups."""
    mesh = mesh_of(trainer)
    if isinstance(trainer.strategy, SequenceParallelStrategy) and trainer.strategy.is_alone:
        return [own if rank == mesh.data_rank else None for rank in range(mesh.data_size)]
    return gather_objects(broadcast_object(own, mesh.peers), mesh.data)


for _attention in ("auto", "ring", "ulysses", "hybrid"):
    for _suffix, _start in (("", "popen"), ("_spawn", "spawn"), ("_notebook", "fork")):
        StrategyRegistry.register(
            ("seqpar" if _attention == "auto" else f"seqpar_{_attention}") + _suffix,
            SequenceParallelStrategy,
            description=f"Sequence parallelism with {_attention} attention, started by {_start}",
            override=True,
            attention=_attention,
            start_method=_start,
        )
