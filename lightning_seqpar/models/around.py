"""Running the library's code around a module's forward, which `torch.compile` may still compile."""

from collections.abc import Callable, Generator
from typing import Any

import torch

# Yields the arguments for the forward, is sent its result, and returns the call's.
Around = Generator[tuple, Any, Any]


@torch.compiler.disable(recursive=False)
def call_inside(around: Callable[..., Around], forward: Callable, *args: Any, **kwargs: Any) -> Any:
    steps, (args, kwargs) = _start(around, forward, args, kwargs)
    try:
        return _finish(steps, forward(*args, **kwargs))
    finally:
        _close(steps)


@torch.compiler.disable
def _start(around: Callable[..., Around], *arguments: Any) -> tuple[Around, tuple]:
    steps = around(*arguments)
    return steps, next(steps)


@torch.compiler.disable
def _finish(steps: Around, output: Any) -> Any:
    try:
        steps.send(output)
    except StopIteration as end:
        return end.value


@torch.compiler.disable
def _close(steps: Around) -> None:
    steps.close()
