"""State dicts that do not depend on the mesh: whole tensors under the plain model's keys.

`torch.distributed.checkpoint.state_dict` cannot stand in here. It keys an optimizer's state by name where Lightning's
files have numbers, saves tied weights twice, and fails on keys that a module's own `state_dict` has renamed.
"""

from collections.abc import Mapping
from typing import Any, cast

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_seqpar.distributed.collectives import group_rank
from lightning_seqpar.distributed.gradients import parameters_of, working_device
from lightning_seqpar.layout.tree import Path, leaves, map_tensors, rebuild
from lightning_seqpar.model_parallel.sharding import own_part
from lightning_seqpar.step.wrappers import plain_name
from lightning_seqpar.trainer.shard_folders import read_shards


def gather_tensors(state: Any) -> Any:
    """Whole tensors on rank 0's host, one after another. Every rank must call this; the others keep nothing."""
    gathered: dict[int, Tensor] = {}

    def gather(x: Tensor) -> Tensor:
        if isinstance(x, DTensor) and id(x) not in gathered:
            whole = cast(DTensor, x.detach().to(working_device(x))).full_tensor()
            gathered[id(x)] = whole.to("cpu" if group_rank(dist.group.WORLD) == 0 else "meta", copy=True)
        return gathered.get(id(x), x)

    return map_tensors(state, gather)


def plain_state_dict(module: nn.Module) -> dict[str, Any]:
    """With the keys of the unwrapped model. Tied weights are one object, so that they are gathered once."""
    state = module.state_dict()
    first_names: dict[Tensor, str] = {}
    firsts = {name: first_names.setdefault(x, name) for name, x in module.named_parameters(remove_duplicate=False)}
    values = dict(state)
    state.clear()
    for key, value in values.items():
        state[plain_name(key)] = values.get(firsts.get(key, key), value) if isinstance(value, DTensor) else value
    return state


def with_own_keys(module: nn.Module, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """A state dict with plain keys, renamed for a module that has compile or checkpoint wrappers."""
    wrapped = {plain_name(key): key for key in module.state_dict() if key != plain_name(key)}
    return {wrapped.get(key, key): value for key, value in state.items()} if wrapped else state


def _placed_like(state: Any, likes: Mapping[Path, Tensor]) -> Any:
    """With its tensors read, and sharded as the tensors in ``likes`` at the same paths are."""
    state, parts = read_shards(state, likes), {}
    for path, x in leaves(state):
        like = likes.get(path)
        if isinstance(like, DTensor) and isinstance(x, Tensor) and not isinstance(x, DTensor) and like.shape == x.shape:
            parts[path] = own_part(x, like.device_mesh, like.placements).to(like.device)
    return rebuild(state, parts)


def model_state_like(state: Mapping[str, Any], own: Mapping[str, Any]) -> Any:
    """A saved state, sharded as a module's ``own`` is."""
    likes = {plain_name(key): x for key, x in own.items()}
    return _placed_like(state, {(key,): likes[plain_name(key)] for key in state if plain_name(key) in likes})


def optimizer_state_for(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """A saved state, sharded as the optimizer's parameters are."""
    parameters = parameters_of(optimizer)
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    likes: dict[Path, Tensor] = {
        ("state", number, name): parameter
        for number, parameter in zip(numbers, parameters, strict=False)
        for name in saved["state"].get(number, ())
    }
    # A mapped tensor must not end up in the optimizer, where it would outlive its file.
    return map_tensors(_placed_like(saved, likes), lambda x: x if isinstance(x, DTensor) else x.clone())
