"""Which shard the running code works on.

A scope belongs to a thread, and backward runs after the step has returned, perhaps on another thread. So a step logs
its scopes, and where activation checkpointing will rerun code that needs one, it ties them to the autograd graph.
"""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_seqpar.distributed.mesh import Mesh
from lightning_seqpar.layout.batch import BatchSpec
from lightning_seqpar.layout.host import HostCopies
from lightning_seqpar.layout.layout import Layout
from lightning_seqpar.layout.tree import tensors
from lightning_seqpar.step.shard import Settings, Shard

# Called in place of a torch function, with that function as its first argument.
Override = Callable[..., Any]


class Probe(Protocol):
    def shorten(self, batch: Any, spec: BatchSpec) -> Any:
        """A short batch in place of one that is about to be sharded."""

    def admit(self, shape: tuple[int, int]) -> None:
        """Give the check up if sharding starts inside the model on sequences too long to run unsharded."""


@dataclass(eq=False)
class Step:
    """One call of ``training_step`` or its like."""

    mesh: Mesh = field(default_factory=Mesh)
    settings: Settings = field(default_factory=Settings)
    host: HostCopies = field(default_factory=HostCopies)
    overrides: Mapping[Callable, Override] = field(default_factory=dict)
    # Maps a micro-batch's count of targets or samples, and the reduction, to the factor for its summed loss.
    loss_scale: Callable[[int, str], Tensor | float] | None = None
    # Set while the first-step check runs.
    probe: Probe | None = None
    # The unsharded side of a probe, which uses the model's own attention and loss.
    is_reference: bool = False
    # Lengths that cross-attention contexts have had in this run.
    context_lengths: set[int] = field(default_factory=set)

    shards: list[Shard] = field(default_factory=list)
    # The batch's tensors that were not sharded, and all of its field names.
    whole_inputs: list[Tensor] = field(default_factory=list)
    batch_keys: set[Any] = field(default_factory=set)
    ran_model: bool = False
    # The step has asked for whole sequences, so it may be meant to shard nothing.
    ran_unsharded: bool = False
    has_pooled: bool = False

    _grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    _will_recompute: bool = False
    _log: list[tuple[int, "Scope"]] = field(default_factory=list)

    def add(self, shard: Shard) -> None:
        self.shards.append(shard)
        _switch(_local.scope, is_lasting=True)

    def shard_for(self, layout: Layout) -> Shard:
        for shard in self.shards:
            if shard.layout is layout:
                return shard
        raise ValueError(f"{layout} is not the layout of a batch that this step has sharded.")


@dataclass(frozen=True)
class Scope:
    step: Step
    shard: Shard | None = None
    # The tensors here are whole sequences.
    is_whole: bool = False
    # Inside `unsharded()`, where nothing may start sharding again.
    is_suspended: bool = False
    in_shard_rng: bool = False
    # The activations here differ between tensor-parallel ranks.
    is_tensor_split: bool = False
    # The length of the sequence that the tensor-parallel ranks have split between them.
    tensor_length: int | None = None
    # Inside a module that runs on one gathered document after another.
    is_per_document: bool = False
    # What the plan declares about attention here, and the transformers model that is running.
    declared: Any = None
    model_call: Any = None
    # In a recomputation, how many shards the step had when this code first ran.
    shard_count: int | None = None

    @property
    def candidates(self) -> list[Shard]:
        if self.is_whole:
            return []
        return [self.shard] if self.shard else self.step.shards[: self.shard_count]

    def resolve(self) -> Shard | None:
        candidates = self.candidates
        if len(candidates) > 1:
            raise RuntimeError(
                f"This step has sharded {len(candidates)} batches, so it is not clear which layout applies here. Pass "
                "`layout=batch.layout`, or run the code inside `with self.sharded_as(batch.layout):`."
            )
        return candidates[0] if candidates else None

    def for_inputs(self, inputs: list[Tensor]) -> "Scope":
        """The scope for a module call: that of the batch which its inputs came from, where they show it."""
        if not self.is_whole:
            for shard in self.step.shards:
                if any(map(shard.holds, inputs)):
                    return replace(self, shard=shard)
        return self


class _Local(threading.local):
    scope: Scope | None = None


_local = _Local()


def _saved_tensor_hook() -> Callable | None:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def active_scope() -> Scope | None:
    """The scope of the running code. If checkpointing may rerun that code, the scope will be there again."""
    scope = _local.scope
    if scope is not None and scope.step._grad_enabled and (not torch.is_grad_enabled() or _saved_tensor_hook()):
        scope.step._will_recompute = True
    return scope


@torch.compiler.disable
def current_shard() -> Shard | None:
    """The shard that the running forward works on, or ``None`` where sequences are whole."""
    scope = active_scope()
    return None if scope is None else scope.resolve()


def _switch(scope: Scope | None, *, is_lasting: bool = False) -> None:
    _local.scope = scope
    if scope is None or not scope.step._grad_enabled or in_backward():
        return
    # A recomputation starts in the scope that its region started in, and repeats the switches inside it.
    if is_lasting or "_checkpoint_hook" not in getattr(_saved_tensor_hook(), "__qualname__", ""):
        entry = replace(scope, shard_count=len(scope.step.shards))
        scope.step._log.append((torch.autograd._get_sequence_nr(), entry))


@contextmanager
def entered(scope: Scope | None) -> Iterator[None]:
    outer = _local.scope
    _switch(scope)
    try:
        yield
    finally:
        _switch(outer)


def continue_in(scope: Scope, *, is_lasting: bool = True) -> None:
    """Use this scope for the rest of the innermost :func:`entered` block.

    ``is_lasting`` says that it may outlive a checkpointed region that it begins in.
    """
    _switch(scope, is_lasting=is_lasting)


class _Overrides(TorchFunctionMode):
    def __init__(self, overrides: Mapping[Callable, Override]) -> None:
        self.overrides = overrides

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        override = self.overrides.get(function)
        return function(*args, **kwargs or {}) if override is None else override(function, *args, **kwargs or {})


def _overriding(step: Step) -> Any:
    return _Overrides(step.overrides) if step.overrides else nullcontext()


def run_step(step: Step, function: Callable[[], Any]) -> Any:
    try:
        with entered(Scope(step)), _overriding(step):
            output = function()
        _tie_scopes(step, output)
        return output
    finally:
        step._log.clear()


def _backward_inside_step(function: Callable, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    if _local.scope is not None and not in_backward():
        _tie_scopes(_local.scope.step, outputs)
    return function(outputs, *args, **kwargs)


BACKWARD_OVERRIDES: dict[Callable, Override] = dict.fromkeys(
    (Tensor.backward, torch.autograd.backward, torch.autograd.grad), _backward_inside_step
)


class _Reentry:
    """Node hooks that put a node's backward, and so any recomputation that it sets off, into a scope."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self.stack = scope, ExitStack()

    def enter(self, _: Any) -> None:
        self.stack.enter_context(entered(self.scope))
        self.stack.enter_context(_overriding(self.scope.step))

    def leave(self, *_: Any) -> None:
        self.stack.close()


def _tie_scopes(step: Step, outputs: Any) -> None:
    if not step._will_recompute or not step._log:
        return
    starts = [start for start, _ in step._log]
    reentries = [_Reentry(scope) for _, scope in step._log]
    nodes: list[Any] = [x.grad_fn for x in tensors(outputs)]
    while nodes:
        node = nodes.pop()
        if node is None or not node.next_functions or "seqpar" in node.metadata:
            continue
        index = bisect_right(starts, node._sequence_nr()) - 1
        if index >= 0:
            node.metadata["seqpar"] = True
            node.register_prehook(reentries[index].enter)
            node.register_hook(reentries[index].leave)
            nodes += [earlier for earlier, _ in node.next_functions]


def forget_scope() -> None:
    """A backward that raised has not left its scope."""
    _local.scope = None
