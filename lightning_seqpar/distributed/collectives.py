"""Collectives. ``group=None`` is a group of one, on which each is the identity.

The ``raw_`` functions are not differentiable. The others have their true adjoint as backward.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_seqpar.distributed.transfer import traffic

Group = ProcessGroup | None

# torch 2.13 renamed these two.
_gather_into = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter_into = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def group_size(group: Group) -> int:
    return 1 if group is None else group.size()


def group_rank(group: Group) -> int:
    return 0 if group is None else group.rank()


def raw_all_reduce(x: Tensor, group: Group, op: Any = dist.ReduceOp.SUM) -> Tensor:
    if group_size(group) == 1:
        return x
    total = x.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, op, group)
    return total


def raw_all_gather(x: Tensor, dim: int, group: Group) -> Tensor:
    """Concatenate every rank's equally shaped ``x`` along ``dim``."""
    if group_size(group) == 1:
        return x
    part = x.detach().movedim(dim, 0).contiguous()
    whole = part.new_empty(group_size(group) * len(part), *part.shape[1:])
    _gather_into(whole, part, group=group)
    return whole.movedim(0, dim)


def raw_reduce_scatter(x: Tensor, dim: int, group: Group) -> Tensor:
    """This rank's equal slice, along ``dim``, of the sum of every rank's ``x``."""
    if group_size(group) == 1:
        return x
    whole = x.detach().movedim(dim, 0).contiguous()
    part = whole.new_empty(len(whole) // group_size(group), *whole.shape[1:])
    _reduce_scatter_into(part, whole, group=group)
    return part.movedim(0, dim)


def raw_all_to_all(x: Tensor, send_sizes: list[int], receive_sizes: list[int], group: ProcessGroup) -> Tensor:
    """Send ``send_sizes[r]`` rows of ``x`` to rank ``r``; return those that arrive, in rank order."""
    meter, received = traffic(group), x.new_empty(sum(receive_sizes), *x.shape[1:])
    meter.bytes_sent += (len(x) - send_sizes[group.rank()]) * x.shape[1:].numel() * x.element_size()
    with meter.waiting():
        dist.all_to_all_single(received, x.detach().contiguous(), receive_sizes, send_sizes, group)
    return received


def gather_objects(value: Any, group: Group) -> list[Any]:
    """Every rank's picklable ``value``, in rank order."""
    values = [value] * group_size(group)
    if len(values) > 1:
        dist.all_gather_object(values, value, group)
    return values


def broadcast_object(value: Any, group: Group) -> Any:
    """The picklable ``value`` of the group's first rank."""
    box = [value]
    if group_size(group) > 1:
        dist.broadcast_object_list(box, group=group, group_src=0)
    return box[0]


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Callable, backward: Callable) -> Tensor:
        ctx.pair = backward, forward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Paired.apply(gradient, *ctx.pair), None, None


def paired(x: Tensor, forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply ``forward`` to ``x``, and ``backward`` to its gradient."""
    return _Paired.apply(x, forward, backward)


def all_reduce(x: Tensor, group: Group) -> Tensor:
    total = partial(raw_all_reduce, group=group)
    return x if group_size(group) == 1 else paired(x, total, total)


def all_gather(x: Tensor, dim: int, group: Group) -> Tensor:
    if group_size(group) == 1:
        return x
    return paired(x, partial(raw_all_gather, dim=dim, group=group), partial(raw_reduce_scatter, dim=dim, group=group))


def all_to_all(x: Tensor, send_sizes: list[int], receive_sizes: list[int], group: ProcessGroup) -> Tensor:
    there = partial(raw_all_to_all, send_sizes=send_sizes, receive_sizes=receive_sizes, group=group)
    return paired(x, there, partial(there, send_sizes=receive_sizes, receive_sizes=send_sizes))
