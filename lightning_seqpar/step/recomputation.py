"""Giving code that activation checkpointing reruns the scope that it first ran in.

A scope belongs to a thread, and backward runs after the step has returned, perhaps on another thread. So a step logs
each change of scope with autograd's running number for new nodes. If checkpointed code asked for its scope, the nodes
that can rerun it get hooks that enter the scope in which they were made.
"""

import functools
from bisect import bisect_right
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from lightning_seqpar.layout.tree import tensors
from lightning_seqpar.step.scope import Scope, Step, active_scope, entered, overriding


class _Reentry:
    def __init__(self, scope: Scope) -> None:
        self.scope, self.stack = scope, ExitStack()

    def enter(self, _: Any) -> None:
        self.stack.enter_context(entered(self.scope))
        self.stack.enter_context(overriding(self.scope.step))

    def leave(self, *_: Any) -> None:
        self.stack.close()


def tie_scopes(step: Step, outputs: Any) -> None:
    """Put the hooks on the graph behind these outputs, if it needs them."""
    if step.will_recompute and step.scope_log:
        require_working_hooks()
        _tie(step, outputs)


def _tie(step: Step, outputs: Any) -> None:
    starts = [start for start, _, _ in step.scope_log]
    reentries = [_Reentry(replace(scope, shard_count=count)) for _, scope, count in step.scope_log]
    nodes: list[Any] = [x.grad_fn for x in tensors(outputs)]
    while nodes:
        node = nodes.pop()
        if node is None or not node.next_functions or "seqpar" in node.metadata:
            continue
        index = bisect_right(starts, node._sequence_nr()) - 1
        if index >= 0:
            node.metadata["seqpar"] = True
            if _may_recompute(node.__class__):
                node.register_prehook(reentries[index].enter)
                node.register_hook(reentries[index].leave)
            nodes += [earlier for earlier, _ in node.next_functions]


@functools.cache
def _may_recompute(kind: type) -> bool:
    """Reading a saved tensor starts a recomputation. The nodes of torch's own operators list those that they save."""
    is_operators = kind.__module__ == "builtins" and kind.__name__[-1].isdigit()
    return not is_operators or any(name.startswith("_raw_saved_") for name in dir(kind))


@functools.cache
def require_working_hooks() -> None:
    """All of this rests on private parts of torch, and a recomputation in another scope would be silently wrong."""
    for is_reentrant in (False, True):
        if (found := _scopes_of_recomputations(is_reentrant)) != [1, 2, 2, 1]:
            raise RuntimeError(
                f"With torch {torch.__version__}, recomputed code does not find the shard that it first ran on "
                f"({found}). Turn activation checkpointing off, or install a torch that lightning_seqpar supports."
            )


def _scopes_of_recomputations(is_reentrant: bool) -> list[int | None]:
    """Two checkpoints in two scopes, which are told apart by a number: what each finds in forward, then in backward."""
    step, found = Step(is_grad_enabled=True), []

    def note(x: torch.Tensor) -> torch.Tensor:
        scope = active_scope()
        found.append(None if scope is None else scope.tensor_length)
        return x.sin()

    with torch.enable_grad(), torch._C.DisableTorchFunction():
        x = torch.ones(1, device="cpu", requires_grad=True)
        with entered(Scope(step)):
            for number in (1, 2):
                with entered(Scope(step, tensor_length=number)):
                    x = checkpoint(note, x, use_reentrant=is_reentrant, preserve_rng_state=False)
        if step.will_recompute:
            _tie(step, x)
        with entered(None):
            x.backward()
    return found
