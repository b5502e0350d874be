"""What ranks must agree on before a step, so that a difference is an error and not a hang."""

import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.distributed.collectives import Group, gather_objects, group_rank, group_size, raw_all_gather
from lightning_seqpar.distributed.mesh import Mesh
from lightning_seqpar.layout.host import HostCopies, as_bytes, to_device
from lightning_seqpar.layout.tree import leaves
from lightning_seqpar.rng.ambient import share_ambient_state

# A large floating-point tensor is compared by this many of its values.
_SAMPLES = 4099


class Status(NamedTuple):
    """What a rank tells the others along with its batch's checksum."""

    # It has no batch after this one.
    is_last: bool = False
    is_stopping: bool = False
    is_idle: bool = False
    # The checksum of its ambient generators.
    streams: int = 0


def fingerprint(batch: Any, host: HostCopies | None = None, *, floats: bool = True) -> int:
    """A checksum of the batch's tensors and strings. Without ``floats``, those count by shape alone."""
    return zlib.crc32(repr(_describe(batch, host or HostCopies(), floats)).encode())


def describe_values(values: Any) -> dict[str, tuple[Any, int]]:
    """The shape and a checksum of each tensor and string."""
    return _describe(values, HostCopies(), True)


def _describe(batch: Any, host: HostCopies, floats: bool) -> dict[str, tuple[Any, int]]:
    described: dict[str, tuple[Any, int]] = {}
    compared: dict[str, Tensor] = {}
    for path, leaf in leaves(batch):
        name = ".".join(map(str, path))
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
            described[name], values = (tuple(leaf.shape), 0), host.nearest(leaf)
            if not values.is_floating_point():
                compared[name] = values
            elif floats:
                step = values.numel() // _SAMPLES + 1
                compared[name] = values if step == 1 else values.detach().flatten()[::step]
        elif isinstance(leaf, str) or (isinstance(leaf, list | tuple) and all(isinstance(x, str) for x in leaf)):
            described[name] = len(leaf), zlib.crc32(repr(leaf).encode())
    for name, values in zip(compared, host.read_all(list(compared.values())), strict=True):
        described[name] = described[name][0], zlib.crc32(as_bytes(values).numpy().data)
    return described


def agree(
    batch: Any,
    status: Status,
    mesh: Mesh,
    group: Group,
    device: torch.device,
    host: HostCopies | None = None,
    *,
    floats: bool = True,
) -> list[Status]:
    """Check that peers hold one batch, and return every rank's status. ``group`` is the peers, or all ranks."""
    host = host or HostCopies()
    own = np.array([[fingerprint(batch, host, floats=floats), *status]], dtype=np.int64)
    rows = raw_all_gather(to_device(own, device), 0, group).tolist()
    peers = mesh.context_size * mesh.tensor_size
    odd = next((rank for rank, row in enumerate(rows) if row[0] != rows[rank - rank % peers][0]), None)
    if odd is not None:
        described = gather_objects(_describe(batch, host, floats), group)
        offset = mesh.data_rank * peers - group_rank(group) // peers * peers
        raise _different_batches(described[odd - odd % peers], described[odd], offset + odd - odd % peers, offset + odd)
    return [Status(*row[1:]) for row in rows]


def align_streams(checksums: list[int], mesh: Mesh, group: Group, device: torch.device) -> None:
    """Code that only some peers ran may have drawn random numbers. ``checksums`` are those of ``group``."""
    peers = group_size(mesh.peers)
    first = group_rank(group) // peers * peers
    if len(set(checksums[first : first + peers])) > 1:
        share_ambient_state(mesh.peers, device)


def _different_batches(first: dict, other: dict, first_rank: int, other_rank: int) -> RuntimeError:
    name = next((name for name in {**first, **other} if first.get(name) != other.get(name)), "")
    shapes = [each[name][0] if name in each else None for each in (first, other)]
    how = f"has shape {shapes[0]} and {shapes[1]}" if shapes[0] != shapes[1] else "has different values"
    return RuntimeError(
        f"Ranks {first_rank} and {other_rank} share one batch, but they loaded different batches: {name!r} {how}. "
        "Split data by `trainer.strategy.data_rank` and `trainer.strategy.data_size`, not by the global rank as a "
        "default DistributedSampler does, and draw random numbers only from the default generators. Or let one rank "
        "of each group read for all: `SequenceParallelStrategy(broadcast_batches=True)`."
    )


def require_even(statuses: list[Status], mesh: Mesh) -> None:
    peers = mesh.context_size * mesh.tensor_size
    short = sorted({rank // peers for rank, status in enumerate(statuses) if status.is_last})
    if short and not all(status.is_last for status in statuses):
        raise RuntimeError(
            f"Data ranks {short} have fewer batches than the others, which would wait for them forever. Give every "
            "data rank the same number of batches, or cap them with the Trainer's `limit_*_batches`."
        )
