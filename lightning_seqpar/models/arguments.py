"""The ways in which a module's arguments may run along the sequence, for the check to choose from."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_seqpar.layout.tree import Path
from lightning_seqpar.step.tensor import ShardedTensor
from lightning_seqpar.step.wrappers import unwrapped
from lightning_seqpar.verify.readings import Choice
from lightning_seqpar.verify.trial import Cut


def argument_name(module: nn.Module, path: Path) -> str:
    """``path`` leads into ``(args, kwargs)``."""
    if path[0] == 1:
        return str(path[1])
    names = list(inspect.signature(type(unwrapped(module)).forward).parameters)[1:]
    return names[path[1]] if path[1] < len(names) else str(path[1])


def by_name(forward: Callable, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(inspect.signature(forward).parameters, args, strict=False)) | kwargs if args else dict(kwargs)


def signature(found: Mapping[Path, Any], length: int) -> tuple:
    """All that the choices depend on. Calls with one signature read their arguments alike."""
    return tuple(
        (
            path,
            isinstance(x, ShardedTensor),
            x.is_floating_point(),
            *[(size > length) - (size < length) for size in x.shape],
        )
        if isinstance(x, Tensor)
        else (path, x if isinstance(x, bool) else type(x))
        for path, x in found.items()
    )


def choices_for(
    found: Mapping[Path, Any], length: int, fixed: Mapping[Path, Cut | None], *, cuts_integers: bool
) -> list[Choice]:
    """``fixed`` holds what is known already. Without ``cuts_integers``, those are first tried whole, unless
    they are sharded already.
    """
    groups: dict[Any, list[Path]] = {}
    for path, x in found.items():
        if isinstance(x, Tensor) and path not in fixed:
            groups.setdefault((_cuts(x, length, cuts_integers), x.shape, x.dtype), []).append(path)
    open_choices = [Choice(tuple(paths), cuts) for (cuts, *_), paths in groups.items() if cuts != (None,)]
    return [Choice((path,), (cut,)) for path, cut in fixed.items()] + open_choices


def _cuts(x: Tensor, length: int, cuts_integers: bool) -> tuple[Cut | None, ...]:
    exact = [Cut(dim) for dim, size in enumerate(x.shape) if size == length]
    # A table may be longer than the sequence, or cover further tokens. In a mask the keys come last.
    has_features = (x.is_floating_point() or x.is_complex()) and x.ndim > 1 and x.shape[1:-1] != (1, 1)
    dims = [dim for dim, size in enumerate(x.shape[: x.ndim - has_features]) if size > length]
    longer = [Cut(dim, rest) for dim in dims for rest in ("after", "before")]
    is_square = x.shape[-2:] == (length, length)
    is_integer = not x.is_floating_point() and not x.is_complex() and x.dtype != torch.bool
    if is_square or (is_integer and not cuts_integers and not isinstance(x, ShardedTensor)):
        return None, *exact, *longer
    return *exact, None, *longer
