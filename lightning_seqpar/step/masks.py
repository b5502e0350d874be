"""Reading the mask that a model passes to attention."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.layout.host import to_device
from lightning_seqpar.layout.ranges import KeyRanges, Mask, mask_of
from lightning_seqpar.layout.reach import Reach
from lightning_seqpar.step.shard import Shard

# Mask entries that are looked at in one go.
_TILE = 2**24


class LateMask(ABC):
    """Stands for a mask among a block's arguments, and is read only if it is used."""

    @abstractmethod
    def read(self) -> Mask: ...


def read_mask(shard: Shard, mask: Tensor, visible: Mask) -> Mask | None:
    """What queries see under both masks, if that is one range of keys each. Fused kernels can then run it."""
    if mask.requires_grad or isinstance(visible, KeyRanges):
        return None
    version = None if mask.is_inference() else mask._version
    key = mask.data_ptr(), mask.shape, mask.stride(), version, visible
    if shard.read_mask is None or shard.read_mask[0] != key:
        # Keeping the mask keeps its address from being used again.
        shard.read_mask = key, mask, _ranges(shard, mask, visible)
    return shard.read_mask[2]


def _ranges(shard: Shard, mask: Tensor, reach: Reach) -> Mask | None:
    mask = mask[tuple(slice(None) if step else slice(1) for step in mask.stride()[:-1])]
    length, summaries = mask.shape[-1], []
    for tile in mask.split(max(1, _TILE // (mask.shape[0] * mask.shape[1] * length)), 2):
        seen = tile if tile.dtype == torch.bool else tile == 0
        # transformers writes "hidden" as the lowest finite value. Any other value is a bias.
        is_known = seen | True if tile.dtype == torch.bool else seen | (tile <= torch.finfo(tile.dtype).min / 2)
        is_plain = (is_known & (seen == seen[:, :1])).all(3).all(1)
        seen = seen[:, 0].to(torch.uint8)
        summaries.append(
            torch.stack([seen.argmax(2), length - 1 - seen.flip(2).argmax(2), seen.sum(2), is_plain.long()])
        )
    first, last, count, is_plain = torch.cat(summaries, 2).cpu().numpy()
    last = np.where(count == 0, -1, last)
    if not is_plain.all() or (count != last - first + 1).any():
        return None
    index = np.arange(length)
    first = first if reach.left is None else np.maximum(first, index - reach.left)
    last = last if reach.right is None else np.minimum(last, index + reach.right)
    return mask_of(first, last, shard.documents)


def telling_queries(numbers: np.ndarray) -> list[int]:
    """The first, middle and last token of the longest document, whose keys show the farthest that a mask reaches."""
    if numbers.max() < 0:
        return [0]
    tokens = np.nonzero(numbers == np.bincount(numbers[numbers >= 0]).argmax())[1]
    return sorted({int(tokens[0]), int(tokens[len(tokens) // 2]), int(tokens[-1])})


def seen_keys(rows: Tensor, queries: list[int], numbers: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
    """For these queries' rows of a mask: which keys are seen, which are in the query's document, and their offsets."""
    own = numbers[:, queries, None]
    is_near = to_device((own == numbers[:, None]) & (own >= 0), rows.device)[:, None]
    offsets = to_device(np.arange(numbers.shape[1]) - np.array(queries)[:, None], rows.device)
    return rows if rows.dtype == torch.bool else rows == 0, is_near, offsets


def differs_from(rows: Tensor, queries: list[int], numbers: np.ndarray, reach: Reach) -> Tensor:
    """Whether the rows say anything else than ``reach`` inside a document. ``numbers`` gives each token's."""
    seen, is_near, offsets = seen_keys(rows, queries, numbers)
    length = numbers.shape[1]
    left, right = (length if side is None else side for side in (reach.left, reach.right))
    return ((seen != ((offsets >= -left) & (offsets <= right))) & is_near).any()


def describe(reach: Reach) -> str:
    """The plan entry that declares this mask."""
    if reach.right == 0:
        return f"Attention(is_causal=True, window={None if reach.left is None else reach.left + 1})"
    return f"Attention(is_causal=False, window={None if reach == Reach() else (reach.left, reach.right)})"
