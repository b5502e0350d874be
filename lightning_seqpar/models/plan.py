"""``context_parallel_plan()``: what a module's author knows and its tensors do not show."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_seqpar.layout.batch import Sequences, rows_and_length
from lightning_seqpar.layout.tree import map_tensors, tensors
from lightning_seqpar.step.boundary import local_part, meet, whole_shaped_output
from lightning_seqpar.step.requests import Attention
from lightning_seqpar.step.scope import WHOLE, Scope, active_scope, continue_in, entered
from lightning_seqpar.step.shard import WholeRows
from lightning_seqpar.step.tensor import gather


def _require_choice(entry: Any, *choices: str) -> None:
    if entry.at not in choices:
        raise ValueError(f"`{type(entry).__name__}(at={entry.at!r})` is unknown. Choose from {list(choices)}.")


@dataclass(frozen=True)
class Stack:
    """This module is a stack of blocks, or one block, that runs on shards.

    Args:
        dim: The sequence dimension of a block's first tensor.
        arguments: For an argument of the blocks, by name: its sequence dimension, or ``None`` if it stays whole.
        at: ``"attention"`` shards only the attention calls inside. That suits any code, but its activations stay whole.
    """

    dim: int = 1
    arguments: Mapping[str, int | None] = field(default_factory=dict)
    at: Literal["blocks", "attention"] = "blocks"

    def __post_init__(self) -> None:
        _require_choice(self, "blocks", "attention")


@dataclass(frozen=True)
class Split:
    """Sharding starts at this module, ahead of any stack. Its tensors stay whole in shape.

    Args:
        dim: The sequence dimension of the first tensor. Other tensors of its rows and length are sharded too.
        at: Shard the module's ``"output"``, as of a patch embedding, or its ``"input"``.
    """

    dim: int = 1
    at: Literal["output", "input"] = "output"

    def __post_init__(self) -> None:
        _require_choice(self, "output", "input")


@dataclass(frozen=True)
class Gather:
    """This module needs more than a shard.

    Args:
        dim: The sequence dimension.
        at: ``"module"`` runs it on each whole document and shards its result again, which suits any mixer of
            tokens but does not scale. ``"output"`` runs it on the shard and ends sharding there.
    """

    dim: int = 1
    at: Literal["module", "output"] = "module"

    def __post_init__(self) -> None:
        _require_choice(self, "module", "output")


@dataclass(frozen=True)
class Convolution:
    """This module is a causal convolution: a token's result reads only itself and a few tokens before it.

    Args:
        dim: The sequence dimension of its input and output.
        width: How many tokens a result reads, its own included. By default, what the ``Conv1d`` layers in it add up to.
    """

    dim: int = 2
    width: int | None = None

    def __post_init__(self) -> None:
        if self.width is not None and self.width < 1:
            raise ValueError(f"`Convolution(width={self.width})` must be at least 1.")


@dataclass(frozen=True)
class Recurrence:
    """This module is a causal recurrence whose heads do not read each other. It must accept any number of heads.

    Args:
        dim: The sequence dimension of its per-token arguments and of its output.
        head_dim: Their dimension of heads, or of channels. An argument with fewer has one for each group of neighbours.
        shared: The per-token arguments that have no heads.
        per_head: The arguments, parameters and buffers that have a value for each head along dimension 0.
        offsets: A keyword that takes where the documents start in one row, and where the last ends, if it has one.
    """

    dim: int = 1
    head_dim: int = 2
    shared: Sequence[str] = ()
    per_head: Sequence[str] = ()
    offsets: str | None = None

    def __post_init__(self) -> None:
        if min(self.dim, self.head_dim) < 0 or self.head_dim in (int(self.dim == 0), self.dim):
            raise ValueError(
                f"`Recurrence(dim={self.dim}, head_dim={self.head_dim})` needs rows, sequence and heads in three "
                "different dimensions, counted from 0."
            )
        if isinstance(self.shared, str) or isinstance(self.per_head, str):
            raise TypeError("`Recurrence` takes lists of names for `shared` and `per_head`.")


@dataclass(frozen=True)
class Whole:
    """Nothing in this module is sharded, so it runs as it is on every rank: a vision tower, a text encoder."""


PlanEntry = Attention | Stack | Split | Convolution | Recurrence | Gather | Whole


@torch.compiler.disable
def run_split(split: Split, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    scope = active_scope()
    if scope is None or not scope.may_start_sharding:
        return forward(*args, **kwargs)
    if split.at == "input":
        args, kwargs = _split(scope, (args, kwargs), split.dim)
        return forward(*args, **kwargs)
    with entered(replace(scope, **WHOLE)):
        output = forward(*args, **kwargs)
    return _split(scope, output, split.dim)


def _split(scope: Scope, value: Any, dim: int) -> Any:
    step, first = scope.step, next((x for x in tensors(value) if x.ndim > max(dim, 1)), None)
    if first is None:
        raise ValueError(f"`Split(dim={dim})` found no tensor with rows and a sequence along that dimension.")
    shape = rows_and_length(first, dim)
    # From here on, `current_shard()` and the mixin's helpers mean these sequences.
    rows = next((shard for shard in step.shards if shard.documents.shape == shape), None)
    if rows is None:
        step.add(rows := WholeRows(Sequences((), "", shape, first.device, {}, {}, {}, False, step.host), step.mesh))
    continue_in(replace(scope, shard=rows))
    if step.mesh.context is None:
        return value
    shard = step.inner_shard(rows.documents, first.device, is_row_free=False)
    meet(shard, "a `Split()`")

    def cut(x: Tensor) -> Tensor:
        if x.ndim < 3 or rows_and_length(x, dim) != shape:
            return x
        return whole_shaped_output(
            local_part(x, shard, dim % x.ndim), shard, int(dim == 0), dim % x.ndim, with_padding=True
        )

    return map_tensors(value, cut)


@torch.compiler.disable
def gather_output(name: str, dim: int, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    output, scope = forward(*args, **kwargs), active_scope()
    shard = scope.resolve() if scope is not None and scope.is_local else None
    if scope is None or shard is None:
        return map_tensors(output, gather)
    local = tuple(shard.valid.shape)
    if not any(rows_and_length(x, dim) == local for x in tensors(output)):
        raise ValueError(f"`Gather(dim={dim})` found no shard of {shard.layout} in the output of {name!r}.")
    continue_in(replace(scope, **WHOLE))
    return map_tensors(output, lambda x: shard.gather(gather(x), dim) if rows_and_length(x, dim) == local else x)
