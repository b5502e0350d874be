"""Which tokens a loss counts, worked out on the host."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.layout.host import to_device
from lightning_seqpar.step.shard import Shard


@dataclass(frozen=True, eq=False)
class Counted:
    """The tokens that a loss counts on this rank, and their targets."""

    mask: Tensor  # on the host, shaped like the per-token losses
    targets: Tensor  # on the host: one for each counted token
    device: torch.device
    # The targets of all ranks where they are known, so that every rank finds a bad one before any waits for another.
    all_targets: Tensor
    # The document of each counted token of the whole batch, where the batch is known.
    all_documents: np.ndarray | None = None

    @classmethod
    def of(cls, targets: Tensor, ignore_index: int, shard: Shard | None, device: torch.device) -> "Counted":
        """For a batch field this costs no wait. Other targets are read from the device, and gathered if a shard."""
        if shard is None:
            local = targets.cpu().long()
            mask = local != ignore_index
            return cls(mask, local[mask], device, local[mask])
        if targets.shape != shard.layout.local_shape:
            raise ValueError(f"Targets of shape {tuple(targets.shape)} are not a shard of {shard.layout}.")
        return cls._of_whole(shard.whole_on_host(targets).long(), ignore_index, shard, device)

    @classmethod
    def where(cls, mask: Tensor, shard: Shard | None, device: torch.device) -> "Counted":
        """The tokens at which ``mask`` is not zero, for a loss without classes."""
        return cls.of(mask.bool() if mask.is_floating_point() else mask, 0, shard, device)

    @classmethod
    def everything(cls, values: Tensor, shard: Shard | None) -> "Counted":
        """All tokens but padding."""
        ones = torch.ones(values.shape if shard is None else shard.documents.real.shape, dtype=torch.long, device="cpu")
        return cls.of(ones, 0, None, values.device) if shard is None else cls._of_whole(ones, 0, shard, values.device)

    @classmethod
    def _of_whole(cls, whole: Tensor, ignore_index: int, shard: Shard, device: torch.device) -> "Counted":
        is_counted = (whole != ignore_index) & torch.from_numpy(shard.documents.real)
        mask, documents = shard.shard(is_counted, fill=False), shard.documents.numbers[is_counted.numpy()]
        return cls(mask, shard.shard(whole)[mask], device, whole[is_counted], documents)

    @cached_property
    def rows(self) -> Tensor:
        """On the device: where the counted tokens lie among the flattened ones."""
        return to_device(self.mask.flatten().nonzero()[:, 0], self.device)

    def select(self, x: Tensor) -> Tensor:
        """The counted rows of ``[tokens, ...]``."""
        return x if len(self.targets) == len(x) else x.index_select(0, self.rows)

    def spread(self, values: Tensor) -> Tensor:
        """Put one value for each counted token in its place, with zero elsewhere."""
        if len(values) < self.mask.numel():
            values = values.new_zeros(self.mask.numel()).index_put((self.rows,), values)
        return values.view(self.mask.shape)

    def classes(self, vocabulary: int) -> Tensor:
        """The targets on the device, where one outside the vocabulary would give no clear error."""
        check_targets(self.all_targets, vocabulary)
        return to_device(self.targets, self.device)

    def is_same(self, other: "Counted") -> bool:
        return torch.equal(self.mask, other.mask) and torch.equal(self.targets, other.targets)


def check_targets(targets: Tensor, vocabulary: int, ignore_index: int | None = None) -> None:
    values = targets.numpy()
    if (outside := values[((values < 0) | (values >= vocabulary)) & (values != ignore_index)]).size:
        raise ValueError(
            f"The label {outside[0]} is outside the vocabulary of {vocabulary}. Use the model's own tokenizer or "
            "resize its embeddings, and mark tokens without a target with -100."
        )
