import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_seqpar import plan_layout
from lightning_seqpar.attention.schedule import BUDGET, schedule
from lightning_seqpar.attention.ulysses import choose_ulysses_size
from lightning_seqpar.layout.reach import Reach
from tests import strategies
from tests.attention import dense


@given(strategies.rows, strategies.sizes, strategies.kinds, st.booleans(), strategies.windows)
def test_each_visible_pair_is_computed_once_and_no_idle_key_travels(rows, size, kind, is_causal, window):
    layout = plan_layout(rows, size, kind=kind, is_causal=is_causal, window=window)
    schedules = [schedule(layout, Reach.of(is_causal, window), rank) for rank in range(size)]
    visible = torch.block_diag(*dense.visibility(rows, layout.length, is_causal=is_causal, window=window).int())
    computed = torch.zeros_like(visible)
    for rank, own in enumerate(schedules):
        queries = layout.tokens(rank).flatten()
        steps = [(blocks, queries) for blocks in own.local_halves]
        for index, step in enumerate(own.rounds):
            sender = schedules[step.source].rounds[index]
            assert (sender.to, sender.sent_tokens, sender.posted) == (rank, step.received_tokens, step.posted)
            if step.received:
                keys = layout.tokens(step.source).flatten()[sender.sent_slots(torch.device("cpu")).index]
                assert visible[queries[queries >= 0]][:, keys].any(0).all()
                steps.append((step.blocks, keys))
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
    assert choose_ulysses_size(32, 8, 64, 8) == 8
    assert choose_ulysses_size(9, 3, 2, 2) == 1
    assert choose_ulysses_size(8, 2, 4, 4, hybrid=True) == 2
