"""Changes to objects that last for one run, or for one call."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

_ABSENT = object()


class _OriginalState:
    """A module's ``__getstate__`` while it has swaps, so that a copy or a saved file gets none of them."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.originals: dict[str, Any] = {}

    def __call__(self) -> dict[str, Any]:
        originals = {**self.originals, "__getstate__": _ABSENT}
        state = {
            name: originals.get(name, value) for name, value in type(self.module).__getstate__(self.module).items()
        }
        return {name: value for name, value in state.items() if value is not _ABSENT}


class Swaps:
    """Sets attributes on instances, never on classes, and puts them all back."""

    def __init__(self) -> None:
        self._previous: list[tuple[Any, str, Any, bool]] = []

    def __enter__(self) -> "Swaps":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def set(self, owner: Any, name: str, value: Any) -> None:
        attributes, is_first = vars(owner), False
        previous = attributes.get(name, _ABSENT)
        if isinstance(owner, nn.Module):
            originals = attributes.setdefault("__getstate__", _OriginalState(owner)).originals
            is_first = name not in originals
            originals.setdefault(name, previous)
        self._previous.append((owner, name, previous, is_first))
        attributes[name] = value

    def wrap(self, owner: Any, wrapper: Callable, *arguments: Any, method: str = "forward") -> None:
        """Make the method call ``wrapper(*arguments, method, ...)``. Unlike a hook, this sees ``module.forward()``."""
        original = getattr(owner, method)
        wrapped = functools.partial(wrapper, *arguments, original)
        self.set(owner, method, functools.update_wrapper(wrapped, original, updated=()))

    def undo(self) -> None:
        while self._previous:
            owner, name, previous, is_first = self._previous.pop()
            attributes = vars(owner)
            if previous is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = previous
            if is_first:
                del attributes["__getstate__"].originals[name]
                if not attributes["__getstate__"].originals:
                    del attributes["__getstate__"]
