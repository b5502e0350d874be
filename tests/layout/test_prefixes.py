"""Trees of shared prefixes: finding them, planning them and scheduling them, against each document by itself."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_seqpar.attention.schedule import schedule
from lightning_seqpar.kernels.select import KERNELS
from lightning_seqpar.layout.documents import Documents
from lightning_seqpar.layout.prefixes import find_prefixes
from lightning_seqpar.layout.ranges import mask_of
from lightning_seqpar.layout.reach import Reach
from lightning_seqpar.step.shard import Settings
from tests import forests, strategies, tiny
from tests.attention.replay import steps_of
from tests.kernels.harness import assert_exact


def read(rows, form="auto"):
    batch = tiny.collate(rows, form)
    documents = Documents.read(batch["input_ids"].shape, batch.get("attention_mask"), batch.get("position_ids"))
    return batch["input_ids"].numpy(), documents


def planned(rows, size, kind="balanced", window=None, node_size=1):
    ids, documents = read(rows)
    options = Settings(layout=kind, window=window, node_size=node_size, remove_padding=True)
    return ids, documents, options.plan(documents, size, find_prefixes(documents, ids))


@given(
    st.integers(0, 999), st.sampled_from([1, 2, 6]), strategies.sizes, strategies.kinds, st.sampled_from([0, 9, -20])
)
def test_each_token_sees_what_it_sees_in_its_own_document(seed, in_row, size, kind, limit):
    """A positive limit is a window, and a negative one the size of chunks."""
    ids, documents, layout = planned(forests.rows(seed, in_row), size, kind, limit if limit > 0 else None, 2)
    index, start = np.arange(ids.shape[1]), documents.extents[0]
    first = index - (index - start) % -limit if limit < 0 else np.maximum(start, index - (limit or 999) + 1)
    mask, slots = mask_of(first, index, documents), layout.slots().numpy()
    counts = torch.zeros(2 * [size * layout.local_length], dtype=torch.long)
    for rank in range(size):
        for blocks, keys in steps_of(layout, mask, rank):
            for block in blocks:
                queries = torch.arange(block.q_start, block.queries.stop) + rank * layout.local_length
                counts[queries[:, None], keys[block.keys]] += ~block.hidden(torch.device("cpu"))
    prefixes = {}
    for row, column in np.argwhere(documents.real):
        assert counts[slots[row, column]].nonzero()[:, 0].tolist() == sorted(
            slots[row, first[row, column] : column + 1]
        )
        prefix = ids[row, start[row, column] : column + 1].tolist()
        assert prefixes.setdefault(slots[row, column], prefix) == prefix
    assert counts.max() == 1 and len(prefixes) < documents.real.sum()
    assert layout.local_length == -(-len(prefixes) // size)


@pytest.mark.parametrize("name", list(KERNELS))
def test_every_kernel_computes_a_trees_blocks(name):
    @settings(max_examples=3)
    @given(st.integers(0, 999), st.sampled_from([None, 9]))
    def check(seed, window):
        _, _, layout = planned(forests.rows(seed), 2, window=window)
        steps = [
            [block._replace(k_start=block.k_start + number * layout.local_length) for block in blocks]
            for number, (blocks, _) in enumerate(steps_of(layout, Reach.of(True, window), 1))
        ]
        assert_exact(name, [step for step in steps if step])

    check()


def test_a_prompt_is_held_once_and_the_ranks_work_is_even():
    _, _, layout = planned(forests.answers(3000, [400, 900, 100, 600]), 4)
    pairs = np.array([schedule(layout, Reach(right=0), rank).pairs for rank in range(4)])
    assert layout.local_length == 5000 / 4 and pairs.max() / pairs.mean() < 1.02


def test_what_is_too_short_or_stands_elsewhere_is_not_shared():
    assert find_prefixes(*read(forests.answers(15, [20, 20]))[::-1]) is None
    assert find_prefixes(*read(forests.answers(16, [900, 900]))[::-1]) is None
    assert find_prefixes(*read(forests.answers(40, [20, 25]), "left")[::-1]) is None
    ids, documents = read(forests.answers(40, [20, 20]))
    assert len(find_prefixes(documents, ids).copies) == 40
    assert len(find_prefixes(documents, ids, np.arange(60) + np.outer([0, 5], np.arange(60) >= 30)).copies) == 30
