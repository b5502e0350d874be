import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_seqpar import plan_layout
from lightning_seqpar.attention.schedule import BUDGET, schedule
from lightning_seqpar.attention.ulysses import choose_ulysses_size
from lightning_seqpar.layout.documents import Documents
from lightning_seqpar.layout.ranges import mask_of
from lightning_seqpar.layout.reach import Reach
from tests import strategies
from tests.attention import dense
from tests.attention.replay import steps_of


@given(strategies.rows, strategies.sizes, strategies.kinds, st.booleans(), strategies.windows)
def test_each_visible_pair_is_computed_once_and_no_idle_key_travels(rows, size, kind, is_causal, window):
    layout = plan_layout(rows, size, kind=kind, is_causal=is_causal, window=window)
    schedules = [schedule(layout, Reach.of(is_causal, window), rank) for rank in range(size)]
    visible = torch.block_diag(*dense.visibility(rows, layout.length, is_causal=is_causal, window=window).int())
    computed = torch.zeros_like(visible)
    tokens = torch.cat([layout.tokens(rank).flatten() for rank in range(size)])
    for rank in range(size):
        queries = layout.tokens(rank).flatten()
        steps = [(blocks, tokens[slots]) for blocks, slots in steps_of(layout, Reach.of(is_causal, window), rank)]
        assert all(visible[queries[queries >= 0]][:, keys].any(0).all() for _, keys in steps[2:])
        for blocks, keys in steps:
            for block in blocks:
                computed[queries[block.queries, None], keys[block.keys]] += ~block.hidden("cpu")
    assert torch.equal(computed, visible)
    assert sum(own.pairs for own in schedules) == visible.sum()


def test_posted_transfers_stay_within_the_budget():
    layout = plan_layout([[16 * 64]], 16)
    rounds = schedule(layout, Reach(), 3).rounds
    assert len(rounds) == 15
    for index, step in enumerate(rounds):
        assert sum(ahead.received_tokens for ahead in rounds[index : step.posted]) <= BUDGET * 64
    assert rounds[0].posted == BUDGET


def test_auto_follows_head_counts_and_stays_inside_a_node():
    assert choose_ulysses_size(32, 8, 8, 8) == 1
    assert choose_ulysses_size(32, 32, 8, 8) == 8
    assert choose_ulysses_size(32, 8, 16, 8) == choose_ulysses_size(32, 8, 64, 8) == 8
    assert choose_ulysses_size(9, 3, 2, 2) == 1
    assert choose_ulysses_size(8, 2, 4, 4, hybrid=True) == 2


@given(strategies.rows, strategies.sizes, strategies.kinds, st.integers(0, 99))
def test_any_ranges_of_keys_are_computed_once(rows, size, kind, seed):
    layout, random = plan_layout(rows, size, kind=kind), np.random.default_rng(seed)
    shape, index = (layout.rows, layout.length), np.arange(layout.length)
    numbers = torch.from_numpy(
        np.array([np.pad(np.repeat(np.arange(len(row)) + 1, row), (0, layout.length - sum(row))) for row in rows])
    )
    # Stretches of queries whose first and last keys stay or move, with jumps between them.
    stretch = np.cumsum(random.random(shape) < 0.2, axis=1)
    first, last = (
        random.integers(-6, 7, 200)[stretch] + np.where(random.random(200)[stretch] < 0.5, index, shift)
        for shift in (0, 9)
    )
    mask = mask_of(first, last, Documents.read(shape, numbers))
    is_near = (numbers[:, :, None] == numbers[:, None]) & (numbers[:, None] > 0)
    expected = is_near & torch.from_numpy((first[..., None] <= index) & (index <= last[..., None]))
    counts = torch.zeros(expected.shape, dtype=torch.long).flatten(0, 1)
    for rank in range(size):
        own, plan = layout.tokens(rank).flatten(), schedule(layout, mask, rank)
        steps = [(plan.local, own)]
        for step in plan.rounds:
            runs = [
                layout.pieces.token[run.piece] + run.place - layout.pieces.place[run.piece] + np.arange(run.length)
                for run in step.received
            ]
            steps.append((step.blocks, torch.from_numpy(np.concatenate([*runs, []]).astype(int))))
        for blocks, keys in steps:
            for block in blocks:
                counts[own[block.queries, None], keys[block.keys] % layout.length] += ~block.hidden(torch.device("cpu"))
    assert torch.equal(counts.view(expected.shape), expected.long())
