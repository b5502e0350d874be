"""Refusing an IterableDataset that every data rank reads whole. Only its batches show whether it splits itself."""

import zlib
from typing import Any

import torch
from torch.utils.data import IterableDataset

from lightning_seqpar.distributed.collectives import Group, gather_objects
from lightning_seqpar.layout.host import HostCopies, as_bytes
from lightning_seqpar.layout.tree import tensors


def has_stream(loaders: list[Any]) -> bool:
    return any(isinstance(getattr(loader, "dataset", None), IterableDataset) for loader in loaders)


class RowTally:
    """A checksum of the rows that a data rank has seen, in whatever order."""

    def __init__(self, data: Group) -> None:
        self.data, self.total, self.batches = data, 0, 0

    def add(self, batch: Any, host: HostCopies) -> None:
        dense = [x for x in tensors(batch) if x.layout == torch.strided and not x.is_nested and x.ndim and x.numel()]
        for x in host.read_all(dense):
            self.total += sum(zlib.crc32(row.data) for row in as_bytes(x).view(len(x), -1).numpy())
        self.batches += 1

    def require_different(self) -> None:
        """Every data rank must call this."""
        totals = gather_objects(self.total, self.data)
        if self.total and len(set(totals)) == 1:
            raise RuntimeError(
                f"All {len(totals)} data ranks have read the same samples from an IterableDataset, so each counts "
                f"{len(totals)} times. Let it yield only the share of `trainer.strategy.data_rank` among "
                "`trainer.strategy.data_size`. If this is intended, give the Trainer `use_distributed_sampler=False`."
            )
