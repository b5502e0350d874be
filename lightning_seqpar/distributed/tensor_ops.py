"""Megatron's conjugate pairs, for tensor-parallel layers.

Tensor-parallel ranks hold one replicated loss, so a replicated tensor has the same, whole gradient on each of them.
Every operation is the identity on a group of one. Parts are cut as ``torch.chunk`` and DTensor cut them, so any length
works; a gather that is not told the ``length`` asks the other ranks for their sizes.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lightning_seqpar.distributed.collectives import (
    Group,
    group_rank,
    group_size,
    paired,
    raw_all_gather,
    raw_all_reduce,
    raw_reduce_scatter,
)
from lightning_seqpar.distributed.dtypes import accumulation_dtype


def part_range(length: int, size: int, rank: int) -> tuple[int, int]:
    """The start and length of a rank's part."""
    chunk = -(-length // size)
    start = min(chunk * rank, length)
    return start, min(chunk, length - start)


def _padded(x: Tensor, dim: int, length: int) -> Tensor:
    missing = list(x.shape)
    missing[dim] = length - x.shape[dim]
    return torch.cat([x, x.new_zeros(missing)], dim) if missing[dim] else x


def _in_fp32(reduce: Callable[[Tensor], Tensor], fp32: bool) -> Callable[[Tensor], Tensor]:
    return (lambda x: reduce(x.to(accumulation_dtype(x.dtype))).to(x.dtype)) if fp32 else reduce


def _own_part(x: Tensor, dim: int, group: Group) -> Tensor:
    part = x.narrow(dim, *part_range(x.shape[dim], group_size(group), group_rank(group)))
    return part.clone(memory_format=torch.contiguous_format)


def _gather(x: Tensor, dim: int, length: int, group: Group) -> Tensor:
    whole = raw_all_gather(_padded(x, dim, -(-length // group_size(group))), dim, group)
    return whole.narrow(dim, 0, length).contiguous()


def _reduce_scatter(x: Tensor, dim: int, group: Group) -> Tensor:
    length, size = x.shape[dim], group_size(group)
    part = raw_reduce_scatter(_padded(x, dim, length + -length % size), dim, group)
    return part.narrow(dim, 0, part_range(length, size, group_rank(group))[1]).contiguous()


def whole_length(x: Tensor, dim: int, length: int | None, group: Group) -> int:
    sizes = [x.shape[dim]]
    if length is None:
        sizes = raw_all_gather(torch.tensor(sizes, device=x.device), 0, group).tolist()
    total, size = sum(sizes) if length is None else length, group_size(group)
    ranks = range(size) if length is None else [group_rank(group)]
    if sizes != [part_range(total, size, rank)[1] for rank in ranks]:
        raise ValueError(f"Parts of sizes {sizes} are not how `torch.chunk` cuts a length of {total} into {size}.")
    return total


def _same(x: Tensor) -> Tensor:
    return x.view_as(x)


@torch.compiler.disable
def copy_to_tensor_group(x: Tensor, group: Group, *, fp32: bool = False) -> Tensor:
    """The identity; backward sums. Put it before a column-parallel layer."""
    return x if group_size(group) == 1 else paired(x, _same, _in_fp32(partial(raw_all_reduce, group=group), fp32))


@torch.compiler.disable
def reduce_from_tensor_group(x: Tensor, group: Group, *, fp32: bool = False) -> Tensor:
    """The sum; backward is the identity. Put it after a row-parallel layer."""
    return x if group_size(group) == 1 else paired(x, _in_fp32(partial(raw_all_reduce, group=group), fp32), _same)


def scatter_to_tensor_group(x: Tensor, group: Group) -> Tensor:
    """This rank's part of the last dimension; backward gathers."""
    return scatter_to_sequence_group(x, group, -1)


def gather_from_tensor_group(x: Tensor, group: Group, *, length: int | None = None) -> Tensor:
    """All parts of the last dimension; backward keeps this rank's."""
    return gather_from_sequence_group(x, group, -1, length=length, sum_gradient=False)


@torch.compiler.disable
def scatter_to_sequence_group(x: Tensor, group: Group, dim: int = 1) -> Tensor:
    """This rank's part of a replicated sequence; backward gathers."""
    if group_size(group) == 1:
        return x
    return paired(
        x, partial(_own_part, dim=dim, group=group), partial(_gather, dim=dim, length=x.shape[dim], group=group)
    )


@torch.compiler.disable
def gather_from_sequence_group(
    x: Tensor, group: Group, dim: int = 1, *, length: int | None = None, sum_gradient: bool = True, fp32: bool = False
) -> Tensor:
    """The whole sequence. Backward reduce-scatters, as a column-parallel layer after it needs.

    Before replicated work, pass ``sum_gradient=False``: backward then keeps this rank's part.
    """
    if group_size(group) == 1:
        return x
    forward = partial(_gather, dim=dim, length=whole_length(x, dim, length, group), group=group)
    backward = partial(_reduce_scatter if sum_gradient else _own_part, dim=dim, group=group)
    return paired(x, forward, _in_fp32(backward, fp32))


@torch.compiler.disable
def reduce_scatter_to_sequence_group(x: Tensor, group: Group, dim: int = 1, *, fp32: bool = False) -> Tensor:
    """This rank's part of the sum; backward gathers. Put it after a row-parallel layer."""
    if group_size(group) == 1:
        return x
    forward = _in_fp32(partial(_reduce_scatter, dim=dim, group=group), fp32)
    return paired(x, forward, partial(_gather, dim=dim, length=x.shape[dim], group=group))
