"""Running a step so that nothing of it remains."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_seqpar.rng.randomizer import Randomizer, restoring_ambient
from lightning_seqpar.step.scope import Override
from lightning_seqpar.step.swaps import Swaps

_IN_PLACE = ("add_", "sub_", "mul_", "div_", "copy_", "lerp_", "clamp_", "addcmul_", "addcdiv_", "zero_", "fill_")


@dataclass
class Outcome:
    """What a step tried to log, and to run backward from."""

    logged: dict[str, Any] = field(default_factory=dict)
    losses: list[Tensor] = field(default_factory=list)
    # Keeps the step from updating weights in place, as for a moving average.
    overrides: dict[Callable, Override] = field(default_factory=dict)


@contextmanager
def traceless(module: Any, device: torch.device) -> Iterator[Outcome]:
    """Inside, the module logs nothing and no optimizer steps. Its state and the generators are put back after."""
    trainer, outcome, swaps = module.trainer, Outcome(), Swaps()
    snapshots = [_Snapshot(each) for each in module.modules()]
    gradients = [(parameter, parameter.grad) for parameter in module.parameters()]
    outcome.overrides = _leaving_alone([parameter for parameter, _ in gradients])

    def backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
        outcome.losses.append(loss.detach())
        loss.backward(*args, **kwargs)

    swaps.set(module, "log", lambda name, value, *args, **kwargs: outcome.logged.update({name: value}))
    swaps.set(module, "manual_backward", backward)
    for name in ("print", "clip_gradients", "zero_grad"):
        swaps.set(module, name, _nothing)
    swaps.set(trainer, "_loggers", [DummyLogger() for _ in trainer.loggers])
    swaps.set(trainer, "should_stop", trainer.should_stop)
    for optimizer in (*trainer.strategy._lightning_optimizers, *trainer.optimizers):
        swaps.set(optimizer, "step", lambda closure=None, **kwargs: closure and closure())
        swaps.set(optimizer, "zero_grad", _nothing)
    for config in trainer.lr_scheduler_configs:
        swaps.set(config.scheduler, "step", _nothing)
    for parameter, _ in gradients:
        parameter.grad = None
    try:
        with restoring_ambient(device), torch.compiler.set_stance("force_eager"):
            yield outcome
    finally:
        trainer.strategy.release_parameters()
        swaps.undo()
        for snapshot in snapshots:
            snapshot.restore()
        for parameter, gradient in gradients:
            parameter.grad = gradient


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


class _Snapshot:
    """A module's attributes and buffers, one level deep, with the values of its tensors that are not parameters."""

    def __init__(self, module: nn.Module) -> None:
        self.attributes, self.before = vars(module), dict(vars(module))
        # Hooks and parameters are left out: libraries add and swap those on a first call, and count on them staying.
        own = [value for name, value in self.before.items() if "hook" not in name and name != "_parameters"]
        self.containers = [(value, copy.copy(value)) for value in own if type(value) in (list, dict, set)]
        self.streams = [(value, value.state_dict()) for value in own if isinstance(value, Randomizer)]
        self.generators = [(value, value.get_state()) for value in own if isinstance(value, torch.Generator)]
        held = [x for x in (*own, *module._buffers.values()) if isinstance(x, Tensor)]
        self.tensors = [(x, x.detach().clone()) for x in held]

    def restore(self) -> None:
        added_hooks = {name: value for name, value in self.attributes.items() if "hook" in name}
        self.attributes.clear()
        self.attributes.update(self.before | added_hooks)
        for container, contents in self.containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        for stream, state in self.streams:
            stream.load_state_dict(state)
        for generator, generator_state in self.generators:
            generator.set_state(generator_state)
        for tensor, value in self.tensors:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                if not tensor.is_meta and not torch.equal(tensor, value):
                    tensor.copy_(value)


def _leaving_alone(parameters: list[nn.Parameter]) -> dict[Callable, Override]:
    def address(x: Any) -> int | None:
        x = x._local_tensor if isinstance(x, DTensor) else x
        return x.untyped_storage().data_ptr() if type(x) in (Tensor, nn.Parameter) and not x.is_sparse else None

    weights = {address(parameter) for parameter in parameters} - {None, 0}

    def unless_on_weights(function: Callable, target: Any, *args: Any, **kwargs: Any) -> Any:
        first = target[0] if isinstance(target, list | tuple) and target else target
        return target if address(first) in weights else function(target, *args, **kwargs)

    functions = [getattr(Tensor, name) for name in _IN_PLACE]
    functions += [getattr(torch, f"_foreach_{name}") for name in _IN_PLACE if hasattr(torch, f"_foreach_{name}")]
    return dict.fromkeys(functions, unless_on_weights)
