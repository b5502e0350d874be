"""A net under everything else: replicas compare checksums of their weights and learning rates."""

import zlib
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from lightning_seqpar.distributed.collectives import gather_objects
from lightning_seqpar.distributed.gradients import local
from lightning_seqpar.distributed.mesh import Mesh
from lightning_seqpar.model_parallel.gradient_sync import GradientSync, mesh_dims

# Weights are compared after optimizer steps 1, 2, 4 and so on, and then after every so many.
_INTERVAL = 64
_INTEGERS = {1: torch.uint8, 2: torch.int16}


def is_due(step: int) -> bool:
    return step % _INTERVAL == 0 or (step < _INTERVAL and step.bit_count() == 1)


def rates_checksum(optimizers: Iterable[Optimizer]) -> int:
    rates = [group.get("lr") for optimizer in optimizers for group in optimizer.param_groups]
    # Reading a rate from the device would make the host wait. If it differs, so will the weights.
    return zlib.crc32(repr([float(x) for x in rates if x is not None and getattr(x, "is_cpu", True)]).encode())


def _periods(mesh: Mesh) -> tuple[int, int]:
    """How far apart the ranks with equal parts are: of replicated parameters, and of FSDP's."""
    return mesh.tensor_size, mesh.tensor_size * (mesh.fsdp_mesh.shape[-1] if mesh.fsdp_mesh is not None else 1)


def _compared(sync: GradientSync) -> list[dict[str, Tensor]]:
    """The parameters of those two kinds."""
    named = sync.parameters().items()
    replicated = {name: x for name, x in named if mesh_dims(x) <= {"tensor"}}
    return [replicated, {name: x for name, x in named if {"replicate", "shard"} <= mesh_dims(x)}]


@torch.no_grad()
def _checksum(x: Tensor) -> Tensor:
    """The sum of the bits as integers, which neither the hardware nor the order of additions changes."""
    own = local(x).detach().flatten()
    return own.view(_INTEGERS.get(own.itemsize, torch.int32)).sum(dtype=torch.int32)


def weights_checksums(sync: GradientSync, device: torch.device) -> Tensor:
    """Two numbers, which stay on the device."""
    zero = torch.zeros((), dtype=torch.int32, device=device)
    sums = [[zero, *(_checksum(x).to(device) for x in named.values())] for named in _compared(sync)]
    return torch.stack([torch.stack(each).sum() for each in sums])


def require_equal_rates(rates: list[int], optimizers: Iterable[Optimizer]) -> None:
    if len(set(rates)) > 1:
        own = [float(group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
        every, other = gather_objects(own, dist.group.WORLD), [rate != rates[0] for rate in rates].index(True)
        raise RuntimeError(
            f"The learning rates are {every[0]} on rank 0 and {every[other]} on rank {other}, so the replicas would "
            "drift apart. Set them on every rank, and give a scheduler only values that all ranks have, as those "
            "logged with `sync_dist=True`."
        )


def require_equal_weights(checksums: list[list[int]], sync: GradientSync) -> None:
    """``checksums`` are each rank's two."""
    for kind, period in enumerate(_periods(sync.mesh)):
        odd = next((rank for rank, row in enumerate(checksums) if row[kind] != checksums[rank % period][kind]), None)
        if odd is not None:
            named = _compared(sync)[kind]
            every = gather_objects({name: int(_checksum(x)) for name, x in named.items()}, dist.group.WORLD)
            first, other = every[odd % period], every[odd]
            names = [name for name in first | other if first.get(name) != other.get(name)]
            raise RuntimeError(
                f"Ranks {odd % period} and {odd} should hold the same weights, but {len(names)} differ, first "
                f"{next(iter(names), None)!r}. Something has changed weights or gradients on some ranks only, or by "
                "each rank's own batch or random numbers. Make that change alike on all ranks, or keep the value in a "
                "buffer."
            )
