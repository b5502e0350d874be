"""The data x context x tensor mesh, as one rank sees it."""

import functools
import uuid
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from lightning_seqpar.distributed.collectives import Group, broadcast_object, group_rank, group_size, raw_all_reduce
from lightning_seqpar.distributed.rendezvous import Rendezvous
from lightning_seqpar.distributed.transfer import open_links

# Older releases of torch have only the private name.
_set_timeout: Any = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout


@dataclass(frozen=True)
class Mesh:
    """This rank's groups. ``None`` is a group of one, so ``Mesh()`` is a single device.

    Global rank = (data rank x context size + context rank) x tensor size + tensor rank.
    """

    data: Group = None
    # Attention's own communicator. On one that also carried gradients, K/V would queue behind them.
    context: Group = None
    tensor: Group = None
    data_context: Group = None
    # The same ranks, for gradients that are sent during backward. Ranks may send those at different points of it.
    gradients: Group = None
    # The context x tensor ranks, which all read the same batch.
    peers: Group = None
    device_mesh: DeviceMesh | None = None
    # What parameters are placed on. FSDP's mesh and the tensor mesh must be cut from one parent.
    fsdp_mesh: DeviceMesh | None = None
    tensor_mesh: DeviceMesh | None = None
    # Where the context ranks meet before a collective that user code has led to.
    rendezvous: Rendezvous | None = None
    # FSDP frees weights between their uses, so none may be kept for later.
    frees_weights: bool = False

    def without_context(self) -> "Mesh":
        """The mesh as code on whole sequences sees it: every rank of a context group does the same."""
        return replace(self, context=None, rendezvous=None)

    @property
    def data_rank(self) -> int:
        return group_rank(self.data)

    @property
    def data_size(self) -> int:
        return group_size(self.data)

    @property
    def context_rank(self) -> int:
        return group_rank(self.context)

    @property
    def context_size(self) -> int:
        return group_size(self.context)

    @property
    def tensor_rank(self) -> int:
        return group_rank(self.tensor)

    @property
    def tensor_size(self) -> int:
        return group_size(self.tensor)

    def __deepcopy__(self, memo: dict) -> "Mesh":
        return self


class _NamedMesh(DeviceMesh):
    """Also answers to the names of ``ModelParallelStrategy``'s mesh, so that code written for that one runs."""

    def __getitem__(self, names: Any) -> DeviceMesh:
        return super().__getitem__(
            tuple(_ALIASES.get(name, name) for name in ([names] if isinstance(names, str) else names))
        )

    def get_group(self, mesh_dim: Any = None) -> Any:
        return super().get_group(_ALIASES.get(mesh_dim, mesh_dim))


_ALIASES = {"data_parallel": "data_context", "tensor_parallel": "tensor"}


def divisors(number: int) -> list[int]:
    return [candidate for candidate in range(1, number + 1) if number % candidate == 0]


def mesh_shape(world_size: int, context_size: int | str, tensor_size: int) -> tuple[int, int, int]:
    """The data, context and tensor sizes."""
    if world_size % tensor_size:
        raise ValueError(
            f"`tensor_parallel_size={tensor_size}` does not divide the {world_size} devices. "
            f"Choose from {divisors(world_size)}."
        )
    left = world_size // tensor_size
    context = context_size if isinstance(context_size, int) else left
    if left % context:
        raise ValueError(
            f"`context_parallel_size={context}` x `tensor_parallel_size={tensor_size}` does not divide the "
            f"{world_size} devices. Choose a `context_parallel_size` from {divisors(left)}."
        )
    return left // context, context, tensor_size


def build_mesh(
    device: torch.device, shape: tuple[int, int, int], shard_size: int | None, timeout: timedelta | None
) -> Mesh:
    """The mesh over all ranks of the default group, with FSDP groups of ``shard_size``. Every rank must call this."""
    replicas = shape[0] * shape[1]
    if shard_size is not None and replicas % shard_size:
        raise ValueError(
            f"`fsdp_shard_size={shard_size}` does not divide the {replicas} data x context ranks. "
            f"Choose from {divisors(replicas)}."
        )
    mesh = _build_mesh(dist.group.WORLD, device, shape, shard_size or replicas, timeout)
    if mesh.context is None:
        return mesh
    store, patience = new_store(mesh.context), timeout or dist.default_pg_timeout
    return replace(mesh, rendezvous=Rendezvous(store, mesh.context_rank, mesh.context_size, patience))


def new_store(group: Group) -> dist.Store:
    """An empty part of the job's key-value store, for the ranks of a group."""
    prefix = f"seqpar/{broadcast_object(uuid.uuid4().hex, group)}"
    return dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())


# Process groups hold sockets and device memory until the job ends, so later Trainers reuse them.
@functools.lru_cache(maxsize=16)
def _build_mesh(
    world: Group, device: torch.device, shape: tuple[int, int, int], shard_size: int, timeout: timedelta | None
) -> Mesh:
    assert world is not None
    backend = dist.get_backend(world)
    if "nccl" not in backend:
        # With a bound device, as Lightning sets it, DeviceMesh makes groups by splitting this one. HCCL cannot.
        world.bound_device_id = None

    def options(size: int) -> Any:
        # gloo and NCCL refuse these generic options, and are given their timeout afterwards.
        is_new = timeout is not None and size < world.size() and not _can_change_timeout(backend)
        return Backend.Options(backend, timeout) if is_new else None  # type: ignore[arg-type]

    def mesh_of(**sizes: int) -> DeviceMesh:
        overrides: Any = {name: each for name, size in sizes.items() if (each := options(size)) is not None}
        shape, names = tuple(sizes.values()), tuple(sizes)
        return init_device_mesh(device.type, shape, mesh_dim_names=names, backend_override=overrides)

    data_size, context_size, tensor_size = shape
    device_mesh = mesh_of(data=data_size, context=context_size, tensor=tensor_size)
    replicas = device_mesh["data", "context"]._flatten("data_context", options(data_size * context_size))
    peers = device_mesh["context", "tensor"]._flatten("context_tensor", options(context_size * tensor_size))
    fsdp_mesh, tensor_mesh = replicas, device_mesh["tensor"]
    if shard_size != replicas.size():
        hybrid = mesh_of(replicate=replicas.size() // shard_size, shard=shard_size, tensor=tensor_size)
        fsdp_mesh, tensor_mesh = hybrid["replicate", "shard"], hybrid["tensor"]
    for mesh in (device_mesh, replicas, peers, fsdp_mesh, tensor_mesh):
        for group in mesh.get_all_groups() if timeout is not None and _can_change_timeout(backend) else ():
            _set_timeout(timeout, group)

    rings = device_mesh.mesh.transpose(1, 2).flatten(0, 1).tolist()
    copies = device_mesh.mesh.flatten(0, 1).T.tolist()
    groups: dict[str, Any] = {
        "data": device_mesh.get_group("data"),
        "context": dist.new_subgroups_by_enumeration(rings, timeout, group_desc="seqpar_attention")[0],
        "tensor": device_mesh.get_group("tensor"),
        "data_context": replicas.get_group(),
        "gradients": dist.new_subgroups_by_enumeration(copies, timeout, group_desc="seqpar_gradients")[0],
        "peers": peers.get_group(),
    }
    in_use = {name: group for name, group in groups.items() if group.size() > 1}
    for group in in_use.values():
        # NCCL needs every rank in a group's first call, which a sparse ring step does not give it.
        raw_all_reduce(torch.zeros(1, device=device), group)
    if context_size > 1:
        open_links(in_use["context"], device)
    device_mesh.__class__ = _NamedMesh
    return Mesh(**in_use, device_mesh=device_mesh, fsdp_mesh=fsdp_mesh, tensor_mesh=tensor_mesh)


def _can_change_timeout(backend: str) -> bool:
    return "gloo" in backend or "nccl" in backend
