"""Point-to-point transfers that run beside compute, and the count of what attention sends."""

import time
import weakref
from collections.abc import Iterator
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
    """One send and one receive, posted together. Either may be ``None``; peers are ranks of ``group``.

    NCCL and HCCL run a group's transfers in order, so all ranks must post theirs in one agreed order.
    """

    def __init__(self, group: ProcessGroup, send: Tensor | None, to: int, receive: Tensor | None, source: int) -> None:
        self._traffic = traffic(group)
        self._received = self._landing = receive
        # gloo reads and writes raw pointers, which must be on the host.
        on_host = dist.get_backend(group) == "gloo"
        operations = []
        if receive is not None:
            if on_host and not receive.is_cpu:
                self._landing = torch.empty_like(receive, device="cpu")
            operations.append(dist.P2POp(dist.irecv, self._landing, group=group, group_peer=source))  # type: ignore[arg-type]
        if send is not None:
            send = (send.cpu() if on_host else send).contiguous()
            self._traffic.bytes_sent += send.nbytes
            operations.append(dist.P2POp(dist.isend, send, group=group, group_peer=to))
        self._sent = send
        self._pending = dist.batch_isend_irecv(operations) if operations else []

    def received(self) -> Tensor | None:
        """Wait for the receive alone, where the backend tells it from the send."""
        if self._received is not None:
            self._wait(1)
            if self._landing is not self._received and self._landing is not None:
                self._landing = self._received.copy_(self._landing)
        received, self._received, self._landing = self._received, None, None
        return received

    def finish(self) -> None:
        """Wait for the send too, and let go of its buffer."""
        self._wait(len(self._pending))
        self._sent = None

    def _wait(self, count: int) -> None:
        with self._traffic.waiting():
            for work in self._pending[:count]:
                work.wait()
        del self._pending[:count]
