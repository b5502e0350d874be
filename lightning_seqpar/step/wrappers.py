"""Seeing through what ``torch.compile``, activation checkpointing and FSDP put around a module."""

from torch import nn
from torch.distributed.fsdp import FSDPModule

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


def plain_name(name: str) -> str:
    """A module's or parameter's name without the wrappers of ``torch.compile`` and activation checkpointing."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside those wrappers."""
    inner = next((module._modules[name] for name in _WRAPPED if name in module._modules), None)
    return module if inner is None else unwrapped(inner)


def fsdp_modules(root: nn.Module) -> list[FSDPModule]:
    return [module for module in root.modules() if isinstance(module, FSDPModule)]
