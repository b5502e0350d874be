"""The running step, and which tokens the running code works on."""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from lightning_seqpar.distributed.mesh import Mesh
from lightning_seqpar.layout.documents import Documents
from lightning_seqpar.layout.host import HostCopies
from lightning_seqpar.layout.layout import Layout
from lightning_seqpar.layout.prefixes import Prefixes
from lightning_seqpar.step.offload import Offloader
from lightning_seqpar.step.shard import Settings, Shard

if TYPE_CHECKING:
    from lightning_seqpar.step.region import Region
    from lightning_seqpar.step.requests import Attention
    from lightning_seqpar.step.scores import ModelLoss
    from lightning_seqpar.step.weighting import LossWeigher

# Called in place of a torch function, with that function as its first argument.
Override = Callable[..., Any]


@dataclass(eq=False)
class Step:
    """One call of ``training_step`` or its like."""

    mesh: Mesh = field(default_factory=Mesh)
    settings: Settings = field(default_factory=Settings)
    host: HostCopies = field(default_factory=HostCopies)
    overrides: Mapping[Callable, Override] = field(default_factory=dict)
    # Those that a lone rank does without, until a model pools its rows.
    spare_overrides: Mapping[Callable, Override] = field(default_factory=dict)
    # Layouts that were planned before the step, by `plan_key`.
    planned: dict[Hashable, Layout] = field(default_factory=dict)
    # In training, all data ranks run the step together.
    is_training: bool = False
    # Gives a micro-batch's mean loss its share of the optimizer step. Set in training only.
    weigher: "LossWeigher | None" = None
    # Entered around a backward pass that the step starts itself.
    reducing: Callable[[], AbstractContextManager] | None = None

    # One for each set of sequences in the batch. Unless the step asked for shards, each stands for whole rows.
    shards: list[Shard] = field(default_factory=list)
    # The batch's tensors that a step on shards got whole.
    whole_inputs: list[Tensor] = field(default_factory=list)
    # The shards that have been cut inside the models.
    inner_shards: dict[Any, Shard] = field(default_factory=dict)
    # The batch's sequences that a transformers model has read.
    read_by_transformers: list[Shard] = field(default_factory=list)
    # For each mask that was compared with its declaration: whether they differ, and the message if they do.
    mask_faults: list[tuple[Tensor, str]] = field(default_factory=list)
    # Why blocks were not sharded, for the warning.
    obstacles: list[str] = field(default_factory=list)
    # A warning for each module that has run on whole documents which are cut.
    gathered: list[str] = field(default_factory=list)
    # Whether `activation_checkpointing` has been applied to a block, and where it has fallen short.
    has_checkpointed: bool = False
    shortfalls: list[str] = field(default_factory=list)
    offloader: Offloader = field(default_factory=Offloader)
    ran_model: bool = False
    # The step has asked for whole sequences, so it may be meant to shard nothing.
    ran_unsharded: bool = False
    # The longest sequence whose attention has been sharded by itself, outside any block.
    attended_whole: int = 0

    # See recomputation.py.
    is_grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    will_recompute: bool = False
    scope_log: list[tuple[int, "Scope", int]] = field(default_factory=list)
    _documents: dict[Any, Documents] = field(default_factory=dict)

    @property
    def local_shards(self) -> list[Shard]:
        """Every shard that is a part of its sequences: those that the step asked for, and those inside the models."""
        return list(dict.fromkeys([*(shard for shard in self.shards if shard.is_local), *self.inner_shards.values()]))

    def add(self, shard: Shard) -> None:
        self.shards.append(shard)
        _switch(_local.scope, is_lasting=True)

    def shard_for(self, layout: Layout) -> Shard:
        for shard in self.shards:
            if shard.layout is layout:
                return shard
        raise ValueError(f"{layout} is not the layout of a batch that this step has sharded.")

    def inner_shard(self, documents: Documents, device: torch.device, *, is_row_free: bool) -> Shard:
        """The shard that a model cuts from these documents. See :meth:`Settings.for_tables` for ``is_row_free``."""
        return self.shard_of(documents, self.settings if is_row_free else self.settings.for_tables(documents), device)

    def shard_of(
        self, documents: Documents, settings: Settings, device: torch.device, prefixes: Prefixes | None = None
    ) -> Shard:
        if (key := (documents, settings, prefixes)) not in self.inner_shards:
            shard = self.inner_shards[key] = Shard(documents, settings, self.mesh, device, self.host, None, prefixes)
            if self.planned and (layout := self.planned.pop(plan_key(*key), None)) is not None:
                vars(shard)["layout"] = layout
        return self.inner_shards[key]

    def plain_documents(self, shape: tuple[int, int]) -> Documents:
        if shape not in self._documents:
            self._documents[shape] = Documents.read(shape)
        return self._documents[shape]


def plan_key(documents: Documents, settings: Settings, prefixes: Prefixes | None) -> Hashable:
    """All that a layout of one group depends on."""
    edges = np.packbits([documents.real, documents.begins]).tobytes()
    return settings, documents.shape, edges, prefixes and prefixes.key


@dataclass(frozen=True)
class Scope:
    step: Step
    # The sequences that the code works on, where that is known. Inside a region, the region's shard.
    shard: Shard | None = None
    # Inside `unsharded()` or a `Whole()` module, where nothing is sharded.
    is_whole: bool = False
    # Inside a block or a model whose tensors are this rank's tokens.
    region: "Region | None" = None
    # The region is one block's, so no change of scope outlasts the block.
    is_in_block: bool = False
    # Inside a transformers text model: the documents of its call, and how its loss is reduced.
    text: Documents | None = None
    loss: "ModelLoss | None" = None
    # Whether that call's rows are one pool, and the prefixes that its documents have in common.
    is_pooled: bool = False
    prefixes: Prefixes | None = None
    # The call's further keywords, which transformers hands on to every attention function.
    passed_along: frozenset[str] = frozenset()
    # What the plan declares about attention here.
    declared: "Attention | None" = None
    # The activations here differ between tensor-parallel ranks.
    is_tensor_split: bool = False
    # The length of the sequence that the tensor-parallel ranks have split between them.
    tensor_length: int | None = None
    # In a recomputation, how many shards the step had when this code first ran.
    shard_count: int | None = None
    # Which tile of the shard a block is running on, if there are several.
    tile: int | None = None
    # Identifies the library's own checkpoint around this code, which enters the scope again by itself.
    own_checkpoint: int | None = None

    @property
    def candidates(self) -> list[Shard]:
        if self.is_whole:
            return []
        return [self.shard] if self.shard else self.step.shards[: self.shard_count]

    def resolve(self) -> Shard | None:
        candidates = self.candidates
        if len(candidates) > 1:
            raise RuntimeError(
                f"This step has {len(candidates)} sets of sequences, so it is not clear which layout applies here. "
                "Pass `layout=batch.layout`, or run the code inside `with self.sharded_as(batch.layout):`."
            )
        return candidates[0] if candidates else None

    @property
    def is_local(self) -> bool:
        """Whether tensors here hold this rank's tokens only."""
        return any(shard.is_local for shard in self.candidates)

    @property
    def may_start_sharding(self) -> bool:
        return not self.is_whole and not self.is_local

    @property
    def cuts_text(self) -> bool:
        """Whether a text model runs on a shard here. On one device, that is the pool of its real tokens."""
        return self.text is not None and self.may_start_sharding and (self.is_pooled or bool(self.step.mesh.context))

    def text_shard(self, device: torch.device, *, pools: bool = True, shares: bool = True) -> Shard:
        """The shard of a text model's call. ``pools`` and ``shares`` say what the code at hand allows."""
        assert self.text is not None
        if not self.is_pooled:
            return self.step.inner_shard(self.text, device, is_row_free=True)
        is_shared = pools and shares and self.prefixes is not None and self.prefixes.documents is self.text
        settings = self.step.settings.pooling(self.text) if pools else replace(self.step.settings, remove_padding=False)
        return self.step.shard_of(self.text, settings, device, self.prefixes if is_shared else None)

    def for_inputs(self, inputs: list[Tensor]) -> "Scope":
        """The scope for a module call: that of the batch which its inputs came from, where they show it."""
        if not self.is_whole and self.region is None:
            for shard in self.step.shards:
                if any(map(shard.holds, inputs)):
                    return replace(self, shard=shard)
        return self

    def documents_of(self, shape: tuple[int, int]) -> Documents:
        """The documents of whole sequences with these rows and length: the batch's, if they are the batch's."""
        step = self.step
        if self.text is not None:
            return self.text if self.text.shape == shape else step.plain_documents(shape)
        # A recomputation must get the answer that forward got.
        if (shape, self.shard) not in step._documents:
            # A text encoder's padding says nothing about a picture that has as many tokens.
            fitting = [
                shard.documents
                for shard in self.candidates
                if shard.documents.shape == shape
                and (shard is self.shard or shard.documents.is_packed or shard not in step.read_by_transformers)
            ]
            if not all(each.equals(fitting[0]) for each in fitting):
                self.resolve()
            step._documents[shape, self.shard] = fitting[0] if fitting else step.plain_documents(shape)
        return step._documents[shape, self.shard]


class _Local(threading.local):
    scope: Scope | None = None


_local = _Local()


def _saved_tensor_hook() -> Callable | None:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def checkpoint_id() -> int:
    return id(_saved_tensor_hook())


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_checkpoint() -> bool:
    """Whether non-reentrant activation checkpointing will run this code again."""
    return "_checkpoint_hook" in getattr(_saved_tensor_hook(), "__qualname__", "")


def active_scope() -> Scope | None:
    """The scope of the running code. If checkpointing may rerun that code, the scope will be there again."""
    scope = _local.scope
    if scope is not None and scope.step.is_grad_enabled:
        hook = _saved_tensor_hook()
        if not torch.is_grad_enabled() or (hook and id(hook) != scope.own_checkpoint):
            scope.step.will_recompute = True
    return scope


@torch.compiler.disable
def current_shard() -> Shard | None:
    """The tokens that the running code works on.

    Inside a sharded block, or in a step that asked for shards, they are this rank's. Elsewhere in a step they are the
    whole batch's, as on one device. It is ``None`` outside a step and inside ``unsharded()``.
    """
    scope = active_scope()
    return None if scope is None else scope.resolve()


def _switch(scope: Scope | None, *, is_lasting: bool = False) -> None:
    _local.scope = scope
    if scope is None or not scope.step.is_grad_enabled or in_backward():
        return
    # A recomputation starts in the scope that its checkpoint started in, and repeats the switches inside it.
    if is_lasting or not in_checkpoint() or checkpoint_id() == scope.own_checkpoint:
        scope.step.scope_log.append((torch.autograd._get_sequence_nr(), scope, len(scope.step.shards)))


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

    ``is_lasting`` says that it may outlive a checkpoint that it begins in.
    """
    _switch(scope, is_lasting=is_lasting)


@torch.compiler.disable
def run_with(changes: dict[str, Any], function: Callable, *args: Any, **kwargs: Any) -> Any:
    """Call a function in a scope with these fields changed."""
    scope = active_scope()
    with entered(scope and replace(scope, **changes)):
        return function(*args, **kwargs)


# The fields of a scope in which nothing is sharded.
WHOLE: dict[str, Any] = {"is_whole": True, "region": None, "text": None, "loss": None}


class _Overrides(TorchFunctionMode):
    def __init__(self, overrides: Mapping[Callable, Override]) -> None:
        self.overrides = overrides

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        override = self.overrides.get(function)
        return function(*args, **kwargs or {}) if override is None else override(function, *args, **kwargs or {})


def overriding(step: Step) -> AbstractContextManager[Any]:
    is_on = any(isinstance(mode, _Overrides) for mode in _get_current_function_mode_stack())
    return _Overrides(step.overrides) if step.overrides and not is_on else nullcontext()


def forget_scope() -> None:
    """A backward that raised has not left its scope."""
    _local.scope = None
