"""Calling a module so that nothing remains of the call."""

import copy
import functools
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from enum import Enum
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from lightning_seqpar.layout.tree import copy_containers, leaves
from lightning_seqpar.rng.ambient import restoring_ambient

# Hooks from these packages are part of what a module computes. Any other may collect what it sees.
_COMPUTING_HOOKS = ("torch", "lightning_seqpar", "accelerate", "peft")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
# Larger buffers, such as masks and tables, are taken to be constants.
_LARGEST_COPIED = 2**22
_OWN_ATTRIBUTES = frozenset(vars(nn.Module())) - {"_buffers"}


def _is_plain(x: Any) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and not x.is_meta


def _source_of(hook: Any) -> str:
    return str(getattr(getattr(hook, "func", hook), "__module__", ""))


def observers(module: nn.Module) -> list[Any]:
    """The module's own forward hooks that are not part of what it computes."""
    return [hook for name in _HOOKS for hook in vars(module)[name].values() if not _computes(hook, keeps_fsdp=True)]


def watched_module(block: nn.Module) -> str | None:
    """The name of a module inside the block that has a forward hook of the user's."""
    for name, inner in block.named_modules():
        if name and any(not _source_of(hook).startswith("transformers.") for hook in observers(inner)):
            return name
    return None


def _computes(hook: Any, keeps_fsdp: bool) -> bool:
    source = _source_of(hook)
    return keeps_fsdp if source.startswith("torch.distributed.fsdp") else source.partition(".")[0] in _COMPUTING_HOOKS


@contextmanager
def without_observers(root: nn.Module, *, keeps_fsdp: bool = False) -> Iterator[None]:
    """Forward hooks that might note a call are off. So are FSDP's, since other data ranks are not being checked."""
    before = [(hooks, dict(hooks)) for module in root.modules() for hooks in map(vars(module).get, _HOOKS) if hooks]
    for hooks, every in before:
        for key in [key for key, hook in every.items() if not _computes(hook, keeps_fsdp)]:
            del hooks[key]
    try:
        yield
    finally:
        for hooks, every in before:
            hooks.clear()
            hooks.update(every)


def _private_copy(value: Any, upcasts: bool) -> Any:
    if _is_plain(value) and value.numel() <= _LARGEST_COPIED:
        is_narrow = upcasts and value.is_floating_point() and value.element_size() < 4
        return value.detach().to(torch.float32 if is_narrow else value.dtype, copy=True)
    if type(value) is dict:
        return {key: _private_copy(each, upcasts) for key, each in value.items()}
    return copy.copy(value) if isinstance(value, list | set | dict) or type(value).__name__ == "deque" else value


def _has_state(x: Any) -> bool:
    """Whether it is an object in which a module may keep tensors, such as a cache."""
    is_ours = type(x).__module__.startswith("lightning_seqpar.")
    return hasattr(x, "__dict__") and not is_ours and not callable(x) and not isinstance(x, Tensor | ModuleType | Enum)


def copy_of_state(x: Any, depth: int = 6) -> Any:
    """A copy of such an object, and of those inside it, that shares their tensors."""
    if not depth or not _has_state(x):
        return x
    twin = copy.copy(x)
    vars(twin).update(copy_containers(vars(x), lambda _, leaf: copy_of_state(leaf, depth - 1)))
    return twin


def tensors_in_state(x: Any, depth: int = 6) -> list[Tensor]:
    found = [leaf for _, leaf in leaves(vars(x))] if depth and _has_state(x) else []
    return [
        each for leaf in found for each in ([leaf] if isinstance(leaf, Tensor) else tensors_in_state(leaf, depth - 1))
    ]


State = dict[nn.Module, dict[str, Any]]


def state_of(root: nn.Module) -> State:
    """The buffers and attributes of a module and of those inside it."""
    return {
        module: {key: value for key, value in vars(module).items() if key not in _OWN_ATTRIBUTES}
        for module in root.modules()
    }


def copied(state: State, *, upcasts: bool = False) -> State:
    return {module: _private_copy(attributes, upcasts) for module, attributes in state.items()}


@contextmanager
def in_state(state: State) -> Iterator[None]:
    """The modules have these buffers and attributes inside, and afterwards those from before."""
    before = {module: dict(vars(module)) for module in state}
    for module, attributes in state.items():
        vars(module).update(attributes)
    try:
        yield
    finally:
        for module, attributes in before.items():
            vars(module).clear()
            vars(module).update(attributes)


@contextmanager
def _replacing(entries: list[tuple[Any, str, Tensor]]) -> Iterator[None]:
    before = [(store, key, store[key]) for store, key, _ in entries]
    for store, key, x in entries:
        store[key] = x
    try:
        yield
    finally:
        for store, key, x in before:
            store[key] = x


def with_weights(root: nn.Module, weights: Mapping[Tensor, Tensor]) -> AbstractContextManager[None]:
    """The module has ``weights`` in place of some parameters."""
    stores: list[Any] = [module._parameters for module in root.modules()] if weights else []
    return _replacing([(store, key, weights[x]) for store in stores for key, x in store.items() if x in weights])


def with_tensors(root: Any, tensors: Mapping[str, Tensor]) -> AbstractContextManager[None]:
    """The same for parameters and buffers by name."""
    entries = []
    for name, x in tensors.items():
        path, _, key = name.rpartition(".")
        owner = root.get_submodule(path)
        entries.append((owner._parameters if key in owner._parameters else owner._buffers, key, x))
    return _replacing(entries)


@contextmanager
def isolated(
    root: nn.Module, device: torch.device, weights: dict[Tensor, Tensor], *, upcasts: bool = False
) -> Iterator[None]:
    """The module works on copies of its buffers and attributes, and with ``weights`` in place of some parameters."""
    with (
        in_state(copied(state_of(root), upcasts=upcasts)),
        with_weights(root, weights),
        restoring_ambient(device),
        without_observers(root),
    ):
        yield


def kept_tensors(root: nn.Module) -> Iterator[tuple[tuple, Tensor]]:
    """The buffers and attributes of a module and of those inside it, by the module's name and the path to each."""
    return ((path, leaf) for path, leaf in _kept_values(root) if _is_plain(leaf))


def _kept_values(root: nn.Module) -> Iterator[tuple[tuple, Any]]:
    kinds = Tensor | list | tuple | dict | int | float
    for name, module in root.named_modules():
        own = {key: value for key, value in vars(module).items() if key not in _OWN_ATTRIBUTES}
        yield from leaves({key: value for key, value in own.items() if isinstance(value, kinds)}, (name,))


def state_marks(root: nn.Module) -> dict[tuple, Any]:
    """Equal before and after a call, unless that has set a tensor or a number, or has written to one."""

    def mark(x: Any) -> Any:
        if isinstance(x, Tensor):
            return weakref.ref(x.untyped_storage()) if _is_plain(x) else id(x), x.is_inference() or x._version
        return repr(x)

    return {path: mark(x) for path, x in _kept_values(root) if isinstance(x, Tensor | int | float | list)}


def stand_in_weights(root: nn.Module) -> dict[Tensor, Tensor]:
    """Noise for parameters that start near zero, where a fault would hide, and for those that FSDP has sharded."""
    floats = [x for x in root.parameters() if x.is_floating_point() and x.numel()]
    plain = [x for x in floats if _is_plain(x)]
    sizes = [torch.linalg.vector_norm(x.detach(), torch.inf).float() for x in plain]
    tiny = [x for x, size in zip(plain, torch.stack(sizes).tolist() if plain else [], strict=True) if size < 1e-3]
    sharded = [x for x in floats if isinstance(x, DTensor) and x.device_mesh.mesh_dim_names != ("tensor",)]

    # All layers can share one tensor of each shape.
    @functools.cache
    def noise(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
        values = torch.randn(shape, generator=torch.Generator(device).manual_seed(0), device=device)
        return (values * (shape[-1] ** -0.5 if len(shape) > 1 else 0.5)).to(dtype)

    stand_ins = {x: noise(x.shape, x.dtype, x.device) for x in (*tiny, *sharded)}
    for x in sharded:
        if "tensor" in (names := x.device_mesh.mesh_dim_names or ()):
            placement = x.placements[names.index("tensor")]
            stand_ins[x] = distribute_tensor(stand_ins[x], x.device_mesh["tensor"], [placement], src_data_rank=None)
    return stand_ins  # type: ignore[return-value]
