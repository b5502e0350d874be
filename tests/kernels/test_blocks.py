"""Blocks and launches against the pairs that they stand for."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_seqpar.kernels.interface import banded
from lightning_seqpar.kernels.launch import Limits, Window, pack, split_below_diagonal
from tests.kernels.harness import pairs_of

CPU = torch.device("cpu")
many = settings(max_examples=200)


@st.composite
def rectangles(draw):
    lower, upper = sorted(draw(st.integers(-13, 13)) for _ in range(2))
    q_start, q_length, k_start, k_length = (draw(st.integers(0, 12)) for _ in range(4))
    return (
        q_start,
        q_length,
        k_start,
        k_length,
        draw(st.sampled_from([lower, None])),
        draw(st.sampled_from([upper, None])),
    )


blocks = rectangles().map(lambda rectangle: banded(*rectangle)).filter(bool)


def assert_smallest_block_of(pairs, block):
    if not pairs:
        assert block is None
        return
    assert pairs_of(*block) == pairs and block.pairs == len(pairs)
    assert {i for i, _ in pairs} == set(range(block.q_start, block.queries.stop))
    assert {j for _, j in pairs} == set(range(block.k_start, block.keys.stop))
    for bound in ("lower", "upper"):
        assert getattr(block, bound) is None or pairs_of(*block._replace(**{bound: None})) != pairs
    assert {(block.q_start + i, block.k_start + j) for i, j in (~block.hidden(CPU)).nonzero().tolist()} == pairs


@many
@given(rectangles())
def test_banded_is_the_smallest_block_with_the_same_pairs(rectangle):
    assert_smallest_block_of(pairs_of(*rectangle), banded(*rectangle))


@many
@given(blocks, st.tuples(*[st.integers(0, 4), st.integers(0, 14)] * 2))
def test_part_keeps_the_pairs_inside_its_rectangle(block, bounds):
    rows, keys = range(*bounds[:2]), range(*bounds[2:])
    inside = {(i, j) for i, j in pairs_of(*block) if i - block.q_start in rows and j - block.k_start in keys}
    assert_smallest_block_of(inside, block.part(*bounds))


@many
@given(blocks)
def test_splitting_leaves_diagonals_that_end_in_the_corner(block):
    pieces = list(split_below_diagonal(block))
    assert sorted(pair for piece in pieces for pair in pairs_of(*piece)) == sorted(pairs_of(*block))
    assert all(Window.of(piece).right in (None, 0) for piece in pieces)


@given(st.lists(blocks, min_size=1, max_size=8), st.integers(1, 4), st.integers(12, 40), st.booleans())
def test_launches_hold_every_pair_once_within_their_limits(step, most_blocks, most_tokens, pads):
    found = []
    for launch in pack(step, Limits(most_blocks, most_tokens, pads), CPU):
        queries, keys = (torch.arange(24)[runs.index].split(runs.lengths) for runs in (launch.queries, launch.keys))
        assert len(torch.cat(queries).unique()) == launch.queries.ends[-1]
        assert len(queries) <= most_blocks and max(launch.queries.ends[-1], launch.keys.ends[-1]) <= most_tokens
        assert not pads or len(queries) * launch.queries.longest <= most_tokens
        left, right = launch.window
        assert min(left or 0, right or 0) >= 0
        for rows, columns in zip(queries, keys, strict=True):
            diagonal = len(columns) - len(rows)
            bounds = None if left is None else diagonal - left, None if right is None else diagonal + right
            found += pairs_of(int(rows[0]), len(rows), int(columns[0]), len(columns), *bounds)
    assert sorted(found) == sorted(pair for block in step for pair in pairs_of(*block))
