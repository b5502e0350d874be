"""Making sure that all ranks of a group have come to a collective before any of them enters it."""

import time
import zlib
from datetime import timedelta

import torch.distributed as dist

# Between steps, a rank that does not come is most likely in a barrier, from which it sends no word.
_PATIENCE_BETWEEN_STEPS = timedelta(seconds=25)


class _OtherPurpose(RuntimeError):
    pass


class Rendezvous:
    """Turns a collective that only some ranks reach, as under ``if rank == 0:``, from a hang into an error.

    Each rank keeps its progress in the job's key-value store, so no device has to wait.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.store, self.rank, self.timeout = store, rank, timeout
        self.peers = [str(other) for other in range(size) if other != rank]
        self.is_between_steps, self.is_closed = False, False
        self._passed = self._met = 0
        self._purpose = ""
        self._publish()

    def _publish(self) -> None:
        self.store.set(str(self.rank), f"{self._passed}|{self._met}|{self._purpose}")

    def move_on(self) -> None:
        """Say that this rank will join no meeting that it has not joined yet. Every rank calls this equally often."""
        self._passed += 1
        self._publish()

    def meet(self, purpose: str) -> None:
        """Wait until every rank has come for the same purpose."""
        if self.is_closed:
            raise RuntimeError(
                f"The run is over, so {purpose} cannot reach the other ranks' tokens. To keep a result, return it from "
                "the step or call `.clone()` on it there."
            )
        before = self._met, self._purpose
        self._met, self._purpose = self._met + 1, f"{self._passed}: {purpose}"
        self._publish()
        limit = _PATIENCE_BETWEEN_STEPS if self.is_between_steps else self.timeout
        start = time.monotonic()
        try:
            while not all([self._has_come(peer, purpose) for peer in self.store.multi_get(self.peers)]):  # noqa: C419
                waited = time.monotonic() - start
                if waited > limit.total_seconds():
                    raise RuntimeError(_alone(purpose, f"has not come within {limit.total_seconds():.0f} s"))
                time.sleep(min(waited / 8, 0.01))
        except RuntimeError:
            self._met, self._purpose = before
            raise

    def agrees(self, purpose: str, value: str) -> bool:
        """Meet, and tell whether all ranks have the same value."""
        try:
            self.meet(f"{purpose} ({zlib.crc32(value.encode()):x})")
        except _OtherPurpose:
            return False
        return True

    def _has_come(self, progress: bytes, purpose: str) -> bool:
        passed, met, theirs = progress.decode().split("|", 2)
        if int(met) == self._met and theirs != self._purpose:
            raise _OtherPurpose(_alone(purpose, f"has come for {theirs.partition(': ')[2]} instead"))
        if int(met) < self._met and int(passed) > self._passed:
            raise RuntimeError(_alone(purpose, "has gone on without it"))
        return int(met) >= self._met


def _alone(purpose: str, other: str) -> str:
    return (
        f"All ranks that share a sequence must take part in {purpose}, and one of them {other}. Run that line on every "
        "rank, and keep only the printing or saving under `if self.global_rank == 0:`. A sharded result becomes an "
        "ordinary tensor with `.clone()`, and a model runs on one rank alone inside `with self.unsharded():`."
    )
