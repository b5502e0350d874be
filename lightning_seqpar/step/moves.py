"""Moving a sharded tensor's rows between the ranks, without any of them holding all."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from lightning_seqpar.distributed.routes import Route
from lightning_seqpar.step.placement import Placement, numbers_within


def moved_rows(placement: Placement, local: Tensor, sources: np.ndarray, ranks: np.ndarray, purpose: str) -> Tensor:
    """Give each of the ascending ``ranks`` the row that ``sources`` names, as an index would. Differentiable."""
    route = Route.between(sources, ranks, placement.capacity, placement.mesh.context, local.device)
    if len(local) < placement.capacity:
        local = F.pad(local, (0, 0) * (local.ndim - 1) + (0, placement.capacity - len(local)))
    if route.group is not None:
        placement.meet(purpose)
    return route(local)


def evened(owners: np.ndarray, size: int) -> np.ndarray:
    """New owners, so that no rank has more than an even share and as few items as possible move."""
    counts, share = np.bincount(owners, minlength=size), -(-len(owners) // size)
    surplus, result = np.flatnonzero(numbers_within(owners) >= share), owners.copy()
    result[surplus] = np.repeat(np.arange(size), np.maximum(share - counts, 0))[: len(surplus)]
    return result
