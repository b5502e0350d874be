"""How the Ascend kernel calls torch_npu, and that the double holds it to the documented contract."""

import pytest
import torch

from lightning_seqpar.kernels.interface import Block, Blocks, Scoring
from lightning_seqpar.kernels.launch import Limits
from lightning_seqpar.kernels.select import KERNELS, select_kernel
from tests import npu_double
from tests.kernels.cases import STEPS, documents
from tests.kernels.harness import assert_match, dense, inputs, run

CPU = torch.device("cpu")
TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


@pytest.fixture
def torch_npu():
    with npu_double.installed() as double:
        yield double


@pytest.mark.parametrize(
    ("case", "call"),
    [
        ("full", ("BSND", 0, 1)),
        ("offset", ("BSND", 3, 1)),
        ("window", ("BSND", 4, 1)),
        ("shared keys", ("TND", 0, 3)),
        ("packed", ("TND", 3, 5)),
        ("packed windows", ("TND", 4, 5)),
    ],
)
def test_one_call_each_way(torch_npu, case, call):
    run(KERNELS["npu"], CPU, STEPS[case], *inputs(STEPS[case], torch.float32))
    assert torch_npu.calls == [("forward", *call), ("backward", *call)]


def test_calls_stay_within_a_million_tokens():
    blocks = Blocks(documents([1_500_000, 600_000]))
    launches, rest = KERNELS["npu"].plan(blocks, torch.device("meta"))
    assert max(runs.ends[-1] for launch in launches for runs in (launch.queries, launch.keys)) == 1_000_000
    assert not rest


@pytest.mark.parametrize("case", ["packed", "packed windows", "three steps"])
def test_blocks_cut_at_the_token_limit_are_exact(torch_npu, monkeypatch, case):
    monkeypatch.setattr(KERNELS["npu"], "limits", Limits(blocks=3, tokens=8))
    tensors = inputs(STEPS[case], torch.float32)
    assert_match(run(KERNELS["npu"], CPU, STEPS[case], *tensors), dense(STEPS[case], *tensors), torch.float32)


@pytest.mark.parametrize(
    ("shape", "dtype", "reason"),
    [
        ((2, 257, 8), torch.float32, "more than 256 query heads"),
        ((2, 2, 769), torch.float32, "a head size above 768"),
        ((2, 2, 8), torch.float64, "torch.float64 tensors"),
    ],
)
def test_documented_limits_are_refused(torch_npu, shape, dtype, reason):
    q = torch.empty(shape, dtype=dtype)
    with pytest.raises(ValueError, match=reason):
        select_kernel("npu", q, q, Blocks([Block(0, 2, 0, 2)]), Scoring(1.0))


def test_a_release_that_ignores_softmax_layout_fails_the_check(torch_npu):
    forward = torch_npu.npu_fusion_attention
    torch_npu.npu_fusion_attention = lambda *args, softmax_layout="", **options: forward(*args, **options)
    with pytest.raises(RuntimeError, match="'npu' attention kernel disagrees"):
        run("npu", CPU, STEPS["packed"], *inputs(STEPS["packed"], torch.float32))


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({"head_num": 1}, "head_num counts the query heads"),
        ({"actual_seq_qlen": [0, 2, 6], "actual_seq_kvlen": [0, 2, 6]}, "no leading 0"),
        ({"actual_seq_qlen": [2, 4]}, "cumulative ends"),
        ({"actual_seq_qlen": torch.tensor([2, 6])}, "lists of ints"),
        ({"atten_mask": TRIANGLE[:4, :4], "sparse_mode": 3}, "2048 x 2048"),
        ({"atten_mask": TRIANGLE.float(), "sparse_mode": 3}, "bool or uint8"),
        ({"atten_mask": TRIANGLE, "sparse_mode": 3, "actual_seq_kvlen": [1, 6]}, "fully masked row"),
        ({"value": torch.zeros(6, 1, 4)}, "same shape"),
    ],
)
def test_the_double_enforces_the_contract(torch_npu, options, rule):
    q, k = torch.zeros(6, 2, 8), torch.zeros(6, 1, 8)
    valid = {"value": k, "head_num": 2, "input_layout": "TND", "actual_seq_qlen": [2, 6], "actual_seq_kvlen": [2, 6]}
    with pytest.raises(npu_double.ContractError, match=rule):
        torch_npu.npu_fusion_attention(q, k, **(valid | options))


def test_the_double_ignores_sparse_mode_without_a_mask(torch_npu):
    x = torch.arange(4.0).view(1, 4, 1, 1)
    out, *_ = torch_npu.npu_fusion_attention(0 * x, x, x, 1, "BSND", sparse_mode=3)
    assert out.flatten().tolist() == [1.5] * 4
