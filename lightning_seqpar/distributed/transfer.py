"""Point-to-point transfers that run beside compute, and the count of what attention sends."""

import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


@dataclass
class Traffic:
    """Running totals for one group on this rank."""

    bytes_sent: int = 0
    seconds_waiting: float = 0.0

    @contextmanager
    def waiting(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds_waiting += time.perf_counter() - start


_TRAFFIC: weakref.WeakKeyDictionary[ProcessGroup, Traffic] = weakref.WeakKeyDictionary()


def traffic(group: ProcessGroup) -> Traffic:
    return _TRAFFIC.setdefault(group, Traffic())


class Transfer:
    """Tensors for one peer and buffers to fill from another, posted together. Peers are ranks of ``group``.

    NCCL and HCCL run a group's transfers in order, so all ranks must post theirs in one agreed order.
    """

    def __init__(
        self, group: ProcessGroup, send: Sequence[Tensor], to: int, receive: Sequence[Tensor], source: int
    ) -> None:
        self._traffic = traffic(group)
        # gloo reads and writes raw pointers, which must be on the host.
        on_host = dist.get_backend(group) == "gloo"
        self._received = receive
        self._landings = [torch.empty_like(x, device="cpu") if on_host and not x.is_cpu else x for x in receive]
        self._sent = [(x.cpu() if on_host else x).contiguous() for x in send]
        self._traffic.bytes_sent += sum(x.nbytes for x in send)
        operations = [dist.P2POp(dist.irecv, x, group=group, group_peer=source) for x in self._landings]
        operations += [dist.P2POp(dist.isend, x, group=group, group_peer=to) for x in self._sent]
        self._pending = dist.batch_isend_irecv(operations) if operations else []

    def received(self) -> Sequence[Tensor]:
        """Wait for the receives alone, where the backend tells them from the sends."""
        self._wait(len(self._received))
        for x, landing in zip(self._received, self._landings, strict=True):
            if landing is not x:
                x.copy_(landing)
        received, self._received, self._landings = self._received, (), []
        return received

    def finish(self) -> None:
        """Wait for the sends too, and let go of their buffers."""
        self._wait(len(self._pending))
        self._sent = []

    def _wait(self, count: int) -> None:
        with self._traffic.waiting():
            for work in self._pending[:count]:
                work.wait()
        del self._pending[:count]


def open_links(group: ProcessGroup, device: torch.device) -> None:
    """Send a value between every two ranks.

    NCCL allocates a link's buffers at its first use, which for a rare pair could come when memory is already full.
    """
    size, rank = group.size(), group.rank()
    for offset in range(1, size):
        sent, landing = torch.zeros(1, device=device), torch.empty(1, device=device)
        Transfer(group, [sent], (rank + offset) % size, [landing], (rank - offset) % size).finish()
