"""The documents that a rank has a part of, whole and end to end: the keys that its queries may pick."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.distributed.collectives import Group, group_rank
from lightning_seqpar.distributed.routes import Route
from lightning_seqpar.layout.host import to_device
from lightning_seqpar.layout.layout import Layout, Spans, ranges
from lightning_seqpar.mixing.recurrence import cut_pieces


class HeldDocuments(NamedTuple):
    # From the shards' flattened slots to the table of these documents' tokens.
    route: Route
    lengths: np.ndarray
    # This rank's spans, without padding: each one's slot and length, its document here, and its position in that.
    slot: np.ndarray
    length: np.ndarray
    document: np.ndarray
    position: np.ndarray
    # For each slot: its position, -1 on padding, and where its document starts in the table.
    positions: Tensor
    starts: Tensor

    @classmethod
    def of(cls, layout: Layout, group: Group, device: torch.device) -> "HeldDocuments":
        return layout.derived(("held documents", group, device), lambda: _held(layout, group, device))


def _held(layout: Layout, group: Group, device: torch.device) -> HeldDocuments:
    pieces = layout.pieces
    spans = Spans(*(column[pieces.document[layout.spans.piece] >= 0] for column in layout.spans))
    own = Spans(*(column[spans.rank == group_rank(group)] for column in spans))
    held, document = np.unique(own.piece, return_inverse=True)
    shared = (np.isin(own.piece, spans.piece[spans.rank == rank]) for rank in range(layout.size))
    sent = [ranges(own.slot[each], own.length[each]) for each in shared]
    wanted = np.flatnonzero(np.isin(spans.piece, held))
    wanted = wanted[np.argsort(spans.place[wanted])]
    owners = spans.rank[wanted].repeat(spans.length[wanted])
    route = Route.of(sent, owners, group if cut_pieces(layout).any() else None, device)

    lengths, position = pieces.length[held], own.place - pieces.place[own.piece]
    by_slot, slots = np.full((2, layout.local_rows * layout.local_length), -1), ranges(own.slot, own.length)
    by_slot[:, slots] = ranges(position, own.length), (np.cumsum(lengths) - lengths)[document].repeat(own.length)
    return HeldDocuments(route, lengths, own.slot, own.length, document, position, *to_device(by_slot, device))
