"""Running the library's code around a module's forward, which `torch.compile` may still compile."""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback, set_eval_frame

# Yields the arguments for the forward, is sent its result, and returns the call's.
Around = Generator[tuple | Callable, Any, Any]


@torch.compiler.disable(recursive=False)
def call_inside(around: Callable[..., Around], forward: Callable, *args: Any, **kwargs: Any) -> Any:
    """In place of arguments, ``around`` may yield a function that is to call the forward itself."""
    steps, call = _start(around, forward, args, kwargs)
    try:
        if callable(call):
            return _finish(steps, _run_eagerly(call, forward, get_eval_frame_callback()))
        return _finish(steps, forward(*call[0], **call[1]))
    finally:
        _close(steps)


@torch.compiler.disable
def _run_eagerly(run: Callable, forward: Callable, compiler: Any) -> Any:
    return run(partial(_run_compiled, compiler, forward) if compiler else forward)


def _run_compiled(compiler: Any, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    """A recomputation must save the tensors that the first run saved, so it is compiled if that was."""
    before = set_eval_frame(compiler)
    try:
        return forward(*args, **kwargs)
    finally:
        set_eval_frame(before)


@torch.compiler.disable
def _start(around: Callable[..., Around], *arguments: Any) -> tuple[Around, tuple | Callable]:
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
