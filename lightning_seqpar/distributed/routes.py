"""A route: an index into rows that lie on other ranks."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.distributed.collectives import Group, all_to_all, group_rank, group_size
from lightning_seqpar.layout.host import to_device


class Route(NamedTuple):
    """Calling it on each rank's rows gives each the rows that it wants. Differentiable."""

    # None if no row leaves its rank.
    group: Group
    sent: Tensor
    send_sizes: list[int]
    receive_sizes: list[int]
    order: Tensor

    @classmethod
    def of(cls, sent: list[np.ndarray], owners: np.ndarray, group: Group, device: torch.device) -> "Route":
        """``sent`` are the rows here that each rank wants, and ``owners`` the ranks of those that this one wants."""
        order = np.argsort(np.argsort(owners, kind="stable"))
        sizes = [len(rows) for rows in sent], np.bincount(owners, minlength=len(sent)).tolist()
        return cls(group, to_device(np.concatenate(sent), device), *sizes, to_device(order, device))

    @classmethod
    def between(
        cls, sources: np.ndarray, ranks: np.ndarray, capacity: int, group: Group, device: torch.device
    ) -> "Route":
        """Each of the ascending ``ranks`` wants a row of ``sources``, which count through ``capacity`` rows a rank."""
        (owners, rows), rank = np.divmod(sources, capacity), group_rank(group)
        sent = np.split(rows[owners == rank], np.searchsorted(ranks[owners == rank], range(1, group_size(group))))
        return cls.of(sent, owners[ranks == rank], None if np.array_equal(owners, ranks) else group, device)

    def __call__(self, x: Tensor) -> Tensor:
        sent = x.index_select(0, self.sent)
        if self.group is None:
            return sent
        return all_to_all(sent, self.send_sizes, self.receive_sizes, self.group).index_select(0, self.order)

    def summed_back(self, wanted: Tensor, rows: int) -> Tensor:
        """The adjoint: each of this rank's ``rows`` gets the sum of what belongs to its copies."""
        if self.group is not None:
            wanted = torch.empty_like(wanted).index_copy_(0, self.order, wanted)
            wanted = all_to_all(wanted, self.receive_sizes, self.send_sizes, self.group)
        return wanted.new_zeros(rows, *wanted.shape[1:]).index_add_(0, self.sent, wanted)
