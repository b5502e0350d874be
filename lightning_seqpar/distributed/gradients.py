"""Gradients of a model whose parameters are partly sharded."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_seqpar.distributed.collectives import Group, group_size, raw_all_reduce
from lightning_seqpar.layout.host import to_device

_BUCKET_BYTES = 2**26


def local(x: Tensor) -> Tensor:
    """This rank's part of a DTensor, or a plain tensor itself."""
    return x.to_local() if isinstance(x, DTensor) else x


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
    return raw_all_reduce(torch.stack(squares).sum(), world).sqrt()


@torch.no_grad()
def reduce_gradients(parameters: list[Tensor], group: Group, *, mean: bool) -> None:
    """Sum or average the gradients over a group, in a few large messages."""
    if group is None or not parameters:
        return
    # A parameter that only some ranks have used must still take part on all.
    used = np.array([parameter.grad is not None for parameter in parameters], dtype=np.int32)
    counts = raw_all_reduce(to_device(used, local(parameters[0]).device), group)
    gradients = []
    # A rank that has every gradient need not wait for the answer.
    for parameter, count in zip(parameters, used if used.all() else counts.tolist(), strict=True):
        if count:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients.append(local(parameter.grad))
    for bucket in _buckets(gradients):
        flat = torch.cat([gradient.flatten() for gradient in bucket])
        dist.all_reduce(flat.div_(group.size()) if mean else flat, group=group)
        for gradient, part in zip(bucket, flat.split([gradient.numel() for gradient in bucket]), strict=True):
            gradient.copy_(part.view_as(gradient))


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    for dtype in dict.fromkeys(x.dtype for x in tensors):
        bucket: list[Tensor] = []
        size = 0
        for x in (x for x in tensors if x.dtype == dtype):
            if bucket and size + x.nbytes > _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
            bucket.append(x)
            size += x.nbytes
        yield bucket
