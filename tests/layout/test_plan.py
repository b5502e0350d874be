import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_seqpar import plan_layout
from tests import strategies


def held(layout):
    return [layout.indices(rank)[0].tolist() for rank in range(layout.size)]


def test_the_rules_of_each_kind():
    assert held(plan_layout([[7]], 2, kind="contiguous")) == [[0, 1, 2, 3], [4, 5, 6, -1]]
    assert held(plan_layout([[8]], 4, kind="zigzag")) == [[0, 7], [1, 6], [2, 5], [3, 4]]
    assert held(plan_layout([[4, 8]], 2, kind="varlen")) == [[0, 3, 4, 5, 10, 11], [1, 2, 6, 7, 8, 9]]
    assert held(plan_layout([[8]], 4)) == [[0, 7], [1, 6], [2, 5], [3, 4]]
    assert held(plan_layout([[4, 4]], 2)) == [[0, 1, 2, 3], [4, 5, 6, 7]]


@given(strategies.rows, strategies.sizes, strategies.kinds, st.booleans(), strategies.windows, st.integers(0, 4))
def test_every_token_is_held_once_and_in_order(rows, size, kind, is_causal, window, before):
    layout = plan_layout(rows, size, kind=kind, is_causal=is_causal, window=window, padding_before=before)
    length = before + max(map(sum, rows))
    assert layout.local_shape == (len(rows), -(-length // size))
    for row in range(len(rows)):
        shards = [[index for index in layout.indices(rank)[row].tolist() if index >= 0] for rank in range(size)]
        assert all(shard == sorted(shard) for shard in shards)
        assert sorted(index for shard in shards for index in shard) == list(range(length))


@given(strategies.rows, strategies.sizes, strategies.kinds)
def test_unshard_undoes_shard_along_any_dimension(rows, size, kind):
    layout = plan_layout(rows, size, kind=kind)
    x = torch.arange(len(rows) * layout.length * 3).view(len(rows), layout.length, 3)
    forms = [(x, 1), (x.mT, 2), (x.mT, -1), (x.transpose(0, 1), 0), (x.flatten(0, 1), 0)]
    for tensor, dim in forms:
        assert torch.equal(layout.unshard([layout.shard(tensor, rank, dim) for rank in range(size)], dim), tensor)
    for rank in range(size):
        positions = torch.arange(layout.length)[None]
        assert torch.equal(layout.shard(positions, rank, fill=-1), layout.indices(rank))


@given(strategies.rows, strategies.sizes, strategies.kinds)
def test_removed_padding_comes_back_as_fill(rows, size, kind):
    layout = plan_layout(rows, size, kind=kind, remove_padding=True)
    assert layout.local_shape == (1, -(-sum(map(sum, rows)) // size))
    x = torch.arange(1, len(rows) * layout.length + 1).view(len(rows), -1)
    real = torch.arange(layout.length) < torch.tensor([sum(row) for row in rows])[:, None]
    assert torch.equal(layout.unshard([layout.shard(x, rank) for rank in range(size)]), x * real)


@pytest.mark.parametrize("mask", [{}, {"is_causal": False}, {"window": 512}])
@pytest.mark.parametrize("shape", [(7, 1.4), (9, 1.3)])
def test_balanced_evens_out_the_work_of_the_mask(shape, mask):
    for seed in range(5):
        ends = np.cumsum(np.random.default_rng(seed).lognormal(*shape, 500).astype(int) + 1)
        lengths = np.diff([0, *ends[ends < 131072], 131072])
        positions = np.concatenate([np.arange(length) for length in lengths])
        work = np.minimum(positions + 1, mask.get("window", 131072))
        work = torch.from_numpy(np.repeat(lengths, lengths) if "is_causal" in mask else work)
        layout = plan_layout([lengths], 8, **mask)
        loads = torch.stack([layout.shard(work, rank, 0).sum() for rank in range(8)]).double()
        assert loads.max() / loads.mean() <= 1.03
        assert len(layout.spans.rank) <= len(lengths) + 2 * 7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"doc_lengths": [5, 3]}, "one list of ints for each row"),
        ({"doc_lengths": [[2.5]]}, "one list of ints for each row"),
        ({"doc_lengths": [[]]}, "empty"),
        ({"doc_lengths": [[5, -1]]}, "negative"),
        ({"doc_lengths": [[5], [3]], "padding_after": 0}, "equally long"),
        ({"kind": "striped"}, "'striped' is unknown"),
        ({"size": 0}, "size=0"),
    ],
)
def test_bad_plans_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        plan_layout(**{"doc_lengths": [[8]], "size": 2, **arguments})


def test_a_tensor_of_another_length_is_refused():
    with pytest.raises(ValueError, match=r"\(1, 7\).*1 x 8"):
        plan_layout([[8]], 2).shard(torch.zeros(1, 7), 0)


def test_over_nodes_few_documents_cross_between_them():
    ends = np.cumsum(np.random.default_rng(0).lognormal(7.5, 1.6, 500).astype(int) + 1)
    lengths = np.diff([0, *ends[ends < 2**20], 2**20])
    layout = plan_layout([lengths], 64, node_size=8)
    work = torch.from_numpy(np.concatenate([np.arange(length) + 1 for length in lengths]))
    loads = torch.stack([layout.shard(work, rank, 0).sum() for rank in range(64)]).double()
    assert loads.max() / loads.mean() <= 1.03
    assert (
        len(layout.merged(8).spans.rank) <= len(lengths) + 2 * 7 < len(plan_layout([lengths], 64).merged(8).spans.rank)
    )
