"""Keeping a module's replicas equal: the reductions around each backward, for whatever is trainable then."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_seqpar.distributed.buckets import OverlappedMean
from lightning_seqpar.distributed.gradients import broadcast_tensors, local, parameters_of, reduce_gradients
from lightning_seqpar.distributed.mesh import Mesh
from lightning_seqpar.model_parallel.fsdp_gradients import reducing_alike, sharded_parameters
from lightning_seqpar.model_parallel.sharding import first_ranks_tensors
from lightning_seqpar.model_parallel.tensor_plan import summed_slots
from lightning_seqpar.step.wrappers import fsdp_modules


class GradientSync:
    """Takes DDP's place on every mesh. DDP settles at its start which parameters it averages.

    Args:
        module: Already sharded, if it will be.
        mesh: This rank's groups.
        options: DDP's, of which ``bucket_cap_mb`` and ``broadcast_buffers`` have a meaning here.
        hook: A DDP communication hook, with its state bound.
    """

    def __init__(self, module: nn.Module, mesh: Mesh, options: Mapping[str, Any], hook: Callable | None = None) -> None:
        self.module, self.mesh, self.fsdp_modules = module, mesh, fsdp_modules(module)
        self._shares_buffers = False not in (options.get("broadcast_buffers"), options.get("forward_sync_buffers"))
        size = int((options.get("bucket_cap_mb") or 25) * 2**20)
        self._mean = None if mesh.gradients is None else OverlappedMean(mesh.gradients, size, hook)
        self._is_blocked = self._is_running = False
        # Those that have been trainable in a backward since the last reduction.
        self._due: set[Tensor] = set()
        # The optimizers that have stepped since then. None before the first reduction.
        self._stepped: set[Optimizer] | None = None
        self._summed: set[Tensor] = set()
        self.release_parameters()

    def release_parameters(self) -> None:
        """Return parameters that FSDP has kept whole after a forward to their shards."""
        for module in self.fsdp_modules:
            module.reshard()

    def _tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        """The parameters as the optimizers hold them, and the saved buffers. This runs for every backward.

        Other buffers are derived ones, such as rotary tables that follow each data rank's own batch.
        """
        owners: list[Any] = [self.module]
        for owner in owners:
            owners += [child for child in owner._modules.values() if child is not None]
        sharded = {id(whole): part for whole, part in sharded_parameters(self.fsdp_modules).items()}
        parameters = {id(x): sharded.get(id(x), x) for owner in owners for x in owner._parameters.values()}
        buffers = {
            id(x): x
            for owner in owners
            for name, x in owner._buffers.items()
            if name not in owner._non_persistent_buffers_set and not isinstance(x, DTensor)
        }
        ignored = {id(None)}
        if names := getattr(self.module, "_ddp_params_and_buffers_to_ignore", ()):
            named = [*self.module.named_parameters(), *self.module.named_buffers()]
            ignored |= {id(x) for name, x in named if name in names}
        kept = ([x for key, x in each.items() if key not in ignored] for each in (parameters, buffers))
        return next(kept), next(kept)

    def parameters(self) -> dict[str, Tensor]:
        """Those that are kept equal, by name. Call it between steps."""
        self.release_parameters()
        kept = set(self._tensors()[0])
        return {name: x for name, x in self.module.named_parameters() if x in kept}

    def share_weights(self) -> None:
        """Give a module that is not sharded the first rank's."""
        if self.mesh.data_context is not None:
            first_ranks_tensors(self.parameters().items())
            broadcast_tensors([x for each in self._tensors() for x in each], self.mesh.data_context)

    @contextmanager
    def blocked(self) -> Iterator[None]:
        """Inside, gradients only add up."""
        was_blocked, self._is_blocked = self._is_blocked, True
        try:
            yield
        finally:
            self._is_blocked = was_blocked

    def run(self, backward: Callable, *args: Any, **kwargs: Any) -> Any:
        """Call a function that runs a backward."""
        with self.backward():
            return backward(*args, **kwargs)

    @contextmanager
    def backward(self) -> Iterator[None]:
        """Run a backward inside, on every rank."""
        if self._is_running or (self.mesh.data_context is None and self.mesh.tensor is None and not self.fsdp_modules):
            yield
            return
        self._is_running = True
        try:
            with self._reducing():
                with reducing_alike(self.fsdp_modules, self.mesh.data_context):
                    yield
                self.release_parameters()
        finally:
            self._is_running = False

    @contextmanager
    def _reducing(self) -> Iterator[None]:
        everything, buffers = self._tensors()
        self._due.update(x for x in everything if x.requires_grad)
        due = [x for x in everything if x in self._due]
        for parameter in self._summed & self._due:
            # Under manual optimization a backward may add to gradients that have been summed already.
            if parameter.grad is not None:
                local(parameter.grad).detach().div_(self.mesh.tensor_size)
        self._summed -= self._due
        if self._is_blocked or not due:
            yield
            return
        replicated = [x for x in due if mesh_dims(x) <= {"tensor"}]
        with nullcontext() if self._mean is None else self._mean.of(replicated):
            yield
            for parameter in replicated:
                if isinstance(parameter, DTensor) and isinstance(parameter.grad, DTensor):
                    parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
        if self.mesh.tensor is not None:
            marked = {owner._parameters[name] for owner, name in summed_slots(self.module)}
            # DTensor reduces the gradient of whatever it has placed on the tensor mesh.
            summed = [x for x in due if x in marked and "tensor" not in mesh_dims(x)]
            reduce_gradients(summed, self.mesh.tensor, mean=False)
            self._summed.update(summed)
        if self._shares_buffers:
            broadcast_tensors(buffers, self.mesh.data_context)
        self._due, self._stepped = set(), set()

    def before_step(self, optimizer: Optimizer) -> None:
        """Average gradients that no backward has: blocked ones, or those that were assigned by hand."""
        if self._due:
            with torch.no_grad(), self._reducing():
                pass
        elif self.mesh.data_context is not None and (self._stepped is None or optimizer in self._stepped):
            stepped = set(parameters_of(optimizer))
            own = [x for x in self._tensors()[0] if x in stepped and mesh_dims(x) <= {"tensor"}]
            reduce_gradients(own, self.mesh.data_context, mean=True)
        if self._stepped is not None:
            self._stepped.add(optimizer)


def mesh_dims(x: Tensor) -> set[str]:
    return set(x.device_mesh.mesh_dim_names or ["unnamed"]) if isinstance(x, DTensor) else set()
