"""Comparing a fused kernel with the portable one on a tiny input.

The fused operators are private to torch or belong to a vendor, and a changed convention gives wrong numbers rather
than an error.
"""

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from lightning_seqpar.kernels.interface import (
    Block,
    Blocks,
    Gradients,
    Kernel,
    RunningSoftmax,
    Scoring,
    accumulation_dtype,
)
from lightning_seqpar.kernels.portable import PortableKernel

# A share of a result's largest value. It allows for bf16 products, which fp32 may use too under a lowered matmul
# precision. Queries see so few keys here that one key too many or too few is far outside it.
_TOLERANCE = 0.03
_QUERIES, _KEYS, _HEADS, _KV_HEADS = 24, 32, 4, 2
# For each kind of mask a packed step, then a dense one on the same queries, so that backward gets merged statistics.
_PROBES = {
    "full": ([Block(0, 8, 0, 4), Block(8, 4, 4, 8), Block(16, 8, 4, 4)], [Block(4, 8, 24, 4)]),
    "causal": (
        [Block(0, 4, 0, 4, upper=0), Block(4, 4, 4, 8, upper=4), Block(12, 12, 12, 4, upper=0)],
        [Block(0, 4, 24, 8, upper=4)],
    ),
    "windowed": (
        [Block(0, 8, 0, 8, -2, 0), Block(8, 4, 8, 6, 0, 2), Block(14, 10, 16, 3, -7, None)],
        [Block(0, 8, 24, 8, -1, 2)],
    ),
}


def mask_kinds(blocks: Blocks) -> frozenset[str]:
    def kind(block: Block) -> str:
        return "windowed" if block.lower is not None else "full" if block.upper is None else "causal"

    return blocks.derived("mask kinds", lambda: frozenset(map(kind, blocks)))


def check_kernel(kernel: Kernel, q: Tensor, v: Tensor, kind: str) -> None:
    """Raise unless the kernel is right for this kind of mask with the device, dtype and head sizes of q and v."""
    subject = f"The {kernel.name!r} attention kernel"
    case = f"{kind} attention in {q.dtype} on {q.device} with torch {torch.__version__}"
    advice = (
        "Pick another kernel: pass `kernel='portable'`, which works everywhere, to `SequenceParallelStrategy` or to"
        " `ring_attention`."
    )
    # Selective checkpointing would record these operators, and hand their results to the real ones in recomputation.
    # No graph is built, so saved-tensor hooks see nothing either.
    with (
        _disable_current_modes(),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast(q.device.type, enabled=False),
    ):
        inputs = _inputs(q.shape[-1], v.shape[-1], q.dtype)
        expected = _results(PortableKernel(), kind, *(x.double() for x in inputs))
        try:
            actual = _results(kernel, kind, *(x.to(q.device) for x in inputs))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise RuntimeError(f"{subject} failed its check on {case}: {error}. {advice}") from error
        for name, reference in expected.items():
            share = ((actual[name].cpu().double() - reference).abs().max() / reference.abs().max()).item()
            if not share <= _TOLERANCE:
                raise RuntimeError(
                    f"{subject} disagrees with the portable one on {case}: its {name} is off by {share:.0%}. {advice}"
                )


def _inputs(size: int, value_size: int, dtype: torch.dtype) -> list[Tensor]:
    generator = torch.Generator("cpu").manual_seed(0)
    shapes = (_QUERIES, _HEADS, size), (_KEYS, _KV_HEADS, size + value_size), (_QUERIES, _HEADS, value_size)
    return [torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype) for shape in shapes]


def _results(kernel: Kernel, kind: str, q: Tensor, kv: Tensor, dout: Tensor) -> dict[str, Tensor]:
    k, v = kv.split([q.shape[-1], dout.shape[-1]], dim=-1)
    steps = [Blocks(step) for step in _PROBES[kind]]
    # Not the default scale, so that an operator which ignores ours is caught.
    scoring = Scoring(scale=0.7 * q.shape[-1] ** -0.5)
    merged = RunningSoftmax(q, v.shape[-1])
    for blocks in steps:
        kernel.forward(q, k, v, blocks, scoring, merged)
    gradients = Gradients(*(x.new_zeros(x.shape, dtype=accumulation_dtype(x.dtype)) for x in (q, k, v)))
    for blocks in steps:
        kernel.backward(q, k, v, blocks, scoring, merged.out.to(q.dtype), merged.lse, dout, gradients)
    return {
        "output": merged.out,
        "log-sum-exp": torch.cat([merged.lse[block.queries] for block in steps[0]]),
        "query gradient": gradients.q,
        "key gradient": gradients.k,
        "value gradient": gradients.v,
    }
