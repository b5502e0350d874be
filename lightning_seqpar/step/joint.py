"""Attention over a shard together with tokens that every rank holds, as in models that join text and image tokens."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.attention.functional import kernels_used
from lightning_seqpar.distributed.collectives import all_reduce
from lightning_seqpar.layout.documents import Documents
from lightning_seqpar.layout.host import to_device
from lightning_seqpar.layout.planning import layout_of_owners
from lightning_seqpar.step.requests import Request, Role
from lightning_seqpar.step.shard import Shard


class _Joint(NamedTuple):
    """The joint sequence, in which each rank has its own tokens and an equal part of the shared ones."""

    shard: Shard
    # For each of this rank's slots in it, the token of q, k and v to take. Added slots come last.
    sources: Tensor
    real: int


def _plan(shard: Shard, extra: int, is_before: bool) -> _Joint:
    layout, (rows, length) = shard.layout, shard.documents.shape
    owners, slots = np.divmod(shard.slots[0], rows * layout.local_length)
    parts = [(owners, slots + extra * is_before)]
    shared = np.arange(extra) * layout.size // extra, np.arange(extra) + layout.local_length * (not is_before)
    parts.insert(0 if is_before else 1, shared)
    owners, sources = map(np.concatenate, zip(*parts, strict=True))
    joint = Shard(Documents.read((rows, length + extra)), shard.settings, shard.mesh, shard.device, shard.host)
    vars(joint)["layout"] = layout_of_owners(owners, rows, layout.size)
    own = sources[owners == shard.rank]
    return _Joint(joint, to_device(np.pad(own, (0, joint.layout.local_length - len(own))), shard.device), len(own))


def attend_jointly(shard: Shard, request: Request, role: Role, attend: Callable[[Shard, Request], Tensor]) -> Tensor:
    local, is_before = shard.layout.local_length, role.joint == "before"
    extra = request.q.shape[2] - local
    joint = shard.layout.derived(("joint", extra, is_before), lambda: _plan(shard, extra, is_before))

    def on_parts(x: Tensor, dim: int, own: Callable[[Tensor], Tensor], shared: Callable[[Tensor], Tensor]) -> Tensor:
        first, second = x.split([extra, local] if is_before else [local, extra], dim)
        return torch.cat([shared(first), own(second)] if is_before else [own(first), shared(second)], dim)

    mask = request.mask
    if mask is not None and role.mask == "keys":
        mask = on_parts(mask.expand(len(request.q), -1, -1, -1), 3, lambda x: shard.gather(x, 3), lambda x: x)
    q, k, v = (x.index_select(2, joint.sources) for x in (request.q, request.k, request.v))
    before = joint.shard.pairs
    out = attend(joint.shard, replace(request, q=q, k=k, v=v, mask=mask))
    shard.attention_calls, shard.pairs = shard.attention_calls + 1, shard.pairs + joint.shard.pairs - before
    kernels_used(shard.layout).update(kernels_used(joint.shard.layout))
    result = out.new_zeros(*out.shape[:2], local + extra, out.shape[3])
    result = result.index_copy(2, joint.sources[: joint.real], out[:, :, : joint.real])
    return on_parts(result, 2, lambda x: x, lambda x: all_reduce(x, shard.group))
