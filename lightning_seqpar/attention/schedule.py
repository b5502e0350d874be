"""From a layout and a mask to what each rank sends and computes."""

import sys
from bisect import bisect_left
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
    """Consecutive tokens of one piece, and where they lie in a shard or a message."""

    piece: int
    place: int
    length: int
    slot: int


class _Queries(NamedTuple):
    """A run that sees the places from ``low`` to before ``high``, as far as ``reach`` allows.

    Places count as in the keys' piece. A descendant's run has the place that it would have if it followed in one row.
    """

    run: Run
    low: int
    high: int
    reach: Reach


# What each rank sends that has something to send.
_Messages = dict[int, list[Run]]


class _Exchange(NamedTuple):
    """One round of the whole group. A rank that neither sends nor receives in it leaves it out."""

    # How far round the ring the messages go.
    offset: int
    sent: _Messages
    # The first exchange that is not yet posted when this one is computed.
    posted: int


@dataclass
class Round(Memoized):
    """Send some of this rank's K/V to one peer, and attend to what another sends."""

    to: int
    sent: list[Run]
    source: int
    received: list[Run]
    blocks: Blocks
    # How many of this rank's rounds are posted before this one is computed. All ranks post in one common order.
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
        if not self.rounds:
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
    own = list(map(Run._make, table[pieces.document[spans.piece] >= 0].tolist()))
    local = Blocks(
        block
        for piece, keys in _by_piece(own).items()
        for block in _local_blocks(own[_readers(own, piece, pieces)], keys, mask, pieces)
    )

    size, rounds = layout.size, []
    exchanges = layout.derived(("exchanges", mask), lambda: _exchanges(layout, mask))
    involved = [at for at, each in enumerate(exchanges) if each.sent.keys() & {rank, (rank - each.offset) % size}]
    for offset, messages, posted in (exchanges[at] for at in involved):
        source = (rank - offset) % size
        received, slot = [], 0
        for run in messages.get(source, ()):
            received.append(run._replace(slot=slot))
            slot += run.length
        blocks = Blocks(
            block
            for piece, keys in _by_piece(received).items()
            for block in _blocks(_queries(own[_readers(own, piece, pieces)], piece, mask, pieces), keys)
        )
        sent = messages.get(rank, [])
        rounds.append(Round((rank + offset) % size, sent, source, received, blocks, bisect_left(involved, posted)))
    return Schedule(local, rounds)


def _readers(runs: list[Run], piece: int, pieces: Pieces) -> slice:
    """Among ascending runs, those of a piece and of its descendants."""
    return slice(*(bisect_left(runs, (at,)) for at in (piece, piece + 1 + int(pieces.descendants[piece]))))


def _exchanges(layout: Layout, mask: Mask) -> list[_Exchange]:
    spans, pieces, size = layout.spans, layout.pieces, layout.size
    trees = pieces.roots[spans.piece]
    some_rank = np.zeros(len(pieces.place), dtype=np.int64)
    some_rank[trees] = spans.rank
    is_cut = np.isin(trees, trees[some_rank[trees] != spans.rank]) & (pieces.document[spans.piece] >= 0)
    table = np.stack([spans.rank, spans.piece, spans.place, spans.length, spans.slot], axis=1)[is_cut]
    rows = table[np.argsort(table[:, 2])].tolist()
    ranks, runs = [row[0] for row in rows], [Run(*row[1:]) for row in rows]
    messages: defaultdict[int, _Messages] = defaultdict(dict)
    for piece, held in _by_piece(runs).items():
        readers, ends = _readers(runs, piece, pieces), [run.place + run.length for run in held]
        for reader, low, high in _read_ranges(zip(ranks[readers], runs[readers], strict=True), piece, mask, pieces):
            for at in range(bisect_left(ends, low + 1), min(bisect_left(ends, high) + 1, len(held))):
                owner, (_, place, _, slot) = ranks[readers.start + at], held[at]
                first, stop = max(low, place), min(high, ends[at])
                if owner != reader and first < stop:
                    run = Run(piece, first, stop - first, slot + first - place)
                    messages[(reader - owner) % size].setdefault(owner, []).append(run)
    parts = -(-_MIN_ROUNDS // max(1, size - 1))
    sent = [(offset, each) for offset in sorted(messages) for each in _in_parts(messages[offset], parts) if each]
    budget = BUDGET * layout.local_rows * layout.local_length
    return [_Exchange(*each, posted) for each, posted in zip(sent, _posted(sent, size, budget), strict=True)]


def _queries(runs: Iterable[Run], keys_piece: int, mask: Mask, pieces: Pieces) -> Iterator[_Queries]:
    for run in runs:
        if run.piece != keys_piece or not isinstance(mask, Reach):
            # Where the document would begin if all of it stood in one row with each of the two pieces.
            own, keys = (int(pieces.place[at] - pieces.depth[at]) for at in (run.piece, keys_piece))
            run = run._replace(place=run.place - own + keys)
        if isinstance(mask, Reach):
            yield _Queries(run, 0, sys.maxsize, mask)
            continue
        # From a token of the batch to its place.
        shift = keys - int(pieces.token[run.piece] - pieces.depth[run.piece])
        for band in mask.bands(run.place - shift, run.place - shift + run.length):
            place = band.start + shift
            part = Run(run.piece, place, band.stop - band.start, run.slot + place - run.place)
            yield _Queries(part, band.low + shift, band.high + shift, band.reach)


def _read_ranges(readers: Iterable[tuple[int, Run]], piece: int, mask: Mask, pieces: Pieces) -> list[list[int]]:
    """Each rank with each range of places around one piece that its queries see."""
    seen = []
    for rank, whole in readers:
        for run, low, high, reach in _queries([whole], piece, mask, pieces):
            low = low if reach.left is None else max(low, run.place - reach.left)
            high = high if reach.right is None else min(high, run.place + run.length + reach.right)
            seen.append([rank, low, high])
    read: list[list[int]] = []
    for each in sorted(seen):
        if read and read[-1][0] == each[0] and read[-1][2] >= each[1]:
            read[-1][2] = max(each[2], read[-1][2])
        else:
            read.append(each)
    return read


def _in_parts(messages: _Messages, parts: int) -> list[_Messages]:
    if parts == 1:
        return [messages]
    return [{rank: own for rank, runs in messages.items() if (own := _part(runs, at, parts))} for at in range(parts)]


def _part(message: list[Run], part: int, parts: int) -> list[Run]:
    size = -(-_tokens(message) // (parts * _MIN_PART)) * _MIN_PART
    runs, offset = [], 0
    for piece, place, length, slot in message:
        first, stop = max(part * size - offset, 0), min((part + 1) * size - offset, length)
        if first < stop:
            runs.append(Run(piece, place + first, stop - first, slot + first))
        offset += length
    return runs


def _posted(exchanges: list[tuple[int, _Messages]], size: int, budget: int) -> Iterator[int]:
    """For each exchange, the first one that no longer fits into the budget of every rank, counting from that one."""
    # What each rank has sent, and has received, before each exchange.
    loads = np.zeros((len(exchanges) + 1, 2, size), dtype=np.int64)
    for at, (offset, messages) in enumerate(exchanges, 1):
        loads[at, 0, list(messages)] = list(map(_tokens, messages.values()))
        loads[at, 1] = np.roll(loads[at, 0], offset)
    loads, stop = loads.cumsum(0), 0
    for start in range(len(exchanges)):
        while stop < len(exchanges) and (loads[stop + 1] - loads[start]).max() <= budget:
            stop += 1
        yield stop


def _local_blocks(readers: list[Run], keys: list[Run], mask: Mask, pieces: Pieces) -> list[Block]:
    if isinstance(mask, Reach) and mask.left is None and not mask.right:
        # A shard keeps a piece's tokens in order, and without a window their distances do not matter.
        whole = keys[0]._replace(length=_tokens(keys))
        readers, keys = [whole, *readers[len(keys) :]], [whole]
    return _blocks(_queries(readers, keys[0].piece, mask, pieces), keys)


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
