"""Planning a layout from document lengths alone."""

from collections.abc import Callable, Sequence

import numpy as np

from lightning_seqpar.layout.balanced import balanced_runs
from lightning_seqpar.layout.layout import Layout, Pieces, cut_spans
from lightning_seqpar.layout.reach import Reach, Window

# Ascending starts in a row, and the rank that each run goes to.
RankRuns = tuple[np.ndarray, np.ndarray]


def _contiguous(row: Pieces, size: int, reach: Reach, node_size: int) -> RankRuns:
    return np.arange(size) * (row.length.sum() // size), np.arange(size)


def _zigzag(row: Pieces, size: int, reach: Reach, node_size: int) -> RankRuns:
    return _zigzag_each(row.length.sum(keepdims=True), size)


def _varlen(row: Pieces, size: int, reach: Reach, node_size: int) -> RankRuns:
    return _zigzag_each(row.length, size)


def _zigzag_each(lengths: np.ndarray, size: int) -> RankRuns:
    ranks = np.arange(size)
    base, left_over = np.divmod(lengths[:, None], size)
    # Dealing carries on from piece to piece, so the ranks' totals come out equal.
    first_dealt = np.cumsum(left_over, axis=0) - left_over
    counts = base + ((ranks - first_dealt) % size < left_over)
    chunks = np.concatenate([counts // 2, (counts - counts // 2)[:, ::-1]], axis=1).ravel()
    return np.cumsum(chunks) - chunks, np.tile(np.concatenate([ranks, ranks[::-1]]), len(lengths))


def _balanced(row: Pieces, size: int, reach: Reach, node_size: int) -> RankRuns:
    is_one_document = reach == Reach(right=0) and row.document[0] >= 0 and row.length[1:].sum() < size
    return (_zigzag if is_one_document else balanced_runs)(row, size, reach, node_size)


PLANNERS: dict[str, Callable[[Pieces, int, Reach, int], RankRuns]] = {
    "contiguous": _contiguous,
    "zigzag": _zigzag,
    "varlen": _varlen,
    "balanced": _balanced,
}


def plan_layout(
    doc_lengths: Sequence[Sequence[int] | np.ndarray],
    size: int,
    *,
    kind: str = "balanced",
    is_causal: bool = True,
    window: Window = None,
    padding_before: int | Sequence[int] | np.ndarray = 0,
    padding_after: int | Sequence[int] | np.ndarray | None = None,
    remove_padding: bool = False,
    node_size: int = 1,
) -> Layout:
    """Split a batch over ``size`` ranks. Every rank gets the same answer, with no communication.

    Args:
        doc_lengths: For each row, the lengths of its documents.
        size: The number of ranks.
        kind: ``"contiguous"``, ``"zigzag"``, ``"varlen"`` or ``"balanced"``.
        is_causal: With ``window``, the mask whose work ``"balanced"`` evens out. Any mask is correct on any layout.
        window: As in :func:`ring_attention`.
        padding_before: Padding tokens before each row's documents.
        padding_after: Padding tokens after them. By default, what makes the rows as long as the longest.
        remove_padding: Drop the padding, and join all documents into one row.
        node_size: The neighbouring ranks that share a fast link. ``"balanced"`` cuts few documents between nodes.
    """
    if kind not in PLANNERS:
        raise ValueError(f"The layout {kind!r} is unknown. Choose from {list(PLANNERS)}.")
    if size < 1:
        raise ValueError(f"A layout needs at least one rank, but `size={size}`.")
    if node_size < 1:
        raise ValueError(f"A node has at least one rank, but `node_size={node_size}`.")
    rows, length = _padded_rows(doc_lengths, padding_before, padding_after)
    if remove_padding:
        joined = np.concatenate(rows, axis=1)
        rows = [joined[:, joined[2] == 1]]
    planned, first = [], 0
    for row in rows:
        lengths, tokens, is_document = row[:, row[0] > 0]
        planned.append(Pieces.unrelated(lengths, tokens, np.where(is_document, first + is_document.cumsum() - 1, -1)))
        first += is_document.sum()
    return plan_pieces(planned, (len(doc_lengths), length), size, kind, Reach.of(is_causal, window), node_size)


def plan_pieces(
    rows: Sequence[Pieces], shape: tuple[int, int], size: int, kind: str, reach: Reach, node_size: int
) -> Layout:
    """Split equally long rows of pieces, which come from a batch of this shape."""
    tokens = int(rows[0].length.sum())
    local_length = max(1, -(-tokens // size))
    planner, added = PLANNERS[kind] if size > 1 else _contiguous, size * local_length - tokens
    tables, places, ranks = [], [], []
    for number, row in enumerate(rows):
        table = np.array(row, dtype=np.int64)
        table = np.column_stack([table, (tokens, added, -1, -1, 0, 0)]) if added else table
        starts, run_ranks = planner(Pieces(*table), size, reach, node_size)
        table[0] += number * size * local_length
        tables.append(table)
        places.append(starts + number * size * local_length)
        ranks.append(run_ranks)
    pieces = Pieces(*np.concatenate(tables, axis=1))
    spans = cut_spans(pieces, np.concatenate(places), np.concatenate(ranks), size)
    return Layout(kind, size, shape, (len(rows), local_length), pieces, spans)


def layout_of_owners(owners: np.ndarray, rows: int, size: int) -> Layout:
    """The layout of ``rows`` documents that each give their ``i``-th token to rank ``owners[i]``."""
    length, counts = len(owners), np.bincount(owners, minlength=size)
    local_length = int(counts.max())
    slots = np.tile(np.concatenate([owners, np.repeat(np.arange(size), local_length - counts)]), rows)
    table = np.array([[(length, row * length, row), (size * local_length - length, -1, -1)] for row in range(rows)])
    pieces = Pieces.unrelated(*table[table[..., 0] > 0].T)
    starts = np.flatnonzero(np.diff(slots, prepend=-1))
    spans = cut_spans(pieces, starts, slots[starts], size)
    return Layout("joint", size, (rows, length), (rows, local_length), pieces, spans)


def _padded_rows(
    doc_lengths: Sequence[Sequence[int] | np.ndarray],
    padding_before: int | Sequence[int] | np.ndarray,
    padding_after: int | Sequence[int] | np.ndarray | None,
) -> tuple[list[np.ndarray], int]:
    """For each row a ``[3, pieces]`` table of length, first token and is-a-document; and the rows' length."""
    documents = [np.asarray(row) for row in doc_lengths]
    if not documents or any(row.ndim != 1 or (row.size and row.dtype.kind not in "iu") for row in documents):
        raise ValueError("`doc_lengths` must hold one list of ints for each row, such as [[5, 27], [20, 12]].")
    before = np.broadcast_to(padding_before, len(documents))
    used = before + [int(row.sum()) for row in documents]
    after = used.max() - used if padding_after is None else np.broadcast_to(padding_after, len(documents))
    length = int(used[0] + after[0])
    if (used + after != length).any():
        raise ValueError(f"The rows must be equally long, but with their padding they have {used + after} tokens.")
    if length == 0:
        raise ValueError("The batch is empty: its rows have no tokens.")
    rows = []
    for number, row in enumerate(documents):
        lengths = np.concatenate([[before[number]], row, [after[number]]]).astype(np.int64)
        if lengths.min() < 0:
            raise ValueError(f"Row {number} has a negative document or padding length, {lengths.min()}.")
        is_document = np.concatenate([[0], np.ones(len(row), dtype=np.int64), [0]])
        rows.append(np.stack([lengths, number * length + np.cumsum(lengths) - lengths, is_document]))
    return rows, length
