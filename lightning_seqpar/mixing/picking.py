"""An indexer's choice of keys, a tile of queries at a time."""

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.attention.groups import plain_torch
from lightning_seqpar.layout.host import to_device
from lightning_seqpar.layout.layout import ranges
from lightning_seqpar.mixing.held import HeldDocuments

# With fewer, a matmul would only wait for the keys to be read.
_FEWEST_QUERIES = 16


def tile_entries(device: torch.device) -> int:
    """The numbers in a tile's largest tensor: what a CPU keeps near its caches, or what keeps an accelerator busy."""
    return 2**21 if device.type == "cpu" else 2**27


def key_groups(held: HeldDocuments, group_size: int, device: torch.device) -> Tensor:
    """``[groups, group_size]``: the table's rows in each document's complete groups of neighbouring tokens."""
    rows = ranges(np.cumsum(held.lengths) - held.lengths, held.lengths // group_size * group_size)
    return to_device(rows, device).view(-1, group_size)


@torch.no_grad()
def pick_keys(q: Tensor, weights: Tensor, keys: Tensor, held: HeldDocuments, budget: int, group_size: int) -> Tensor:
    """For each slot, positions in its document, with -1 for none: its best groups, and then its own incomplete one.

    A group's score is the weighted sum of ``relu(q . key)`` over the heads.

    Args:
        q: ``[slots, heads, size]``.
        weights: ``[slots, heads]``.
        keys: ``[groups, size]``, one for each of :func:`key_groups`.
        held: The documents.
        budget: The tokens to pick, apart from the incomplete group.
        group_size: The tokens that are picked together.
    """
    best, device = budget // group_size, q.device
    width = (best + 1) * group_size - 1
    # A query that has room for all that it sees needs no scores.
    every = torch.arange(width, dtype=torch.int32, device=device)
    picks = every.where(every <= held.positions[:, None], -1)
    counts, within = held.lengths // group_size, torch.arange(group_size, device=device)
    starts = np.cumsum(counts) - counts
    with plain_torch(device):
        keys = keys.float()
        for span in np.flatnonzero(held.position + held.length > width):
            document, first, length = held.document[span], int(held.position[span]), int(held.length[span])
            own = keys[starts[document] :][: counts[document]]
            # Which of equal scores `topk` takes depends on the row's length. This is the model's own.
            row = -(-int(held.lengths[document]) // group_size)
            step = max(_FEWEST_QUERIES, tile_entries(device) // (row * 4))
            for start in range(max(0, width - first), length, step):
                stop = min(start + step, length)
                tile = slice(held.slot[span] + start, held.slot[span] + stop)
                scores = _scores(q[tile], weights[tile], own[: (first + stop) // group_size], row)
                complete = (held.positions[tile, None] + 1) // group_size
                unsure = slice((first + start) // group_size, (first + stop) // group_size)
                is_later = torch.arange(unsure.start, unsure.stop, device=device) >= complete
                scores[:, unsure].masked_fill_(is_later, -torch.inf)
                groups = scores.topk(best, sorted=False).indices
                rest = complete * group_size + within[:-1]
                picks[tile, : best * group_size] = (groups[:, :, None] * group_size + within).flatten(1)
                picks[tile, best * group_size :] = rest.where(rest <= held.positions[tile, None], -1)
    return picks


def _scores(q: Tensor, weights: Tensor, keys: Tensor, row: int) -> Tensor:
    """``[queries, row]``, with -inf beyond the keys."""
    q, weights = q.float(), weights.float()[:, None]
    scores, step = q.new_full((len(q), row), -torch.inf), max(1, tile_entries(q.device) // q.shape[:2].numel())
    for start in range(0, len(keys), step):
        part = keys[start : start + step]
        scores[:, start : start + len(part)] = (weights @ (q @ part.T).relu_()).squeeze(1)
    return scores
