"""Running a kernel over ring steps, and the dense fp64 attention that it must equal."""

import contextlib
import math

import pytest
import torch

from lightning_seqpar.kernels.interface import Blocks, Scoring
from lightning_seqpar.kernels.select import KERNELS, select_kernel
from lightning_seqpar.kernels.sums import Gradients, RunningSoftmax
from tests import npu_double, ranks
from tests.kernels import cuda_double

CUDA_KERNELS = ["flash", "efficient", "cudnn"]
# The most exact dtype of each kernel. The portable one runs on NPUs too, which have no fp64.
BEST = {
    "cpu": torch.float64,
    "portable": torch.float32 if ranks.DEVICE_TYPE == "npu" else torch.float64,
    "flash": torch.float16,
    "flash3": torch.float16,
    "flash4": torch.float16,
    "flex": torch.float32,
    "efficient": torch.float32,
    "cudnn": torch.float16,
    "npu": torch.float32,
}
# Shares of a result's largest value. In half precision, four times the spacing of numbers near 1.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2**-8, torch.bfloat16: 2**-5}
SCALE = 0.3


@contextlib.contextmanager
def device_for(name):
    """The kernel's own hardware if it is present. Otherwise the CPU, with stand-ins for the operators."""
    if name == "cpu":
        yield torch.device("cpu")
    elif name == "portable" or KERNELS[name].device_type == ranks.DEVICE_TYPE:
        x = torch.empty(1, 1, 64, dtype=BEST[name], device=ranks.device())
        if reason := KERNELS[name].refusal(x, x, Scoring(SCALE)):
            pytest.skip(f"The kernel cannot handle {reason}.")
        yield ranks.device()
    else:
        with npu_double.installed() if name == "npu" else cuda_double.installed(packages=("FA3", "FA4")):
            yield torch.device("cpu")


def inputs(steps, dtype, heads=4, kv_heads=2, size=16, value_size=None):
    """q, k, v and the output's gradient, with a token more than the blocks need."""
    generator = torch.Generator().manual_seed(1)
    queries = 1 + max(block.q_start + block.q_length for step in steps for block in step)
    keys = 1 + max(block.k_start + block.k_length for step in steps for block in step)
    value_size = value_size or size
    shapes = (queries, heads, size), (keys, kv_heads, size), (keys, kv_heads, value_size), (queries, heads, value_size)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def run(kernel, device, steps, q, k, v, dout, scoring=None):
    """The output and three gradients, called as the ring calls it. `kernel` is a name or a kernel."""
    scoring = scoring or Scoring(SCALE)
    q, dout = (x.to(device).transpose(0, 1).contiguous().transpose(0, 1) for x in (q, dout))
    k, v = torch.cat([k, v], -1).to(device).split([k.shape[-1], v.shape[-1]], -1)
    steps = [Blocks(step) for step in steps]
    kernels = [select_kernel(kernel, q, v, step, scoring) if isinstance(kernel, str) else kernel for step in steps]
    merged = RunningSoftmax(q, v.shape[-1])
    for kernel, step in zip(kernels, steps, strict=True):
        kernel.forward(q, k, v, step, scoring, merged)
    out, gradients = merged.result(), Gradients.like(q, k, v)
    for kernel, step in zip(kernels, steps, strict=True):
        kernel.backward(q, k, v, step, scoring, out, merged.lse, dout, gradients)
    return out, *(gradient.result() for gradient in gradients)


def pairs_of(q_start, q_length, k_start, k_length, lower, upper):
    """The visible (query, key) pairs, straight from the definition of a block."""
    return {
        (q_start + i, k_start + j)
        for i in range(q_length)
        for j in range(k_length)
        if (lower is None or j - i >= lower) and (upper is None or j - i <= upper)
    }


def dense(steps, q, k, v, dout, softcap=None, bias=0.0, keep=1.0):
    """The same four results from one masked softmax and autograd. A query that sees nothing gives zero."""
    visible = torch.zeros(len(q), len(k), dtype=torch.bool)
    visible[tuple(torch.tensor([pair for step in steps for block in step for pair in pairs_of(*block)]).T)] = True
    leaves = [x.detach().double().requires_grad_() for x in (q, k, v)]
    q, k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in leaves)
    scores = q @ k.mT * SCALE
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = (scores + bias).masked_fill(~visible, -math.inf)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
    out = (weights * keep @ v).transpose(0, 1)
    return out.detach(), *torch.autograd.grad(out, leaves, dout.double())


def assert_match(actual, expected, dtype):
    for name, ours, theirs in zip(("out", "dq", "dk", "dv"), actual, expected, strict=True):
        error = (ours.cpu().double() - theirs).abs().max()
        # With a single key a gradient is zero, but the terms that cancel in it are about 1.
        assert error <= TOLERANCE[dtype] * max(1, theirs.abs().max()), f"{name} is off by {error:.3g}"


def assert_exact(name, steps, dtype=None, **shapes):
    dtype = dtype or BEST[name]
    tensors = inputs(steps, dtype, **shapes)
    with device_for(name) as device:
        assert_match(run(name, device, steps, *tensors), dense(steps, *tensors), dtype)
