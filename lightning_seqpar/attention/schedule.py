"""From a layout and a mask to what each rank sends and computes."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from lightning_seqpar.kernels.interface import Block, Blocks, banded
from lightning_seqpar.kernels.runs import Runs
from lightning_seqpar.layout.derived import Memoized
from lightning_seqpar.layout.layout import Layout, Pieces
from lightning_seqpar.layout.ranges import Mask
from lightning_seqpar.layout.reach import Reach

# K/V that a rank may have posted ahead, each way, in multiples of its own.
BUDGET = 6
# A short ring has too few steps to hide its first transfer, so it sends long messages in parts.
_MIN_ROUNDS, _MIN_PART = 3, 512


class Run(NamedTuple):
    """Consecutive tokens of one document, and where they lie in a shard or a message."""

    piece: int
    place: int
    length: int
    slot: int


class _Queries(NamedTuple):
    """A run that sees the places from ``low`` to before ``high``, as far as ``reach`` allows."""

    run: Run
    low: int
    high: int
    reach: Reach


@dataclass
class Round(Memoized):
    """Send some of this rank's K/V to one peer, and attend to what another sends."""

    to: int
    sent: list[Run]
    source: int
    received: list[Run]
    blocks: Blocks
    # How many rounds are posted before this one is computed. The same on every rank.
    posted: int

    @cached_property
    def sent_tokens(self) -> int:
        return _tokens(self.sent)

    @cached_property
    def received_tokens(self) -> int:
        return _tokens(self.received)

    def sent_slots(self, device: torch.device) -> Runs:
        return self.derived(device, lambda: Runs([slice(run.slot, run.slot + run.length) for run in self.sent], device))


@dataclass
class Schedule:
    local: Blocks
    rounds: list[Round]

    @cached_property
    def pairs(self) -> int:
        return self.local.pairs + sum(step.blocks.pairs for step in self.rounds)

    @cached_property
    def local_halves(self) -> tuple[Blocks, Blocks]:
        """Backward runs one half while K/V arrive, and the other while their gradients return."""
        if not any(step.sent or step.received for step in self.rounds):
            return self.local, Blocks([])
        first: list[Block | None] = []
        second: list[Block | None] = []
        wanted = self.local.pairs // 2
        for block in self.local:
            if 0 < wanted < block.pairs and block.q_length >= 2 * _MIN_PART:
                fraction = (wanted / block.pairs) ** (0.5 if block.lower is None and block.upper == 0 else 1)
                rows = int(block.q_length * fraction) // _MIN_PART * _MIN_PART
                first.append(block.part(0, rows, 0, block.k_length))
                second.append(block.part(rows, block.q_length, 0, block.k_length))
            else:
                (first if wanted > 0 else second).append(block)
            wanted -= block.pairs
        return Blocks(filter(None, first)), Blocks(filter(None, second))


def schedule(layout: Layout, mask: Mask, rank: int) -> Schedule:
    return layout.derived(("schedule", mask, rank), lambda: _build(layout, mask, rank))


def _build(layout: Layout, mask: Mask, rank: int) -> Schedule:
    spans, pieces = layout.spans_of(rank), layout.pieces
    table = np.stack([spans.piece, spans.place, spans.length, spans.slot], axis=1)
    own = _by_piece(map(Run._make, table[pieces.document[spans.piece] >= 0].tolist()))
    local = Blocks(block for runs in own.values() for block in _local_blocks(runs, mask, pieces))

    size, rounds = layout.size, []
    exchanges = layout.derived(("exchanges", mask), lambda: _exchanges(layout, mask))
    budget = BUDGET * layout.local_rows * layout.local_length
    for (offset, messages), posted in zip(exchanges, _posted(exchanges, size, budget), strict=True):
        source = (rank - offset) % size
        received, slot = [], 0
        for run in messages[source]:
            received.append(run._replace(slot=slot))
            slot += run.length
        by_piece = _by_piece(received).items()
        blocks = (block for piece, keys in by_piece for block in _blocks(_queries(own[piece], mask, pieces), keys))
        rounds.append(Round((rank + offset) % size, messages[rank], source, received, Blocks(blocks), posted))
    return Schedule(local, rounds)


def _exchanges(layout: Layout, mask: Mask) -> list[tuple[int, list[list[Run]]]]:
    """For each round, how far round the ring its messages go, and what each rank sends."""
    spans, pieces, size = layout.spans, layout.pieces, layout.size
    is_cut = (spans.length < pieces.length[spans.piece]) & (pieces.document[spans.piece] >= 0)
    table = np.stack([spans.rank, spans.piece, spans.place, spans.length, spans.slot], axis=1)[is_cut]
    messages: defaultdict[int, list[list[Run]]] = defaultdict(lambda: [[] for _ in range(size)])
    for _, rows in groupby(table[np.argsort(table[:, 2])].tolist(), key=lambda row: row[1]):
        held = [(row[0], Run(*row[1:])) for row in rows]
        for reader, read in _read_ranges(held, mask, pieces).items():
            for owner, (piece, place, length, slot) in held:
                for low, high in read if owner != reader else ():
                    first, stop = max(low, place), min(high, place + length)
                    if first < stop:
                        run = Run(piece, first, stop - first, slot + first - place)
                        messages[(reader - owner) % size][owner].append(run)
    parts = -(-_MIN_ROUNDS // max(1, size - 1))
    exchanges = [
        (offset, [_part(runs, part, parts) for runs in messages[offset]] if parts > 1 else messages[offset])
        for offset in sorted(messages)
        for part in range(parts)
    ]
    return [exchange for exchange in exchanges if any(exchange[1])]


def _queries(runs: Iterable[Run], mask: Mask, pieces: Pieces) -> Iterator[_Queries]:
    for run in runs:
        if isinstance(mask, Reach):
            yield _Queries(run, 0, sys.maxsize, mask)
            continue
        # From a token of the batch to its place in the planned rows.
        shift = int(pieces.place[run.piece] - pieces.token[run.piece])
        for band in mask.bands(run.place - shift, run.place - shift + run.length):
            place = band.start + shift
            part = Run(run.piece, place, band.stop - band.start, run.slot + place - run.place)
            yield _Queries(part, band.low + shift, band.high + shift, band.reach)


def _read_ranges(held: list[tuple[int, Run]], mask: Mask, pieces: Pieces) -> dict[int, list[list[int]]]:
    """The ranges of places in one document that each rank's queries see."""
    seen = []
    for rank, whole in held:
        for run, low, high, reach in _queries([whole], mask, pieces):
            low = low if reach.left is None else max(low, run.place - reach.left)
            high = high if reach.right is None else min(high, run.place + run.length + reach.right)
            seen.append((low, high, rank))
    read: defaultdict[int, list[list[int]]] = defaultdict(list)
    for low, high, rank in sorted(seen):
        if read[rank] and read[rank][-1][1] >= low:
            read[rank][-1][1] = max(high, read[rank][-1][1])
        else:
            read[rank].append([low, high])
    return read


def _part(message: list[Run], part: int, parts: int) -> list[Run]:
    size = -(-_tokens(message) // (parts * _MIN_PART)) * _MIN_PART
    runs, offset = [], 0
    for piece, place, length, slot in message:
        first, stop = max(part * size - offset, 0), min((part + 1) * size - offset, length)
        if first < stop:
            runs.append(Run(piece, place + first, stop - first, slot + first))
        offset += length
    return runs


def _posted(exchanges: list[tuple[int, list[list[Run]]]], size: int, budget: int) -> Iterator[int]:
    """For each round, how many rounds fit into the budget of every rank, counting from that one."""
    if not exchanges:
        return
    sent = np.array([[_tokens(runs) for runs in messages] for _, messages in exchanges])
    sources = (np.arange(size) - np.array([offset for offset, _ in exchanges])[:, None]) % size
    loads = np.concatenate([sent, np.take_along_axis(sent, sources, axis=1)], axis=1)
    for index in range(len(loads)):
        yield index + int((np.cumsum(loads[index:], axis=0).max(axis=1) <= budget).sum())


def _local_blocks(runs: list[Run], mask: Mask, pieces: Pieces) -> list[Block]:
    if isinstance(mask, Reach) and mask.left is None and not mask.right:
        # A shard keeps a document's tokens in order, and without a window their distances do not matter.
        runs = [runs[0]._replace(length=_tokens(runs))]
    return _blocks(_queries(runs, mask, pieces), runs)


def _blocks(queries: Iterable[_Queries], keys: list[Run]) -> list[Block]:
    blocks: list[Block] = []
    for q, low, high, reach in queries:
        row: list[Block] = []
        for k in keys:
            first, stop = max(low, k.place), min(high, k.place + k.length)
            ahead = q.place - first
            lower = None if reach.left is None else ahead - reach.left
            upper = None if reach.right is None else ahead + reach.right
            if first < stop and (
                block := banded(q.slot, q.length, k.slot + first - k.place, stop - first, lower, upper)
            ):
                _append_joined(row, block)
        for block in row:
            _append_joined(blocks, block)
    return blocks


def _append_joined(blocks: list[Block], block: Block) -> None:
    """Append, or grow the last block when both are full and make a rectangle: fewer, larger blocks run faster."""
    last = blocks[-1] if blocks else None
    if last is None or (last.lower, last.upper, block.lower, block.upper) != (None,) * 4:
        blocks.append(block)
    elif last.queries == block.queries and last.keys.stop == block.k_start:
        blocks[-1] = last._replace(k_length=last.k_length + block.k_length)
    elif last.keys == block.keys and last.queries.stop == block.q_start:
        blocks[-1] = last._replace(q_length=last.q_length + block.q_length)
    else:
        blocks.append(block)


def _by_piece(runs: Iterable[Run]) -> dict[int, list[Run]]:
    return {piece: list(group) for piece, group in groupby(runs, key=lambda run: run.piece)}


def _tokens(runs: list[Run]) -> int:
    return sum(run.length for run in runs)
