"""What an optimizer's step needs on replicas and on sharded parameters."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import LBFGS, Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_seqpar.distributed.collectives import raw_all_reduce
from lightning_seqpar.distributed.gradients import parameters_of
from lightning_seqpar.model_parallel.gradient_sync import GradientSync

# These work on whole matrices, or on all parameters as one vector. By name, as transformers has an Adafactor too.
_NEED_WHOLE_PARAMETERS = {"Adafactor", "LBFGS"}


def has_shards(optimizer: Optimizer) -> bool:
    return any(isinstance(x, DTensor) for x in parameters_of(optimizer))


def prepare_optimizer(optimizer: Optimizer, syncs: list[GradientSync]) -> list[RemovableHandle]:
    hooks = _StepHooks(optimizer, syncs)
    hooks.refuse_shards()
    return [optimizer.register_step_pre_hook(hooks.before), optimizer.register_step_post_hook(hooks.after)]


class _StepHooks:
    def __init__(self, optimizer: Optimizer, syncs: list[GradientSync]) -> None:
        self.optimizer, self.syncs = optimizer, syncs
        self.groups: list[dict[str, Any]] | None = None

    def refuse_shards(self) -> None:
        for name in {kind.__name__ for kind in type(self.optimizer).__mro__} & _NEED_WHOLE_PARAMETERS:
            if has_shards(self.optimizer):
                raise NotImplementedError(
                    f"{name} needs whole parameters, and FSDP or tensor parallelism has sharded them. Use an optimizer "
                    "that treats each element by itself, such as AdamW, or turn `fsdp` and `tensor_parallel_size` off."
                )

    def before(self, optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        # The first argument is the optimizer.
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._after_closure(lambda: None)
            return args, kwargs
        return args[:1], {**kwargs, "closure": partial(self._after_closure, closure)}

    def _after_closure(self, closure: Callable) -> Any:
        loss = closure()
        for sync in self.syncs:
            sync.before_step(self.optimizer)
        if isinstance(self.optimizer, LBFGS) and self.syncs and isinstance(loss, Tensor):
            # It decides by the loss how far to go and how often to call the closure.
            mesh = self.syncs[0].mesh
            loss = raw_all_reduce(loss.detach(), mesh.data) / mesh.data_size
        if has_shards(self.optimizer):
            self._split_groups()
        return loss

    def _split_groups(self) -> None:
        """For the update, so that each fused call gets one kind of tensor."""
        optimizer = self.optimizer
        # Only these run one call over a whole group, and keep nothing in the group between steps.
        if self.groups is None and all("foreach" in group for group in optimizer.param_groups):
            self.groups, optimizer.param_groups = optimizer.param_groups, []
            for group in self.groups:
                by_mesh: dict[Any, list[Tensor]] = {}
                for parameter in group["params"]:
                    by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
                optimizer.param_groups += [{**group, "params": parameters} for parameters in by_mesh.values()]

    def after(self, optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> None:
        if self.groups is not None:
            optimizer.param_groups, self.groups = self.groups, None
