"""Choosing a kernel, and the check on its first use."""

import contextlib
import dataclasses
import functools
import logging
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from lightning_seqpar.kernels import check, select
from lightning_seqpar.kernels.cpu import CpuKernel
from lightning_seqpar.kernels.interface import Block, Blocks, Scoring, banded
from lightning_seqpar.kernels.select import KERNELS, check_kernel_name, select_kernel
from tests import npu_double
from tests.kernels.cases import documents
from tests.kernels.harness import BEST, device_for

KINDS = {"full": Block(0, 4, 0, 4), "causal": Block(0, 4, 0, 4, upper=0), "windowed": Block(0, 4, 0, 4, -1, 0)}


@pytest.fixture(autouse=True)
def _nothing_checked(monkeypatch):
    monkeypatch.setattr(select, "_history", select._History())


def choose(name="auto", kind="causal", dtype=torch.float32, device="cpu", size=16, value_size=None, **scoring):
    q, v = (torch.empty(4, 2, last, dtype=dtype, device=device) for last in (size, value_size or size))
    return select_kernel(name, q, v, Blocks([KINDS[kind]]), Scoring(1.0, **scoring))


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "cpu"), ({"softcap": 5.0}, "portable"), ({"value_size": 8}, "cpu"), ({"device": "meta"}, "portable")],
)
def test_auto(options, expected):
    assert choose(**options) is KERNELS[expected]


def test_a_named_kernel_says_what_it_cannot_do():
    with pytest.raises(
        ValueError, match=r"'flash' attention kernel cannot handle tensors on cpu\. Use `kernel='auto'`"
    ):
        choose("flash")
    with pytest.raises(ValueError, match="'cpu' attention kernel cannot handle attention dropout"):
        choose("cpu", dropout_p=0.1)
    with pytest.raises(ValueError, match=r"`kernel='fast'` is unknown. Choose from \['auto', 'cpu', "):
        check_kernel_name("fast")


def test_each_case_is_checked_and_logged_once(caplog):
    with mock.patch.object(select, "check_small") as checked, caplog.at_level(logging.INFO, "lightning_seqpar"):
        for _ in range(2):
            choose(), choose(kind="windowed"), choose(dtype=torch.bfloat16), choose(size=8), choose("portable")
    assert [call.args[-2] for call in checked.call_args_list] == ["causal", "windowed", "causal", "causal"]
    assert len(caplog.messages) == 5
    assert caplog.messages[0] == "The 'cpu' kernel runs causal attention in torch.float32 on cpu."


def test_probes_are_valid_blocks_of_their_kind():
    for kind, steps in check._PROBES.items():
        for step in steps:
            assert [banded(*block) for block in step] == step
            assert check.mask_kinds(Blocks(step)).keys() == {kind}


@pytest.mark.parametrize("name", [name for name in KERNELS if name != "portable"])
def test_a_right_kernel_passes_without_touching_the_rng(name):
    with device_for(name) as device:
        module = torch if device.type == "cpu" else torch.get_device_module(device)
        before = torch.get_rng_state(), module.get_rng_state()
        for kind in KINDS:
            for dtype, size in ((BEST[name], 3), (torch.bfloat16, 8), (torch.bfloat16, 128)):
                assert choose(name, kind, dtype, device, size) is KERNELS[name]
        assert len(select._history.passed) == 9
        assert torch.equal(before[0], torch.get_rng_state()) and torch.equal(before[1], module.get_rng_state())


class Faulty(CpuKernel):
    """Changes the blocks or the scoring on their way to forward or backward."""

    def __init__(self, where, block=lambda block: block, **scoring):
        right = getattr(super(), where)

        def wrong(q, k, v, blocks, given, *rest):
            right(q, k, v, Blocks(map(block, blocks)), dataclasses.replace(given, **scoring), *rest)

        setattr(self, where, wrong)


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("full", {"scale": 16**-0.5}),
        ("full", {"scale": float("nan")}),
        ("causal", {"block": lambda block: block._replace(upper=0)}),
        ("causal", {"block": lambda block: block._replace(upper=None)}),
        ("windowed", {"block": lambda block: block._replace(lower=block.lower - 1)}),
    ],
    ids=["default scale", "nan", "top left", "no mask", "window one too wide"],
)
def test_a_wrong_kernel_is_refused_every_time(monkeypatch, where, kind, fault):
    monkeypatch.setitem(KERNELS, "cpu", Faulty(where, **fault))
    message = f"'cpu' attention kernel disagrees.*{kind}.*`kernel='portable'`.*SequenceParallelStrategy.*ring_attention"
    for _ in range(2):
        with pytest.raises(RuntimeError, match=message):
            choose("cpu", kind, torch.bfloat16)
    with pytest.warns(UserWarning, match="'cpu' attention kernel disagrees.*next kernel") as caught:
        assert [choose("auto", kind) for _ in range(2)] == [KERNELS["portable"]] * 2
    assert len(caught) == 1


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_kernel_that_is_wrong_on_long_blocks_only_is_caught_when_it_meets_them(monkeypatch, where):
    monkeypatch.setitem(KERNELS, "cpu", Faulty(where, lambda block: block._replace(k_length=min(block.k_length, 512))))
    q = torch.empty(1000, 2, 16)
    assert choose() is KERNELS["cpu"]
    with pytest.warns(UserWarning, match="disagrees.*blocks of up to 1,000 tokens"):
        assert select_kernel("auto", q, q, Blocks([Block(0, 1000, 0, 1000)]), Scoring(1.0)) is KERNELS["portable"]


@pytest.mark.parametrize("name", [name for name in KERNELS if name != "portable"])
@pytest.mark.parametrize("step", [[Block(0, 300, 0, 300, upper=0), Block(300, 9, 0, 40)], documents([300], lower=0)])
def test_a_right_kernel_passes_at_size_once(name, step):
    with device_for(name) as device, mock.patch.object(select, "check_at_size", wraps=check.check_at_size) as checked:
        q, v = (torch.empty(309, heads, 16, dtype=torch.bfloat16, device=device) for heads in (8, 4))
        features = {"flex": {"softcap": 30.0}} | {each: {"dropout_p": 0.1} for each in ("flash", "efficient", "npu")}
        for _ in range(2):
            select_kernel(name, q, v, Blocks(step), Scoring(1.0, **features.get(name, {})))
    assert checked.call_count == 1


@pytest.mark.parametrize(
    ("operator", "change", "finding"),
    [
        ("npu_fusion_attention", {"keep_prob": 1.0}, "drops 0% of the weights"),
        ("npu_fusion_attention_grad", {"offset": 0}, "gradient is off"),
    ],
)
def test_wrong_dropout_falls_to_the_portable_kernel_with_one_warning_of_its_cost(operator, change, finding):
    with npu_double.installed() as double, pytest.warns(UserWarning) as caught:
        right = getattr(double, operator)
        setattr(double, operator, lambda *args, **options: right(*args, **options | change))
        assert [choose(dropout_p=0.1) for _ in range(3)] == [KERNELS["portable"]] * 3
    dropped, slow = (str(warning.message) for warning in caught)
    assert finding in dropped and "many times slower" in slow and "'npu' failed its check" in slow


def test_an_operator_that_raises_is_named_too(monkeypatch):
    monkeypatch.setattr(CpuKernel, "backward", mock.Mock(side_effect=TypeError("unknown argument")))
    with pytest.raises(RuntimeError, match=r"'cpu' attention kernel failed its check.*unknown argument.*'portable'"):
        choose("cpu")


@contextlib.contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@pytest.mark.parametrize(
    "context",
    [
        torch.inference_mode,
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: torch.autograd.graph.saved_tensors_hooks(pytest.fail, pytest.fail),
        lambda: default_dtype(torch.bfloat16),
        lambda: torch.device("meta"),
    ],
    ids=["inference mode", "autocast", "saved-tensor hooks", "default dtype", "default device"],
)
@pytest.mark.parametrize(("name", "options"), [("cpu", {}), ("flex", {"softcap": 5.0}), ("npu", {"dropout_p": 0.1})])
def test_the_check_passes_in_any_context(context, name, options):
    with device_for(name) as device, context():
        for kind in KINDS:
            choose(name, kind, device=device, **options)
        assert len(select._history.passed) == len(KINDS)


def _save_products(context, operator, *args, **kwargs):
    is_product = operator is torch.ops.aten.bmm.default
    return CheckpointPolicy.MUST_SAVE if is_product else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": functools.partial(create_selective_checkpoint_contexts, _save_products)},
    ],
    ids=["reentrant", "non-reentrant", "selective"],
)
def test_the_check_is_invisible_to_checkpointing(options):
    """It runs in forward but not in recomputation."""

    def layer(x):
        choose()
        return torch.bmm(x, x).sin()

    x = torch.linspace(-1, 1, 18).view(2, 3, 3).requires_grad_()
    checkpoint(layer, x, **options).sum().backward()
    assert len(select._history.passed) == 1
    assert torch.equal(x.grad, torch.autograd.grad(layer(x).sum(), x)[0])
