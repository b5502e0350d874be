"""Every kernel against dense fp64 attention: on its own hardware if present, or else through stand-ins."""

import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_seqpar.kernels.interface import Block, Scoring, banded
from lightning_seqpar.kernels.portable import PortableKernel
from lightning_seqpar.kernels.select import KERNELS
from tests import ranks
from tests.kernels.cases import STEPS, documents
from tests.kernels.harness import BEST, SCALE, assert_exact, assert_match, dense, device_for, inputs, run

every_kernel = pytest.mark.parametrize("name", list(KERNELS))
MIXED = STEPS["three steps"]
EXACT = BEST["portable"]


@every_kernel
@pytest.mark.parametrize("case", STEPS)
def test_blocks(name, case):
    assert_exact(name, STEPS[case])


@every_kernel
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(3, 3, 8), (6, 1, 16), (6, 2, 5), (1, 1, 1), (2, 1, 20)])
def test_heads(name, heads, kv_heads, size):
    assert_exact(name, MIXED, heads=heads, kv_heads=kv_heads, size=size)


@every_kernel
def test_bf16(name):
    assert_exact(name, [*MIXED, [Block(0, 16, 40, 150)]], torch.bfloat16, size=64)


@pytest.mark.parametrize("name", [name for name in KERNELS if name != "cpu"])
@pytest.mark.parametrize(("size", "value_size"), [(24, 16), (16, 12), (7, 19)])
def test_value_size(name, size, value_size):
    assert_exact(name, MIXED, size=size, value_size=value_size)


@st.composite
def steps_of_one_band(draw):
    """A band over a grid of rectangles, some left out and the rest dealt to two steps."""
    rows, columns = (sorted(draw(st.sets(st.integers(1, 30), min_size=1, max_size=4)) | {0}) for _ in range(2))
    lower, upper = draw(st.none() | st.integers(-15, 0)), draw(st.none() | st.integers(0, 15))
    steps = [], [], []
    for top, bottom in pairwise(rows):
        for left, right in pairwise(columns):
            bounds = (None if bound is None else bound + top - left for bound in (lower, upper))
            if block := banded(top, bottom - top, left, right - left, *bounds):
                steps[draw(st.integers(0, 2)) if top or left else 0].append(block)
    return [step for step in steps[:2] if step]


@every_kernel
def test_random_blocks(name):
    with device_for(name) as device:
        # On a GPU, cuDNN compiles every new shape.
        @settings(max_examples=5 if name == "flex" or (name == "cudnn" and device.type == "cuda") else 40)
        @given(steps_of_one_band())
        def check(steps):
            tensors = inputs(steps, BEST[name])
            assert_match(run(name, device, steps, *tensors), dense(steps, *tensors), BEST[name])

        check()


@every_kernel
@pytest.mark.abridged
def test_more_blocks_than_a_launch_takes(name):
    assert_exact(name, [documents([1, 2, 1] * 350)], heads=2, kv_heads=1, size=8)


@every_kernel
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("together", [False, True])
def test_scores_that_differ_by_200_merge_without_overflow(name, order, together):
    blocks = [Block(0, 4, 0, 4), Block(0, 4, 4, 4)][::order]
    steps = [blocks] if together else [[block] for block in blocks]
    q, k, v, dout = inputs(steps, BEST[name])
    q[..., 0], k[:4, :, 0], k[4:, :, 0] = 32, 0, 200 / 32 / SCALE
    with device_for(name) as device:
        assert_match(run(name, device, steps, q, k, v, dout), dense(steps, q, k, v, dout), BEST[name])


@every_kernel
@pytest.mark.parametrize(("queries", "keys"), [(4, 2), (4, 8), (8, 8)])
def test_causal_from_the_bottom_right_gives_zero_for_empty_rows(name, queries, keys):
    rectangle = Block(0, queries, 0, keys, None, keys - queries)
    tensors = inputs([[rectangle]], BEST[name])
    with device_for(name) as device:
        results = run(name, device, [[banded(*rectangle)]], *tensors)
    assert_match(results, dense([[rectangle]], *tensors), BEST[name])
    assert not results[0][: max(0, queries - keys)].any()


@pytest.mark.parametrize("case", ["three steps", "packed windows", "tall window", "shared queries"])
@pytest.mark.parametrize("softcap", [None, 1.5])
def test_portable_tiles_and_softcap(case, softcap):
    tensors = inputs(STEPS[case], EXACT)
    results = run(PortableKernel(tile=4), ranks.device(), STEPS[case], *tensors, Scoring(SCALE, softcap))
    assert_match(results, dense(STEPS[case], *tensors, softcap=softcap), EXACT)


@pytest.mark.parametrize("case", ["three steps", "packed windows", "window longer than a strip", "shared queries"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.abridged
def test_softcap_on_flex(case, dtype):
    tensors = inputs(STEPS[case], dtype)
    with device_for("flex") as device:
        results = run("flex", device, STEPS[case], *tensors, Scoring(SCALE, 1.5))
    assert_match(results, dense(STEPS[case], *tensors, softcap=1.5), dtype)


@pytest.mark.parametrize("kernel", ["auto", PortableKernel(tile=3)], ids=["auto", "small tiles"])
@pytest.mark.parametrize("bias_heads", [1, 4])
@pytest.mark.parametrize("softcap", [None, 1.5])
def test_bias_with_fully_masked_rows(kernel, bias_heads, softcap):
    steps = [[Block(0, 8, 0, 8, upper=0)], [Block(0, 8, 8, 6)]]
    tensors = inputs(steps, EXACT)
    bias = torch.randn(bias_heads, 9, 15, generator=torch.Generator().manual_seed(2))
    # Hidden in the first step, in the second, in both, and in both for one head.
    bias[:, 1, :8] = bias[:, 2, 8:] = bias[:, 3] = bias[0, 4] = -math.inf
    on_device = bias.to(ranks.device())
    scoring = Scoring(SCALE, softcap, bias=lambda rows, keys: on_device[:, rows, keys])
    results = run(kernel, ranks.device(), steps, *tensors, scoring)
    assert_match(results, dense(steps, *tensors, softcap=softcap, bias=bias), EXACT)
    assert not results[0][3].any() and not results[1][3].any()


@pytest.mark.parametrize("name", ["portable", "flash", "efficient", "npu"])
def test_dropout_uses_one_mask_in_forward_and_backward(name):
    steps, p, dtype = [[*documents([25, 14]), Block(25, 14, 3, 9)]], 0.25, BEST[name]
    kernel = PortableKernel(tile=8) if name == "portable" else name
    q, k, v, dout = inputs(steps, dtype, size=40)
    rng = torch.get_rng_state()

    def keep(seed):
        # With one-hot values the output is the matrix of weights. Flat scores keep them from underflowing.
        one_hot = torch.eye(len(k), dtype=dtype)[:, None].expand_as(v)
        out = run(kernel, device, steps, 0 * q, k, one_hot, dout, Scoring(SCALE, dropout_p=p, seed=seed))[0]
        return out.cpu().transpose(0, 1) != 0

    with device_for(name) as device:
        kept, other = keep(5), keep(6)
        results = run(kernel, device, steps, q, k, v, dout, Scoring(SCALE, dropout_p=p, seed=5))
    assert_match(results, dense(steps, q, k, v, dout, keep=kept.double() / (1 - p)), dtype)
    draws = len(kept) * sum(block.pairs for block in steps[0])
    assert abs(kept.sum() / draws - (1 - p)) < 4 * math.sqrt(p * (1 - p) / draws)
    assert not torch.equal(kept, other) and not torch.equal(kept[0], kept[1])
    assert torch.equal(rng, torch.get_rng_state())


def test_dropping_everything_gives_zero():
    results = run("auto", ranks.device(), MIXED, *inputs(MIXED, EXACT), Scoring(SCALE, dropout_p=1.0))
    assert not any(result.any() for result in results)
