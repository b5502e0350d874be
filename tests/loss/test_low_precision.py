"""The loss in 16 bits, as an accelerator runs it: compiled passes, and the head's gradient inside its matmul."""

import contextlib
from unittest import mock

import pytest
import torch

from lightning_seqpar import chunked_cross_entropy
from lightning_seqpar.loss import chunked, softmax
from lightning_seqpar.loss.head import Head
from tests import ranks, tiny
from tests.benchmarks.loss import peak_bytes
from tests.device.library import COMPILER
from tests.kernels import cuda_double
from tests.loss.test_chunked import HEADS, inputs, reference, with_gradients

needs_compiler = pytest.mark.skipif(COMPILER is None, reason="torch.compile needs a C++ compiler.")


@contextlib.contextmanager
def like_a_gpu(capability=(9, 0), compile=None):
    """`compile` takes the place of `torch.compile`. Without it nothing is compiled."""
    compiler = softmax._Compiler()
    compiler.targets = lambda device: compile is not None and not compiler.has_failed
    compiler._compile = compile
    with (
        cuda_double.installed(capability) if ranks.DEVICE_TYPE == "cpu" else contextlib.nullcontext(),
        mock.patch.object(chunked, "fast_cpu_dtype", lambda dtype: dtype),
        mock.patch.multiple(softmax, _compiler=compiler, _WORTH_COMPILING=0),
    ):
        yield compiler


def assert_right(head, reduction, dtype=torch.bfloat16, rows=3):
    *leaves, targets = inputs()
    # Values that 16 bits hold exactly, so that only the loss's own rounding counts.
    hidden, weight, bias = leaves = [(x.detach() * 2).round().div(4).requires_grad_() for x in leaves]
    with torch.autocast(ranks.DEVICE_TYPE, dtype):
        options = {"bias": bias, "reduction": reduction, "chunk_size": 13 if rows == 3 else 3, **head}
        loss = chunked_cross_entropy(hidden[:rows], weight, targets[:rows], **options)
    expected = with_gradients(reference(hidden[:rows], weight, bias, targets[:rows], reduction, **head), leaves)
    ours = with_gradients(loss, leaves)
    tiny.assert_close(ours[0], expected[0])
    tiny.assert_close(ours[1:], expected[1:], tolerance=2**-7)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(
    ("reduction", "dtype"), [("batch", torch.bfloat16), ("none", torch.bfloat16), ("sum", torch.half)]
)
@pytest.mark.parametrize("rows", [1, 3], ids=["logits kept", "gradient summed"])
@pytest.mark.parametrize("capability", [(7, 0), (9, 0)])
def test_uncompiled(capability, rows, reduction, dtype, head):
    with like_a_gpu(capability):
        assert_right(head, reduction, dtype, rows)


@needs_compiler
@pytest.mark.parametrize("head", [HEADS[0], HEADS[3]])
@pytest.mark.abridged
def test_compiled(head):
    torch._dynamo.reset()
    with like_a_gpu(compile=torch.compile) as compiler:
        assert_right(head, "batch")
    assert not compiler.has_failed and torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 3


@needs_compiler
@pytest.mark.parametrize(("softcap", "smoothing"), [(30.0, 0.0), (None, 0.1)])
@pytest.mark.abridged
def test_a_compiled_pass_stores_nothing_as_large_as_the_logits(softcap, smoothing):
    torch._dynamo.reset()
    raw, top, head = torch.randn(64, 4096).bfloat16(), torch.ones(64, 1), Head(torch.empty(0), softcap=softcap)
    passes = {softmax._top: (), softmax._sums: (top, smoothing), softmax._write_gradient: (top, top, smoothing, top)}

    def run():
        return [softmax._compiler.run(function, raw, head, *args) for function, args in passes.items()]

    run()
    assert peak_bytes(run) < raw.nbytes / 8


def test_a_failure_to_compile_warns_once_and_the_loss_is_still_right():
    def broken(graph, example_inputs):
        raise RuntimeError("Python.h: No such file or directory")

    torch._dynamo.reset()
    with like_a_gpu(compile=lambda function: torch.compile(function, backend=broken)), pytest.warns() as caught:
        assert_right({}, "batch")
    (message,) = (str(warning.message) for warning in caught if "uncompiled" in str(warning.message))
    assert "Python.h" in message
