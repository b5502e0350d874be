"""Finding modules by name and by their place in a model."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from torch import nn
from torchmetrics import Metric, MetricCollection

from lightning_seqpar.step.wrappers import plain_name, unwrapped

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def match_modules[T](root: nn.Module, plan: Mapping[str, T], source: str) -> Iterator[tuple[str, nn.Module, T]]:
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


def called_models(parent: nn.Module) -> Iterator[nn.Module]:
    """The modules that a step calls itself."""
    for child in parent.children():
        if isinstance(child, Metric | MetricCollection):
            continue
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from called_models(child)
        elif next(child.parameters(), None) is not None:
            yield child


def stacks(parent: nn.Module) -> Iterator[list[nn.Module]]:
    """The outermost lists of modules that are made of further ones."""
    for child in parent.children():
        members = list(child.children()) if isinstance(child, CONTAINERS) else []
        is_called = not any(isinstance(member, nn.ModuleList | nn.ModuleDict) for member in members)
        # A dict more often holds a model's different parts.
        is_alike = not isinstance(child, nn.ModuleDict) or len({type(unwrapped(member)) for member in members}) == 1
        if members and is_called and is_alike and all(any(True for _ in member.children()) for member in members):
            yield members
        else:
            yield from stacks(child)
