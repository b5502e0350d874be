"""Changes to one module tree that last for one run."""

import functools
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class _Wrapped(functools.partial):
    """A partial, so that a copy of the module gets a wrapper around its own method."""


class Swaps:
    """Sets attributes on instances, never on classes, and puts them all back."""

    def __init__(self) -> None:
        self._previous: list[tuple[Any, str, Any]] = []

    def __enter__(self) -> "Swaps":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._previous.append((owner, name, vars(owner).get(name, _ABSENT)))
        vars(owner)[name] = value

    def wrap(self, owner: Any, wrapper: Callable, *arguments: Any, method: str = "forward") -> None:
        """Make the method call ``wrapper(*arguments, method, ...)``. Unlike a hook, this sees ``module.forward()``."""
        original = getattr(owner, method)
        self.set(owner, method, functools.update_wrapper(_Wrapped(wrapper, *arguments, original), original, updated=()))

    def undo(self) -> None:
        while self._previous:
            owner, name, previous = self._previous.pop()
            if previous is _ABSENT:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = previous


def drop_copied_wrappers(owner: Any) -> None:
    """A module that was deep-copied during a run has the wrappers too, and no record of them."""
    while isinstance(vars(owner).get("forward"), _Wrapped):
        owner.forward = owner.forward.args[-1]
