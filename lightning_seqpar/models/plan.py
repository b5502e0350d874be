"""``context_parallel_plan()``: what a module's author knows and its tensors do not show."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Literal, TypeVar

import torch
from torch import nn
from torchmetrics import Metric, MetricCollection

from lightning_seqpar.layout.batch import rows_and_length
from lightning_seqpar.layout.documents import Documents
from lightning_seqpar.layout.tree import map_tensors, tensors
from lightning_seqpar.models.gathered import run_gathered
from lightning_seqpar.step.scope import Scope, active_scope, continue_in, entered
from lightning_seqpar.step.sdpa import Attention
from lightning_seqpar.step.shard import Shard
from lightning_seqpar.step.swaps import Swaps

T = TypeVar("T")


@dataclass(frozen=True)
class Split:
    """Sharding starts at this module, and lasts until the outermost model call returns.

    Args:
        dim: The sequence dimension of the first tensor. Other tensors of its rows and length are sharded too.
        at: Shard the module's ``"output"``, as of a patch embedding, or its ``"input"``.
    """

    dim: int = 1
    at: Literal["output", "input"] = "output"

    def __post_init__(self) -> None:
        if self.at not in ("output", "input"):
            raise ValueError(f"`Split(at={self.at!r})` is unknown. Choose 'output' or 'input'.")


@dataclass(frozen=True)
class Gather:
    """This module needs more than a shard.

    Args:
        dim: The sequence dimension.
        at: ``"module"`` runs it on each whole document and shards its result again, as a convolution or recurrence
            needs. ``"output"`` runs it on the shard and ends sharding there.
    """

    dim: int = 1
    at: Literal["module", "output"] = "module"

    def __post_init__(self) -> None:
        if self.at not in ("module", "output"):
            raise ValueError(f"`Gather(at={self.at!r})` is unknown. Choose 'module' or 'output'.")


@dataclass(frozen=True)
class Whole:
    """This module's inputs are not sharded, so it runs as it is on every rank: a vision tower, a text encoder."""


PlanEntry = Attention | Split | Gather | Whole


def match_modules(root: nn.Module, plan: Mapping[str, T], source: str) -> Iterator[tuple[str, nn.Module, T]]:
    """The modules that each pattern names. ``*`` stands for any text, dots too."""
    modules = [(plain_name(name), module) for name, module in root.named_modules()]
    for pattern, entry in plan.items():
        # A wrapper and what it wraps have one plain name, and the inner one comes last.
        matched = {name: module for name, module in modules if name and fnmatchcase(name, pattern)}
        if not matched:
            raise ValueError(
                f"The pattern {pattern!r} of `{source}` matches no module. Names count from the LightningModule, "
                f"like {[name for name, _ in modules[1:6]]}."
            )
        for name, module in matched.items():
            yield name, module, entry


def plain_name(name: str) -> str:
    """A module's or parameter's name without the wrappers of ``torch.compile`` and activation checkpointing."""
    return ".".join(part for part in name.split(".") if part not in ("_orig_mod", "_checkpoint_wrapped_module"))


def apply_plan(root: nn.Module, plan: Mapping[str, PlanEntry], swaps: Swaps) -> None:
    entries = list(match_modules(root, plan, "context_parallel_plan()"))
    # Where a model itself starts or ends sharding, that holds for what the step calls next, so it must wrap this.
    for model in called_models(root):
        swaps.wrap(model, _run_model)
    # The same goes for the other entries of one module.
    for name, module, entry in sorted(entries, key=lambda matched: isinstance(matched[2], Split | Gather)):
        if isinstance(entry, Attention):
            swaps.wrap(module, run_with, {"declared": entry})
        elif isinstance(entry, Whole):
            swaps.wrap(module, run_with, {"is_whole": True})
        elif isinstance(entry, Split):
            swaps.wrap(module, _run_split, entry)
        elif isinstance(entry, Gather):
            swaps.wrap(module, run_gathered if entry.at == "module" else _gather_output, name, entry.dim)
        else:
            raise TypeError(f"`context_parallel_plan()` maps to Attention, Split, Gather or Whole, not to {entry!r}.")


def called_models(parent: nn.Module) -> Iterator[nn.Module]:
    """The modules that a step calls itself."""
    for child in parent.children():
        if isinstance(child, Metric | MetricCollection):
            continue
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from called_models(child)
        elif next(child.parameters(), None) is not None:
            yield child


@torch.compiler.disable
def _run_model(forward: Callable, *args: Any, **kwargs: Any) -> Any:
    scope = active_scope()
    if scope is None or scope.is_whole:
        return forward(*args, **kwargs)
    scope.step.ran_model = True
    with entered(scope.for_inputs(tensors((args, kwargs)))):
        return forward(*args, **kwargs)


@torch.compiler.disable
def run_with(changes: dict[str, Any], forward: Callable, *args: Any, **kwargs: Any) -> Any:
    scope = active_scope()
    with entered(scope and replace(scope, **changes)):
        return forward(*args, **kwargs)


@torch.compiler.disable
def _run_split(split: Split, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    scope = active_scope()
    if scope is None or scope.is_suspended:
        return forward(*args, **kwargs)
    if split.at == "input":
        args, kwargs = _split(scope, (args, kwargs), split.dim)
        return forward(*args, **kwargs)
    with entered(replace(scope, is_whole=True)):
        output = forward(*args, **kwargs)
    return _split(scope, output, split.dim)


def _split(scope: Scope, value: Any, dim: int) -> Any:
    step, first = scope.step, next((x for x in tensors(value) if x.ndim > max(dim, 1)), None)
    if first is None:
        raise ValueError(f"`Split(dim={dim})` found no tensor with rows and a sequence along that dimension.")
    shape = rows_and_length(first, dim)
    shard = next((shard for shard in step.shards if shard.documents.real.shape == shape), None)
    if shard is None:
        if step.probe is not None:
            step.probe.admit(shape)
        shard = Shard(Documents.read(shape), step.settings, step.mesh.context, first.device)
        step.add(shard)
    continue_in(replace(scope, shard=shard, is_whole=False))
    return map_tensors(value, lambda x: shard.shard(x, dim) if rows_and_length(x, dim) == shape else x)


@torch.compiler.disable
def _gather_output(name: str, dim: int, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    scope = active_scope()
    shard = None if scope is None else scope.resolve()
    if scope is None or shard is None:
        return output
    if not any(rows_and_length(x, dim) == shard.layout.local_shape for x in tensors(output)):
        raise ValueError(f"`Gather(dim={dim})` found no shard of {shard.layout} in the output of {name!r}.")
    scope.step.has_pooled = True
    continue_in(replace(scope, is_whole=True))
    local = shard.layout.local_shape
    return map_tensors(output, lambda x: shard.gather(x, dim) if rows_and_length(x, dim) == local else x)
