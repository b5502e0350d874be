"""What ranks must agree on before a step, so that a difference is an error and not a hang."""

import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_seqpar.distributed.collectives import Group, gather_objects, group_rank, raw_all_gather
from lightning_seqpar.distributed.mesh import Mesh
from lightning_seqpar.layout.tree import leaves

# A large floating-point tensor is compared by this many of its values.
_SAMPLES = 4099


class Status(NamedTuple):
    """What a rank tells the others along with its batch's checksum."""

    # It has no batch after this one.
    is_last: bool = False
    is_stopping: bool = False
    is_idle: bool = False
    # A checksum of its ambient generators.
    streams: int = 0


def fingerprint(batch: Any, *, floats: bool = True) -> int:
    """A checksum of the batch's tensors and strings. Without ``floats``, those count by shape alone."""
    return zlib.crc32(repr(_describe(batch, floats)).encode())


def _describe(batch: Any, floats: bool) -> dict[str, tuple[Any, int]]:
    described: dict[str, tuple[Any, int]] = {}
    for path, leaf in leaves(batch):
        name = ".".join(map(str, path))
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
            values = leaf.detach().flatten()
            if values.is_floating_point():
                values = values[:: len(values) // _SAMPLES + 1] if floats else values[:0]
            described[name] = tuple(leaf.shape), zlib.crc32(values.cpu().contiguous().view(torch.uint8).numpy().data)
        elif isinstance(leaf, str) or (isinstance(leaf, list | tuple) and all(isinstance(x, str) for x in leaf)):
            described[name] = len(leaf), zlib.crc32(repr(leaf).encode())
    return described


def agree(
    batch: Any, status: Status, mesh: Mesh, group: Group, device: torch.device, *, floats: bool = True
) -> list[Status]:
    """Check that peers hold one batch, and return every rank's status. ``group`` is the peers, or all ranks."""
    own = torch.tensor([[fingerprint(batch, floats=floats), *status]], device=device)
    rows = raw_all_gather(own, 0, group).tolist()
    peers = mesh.context_size * mesh.tensor_size
    odd = next((rank for rank, row in enumerate(rows) if row[0] != rows[rank - rank % peers][0]), None)
    if odd is not None:
        described = gather_objects(_describe(batch, floats), group)
        offset = mesh.data_rank * peers - group_rank(group) // peers * peers
        raise _different_batches(described[odd - odd % peers], described[odd], offset + odd - odd % peers, offset + odd)
    return [Status(*row[1:]) for row in rows]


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
