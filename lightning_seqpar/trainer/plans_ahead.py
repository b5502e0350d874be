"""Planning the next batch while the device still works on this one. A large group's plan takes tens of milliseconds."""

from collections.abc import Hashable
from typing import Any

from lightning.pytorch import Trainer

from lightning_seqpar.attention.schedule import schedule
from lightning_seqpar.layout.batch import find_sequences
from lightning_seqpar.layout.host import HostCopies
from lightning_seqpar.layout.layout import Layout
from lightning_seqpar.layout.reach import Reach
from lightning_seqpar.models.shard_choice import prefixes_in
from lightning_seqpar.step.scope import plan_key
from lightning_seqpar.step.shard import Settings, Shard
from lightning_seqpar.trainer import private
from lightning_seqpar.trainer.accumulation import ReadAhead, is_last_batch


class PlansAhead:
    """Expects the next step to cut its batch as the last one did. A plan that it does not ask for is dropped."""

    def __init__(self) -> None:
        # For each way of cutting: its masks, each with its Ulysses size.
        self._ways: list[tuple[Settings, set[tuple[Any, int]]]] = []
        self._layouts: dict[Hashable, Layout] = {}

    def note(self, shards: list[Shard]) -> None:
        self._ways = [(shard.settings, shard.masks) for shard in shards if shard.masks]

    def take(self) -> dict[Hashable, Layout]:
        layouts, self._layouts = self._layouts, {}
        return layouts

    def prepare(self, batch: Any, size: int, rank: int) -> None:
        host = HostCopies()
        try:
            found = [(each, each.documents) for each in find_sequences(batch, "auto", host)]
        except ValueError:
            # A transfer hook may yet mend the batch. If none does, its own step raises.
            return
        for sequences, documents in found:
            for settings, masks in self._ways:
                is_shared = settings.pools_rows and settings.share_prefixes
                prefixes = prefixes_in(sequences.known, documents, host) if is_shared else None
                layout = settings.plan(documents, size, prefixes)
                self._layouts[plan_key(documents, settings, prefixes)] = layout
                layout.slots()
                for mask, ulysses_size in masks:
                    if isinstance(mask, Reach):
                        schedule(layout.merged(ulysses_size), mask, rank // ulysses_size)


def next_batch(trainer: Trainer, read_ahead: ReadAhead) -> Any:
    """The next training batch, if workers load it. In this process, loading early would draw other random numbers."""
    has_workers = all(getattr(loader, "num_workers", 0) for loader in read_ahead.loaders)
    is_pulled = isinstance(private.fetcher_of(trainer.fit_loop), private.PrefetchingFetcher)
    return next(iter(read_ahead.peek(1)), None) if has_workers and is_pulled and not is_last_batch(trainer) else None
