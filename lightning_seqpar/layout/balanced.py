"""Equal tokens and equal attention work for every rank, with few documents cut.

A row's tokens are lined up, longest document first and each from its last token to its first, and the line is closed
into a circle. Each rank in turn takes one arc of its share of tokens. The arcs of that length average the mean cost,
and an arc's cost moves smoothly as it slides, so some arc has the mean cost: balance is always within reach, at two
cuts a rank. Of those arcs, the one whose cuts make the least K/V travel is taken.

Over several nodes, each node first takes an arc, and its ranks then share that out in the same way.
"""

import numpy as np

from lightning_seqpar.layout.layout import Pieces
from lightning_seqpar.layout.reach import Reach

# Arcs tried for each rank that is left, and then inside the best gap between two of them.
_COARSE, _FINE = 48, 256
# An arc this close to the mean cost is good enough, which lets a flat stretch be cut where it is cheapest.
_TOLERANCE = 0.004


# Parts of the line, each from its first point to before its last.
_Stretches = list[tuple[int, int]]


def balanced_runs(row: Pieces, size: int, reach: Reach, node_size: int) -> tuple[np.ndarray, np.ndarray]:
    """The ascending starts of runs in a row of pieces, and each run's rank."""
    line, node_size = _Line(row, reach), node_size if size % node_size == 0 else 1
    nodes = _share_out(line, [(0, int(row.length.sum()))], size // node_size)
    ranks = [own for node in nodes for own in _share_out(line, node, node_size)]
    return line.to_row(*np.array(sorted((first, rank) for rank, own in enumerate(ranks) for first, _ in own)).T)


def _share_out(line: "_Line", left: _Stretches, count: int) -> list[_Stretches]:
    share, taken = sum(stop - first for first, stop in left) // count, []
    for total in range(share * count, share, -share):
        start = _best_arc(_Circle(line, left), share)
        taken.append(_arc(left, start, share, total))
        left = _arc(left, (start + share) % total, total - share, total)
    return [*taken, left]


class _Line:
    """A tree of shared prefixes stays together, and counts as long as its longest document."""

    def __init__(self, row: Pieces, reach: Reach) -> None:
        roots, numbers, through = row.roots, np.arange(len(row.length)), row.depth + row.length
        longest = np.zeros_like(through)
        np.maximum.at(longest, roots, through * (row.document >= 0))
        order = np.lexsort((-numbers, roots, -longest[roots]))
        self.reach, self.is_document, self.row_starts = reach, row.document[order] >= 0, row.place[order]
        self.depths, self.through, self.ends = row.depth[order], through[order], np.cumsum(row.length[order])
        above, whole = (reach.pairs_before(x, self.through) * self.is_document for x in (self.depths, self.through))
        # Up to each piece's end, and then that of its ancestors' tokens, as if they stood there.
        self.costs_through = np.cumsum(whole - above) + above

    def _locate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The piece at each point, and how many of its tokens come later in the line, so earlier in the row."""
        piece = np.searchsorted(self.ends, points)
        return piece, self.ends[piece] - points

    def cost_before(self, points: np.ndarray) -> np.ndarray:
        piece, position = self._locate(points)
        later = self.reach.pairs_before(self.depths[piece] + position, self.through[piece]) * self.is_document[piece]
        return self.costs_through[piece] - later

    def traffic(self, cuts: np.ndarray) -> np.ndarray:
        piece, position = self._locate(cuts)
        return self.reach.keys_across(self.depths[piece] + position, self.through[piece]) * self.is_document[piece]

    def to_row(self, points: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        stops = np.union1d(points[1:], self.ends)
        piece, position = self._locate(stops)
        starts = self.row_starts[piece] + position
        order = np.argsort(starts)
        return starts[order], ranks[np.searchsorted(points, stops) - 1][order]


class _Circle:
    """The stretches of the line that no rank has yet, end to end."""

    def __init__(self, line: _Line, stretches: _Stretches) -> None:
        self.line = line
        edges = np.array(stretches)
        self.line_ends = edges[:, 1]
        self.ends = np.cumsum(edges[:, 1] - edges[:, 0])
        self.length = int(self.ends[-1])
        costs = line.cost_before(edges)
        costs_through = np.cumsum(costs[:, 1] - costs[:, 0])
        self.cost = costs_through[-1]
        self.skipped = costs[:, 1] - costs_through

    def _on_line(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        stretch = np.searchsorted(self.ends, points)
        return stretch, self.line_ends[stretch] - (self.ends[stretch] - points)

    def arc_costs(self, starts: np.ndarray, length: int) -> np.ndarray:
        laps, points = np.divmod(np.stack([starts, starts + length]), self.length)
        stretch, on_line = self._on_line(points)
        before = self.line.cost_before(on_line) - self.skipped[stretch] + laps * self.cost
        return before[1] - before[0]

    def arc_traffic(self, starts: np.ndarray, length: int) -> np.ndarray:
        points = np.stack([starts, starts + length]) % self.length
        stretch, on_line = self._on_line(points)
        is_new_cut = (points > 0) & (on_line != self.line_ends[stretch])
        return (self.line.traffic(on_line) * is_new_cut).sum(0)


def _best_arc(circle: _Circle, share: int) -> int:
    ranks = circle.length // share
    mean = circle.cost / ranks
    starts = np.arange(_COARSE * ranks + 1) * share // _COARSE
    excess = circle.arc_costs(starts, share) - mean
    close = np.abs(excess[:-1]) <= _TOLERANCE * mean
    gaps = np.flatnonzero(close | (excess[:-1] * excess[1:] < 0))
    gap = gaps[np.argmin(circle.arc_traffic(starts[gaps], share))]
    if close[gap]:
        return int(starts[gap])
    finer = starts[gap] + np.arange(_FINE + 1) * (starts[gap + 1] - starts[gap]) // _FINE
    return int(finer[np.argmin(np.abs(circle.arc_costs(finer, share) - mean))]) % circle.length


def _arc(stretches: _Stretches, start: int, length: int, total: int) -> _Stretches:
    """The parts of ``stretches`` under an arc, in the line's order."""
    parts, offset = [], 0
    for first, stop in stretches:
        for lap in (total, 0):
            low, high = max(start - lap - offset, 0), min(start + length - lap - offset, stop - first)
            if low < high:
                parts.append((first + low, first + high))
        offset += stop - first
    return parts
