"""Lightning's weight averaging on sharded parameters: each rank averages its own parts."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_seqpar.distributed.gradients import local
from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.step.wrappers import fsdp_modules, plain_name, unwrapped
from lightning_seqpar.trainer.checkpoints import model_state_like

# Those in which the callbacks read or write the module's parameters.
_HOOKS = (
    *("on_train_batch_end", "on_train_epoch_start", "on_train_epoch_end", "on_train_end"),
    *("on_validation_epoch_start", "on_validation_epoch_end"),
)


class Averagers:
    """These callbacks copy the module in `setup`, when it is neither built nor sharded, so that hook has to wait."""

    def __init__(self, swaps: Swaps) -> None:
        self.swaps = swaps
        self._waiting: list[tuple[Callback, Callable]] = []

    def hold_back(self, trainer: Trainer) -> None:
        for callback in vars(trainer)["callbacks"]:
            if isinstance(callback, WeightAveraging | StochasticWeightAveraging):
                self.swaps.wrap(callback, self._wait, callback, method="setup")

    def _wait(self, callback: Callback, setup: Callable, *args: Any, **kwargs: Any) -> None:
        self._waiting.append((callback, partial(setup, *args, **kwargs)))

    def set_up(self, module: LightningModule) -> None:
        while self._waiting:
            callback, setup = self._waiting.pop(0)
            with Swaps() as swaps, warnings.catch_warnings():
                warnings.filterwarnings("ignore", "You're using the WeightAveraging callback with a model that overr")
                swaps.set(module, "configure_model", lambda: None)
                if any(isinstance(x, DTensor) for x in module.parameters()):
                    swaps.set(module, "__deepcopy__", lambda memo: _copy_of_parts(module))
                    for hook in _HOOKS:
                        self.swaps.wrap(callback, _on_parts, module, method=hook)
                setup()


def _on_parts(module: nn.Module, hook: Callable, *args: Any) -> None:
    with _parts_as_parameters(module):
        hook(*args)


@contextmanager
def _parts_as_parameters(root: nn.Module) -> Iterator[None]:
    for module in fsdp_modules(root):
        module.reshard()
    slots: list[tuple[nn.Module, str, Any]] = [
        (owner, name, x) for owner in root.modules() for name, x in owner._parameters.items() if isinstance(x, DTensor)
    ]
    with torch.no_grad():
        parts = {x: nn.Parameter(local(x).detach(), x.requires_grad) for _, _, x in slots}
    try:
        for owner, name, x in slots:
            owner._parameters[name] = parts[x]
        yield
    finally:
        for owner, name, x in slots:
            owner._parameters[name] = x


def _copy_of_parts(root: nn.Module) -> nn.Module:
    """Only parameters and buffers. Its state dict has DTensors, and it loads whole tensors."""
    copies: dict[Any, Any] = {None: None}

    def copy(x: Any) -> Any:
        if x not in copies:
            if isinstance(x, nn.Module):
                source, copies[x] = unwrapped(x), nn.Module()
                for store in ("_parameters", "_buffers", "_modules"):
                    vars(copies[x])[store].update({name: copy(each) for name, each in vars(source)[store].items()})
                copies[x]._non_persistent_buffers_set.update(source._non_persistent_buffers_set)
            else:
                copies[x] = nn.Parameter(x.detach().clone(), False) if isinstance(x, nn.Parameter) else x.clone()
        return copies[x]

    with _parts_as_parameters(root):
        result = copy(root)
    named = root.named_parameters(remove_duplicate=False)
    likes: dict[str, DTensor] = {plain_name(name): x for name, x in named if isinstance(x, DTensor)}
    result.register_state_dict_post_hook(partial(_save_as_dtensors, likes))
    result.register_load_state_dict_pre_hook(partial(_load_parts, likes))
    return result


def _save_as_dtensors(likes: dict[str, DTensor], module: nn.Module, state: dict, prefix: str, _: Any) -> None:
    made: dict[Tensor, Tensor] = {}
    for name, like in likes.items():
        part, where = state[prefix + name].to(like.device), (like.device_mesh, like.placements)
        state[prefix + name] = made.setdefault(
            like, DTensor.from_local(part, *where, shape=like.shape, stride=like.stride())
        )


def _load_parts(likes: dict[str, DTensor], module: nn.Module, state: dict, prefix: str, *_: Any) -> None:
    placed = model_state_like(state, {prefix + name: like for name, like in likes.items()})
    state.update({key: local(x) for key, x in placed.items() if isinstance(x, Tensor)})
