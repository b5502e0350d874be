"""Tensor-parallel layers: DTensor parameters, with each rank computing on its own part."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, update_wrapper
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_seqpar.distributed import tensor_ops as ops
from lightning_seqpar.distributed.collectives import Group, group_rank, group_size
from lightning_seqpar.distributed.gradients import local
from lightning_seqpar.layout.tree import first_float, rebuild
from lightning_seqpar.step.scope import active_scope, continue_in
from lightning_seqpar.step.sharing import embed


@dataclass(eq=False)
class TensorGroup:
    """What the tensor-parallel layers of one module tree share."""

    group: Group
    # The last input that was copied to the group, so that q, k and v share one all-reduce in backward.
    copied: tuple[Tensor, Tensor] | None = None
    # The length of the split sequence, for calls outside a step.
    length: int | None = None

    def __deepcopy__(self, memo: dict) -> "TensorGroup":
        return self

    def copy(self, x: Tensor) -> Tensor:
        if self.copied is None or self.copied[0] is not x:
            self.copied = x, ops.copy_to_tensor_group(x, self.group)
        return self.copied[1]

    @torch.compiler.disable
    def gather_sequence(self, x: Tensor, *, sum_gradient: bool) -> Tensor:
        scope = active_scope()
        length = self.length if scope is None else scope.tensor_length
        return ops.gather_from_sequence_group(x, self.group, length=length, sum_gradient=sum_gradient)

    def split(self, x: Tensor) -> Tensor:
        return ops.scatter_to_sequence_group(x, self.group)

    def join(self, x: Tensor, length: int) -> Tensor:
        return ops.gather_from_sequence_group(x, self.group, length=length, sum_gradient=False)


def wrap(module: nn.Module, wrapper: Callable, *arguments: Any) -> None:
    """For good, as the weights stay sharded after the run."""
    module.forward = update_wrapper(partial(wrapper, *arguments, module.forward), module.forward, updated=())


@torch.compiler.disable
def _mark(*, is_lasting: bool = False, **changes: Any) -> None:
    """Tell dropout whether the activations from here on differ between the tensor ranks."""
    if (scope := active_scope()) is not None:
        continue_in(replace(scope, **changes), is_lasting=is_lasting and not scope.is_in_block)


def linear_on_part(module: nn.Linear, bias_share: float, forward: Callable, x: Tensor) -> Tensor:
    bias = None if module.bias is None else local(module.bias) * bias_share
    return F.linear(x, local(module.weight), bias)


def column(shared: TensorGroup, enters_by: str, features: int | None, forward: Callable, x: Tensor) -> Tensor:
    """A layer whose output features are split. With ``features``, they are gathered again."""
    if enters_by == "copy":
        x = shared.copy(x) if features is None else ops.copy_to_tensor_group(x, shared.group)
    elif enters_by == "gather":
        x = shared.gather_sequence(x, sum_gradient=True)
    _mark(is_tensor_split=False)
    out = forward(x)
    if features is not None:
        return ops.gather_from_tensor_group(out, shared.group, length=features)
    _mark(is_tensor_split=True)
    return out


def row(shared: TensorGroup, splits_input: bool, splits_sequence: bool, forward: Callable, x: Tensor) -> Tensor:
    """A layer whose input features are split, and whose partial outputs are summed."""
    shared.copied = None
    _mark(is_tensor_split=True)
    out = forward(ops.scatter_to_tensor_group(x, shared.group) if splits_input else x)
    _mark(is_tensor_split=splits_sequence)
    if splits_sequence:
        return ops.reduce_scatter_to_sequence_group(out, shared.group)
    return ops.reduce_from_tensor_group(out, shared.group)


@torch.compiler.disable
def embedding(shared: TensorGroup, module: nn.Embedding, forward: Callable, ids: Tensor) -> Tensor:
    """The module's own forward, which may scale the result, on this rank's rows of the table."""
    look_up = partial(_look_up, shared, module, forward)
    return look_up(ids) if module.max_norm or module.scale_grad_by_freq else embed(look_up, ids)


def _look_up(shared: TensorGroup, module: nn.Embedding, forward: Callable, ids: Tensor) -> Tensor:
    weight, padding = module.weight, module.padding_idx
    first, count = ops.part_range(len(weight), group_size(shared.group), group_rank(shared.group))
    is_here = (ids >= first) & (ids < first + count)
    # An id that no rank has must fail as it does on one device.
    is_here |= (ids < 0) | (ids >= len(weight))
    module._parameters["weight"] = local(weight)  # type: ignore[assignment]
    module.padding_idx = padding - first if padding is not None and first <= padding < first + count else None
    try:
        out = forward((ids - first).where(is_here, 0))
    finally:
        module._parameters["weight"], module.padding_idx = weight, padding  # type: ignore[assignment]
    return ops.reduce_from_tensor_group(out * is_here.unsqueeze(-1), shared.group)


def _on_hidden(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    path, hidden = first_float(value)
    return rebuild(value, {path: function(hidden)})


@torch.compiler.disable(recursive=False)
def split_sequence(shared: TensorGroup, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    """The first block of a stack."""

    def split(hidden: Tensor) -> Tensor:
        shared.length = hidden.shape[1]
        _mark(is_lasting=True, is_tensor_split=True, tensor_length=hidden.shape[1])
        return ops.scatter_to_sequence_group(hidden, shared.group)

    args, kwargs = _on_hidden((args, kwargs), split)
    return forward(*args, **kwargs)


@torch.compiler.disable(recursive=False)
def join_sequence(shared: TensorGroup, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    """The last block of a stack."""
    output = _on_hidden(forward(*args, **kwargs), partial(shared.gather_sequence, sum_gradient=False))
    _mark(is_lasting=True, is_tensor_split=False)
    return output


def run_on_joined_sequence(shared: TensorGroup, module: nn.Module, *, is_split_inside: bool) -> None:
    """Attention or an MLP. If its layers are split, the last of them splits the sequence again."""
    # Hooks stay outside whatever a run wraps around `forward`, which expects the context rank's whole shard.
    module.register_forward_pre_hook(partial(_before_joined, shared, is_split_inside), with_kwargs=True)
    module.register_forward_hook(partial(_after_joined, shared, is_split_inside), prepend=True)


@torch.compiler.disable
def _before_joined(shared: TensorGroup, is_split_inside: bool, module: nn.Module, args: Any, kwargs: Any) -> Any:
    _mark(is_tensor_split=False)
    return _on_hidden((args, kwargs), partial(shared.gather_sequence, sum_gradient=is_split_inside))


@torch.compiler.disable
def _after_joined(shared: TensorGroup, is_split_inside: bool, module: nn.Module, args: Any, output: Any) -> Any:
    _mark(is_tensor_split=True)
    return output if is_split_inside else _on_hidden(output, partial(ops.scatter_to_sequence_group, group=shared.group))
