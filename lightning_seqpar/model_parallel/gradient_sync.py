"""The gradient reductions that FSDP does not do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_seqpar.distributed.gradients import local, reduce_gradients
from lightning_seqpar.distributed.mesh import Mesh
from lightning_seqpar.model_parallel.tensor_plan import summed_slots
from lightning_seqpar.step.wrappers import fsdp_modules


class GradientSync:
    """They run after the last backward of an optimizer step."""

    def __init__(self, module: nn.Module, mesh: Mesh) -> None:
        self.mesh, self.is_blocked, self._is_summed = mesh, False, False
        self.fsdp_modules = fsdp_modules(module)
        self.release_parameters()
        self.replicated = [parameter for parameter in module.parameters() if _mesh_dims(parameter) <= {"tensor"}]
        marked = {id(p): p for p in (owner._parameters[name] for owner, name in summed_slots(module)) if p is not None}
        # DTensor reduces the gradient of whatever it has placed on the tensor mesh.
        self.summed: list[Tensor] = [p for p in marked.values() if mesh.tensor and "tensor" not in _mesh_dims(p)]

    def release_parameters(self) -> None:
        for module in self.fsdp_modules:
            module.reshard()

    @torch.no_grad()
    def before_backward(self) -> None:
        # Under manual optimization a backward may add to gradients that have been summed already.
        for parameter in self.summed if self._is_summed else ():
            if parameter.grad is not None:
                local(parameter.grad).div_(self.mesh.tensor_size)
        self._is_summed = False

    def then(self, post_backward: Callable, *args: Any) -> Any:
        self.release_parameters()
        if not self.is_blocked:
            self.sum_over_tensor_group()
            reduce_gradients([p for p in self.replicated if p.requires_grad], self.mesh.data_context, mean=True)
            self._is_summed = True
        return post_backward(*args)

    def sum_over_tensor_group(self) -> None:
        for parameter in self.replicated:
            if isinstance(parameter, DTensor) and isinstance(parameter.grad, DTensor):
                parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
        reduce_gradients([p for p in self.summed if p.requires_grad], self.mesh.tensor, mean=False)


def _mesh_dims(x: Tensor) -> set[str]:
    return set(x.device_mesh.mesh_dim_names or ["unnamed"]) if isinstance(x, DTensor) else set()
