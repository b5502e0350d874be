"""Adding up the results of several launches, whether they are held or go into a running total."""

import functools
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from lightning_seqpar import plan_layout, ring_attention
from lightning_seqpar.kernels import sums
from lightning_seqpar.kernels.runs import Runs
from lightning_seqpar.kernels.sums import RunningSoftmax, Sum
from tests.kernels import cuda_double

CPU, TOKENS = torch.device("cpu"), 12
edges = st.sets(st.integers(0, TOKENS), min_size=2, max_size=6).map(sorted) | st.just([0, TOKENS])
parts = st.lists(edges.map(lambda at: [slice(*pair) for pair in zip(at[::2], at[1::2], strict=False)]), max_size=7)
budgets = st.sampled_from([0, 1000, 2**29])


def rows_of(spans):
    return torch.cat([torch.arange(span.start, span.stop) for span in spans])


@given(parts, budgets)
def test_any_parts_add_up(parts, budget):
    generator, expected = torch.Generator().manual_seed(0), torch.zeros(TOKENS, 2, 3, dtype=torch.float64)
    total = Sum(expected)
    with mock.patch.object(sums, "HELD_BYTES", budget):
        for spans in parts:
            values = torch.randn(len(rows_of(spans)), 2, 3, generator=generator, dtype=torch.float64)
            expected[rows_of(spans)] += values
            total.add(Runs(spans, CPU), values)
    torch.testing.assert_close(total.result(), expected)


@given(parts, budgets, st.booleans(), st.integers(0, 7))
def test_any_parts_merge_as_one_softmax(parts, budget, has_sinks, tile):
    generator = torch.Generator().manual_seed(0)
    draw = functools.partial(torch.randn, generator=generator, dtype=torch.float64)
    sinks = draw(2) if has_sinks else None
    numerator = torch.zeros(TOKENS, 2, 3, dtype=torch.float64)
    denominator = torch.zeros(TOKENS, 2, dtype=torch.float64) + (sinks.exp() if has_sinks else 0)
    merged = RunningSoftmax(numerator, 3, sinks)
    with mock.patch.object(sums, "HELD_BYTES", budget):
        for index, spans in enumerate(parts):
            rows = rows_of(spans[:1] if index == tile else spans)
            out, lse = draw(len(rows), 2, 3), 3 * draw(len(rows), 2)
            numerator[rows] += out * lse.exp()[..., None]
            denominator[rows] += lse.exp()
            merged.merge_tile(spans[0], out, lse) if index == tile else merged.merge(Runs(spans, CPU), out, lse)
    torch.testing.assert_close(merged.result(), (numerator / denominator[..., None]).nan_to_num())
    torch.testing.assert_close(merged.lse.exp(), denominator)


def test_a_first_and_only_part_is_the_result():
    out = torch.randn(TOKENS, 2, 3).bfloat16()
    merged = RunningSoftmax(out, 3)
    merged.merge(Runs([slice(0, TOKENS)], CPU), out, torch.zeros(TOKENS, 2))
    assert merged.result().data_ptr() == out.data_ptr() and not out._version


@pytest.mark.parametrize("count", [2, 3, 8, 31, 64])
def test_rounding_does_not_grow_with_the_ring(count):
    generator = torch.Generator().manual_seed(0)
    outs, lses = torch.randn(count, 64, 4, 32, generator=generator), torch.randn(count, 64, 4, generator=generator)
    exact, merged = (outs * lses.softmax(0)[..., None]).sum(0), RunningSoftmax(outs[0].bfloat16(), 32)
    for out, lse in zip(outs, lses, strict=True):
        merged.merge(Runs([slice(0, 64)], CPU), out.bfloat16(), lse)
    assert (merged.result() - exact).norm() < 2.1 * (exact.bfloat16() - exact).norm()


def _save_attention(context, operator, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if "attention" in operator.__name__ else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_outputs_that_selective_checkpointing_keeps_are_not_overwritten(dropout_p):
    x, layout = torch.randn(1, 2, 20, 8, dtype=torch.float16, requires_grad=True), plan_layout([[7, 13]], 1)

    def attend(x):
        options = {"sinks": torch.ones(2), "dropout_p": dropout_p, "kernel": "flash"}
        return ring_attention(x, x, x, layout=layout, group=None, **options).sin().sum()

    selective = functools.partial(create_selective_checkpoint_contexts, _save_attention)
    gradients = []
    with cuda_double.installed():
        for run in (attend, functools.partial(checkpoint, attend, use_reentrant=False, context_fn=selective)):
            torch.manual_seed(0)
            gradients += torch.autograd.grad(run(x), x)
    assert torch.equal(*gradients)
