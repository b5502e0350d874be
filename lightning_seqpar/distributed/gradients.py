"""Gradients of a model whose parameters are partly sharded."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_seqpar.distributed.collectives import Group, group_size, raw_all_reduce
from lightning_seqpar.layout.host import to_device

_BUCKET_BYTES = 2**26


def local(x: Tensor) -> Tensor:
    """This rank's part of a DTensor, or a plain tensor itself."""
    return x.to_local() if isinstance(x, DTensor) else x


def is_offloaded(x: Tensor) -> bool:
    """Whether FSDP keeps this shard on the host, where its mesh's collectives cannot reach it."""
    return isinstance(x, DTensor) and x.device.type != x.device_mesh.device_type


def working_device(x: Tensor) -> torch.device:
    return torch.device(x.device_mesh.device_type) if isinstance(x, DTensor) and is_offloaded(x) else x.device


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def shard_count(x: Tensor) -> int:
    """Into how many different parts a tensor is split."""
    if not isinstance(x, DTensor):
        return 1
    return math.prod(x.device_mesh.size(dim) for dim, how in enumerate(x.placements) if not how.is_replicate())


@torch.no_grad()
def gradient_norm(parameters: Iterable[Tensor]) -> Tensor:
    """The 2-norm of all gradients as one device would see it, whichever are sharded. Every rank must call this."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if not gradients:
        return torch.zeros(())
    world = dist.group.WORLD if dist.is_initialized() else None
    squares = [
        torch.linalg.vector_norm(local(gradient), dtype=torch.promote_types(gradient.dtype, torch.float32)).square()
        * (shard_count(gradient) / group_size(world))
        for gradient in gradients
    ]
    device = working_device(gradients[0])
    return raw_all_reduce(torch.stack([x.to(device) for x in squares]).sum(), world).sqrt()


def used_on_any_rank(is_used: dict[Tensor, bool], group: Group) -> dict[Tensor, bool]:
    """For each parameter, from this rank's own answers."""
    if group is None or not is_used:
        return is_used
    own = np.array(list(is_used.values()), dtype=np.int32)
    counts = raw_all_reduce(to_device(own, working_device(next(iter(is_used)))), group)
    # A rank that has used them all need not wait for the answer.
    return is_used if own.all() else dict(zip(is_used, map(bool, counts.tolist()), strict=True))


@torch.no_grad()
def reduce_gradients(parameters: list[Tensor], group: Group, *, mean: bool) -> None:
    """Sum or average the gradients over a group, in a few large messages."""
    if group is None:
        return

    def reduce(flat: Tensor) -> None:
        dist.all_reduce(flat.div_(group.size()) if mean else flat, group=group)

    gradients: dict[Tensor, Tensor] = {}
    # A parameter that only some ranks have used must still take part on all.
    for parameter, is_used in used_on_any_rank({x: x.grad is not None for x in parameters}, group).items():
        if is_used:
            parameter.grad = own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients[parameter] = own.to_dense() if own.is_sparse else local(own)
    _in_flat_messages(list(gradients.values()), reduce)
    for parameter, total in gradients.items():
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = total.to_sparse(parameter.grad.sparse_dim())


def broadcast_tensors(tensors: list[Tensor], group: Group) -> None:
    """Overwrite them with those of the group's first rank. A graph that has saved one stays valid."""
    if group is not None:
        _in_flat_messages(
            [x.data for x in tensors if x.numel()],
            lambda flat: dist.broadcast(flat.view(torch.uint8), group=group, group_src=0),
        )


def _in_flat_messages(tensors: list[Tensor], collective: Callable[[Tensor], object]) -> None:
    for bucket in in_buckets(tensors, _BUCKET_BYTES):
        flat = torch.cat([x.flatten() for x in bucket])
        collective(flat)
        for x, part in zip(bucket, flat.split([x.numel() for x in bucket]), strict=True):
            x.copy_(part.view_as(x))


def in_buckets(tensors: list[Tensor], limit: int) -> Iterator[list[Tensor]]:
    """Lists of one dtype and about ``limit`` bytes, each as soon as it is full."""
    filling: dict[torch.dtype, list[Tensor]] = {}
    sizes: Counter[torch.dtype] = Counter()
    for x in tensors:
        filling.setdefault(x.dtype, []).append(x)
        sizes[x.dtype] += x.numel() * x.itemsize // shard_count(x)
        if sizes[x.dtype] >= limit:
            del sizes[x.dtype]
            yield filling.pop(x.dtype)
    yield from filling.values()
