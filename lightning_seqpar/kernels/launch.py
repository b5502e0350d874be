"""Packing a step's blocks into few calls of a variable-length attention operator."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from lightning_seqpar.kernels.interface import Block
from lightning_seqpar.kernels.runs import Runs
from lightning_seqpar.layout.derived import Memoized

# Below this many tokens, padding and repeated keys cost less than another launch.
_NEGLIGIBLE_TOKENS = 2**14


class Window(NamedTuple):
    """How many keys a query sees on each side of the diagonal that ends in a block's bottom right corner."""

    left: int | None
    right: int | None

    @classmethod
    def of(cls, block: Block) -> "Window":
        """Neither side is negative, because a block's last query sees its last key."""
        diagonal = block.k_length - block.q_length
        return cls(
            None if block.lower is None else diagonal - block.lower,
            None if block.upper is None else block.upper - diagonal,
        )

    def describes(self, block: Block) -> bool:
        """A side that the block leaves open may be bounded by anything that lies outside the block."""
        sides = zip(self, Window.of(block), (block.k_length, block.q_length), strict=True)
        return all(ours == its or (its is None and ours is not None and ours >= n - 1) for ours, its, n in sides)


FULL, CAUSAL = Window(None, None), Window(None, 0)


class Limits(NamedTuple):
    """What one call of an operator can take."""

    blocks: int
    tokens: int = sys.maxsize
    # Whether the operator's memory grows with the number of blocks times the longest run of queries.
    pads_queries: bool = False


class Launch(Memoized):
    """Blocks that one window describes and that share no query. They may share keys."""

    def __init__(self, blocks: Sequence[Block], device: torch.device) -> None:
        sides = zip(*map(Window.of, blocks), strict=True)
        self.window = Window(*(next((bound for bound in side if bound is not None), None) for side in sides))
        self.queries = Runs([block.queries for block in blocks], device)
        self.keys = Runs([block.keys for block in blocks], device)


def pack(blocks: Sequence[Block], limits: Limits, device: torch.device) -> list[Launch]:
    """Group blocks into launches whose gathered tokens stay proportional to the step's own."""
    extent = max((max(block.queries.stop, block.keys.stop) for block in blocks), default=0)
    budget = min(limits.tokens, max(2 * extent, _NEGLIGIBLE_TOKENS))
    return [Launch(group, device) for alike in _by_window(blocks) for group in _disjoint(alike, limits, budget)]


def split_below_diagonal(block: Block) -> Iterator[Block]:
    """Cut off the queries under a causal diagonal's end, so that the diagonal ends in the bottom right corner."""
    edge = block.q_length if block.upper is None else block.k_length - block.upper
    yield from filter(None, (block.part(*rows, 0, block.k_length) for rows in ((0, edge), (edge, block.q_length))))


def _by_window(blocks: Iterable[Block]) -> Iterable[list[Block]]:
    groups: dict[Window, list[Block]] = defaultdict(list)
    # Bounded blocks go first, so that a document shorter than the window joins the longer ones.
    for block in sorted(blocks, key=lambda block: Window.of(block).count(None)):
        own = Window.of(block)
        groups[own if own in groups else next((w for w in groups if w.describes(block)), own)].append(block)
    return groups.values()


def _disjoint(blocks: list[Block], limits: Limits, budget: int) -> Iterator[list[Block]]:
    waiting = sorted(blocks, reverse=True)
    while waiting:
        group = [waiting.pop()]
        queries = longest = group[0].q_length
        keys, skipped = group[0].k_length, []
        while waiting and len(group) < limits.blocks:
            block = waiting.pop()
            grown = max(longest, block.q_length)
            cost = (len(group) + 1) * grown if limits.pads_queries else queries + block.q_length
            if block.q_start < group[-1].queries.stop or max(cost, keys + block.k_length) > budget:
                skipped.append(block)
            else:
                group.append(block)
                queries, keys, longest = queries + block.q_length, keys + block.k_length, grown
        waiting.extend(reversed(skipped))
        yield group
