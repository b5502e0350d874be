"""Checkpoints that do not depend on the mesh: one ordinary file, or a folder of shards."""

import functools
import operator
import os
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_seqpar.distributed.collectives import broadcast_object, group_rank
from lightning_seqpar.layout.tree import leaves, map_tensors, rebuild
from lightning_seqpar.model_parallel.sharding import own_part
from lightning_seqpar.step.wrappers import plain_name

# Of everything that this library adds to a checkpoint.
FORMAT_VERSION = 1
_INDEX, _SHARDS = "index.pt", "seqpar_shards"


def check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise RuntimeError(
            f"The checkpoint has lightning_seqpar's format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade lightning_seqpar."
        )


def gather_tensors(state: Any) -> Any:
    """Whole tensors on rank 0's host, one after another. Every rank must call this; the others keep nothing."""
    gathered: dict[int, Tensor] = {}

    def gather(x: Tensor) -> Tensor:
        if id(x) not in gathered:
            gathered[id(x)] = x.detach()
            if isinstance(x, DTensor):
                whole = x.full_tensor().detach()
                gathered[id(x)] = whole.to("cpu" if group_rank(dist.group.WORLD) == 0 else "meta", copy=True)
        return gathered[id(x)]

    return map_tensors(state, gather)


def plain_state_dict(module: nn.Module) -> dict[str, Any]:
    """With the keys of the unwrapped model. Tied weights are one object, so that they are saved once."""
    state = module.state_dict(keep_vars=True)
    detached: dict[int, tuple[Tensor, Tensor]] = {}
    for key in list(state):
        value = state.pop(key)
        if isinstance(value, Tensor):
            value = detached.setdefault(id(value), (value, value.detach()))[1]
        state[plain_name(key)] = value
    return state


def with_own_keys(module: nn.Module, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """A state dict with plain keys, renamed for a module that has compile or checkpoint wrappers."""
    wrapped = {plain_name(key): key for key in module.state_dict() if key != plain_name(key)}
    return {wrapped.get(key, key): value for key, value in state.items()} if wrapped else state


def save_file(checkpoint: dict[str, Any], path: Path) -> None:
    """Write beside the target and rename, so that a save which is killed leaves the old file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save_shards(checkpoint: dict[str, Any], folder: Path) -> None:
    """Each rank writes its own shards into a new subfolder. Replacing the index then makes them the checkpoint."""
    import torch.distributed.checkpoint as dcp

    if folder.is_file():
        raise FileExistsError(f"{folder} is a file, and a sharded checkpoint is a folder. Choose another path.")
    sharded = {path: leaf for path, leaf in leaves(checkpoint) if isinstance(leaf, DTensor)}
    name = broadcast_object(f"shards-{uuid.uuid4().hex[:8]}", dist.group.WORLD)
    dcp.save({_key(path): x for path, x in sharded.items()}, checkpoint_id=folder / name)
    if group_rank(dist.group.WORLD) == 0:
        stand_ins = {path: torch.empty(x.shape, dtype=x.dtype, device="meta") for path, x in sharded.items()}
        save_file(
            {**rebuild(checkpoint, stand_ins), _SHARDS: {"version": FORMAT_VERSION, "folder": name}}, folder / _INDEX
        )
        for stale in folder.glob("shards-*"):
            if stale.name != name:
                shutil.rmtree(stale)


def is_sharded(path: Path) -> bool:
    return (path / _INDEX).is_file()


def load_file(path: Path, weights_only: bool | None) -> dict[str, Any]:
    """Mapped, not read: each rank touches only its own part, and ranks of a node share the pages."""
    if path.is_dir() and not is_sharded(path):
        raise FileNotFoundError(f"{path} has no {_INDEX}, so it is not a checkpoint or its first save did not finish.")
    file = path / _INDEX if path.is_dir() else path
    checkpoint = torch.load(file, map_location=lambda storage, _: storage, weights_only=weights_only, mmap=True)
    if _SHARDS in checkpoint:
        check_version(checkpoint[_SHARDS]["version"])
        checkpoint[_SHARDS]["folder"] = path / checkpoint[_SHARDS]["folder"]
    return checkpoint


def placed_like(checkpoint: dict[str, Any], root: tuple, likes: Mapping[tuple, Tensor], *, alone: bool = False) -> Any:
    """A part of a checkpoint, with its tensors read and sharded as the tensors in ``likes`` at the same paths are."""
    part = functools.reduce(operator.getitem, root, checkpoint)
    placed, unread = {}, {}
    for path, x in leaves(part):
        if not isinstance(x, Tensor):
            continue
        like = likes.get(path)
        is_split = isinstance(like, DTensor) and like.shape == x.shape
        if x.is_meta and _SHARDS in checkpoint:
            empty = torch.empty_like(like, dtype=x.dtype) if is_split and like is not None else None
            placed[path] = unread[_key(root + path)] = torch.empty_like(x, device="cpu") if empty is None else empty
        elif is_split and isinstance(like, DTensor):
            placed[path] = own_part(x, like.device_mesh, like.placements)
        else:
            # A mapped tensor must not end up in the optimizer, where it would outlive its file.
            placed[path] = x.clone() if root != ("state_dict",) else x
    if unread:
        import torch.distributed.checkpoint as dcp

        dcp.load(unread, checkpoint_id=checkpoint[_SHARDS]["folder"], no_dist=alone)
    return rebuild(part, placed)


def optimizer_state_for(optimizer: Optimizer, checkpoint: dict[str, Any], root: tuple) -> dict[str, Any]:
    """The state at ``root``, sharded as the optimizer's parameters are."""
    saved = functools.reduce(operator.getitem, root, checkpoint)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    likes = {
        ("state", number, name): parameter
        for number, parameter in zip(numbers, parameters, strict=False)
        for name in saved["state"].get(number, ())
    }
    return placed_like(checkpoint, root, likes)


def consolidate_checkpoint(folder: str | Path, file: str | Path, *, weights_only: bool | None = None) -> None:
    """Turn a sharded checkpoint into one ordinary Lightning file. It runs in one process."""
    checkpoint = load_file(Path(folder), weights_only)
    whole = placed_like(checkpoint, (), {}, alone=True)
    save_file({key: value for key, value in whole.items() if key != _SHARDS}, Path(file))


def _key(path: tuple) -> str:
    return "/".join(map(str, path))
