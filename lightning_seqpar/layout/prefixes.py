"""Documents that start with the same tokens, as a tree in which each shared run of tokens stands once."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from lightning_seqpar.layout.derived import Memoized
from lightning_seqpar.layout.documents import Documents
from lightning_seqpar.layout.layout import Pieces, ranges
from lightning_seqpar.layout.ranges import Mask
from lightning_seqpar.layout.reach import Reach

# A shorter run saves less than its own blocks of attention cost.
SHORTEST_SHARED = 16
# So does a tree that spares less than this share of the batch.
_LEAST_SAVED = 1 / 32


class Prefixes(Memoized):
    """The tree's nodes, depth first, and for each token that is not computed the one that stands for it."""

    def __init__(self, documents: Documents, nodes: Pieces, copies: np.ndarray, sources: np.ndarray) -> None:
        self.documents, self.nodes = documents, nodes
        # Both count in the flattened batch.
        self.copies, self.sources = copies, sources

    @cached_property
    def keeps_columns(self) -> bool:
        """Whether each copy stands at the same index of its row as its source."""
        return not ((self.copies - self.sources) % self.documents.shape[1]).any()

    @cached_property
    def key(self) -> tuple[bytes, ...]:
        """Equal for equal trees of the same documents."""
        return np.array(self.nodes).tobytes(), self.copies.tobytes(), self.sources.tobytes()

    def agree(self, values: np.ndarray) -> bool:
        """Whether each copy has its source's entry of a ``[rows, length]`` array."""
        flat = values.ravel()
        return np.array_equal(flat[self.copies], flat[self.sources])

    def allow(self, mask: Mask) -> bool:
        """Whether a copy sees what its source sees. Later keys would differ from branch to branch."""
        if isinstance(mask, Reach):
            return mask.right == 0

        def compare() -> bool:
            first, last = (x - np.arange(len(x)) for x in (mask.first, mask.last))
            return bool((last <= 0).all()) and self.agree(first) and self.agree(last)

        return self.derived(mask, compare)


def find_prefixes(documents: Documents, ids: np.ndarray, positions: np.ndarray | None = None) -> Prefixes | None:
    """The tree of documents with equal ``[rows, length]`` ids at equal positions, unless it saves too little."""
    starts = np.flatnonzero(documents.begins)
    lengths = np.flatnonzero(documents.ends & documents.real) + 1 - starts
    heads = ids.ravel()[starts[lengths >= SHORTEST_SHARED, None] + np.arange(SHORTEST_SHARED)]
    if len(set(map(bytes, heads))) == len(heads):
        return None
    # Unless it is packed, a row counts its padding among its positions.
    fields = [ids, np.arange(ids.shape[1]) - documents.extents[0] * documents.is_packed]
    fields += [] if positions is None else [positions]
    values = np.stack(np.broadcast_arrays(*fields), -1).reshape(ids.size, -1)
    nodes, copies = _grow(values, starts.tolist(), lengths.tolist())
    copy, source, length = np.array(copies, dtype=np.int64).reshape(-1, 3).T
    if length.sum() < _LEAST_SAVED * lengths.sum():
        return None
    return Prefixes(documents, nodes, ranges(copy, length), ranges(source, length))


def _grow(values: np.ndarray, starts: list[int], lengths: list[int]) -> tuple[Pieces, list[tuple[int, int, int]]]:
    """The nodes, and each run that is left out as its first token, that of its source, and its length."""

    def branches(members: Iterable[int], depth: int, parent: int) -> list[tuple[list[int], int, int]]:
        groups: dict[bytes | int, list[int]] = {}
        for member in members:
            first, left = starts[member] + depth, lengths[member] - depth
            if left:
                key = member if left < SHORTEST_SHARED else values[first : first + SHORTEST_SHARED].tobytes()
                groups.setdefault(key, []).append(member)
        return [(group, depth, parent) for group in reversed(groups.values())]

    table: list[tuple[int, int, int, int]] = []
    parents, copies = [], []
    waiting = branches(range(len(starts)), 0, -1)
    while waiting:
        members, depth, parent = waiting.pop()
        source, *others = (starts[member] + depth for member in members)
        length = min(lengths[member] for member in members) - depth
        for other in others:
            differs = (values[other : other + length] != values[source : source + length]).any(1)
            length = int(differs.argmax()) if differs.any() else length
        copies += [(other, source, length) for other in others]
        waiting += branches(members, depth + length, len(table))
        table.append((length, source, members[0], depth))
        parents.append(parent)
    descendants = [0] * len(table)
    for node in reversed(range(len(table))):
        if parents[node] >= 0:
            descendants[parents[node]] += descendants[node] + 1
    sizes, tokens, documents, depths = np.array(table).T
    return Pieces(np.cumsum(sizes) - sizes, sizes, tokens, documents, depths, np.array(descendants)), copies
