"""Moving a sharded tensor's rows between the ranks, without any of them holding all."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from lightning_seqpar.distributed.collectives import all_to_all
from lightning_seqpar.layout.host import to_device
from lightning_seqpar.step.placement import Placement, numbers_within


def moved_rows(placement: Placement, local: Tensor, sources: np.ndarray, ranks: np.ndarray, purpose: str) -> Tensor:
    """Give each of the ascending ``ranks`` the row that ``sources`` names, as an index would. Differentiable."""
    mesh, (owners, rows) = placement.mesh, np.divmod(sources, placement.capacity)
    is_sent, is_received = owners == mesh.context_rank, ranks == mesh.context_rank
    if len(local) < placement.capacity:
        local = F.pad(local, (0, 0) * (local.ndim - 1) + (0, placement.capacity - len(local)))
    sent = local.index_select(0, to_device(rows[is_sent], local.device))
    if np.array_equal(owners, ranks):
        return sent
    placement.meet(purpose)
    out, back = (np.bincount(x, minlength=mesh.context_size).tolist() for x in (ranks[is_sent], owners[is_received]))
    order = np.argsort(np.argsort(owners[is_received], kind="stable"))
    return all_to_all(sent, out, back, mesh.context).index_select(0, to_device(order, local.device))


def evened(owners: np.ndarray, size: int) -> np.ndarray:
    """New owners, so that no rank has more than an even share and as few items as possible move."""
    counts, share = np.bincount(owners, minlength=size), -(-len(owners) // size)
    surplus, result = np.flatnonzero(numbers_within(owners) >= share), owners.copy()
    result[surplus] = np.repeat(np.arange(size), np.maximum(share - counts, 0))[: len(surplus)]
    return result
