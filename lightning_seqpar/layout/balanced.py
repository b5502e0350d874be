"""Equal tokens and equal attention work for every rank, with few documents cut.

A row's tokens are lined up, longest document first and each from its last token to its first, and the line is closed
into a circle. Each rank in turn takes one arc of its share of tokens. The arcs of that length average the mean cost,
and an arc's cost moves smoothly as it slides, so some arc has the mean cost: balance is always within reach, at two
cuts a rank. Of those arcs, the one whose cuts make the least K/V travel is taken.
"""

import numpy as np

from lightning_seqpar.layout.reach import Reach

# Arcs tried for each rank that is left, and then inside the best gap between two of them.
_COARSE, _FINE = 48, 256
# An arc this close to the mean cost is good enough, which lets a flat stretch be cut where it is cheapest.
_TOLERANCE = 0.004


def balanced_runs(
    lengths: np.ndarray, is_document: np.ndarray, size: int, reach: Reach
) -> tuple[np.ndarray, np.ndarray]:
    """The ascending starts of runs in a row of pieces, and each run's rank."""
    line = _Line(lengths, is_document, reach)
    share = int(lengths.sum()) // size
    left = [(0, share * size)]
    taken: list[tuple[int, int]] = []
    for rank in range(size - 1):
        start = _best_arc(_Circle(line, left), share)
        total = share * (size - rank)
        taken += [(first, rank) for first, _ in _arc(left, start, share, total)]
        left = _arc(left, (start + share) % total, total - share, total)
    taken += [(first, size - 1) for first, _ in left]
    return line.to_row(*np.array(sorted(taken)).T)


class _Line:
    def __init__(self, lengths: np.ndarray, is_document: np.ndarray, reach: Reach) -> None:
        order = np.argsort(-lengths * is_document, kind="stable")
        self.reach = reach
        self.lengths, self.is_document = lengths[order], is_document[order]
        self.row_starts = (np.cumsum(lengths) - lengths)[order]
        self.ends = np.cumsum(self.lengths)
        self.costs_through = np.cumsum(reach.pairs_before(self.lengths, self.lengths) * self.is_document)

    def _locate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The piece at each point, and how many of its tokens come later in the line, so earlier in the row."""
        piece = np.searchsorted(self.ends, points)
        return piece, self.ends[piece] - points

    def cost_before(self, points: np.ndarray) -> np.ndarray:
        piece, position = self._locate(points)
        later = self.reach.pairs_before(position, self.lengths[piece]) * self.is_document[piece]
        return self.costs_through[piece] - later

    def traffic(self, cuts: np.ndarray) -> np.ndarray:
        piece, position = self._locate(cuts)
        return self.reach.keys_across(position, self.lengths[piece]) * self.is_document[piece]

    def to_row(self, points: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        stops = np.union1d(points[1:], self.ends)
        piece, position = self._locate(stops)
        starts = self.row_starts[piece] + position
        order = np.argsort(starts)
        return starts[order], ranks[np.searchsorted(points, stops) - 1][order]


class _Circle:
    """The stretches of the line that no rank has yet, end to end."""

    def __init__(self, line: _Line, stretches: list[tuple[int, int]]) -> None:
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


def _arc(stretches: list[tuple[int, int]], start: int, length: int, total: int) -> list[tuple[int, int]]:
    """The parts of ``stretches`` under an arc, in the line's order."""
    parts, offset = [], 0
    for first, stop in stretches:
        for lap in (total, 0):
            low, high = max(start - lap - offset, 0), min(start + length - lap - offset, stop - first)
            if low < high:
                parts.append((first + low, first + high))
        offset += stop - first
    return parts
