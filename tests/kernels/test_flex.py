"""The FlexAttention kernel against torch's own function, as far as that runs without a GPU."""

import functools
from unittest import mock

import pytest
import torch
from torch.nn.attention import flex_attention as torch_flex

from lightning_seqpar.kernels import flex
from lightning_seqpar.kernels.interface import Block, Blocks, Scoring
from lightning_seqpar.kernels.select import KERNELS
from tests import ranks
from tests.kernels.cases import STEPS, documents
from tests.kernels.cuda_double import visible_to_flex
from tests.kernels.harness import SCALE, assert_match, dense, inputs, run

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "step",
    [documents([700, 3, 90, 400]), documents([900], lower=-300), [Block(0, 300, 0, 650), Block(300, 5, 650, 9)]],
    ids=["packed", "window", "full"],
)
def test_only_tiles_with_visible_pairs_are_computed_and_only_cut_ones_masked(step):
    (launch,), _ = KERNELS["flex"].plan(Blocks(step), CPU)
    mask, expected = flex.block_mask(launch), torch.block_diag(*(~block.hidden(CPU) for block in step))
    visible = visible_to_flex(mask)
    assert torch.equal(visible[: len(expected), : expected.shape[1]], expected)
    assert visible.any(1).all() and not visible[:, expected.shape[1] :].any()
    torchs = torch_flex.create_block_mask(mask.mask_mod, None, None, *mask.seq_lengths, device="cpu")
    for name in ("kv_num_blocks", "full_kv_num_blocks", "q_num_blocks", "full_q_num_blocks"):
        assert torch.equal(getattr(mask, name), getattr(torchs, name))


@pytest.mark.skipif(ranks.DEVICE_TYPE == "cuda", reason="The other tests run the real kernel.")
def test_the_call_traces_as_one_graph_and_differentiates():
    """Through torch's tracing and autograd, with its reference arithmetic in place of Triton's."""
    steps = [*STEPS["three steps"], [Block(16, 300, 36, 300, upper=0)]]
    tensors = inputs(steps, torch.float32)
    traced = functools.cache(lambda: torch.compile(flex._flex, fullgraph=True, backend="aot_eager"))
    with (
        mock.patch.multiple(flex, _compiled=traced, has_triton=lambda: True),
        mock.patch.object(flex.FlexKernel, "device_type", "cpu"),
        mock.patch.object(torch_flex, "_validate_device", lambda *_: None),
    ):
        results = run("flex", CPU, steps, *tensors, Scoring(SCALE, 1.5))
    assert_match(results, dense(steps, *tensors, softcap=1.5), torch.float32)
