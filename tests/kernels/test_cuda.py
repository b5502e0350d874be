"""How the CUDA kernels call torch's operators, and which of them is chosen."""

import inspect
from unittest import mock

import pytest
import torch
from torch.nn import attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_seqpar.kernels import select
from lightning_seqpar.kernels.interface import Block, Blocks, Scoring
from lightning_seqpar.kernels.select import KERNELS, select_kernel
from lightning_seqpar.kernels.sums import RunningSoftmax
from tests.kernels import cuda_double
from tests.kernels.cases import STEPS, documents
from tests.kernels.harness import CUDA_KERNELS, inputs, run

META = torch.device("meta")


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator.__name__, args))
        if operator is torch.ops.aten._efficient_attention_backward.default:
            # The call has passed the real schema by now, but torch's shape function for it lacks the `out` parameter.
            shapes = torch._meta_registrations.meta__efficient_attention_backward
            if "out" not in inspect.signature(shapes).parameters:
                return shapes(*args[:5], *args[6:], **kwargs)
        return operator(*args, **(kwargs or {}))

    def named(self, part):
        return [args for name, args in self.calls if part in name]


@pytest.mark.parametrize("name", CUDA_KERNELS)
@pytest.mark.parametrize("case", ["causal", "packed", "gaps", "shared queries", "three steps"])
def test_real_schemas_and_shapes_without_reading_the_device(name, case):
    """A meta tensor has no values, so anything that would wait for the GPU raises."""
    q, k, v, dout = inputs(STEPS[case], torch.bfloat16, size=20, value_size=12)
    with Operators() as operators:
        results = run(KERNELS[name], META, STEPS[case], q, k, v, dout)
    assert [x.shape for x in results] == [x.shape for x in (dout, q, k, v)]
    assert len(operators.named(f"{name}_attention")) == 2 * len(operators.named("attention_backward")) > 0


@pytest.mark.parametrize(
    "step",
    [
        documents([300, 1, 7, 2, 90] * 200),
        documents([300, 1, 7, 2, 90], lower=-63),
        documents([300, 1, 7, 2, 90], lower=-16, upper=16),
        documents([300, 1, 7, 2, 90], upper=None),
        [Block(0, 64, 0, 128, upper=64), Block(64, 8, 128, 8, upper=0)],
    ],
    ids=["causal", "window", "two-sided", "full", "offset"],
)
def test_consecutive_blocks_take_one_flash_launch_and_no_copy(step):
    tokens = step[-1].keys.stop
    q = torch.empty(tokens, 4, 64, dtype=torch.bfloat16, device=META)
    k, v = torch.empty(tokens, 2, 128, dtype=torch.bfloat16, device=META).chunk(2, -1)
    with Operators() as operators:
        KERNELS["flash"].forward(q, k, v, Blocks(step), Scoring(1.0), RunningSoftmax(q, 64))
    (arguments,) = operators.named("attention")
    assert all(passed.untyped_storage() is x.untyped_storage() for passed, x in zip(arguments, (q, k, v), strict=False))
    assert not operators.named("index")


@pytest.mark.parametrize(("case", "launches"), [("shared keys", 1), ("gaps", 2), ("shared queries", 4)])
def test_only_windows_and_shared_queries_part_launches(case, launches):
    assert len(KERNELS["flash"].plan(Blocks(STEPS[case][0]), META)[0]) == launches


def test_a_step_is_planned_once():
    blocks = Blocks(STEPS["gaps"][0])
    assert KERNELS["flash"].plan(blocks, META) is KERNELS["flash"].plan(blocks, META)


def test_memory_stays_proportional_to_the_step():
    one_long_document = Blocks(documents([50_000] + [3] * 2000))
    launches, _ = KERNELS["efficient"].plan(one_long_document, META)
    assert max(len(x.queries.lengths) * x.queries.longest for x in launches) <= 2 * 56_000
    same_keys = Blocks(Block(10 * i, 5, 0, 50_000) for i in range(100))
    launches, _ = KERNELS["flash"].plan(same_keys, META)
    assert max(x.keys.ends[-1] for x in launches) <= 2 * 50_000


def chosen(step, dtype=torch.bfloat16, size=64, **scoring):
    q = torch.empty(1, 4, size, dtype=dtype)
    # The stand-ins are too slow for the check at these lengths.
    with mock.patch.object(select, "check_at_size"):
        return select_kernel("auto", q, q, Blocks(step), Scoring(1.0, **scoring)).name


LARGE = documents([4096])


@pytest.mark.parametrize(
    ("expected", "capability", "step", "options"),
    [
        ("cudnn", (9, 0), LARGE, {}),
        ("cudnn", (10, 0), [Block(0, 2048, 0, 4096), Block(2048, 2048, 0, 4096, upper=2048)], {}),
        ("flash", (8, 0), LARGE, {}),
        ("cudnn", (9, 0), documents([8125]), {}),
        ("flash", (9, 0), documents([512]), {}),
        ("flash", (9, 0), documents([1024] * 5), {}),
        ("flash", (9, 0), documents([4096], lower=-1023), {}),
        ("flash", (9, 0), LARGE, {"size": 256}),
        ("efficient", (9, 0), LARGE, {"size": 320}),
        ("efficient", (9, 0), LARGE, {"dtype": torch.float32}),
        ("efficient", (7, 5), LARGE, {"dtype": torch.float16}),
        ("portable", (9, 0), LARGE, {"dtype": torch.float64}),
        ("flex", (9, 0), LARGE, {"softcap": 30.0}),
        ("flex", (9, 0), documents([4096], lower=-1023), {"dtype": torch.float32}),
        ("flash", (9, 0), LARGE, {"dropout_p": 0.1}),
        ("efficient", (9, 0), LARGE, {"dropout_p": 0.1, "dtype": torch.float32}),
        ("portable", (9, 0), LARGE, {"dropout_p": 0.1, "softcap": 30.0}),
        ("portable", (9, 0), LARGE, {"bias": lambda rows, keys: torch.zeros(1, 1, 1)}),
    ],
)
def test_auto(expected, capability, step, options):
    with cuda_double.installed(capability):
        assert chosen(step, **options) == expected


def test_auto_obeys_torchs_switches():
    with cuda_double.installed(), sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION]):
        assert chosen(LARGE) == "efficient"


def test_rocm_gets_none_of_the_private_operators(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with cuda_double.installed():
        assert chosen(LARGE) == "flex"


def test_cudnn_stops_compiling_when_odd_lengths_never_repeat():
    with cuda_double.installed():
        names = [chosen(documents([2049 + 2 * step])) for step in range(70)]
        assert names == ["cudnn"] * 64 + ["flash"] * 6
        assert chosen(documents([2049])) == chosen(LARGE) == "cudnn"


@pytest.mark.parametrize(
    ("expected", "capability", "packages", "options"),
    [
        ("flash3", (9, 0), ["FA3", "FA4"], {}),
        ("flash4", (9, 0), ["FA4"], {}),
        ("flash4", (10, 0), ["FA3", "FA4"], {}),
        ("flash", (8, 0), ["FA3", "FA4"], {}),
        ("flash", (9, 0), ["FA3", "FA4"], {"dropout_p": 0.1}),
    ],
)
def test_newer_flash_attention_runs_where_it_is_installed(expected, capability, packages, options):
    with cuda_double.installed(capability, packages):
        assert chosen(LARGE, **options) == expected


@pytest.mark.parametrize("users_own", [None, "FA4"])
@pytest.mark.parametrize(("name", "implementation"), [("flash", None), ("flash3", "FA3"), ("flash4", "FA4")])
def test_an_implementation_is_active_for_our_calls_alone(name, implementation, users_own):
    active = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            active.extend([attention.current_flash_attention_impl()] * ("flash" in operator.__name__))
            return operator(*args, **kwargs or {})

    with cuda_double.installed(packages=["FA3", "FA4"]):
        if users_own:
            attention.activate_flash_attention_impl(users_own)
        with Watching():
            run(KERNELS[name], "cpu", STEPS["causal"], *inputs(STEPS["causal"], torch.float16))
        afterwards = attention.current_flash_attention_impl()
        attention.restore_flash_attention_impl()
    assert active == [implementation] * 2 and afterwards == users_own
