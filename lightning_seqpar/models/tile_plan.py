"""Whether the strategy's activation checkpointing applies to a call of a block, and in how many tiles."""

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from lightning_seqpar.step.scope import Scope, in_backward, in_checkpoint
from lightning_seqpar.step.tiles import Tiling
from lightning_seqpar.step.wrappers import plain_name, unwrapped
from lightning_seqpar.verify.isolation import observers, watched_module
from lightning_seqpar.verify.readings import Reading

# A block must not mistake a tile for a single token, or for a batch.
SMALLEST_TILE = 16


def plan_tiles(scope: Scope, name: str, module: nn.Module, reading: Reading, is_split: bool) -> Tiling | None:
    """``None`` runs the block as it is. With ``is_split``, the tensor-parallel ranks split the sequence inside it."""
    step, shard, settings = scope.step, scope.shard, scope.step.settings
    if not settings.activation_checkpointing or shard is None:
        return None
    if reading.checkpoints_itself or in_checkpoint() or in_backward():
        step.shortfalls.append(
            f"{name!r} is under the model's own activation checkpointing, which stays in force. Turn that off to get "
            f"`activation_checkpointing={settings.activation_checkpointing!r}`."
        )
        return None
    rows, length = shard.layout.local_shape
    size = max(settings.tile_size_on(shard.device.type) // rows, SMALLEST_TILE)
    if length > size and (obstacle := _obstacle(module, reading)):
        step.shortfalls.append(f"{name!r} is recomputed whole, not in tiles, which takes more memory: {obstacle}.")
        size = length
    tiling = Tiling(length, size, *((step.mesh.tensor_size, step.mesh.tensor_rank) if is_split else ()))
    if torch.is_grad_enabled():
        return tiling
    # Reentrant checkpointing runs a block like this first, and then whole: both must draw the same noise.
    return tiling if tiling.count > 1 and not (step.is_grad_enabled and module.training) else None


def collecting_modules(module: nn.Module) -> dict[str, nn.Module]:
    """The inner modules whose results transformers collects with hooks, such as a router's logits."""
    return {name: inner for name, inner in _inner_modules(module) if observers(inner)}


def _inner_modules(module: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name, inner) for name, inner in module.named_modules() if name]


def _obstacle(module: nn.Module, reading: Reading) -> str | None:
    inner = _inner_modules(module)
    if name := watched_module(module):
        return f"{plain_name(name) or 'the wrapped block'!r} in it has a forward hook, which would see only tiles"
    obstacles = {
        "it is not token-wise": reading.difference is not None,
        "it computes something over whole sequences": reading.pools,
        "it changes its buffers or attributes": reading.changes_state,
        "it leaves tensors in its arguments": reading.writes_arguments,
        # Data ranks with other numbers of tiles would gather other numbers of times.
        "FSDP shards modules in it by themselves": any(
            isinstance(x, FSDPModule) and x is not unwrapped(module) for _, x in inner
        ),
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)
