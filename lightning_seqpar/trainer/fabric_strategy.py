"""Fabric's strategy. Each call of a model that has been set up is a step."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Literal, override

import torch
import torch.distributed as dist
from lightning.fabric.utilities import rank_zero_info
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_seqpar.distributed.gradients import gradient_norm
from lightning_seqpar.distributed.mesh import Mesh, build_mesh
from lightning_seqpar.layout.host import HostCopies
from lightning_seqpar.layout.tree import map_tensors
from lightning_seqpar.model_parallel.gradient_sync import GradientSync
from lightning_seqpar.model_parallel.sharding import shard_parameters
from lightning_seqpar.models.installation import Installation
from lightning_seqpar.models.plan import PlanEntry
from lightning_seqpar.rng.ambient import ambient_checksum, seed_ambient, share_ambient_state
from lightning_seqpar.rng.seeds import CPU, derive_seed, get_state
from lightning_seqpar.step.running import run_step
from lightning_seqpar.step.scope import active_scope, forget_scope, in_backward
from lightning_seqpar.step.scores import LossSettings
from lightning_seqpar.step.shard import Settings
from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.step.tensor import ShardedTensor
from lightning_seqpar.step.wrappers import fsdp_modules
from lightning_seqpar.trainer import checkpoints, precision, private
from lightning_seqpar.trainer.agreement import Status, agree, align_streams
from lightning_seqpar.trainer.data_ranks import DataRanks
from lightning_seqpar.trainer.loaders import prepare_workers
from lightning_seqpar.trainer.memory import advise_on_memory, host_memory, room_for_activations
from lightning_seqpar.trainer.optimizers import has_shards, prepare_optimizer
from lightning_seqpar.trainer.options import check_options, check_ulysses_size


class FabricStrategy(DataRanks, private.FabricDDPBase):
    """Splits each sequence over several devices, and optionally the model too.

    The arguments are those of the Trainer's strategy, and these two in place of the LightningModule's methods:

    Args:
        context_parallel_plan: Module patterns to entries such as ``Attention``. Names start with ``model.``.
        tensor_parallel_plan: Module patterns to styles such as ``"colwise"``, named likewise.
    """

    def __init__(
        self,
        *,
        attention: str = "auto",
        context_parallel_size: int | Literal["auto"] = "auto",
        tensor_parallel_size: int = 1,
        ulysses_size: int | Literal["auto"] = "auto",
        layout: str = "auto",
        tensor_sequence_parallel: bool = False,
        fsdp: bool = False,
        fsdp_shard_size: int | None = None,
        activation_checkpointing: Literal[False, "fast", "lean"] = False,
        activation_offload: bool = False,
        optimizer_offload: bool = False,
        tile_size: int | Literal["auto"] = "auto",
        share_prefixes: bool = True,
        remove_padding: bool = False,
        verify: bool = True,
        kernel: str = "auto",
        context_parallel_plan: Mapping[str, PlanEntry] | None = None,
        tensor_parallel_plan: Mapping[str, Any] | None = None,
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
        self.tensor_sequence_parallel, self.fsdp, self.fsdp_shard_size = tensor_sequence_parallel, fsdp, fsdp_shard_size
        self.context_parallel_plan, self.tensor_parallel_plan = context_parallel_plan or {}, tensor_parallel_plan
        self.optimizer_offload = optimizer_offload
        check_options(self)
        self.mesh = Mesh()
        self._syncs: dict[nn.Module, GradientSync] = {}
        self._has_parted = self._is_announced = False
        self.use_sync_control(_SyncControl(self._syncs))

    @override
    def setup_environment(self) -> None:
        check_ulysses_size(self.settings, self._shape[1])
        with precision.readable_matmul_precision():
            super().setup_environment()
        self.mesh = build_mesh(self.root_device, self._shape, self.fsdp_shard_size, self.timeout)
        self.settings = replace(self.settings, node_size=max(1, self.num_processes // self.tensor_parallel_size))
        share_ambient_state(dist.group.WORLD, self.root_device)

    @override
    def process_dataloader(self, dataloader: Any) -> Any:
        prepare_workers(dataloader, self.mesh, outlive_sigterm=False)
        return dataloader

    @property
    def _shards_parameters(self) -> bool:
        return self.fsdp or self.tensor_parallel_size > 1

    @override
    def module_to_device(self, module: nn.Module) -> None:
        # Sharding moves one block at a time.
        if not self._shards_parameters:
            super().module_to_device(module)

    @override
    def setup_module_and_optimizers(self, module: nn.Module, optimizers: list[Optimizer], scheduler: Any = None) -> Any:
        names = {parameter: name for name, parameter in module.named_parameters()}
        wrapped = self.setup_module(module)
        # Sharding has replaced the parameters.
        sharded = dict(module.named_parameters())
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            group["params"] = [sharded[names[each]] if each in names else each for each in group["params"]]
        return wrapped, [self.setup_optimizer(optimizer) for optimizer in optimizers], scheduler

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        prepare_optimizer(optimizer, list(self._syncs.values()))
        return optimizer

    @override
    def setup_module(self, module: nn.Module) -> Any:
        holder, has_own_fsdp = (
            nn.ModuleDict({"model": module}),
            bool(fsdp_modules(module)),
        )
        if self._shards_parameters or has_own_fsdp:
            gathered = precision.autocast_dtype(self.precision) if self.fsdp else None
            options: dict[str, Any] = {
                "splits_sequence": self.tensor_sequence_parallel,
                "fsdp": self.fsdp,
                "gathered": gathered,
                "offloads": self.optimizer_offload,
            }
            shard_parameters(holder, self.mesh, self.root_device, self.tensor_parallel_plan, **options)
            precision.unscale_shards(self.precision, Swaps())
        room = room_for_activations(module.parameters(), host_memory() / self.num_processes)
        self.settings = replace(self.settings, host_room=room)
        # The loss is computed after the call has returned, when FSDP may have freed the head's weight.
        installation = Installation(
            holder, self.mesh, self.settings, self.context_parallel_plan, LossSettings(), has_own_fsdp=has_own_fsdp
        )
        installation.swaps.wrap(module, self._call, installation)
        self._syncs[module] = GradientSync(module, self.mesh, self.ddp_options)
        if not self._shards_parameters and not has_own_fsdp:
            self._syncs[module].share_weights()
        return module

    @torch.compiler.disable
    def _call(self, installation: Installation, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        if active_scope() is not None or in_backward():
            return forward(*args, **kwargs)
        step = installation.new_step(HostCopies())
        self._agree(map_tensors((args, kwargs), lambda x: None if isinstance(x, ShardedTensor) else x), step.host)
        installation.override_torch(step)
        with self._advising():
            output = run_step(step, partial(forward, *args, **kwargs))
        installation.warn_of_memory(step)
        if not self._is_announced:
            self._is_announced = True
            rank_zero_info(installation.describe(step))
        return output

    @contextmanager
    def _advising(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            advise_on_memory(error, self)
            raise

    def _agree(self, inputs: Any, host: HostCopies) -> None:
        """Peers must have one batch and one random stream, and data ranks different streams."""
        mesh, device = self.mesh, self.root_device
        if not self._has_parted and mesh.data_rank:
            seed_ambient(derive_seed(get_state(CPU).numpy().tobytes(), "ambient", mesh.data_rank), device)
        self._has_parted = True
        if mesh.rendezvous is not None:
            mesh.rendezvous.meet("a call of the model")
        if mesh.peers is not None:
            own = Status(streams=ambient_checksum(device))
            # Floats that each rank computed for itself need not agree to the last bit.
            statuses = agree(inputs, own, mesh, mesh.peers, device, host, floats=False)
            align_streams([status.streams for status in statuses], mesh, mesh.peers, device)

    def _move_on(self) -> None:
        if self.mesh.rendezvous is not None:
            self.mesh.rendezvous.move_on()

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._move_on()
        super().barrier(*args, **kwargs)

    @override
    def all_reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        self._move_on()
        # Every rank of a group has the same value, which a sum must count once.
        is_sum = (
            reduce_op in ("sum", dist.ReduceOp.SUM)
            and group in (None, dist.group.WORLD)
            and self.mesh.peers is not None
        )
        if is_sum and self.mesh.data is None:
            return tensor
        return super().all_reduce(tensor, self.mesh.data if is_sum else group, reduce_op)

    @override
    def backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        self._move_on()
        with self._advising(), ExitStack() as stack:
            stack.callback(forget_scope)
            for sync in self._syncs.values():
                stack.enter_context(sync.backward())
            super().backward(tensor, module, *args, **kwargs)

    @override
    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        if not has_shards(optimizer):
            return super().clip_gradients_norm(module, optimizer, max_norm, norm_type, error_if_nonfinite)
        if norm_type != 2:
            raise NotImplementedError(
                f"Sharded parameters are clipped by their 2-norm, not with `norm_type={norm_type}`."
            )
        self.precision.unscale_gradients(optimizer)
        norm = gradient_norm(self.precision.main_params(optimizer))
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(f"The gradients have the norm {float(norm)}, so they cannot be clipped.")
        precision.clip_to_norm(optimizer, max_norm, norm)
        return norm

    @override
    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        self.precision.unscale_gradients(optimizer)
        precision.clip_by_value(optimizer, clip_val)

    def _release_parameters(self) -> None:
        for sync in self._syncs.values():
            sync.release_parameters()

    @override
    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        self._release_parameters()
        return checkpoints.gather_tensors(super().get_module_state_dict(module))

    @override
    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return checkpoints.gather_tensors(super().get_optimizer_state(optimizer))

    @override
    def load_module_state_dict(self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True) -> None:
        self._release_parameters()
        placed = checkpoints.model_state_like(state_dict, super().get_module_state_dict(module))
        super().load_module_state_dict(module, placed, strict)

    @override
    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        with Swaps() as swaps:
            for optimizer in state.values() if isinstance(state, Mapping) else [state]:
                if isinstance(optimizer, Optimizer):
                    swaps.wrap(optimizer, _load_sharded, optimizer, method="load_state_dict")
            return super().load_checkpoint(path, state, strict, weights_only)


def _load_sharded(optimizer: Optimizer, load: Callable, saved: dict[str, Any]) -> None:
    load(checkpoints.optimizer_state_for(optimizer, saved))


class _SyncControl(private.BackwardSyncControl):
    def __init__(self, syncs: dict[nn.Module, GradientSync]) -> None:
        self.syncs = syncs

    @override
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager:
        return self.syncs[module].blocked() if enabled and module in self.syncs else nullcontext()
