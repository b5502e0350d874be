"""Comparing a fused kernel with the portable one: on a tiny input, and on a few queries of a real step.

The fused operators are private to torch or belong to a vendor, and a changed convention gives wrong numbers rather
than an error.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from lightning_seqpar.kernels.interface import Block, Blocks, Kernel, Scoring
from lightning_seqpar.kernels.portable import PortableKernel
from lightning_seqpar.kernels.sums import Gradients, RunningSoftmax

# A share of a result's largest value. It allows for bf16 products, which fp32 may use too under a lowered matmul
# precision. Queries see so few keys here that one key too many or too few is far outside it.
_TOLERANCE = 0.03
_QUERIES, SMALL, _HEADS, _KV_HEADS = 24, 32, 4, 2
# Both are strong enough to show on the tiny input.
_SOFTCAP, _DROPOUT = 1.5, 0.25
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


class KernelCheckError(RuntimeError):
    """A fused kernel raised an error or gave wrong results in its check."""

    def __init__(self, finding: str) -> None:
        super().__init__(finding)
        self.finding = finding

    def __str__(self) -> str:
        return (
            f"{self.finding} Pick another kernel: pass `kernel='auto'`, or `kernel='portable'`, which works everywhere,"
            " to `SequenceParallelStrategy` or to `ring_attention`."
        )


class _Mismatch(Exception):
    pass


def mask_kinds(blocks: Blocks) -> dict[str, int]:
    """The kinds of mask in a step, and the longest side of each one's blocks."""

    def build() -> dict[str, int]:
        kinds: dict[str, int] = {}
        for block in blocks:
            kind = "windowed" if block.lower is not None else "full" if block.upper is None else "causal"
            kinds[kind] = max(kinds.get(kind, 0), block.q_length, block.k_length)
        return kinds

    return blocks.derived("mask kinds", build)


def check_small(kernel: Kernel, q: Tensor, v: Tensor, kind: str, like: Scoring) -> None:
    """Raise unless the kernel is right for this kind of mask with the device, dtype and head sizes of q and v."""
    steps = [Blocks(step) for step in _PROBES[kind]]
    # Not the default scale, so that an operator which ignores ours is caught.
    scoring = Scoring(0.7 * q.shape[-1] ** -0.5, like.softcap and _SOFTCAP, None, like.dropout_p and _DROPOUT)
    with _checking(kernel, q, f"{kind} attention"):
        inputs = _inputs((_QUERIES, _HEADS), (SMALL, _KV_HEADS), q, v, torch.device("cpu"))
        on_device = [x.to(q.device) for x in inputs]
        reference = PortableKernel()
        if scoring.dropout_p:
            reference = _WithKnownDropout(_dropout_mask(kernel, steps, scoring, *on_device[:3]))
        expected = _results(reference, steps, scoring, *(x.double() for x in inputs))
        rows = [row for block in steps[0] for row in range(block.q_start, block.queries.stop)]
        _compare(_results(kernel, steps, scoring, *on_device), expected, rows)


def check_at_size(kernel: Kernel, q: Tensor, v: Tensor, blocks: Blocks, like: Scoring) -> None:
    """Raise unless the kernel is right on a step's own blocks. Long blocks take other code paths than tiny ones.

    Only a few queries get an upstream gradient, so the reference needs no others.
    """
    largest = sorted(blocks, key=lambda block: block.pairs)[-4:]
    rows = sorted({block.q_start + (block.q_length - 1) * third // 3 for block in largest for third in (1, 2, 3)})
    strips = (
        block.part(row - block.q_start, row - block.q_start + 1, 0, block.k_length)
        for block in blocks
        for row in rows
        if block.q_start <= row < block.queries.stop
    )
    # Wide scores put the weight on few keys. An average over thousands would be too small to compare.
    scoring, kv_heads = Scoring(2.5 * q.shape[-1] ** -0.5, like.softcap), min(v.shape[1], _KV_HEADS)
    with _checking(kernel, q, f"blocks of up to {max(mask_kinds(blocks).values()):,} tokens"):
        inputs = _inputs((len(q), q.shape[1] // v.shape[1] * kv_heads), (len(v), kv_heads), q, v, q.device)
        noise = inputs[3][rows]
        inputs[3].zero_()[rows] = noise
        reference, sampled = PortableKernel(tile=2**16), [Blocks(filter(None, strips))]
        expected = _results(reference, sampled, scoring, *(x.float() for x in inputs))
        _compare(_results(kernel, [blocks], scoring, *inputs), expected, rows)
        if like.dropout_p:
            # The output is linear in v, so these are equal if backward drops the weights that forward dropped.
            results = _results(kernel, [blocks], replace(scoring, dropout_p=_DROPOUT), *inputs[:3])
            forward = results["output"].float().square().sum()
            _require_close("dropout in backward", (results["value gradient"].float() * inputs[2]).sum(), forward)


@contextmanager
def _checking(kernel: Kernel, q: Tensor, work: str) -> Iterator[None]:
    subject = f"The {kernel.name!r} attention kernel"
    case = f"{work} in {q.dtype} on {q.device} with torch {torch.__version__}"
    # Selective checkpointing would record these operators, and hand their results to the real ones in recomputation.
    with (
        _disable_current_modes(),
        torch.no_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.autocast(q.device.type, enabled=False),
    ):
        try:
            yield
        except _Mismatch as error:
            raise KernelCheckError(f"{subject} disagrees with the portable one on {case}: {error}.") from None
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise KernelCheckError(f"{subject} failed its check on {case}: {error}.") from error


def _inputs(
    queries: tuple[int, int], keys: tuple[int, int], q: Tensor, v: Tensor, device: torch.device
) -> list[Tensor]:
    """Random q, k, v and upstream gradient with these tokens and heads."""
    generator, size, value_size = torch.Generator(device).manual_seed(0), q.shape[-1], v.shape[-1]
    shapes = (*queries, size), (*keys, size), (*keys, value_size), (*queries, value_size)
    return [torch.randn(shape, generator=generator, dtype=q.dtype, device=device) for shape in shapes]


def _forward(
    kernel: Kernel, steps: Sequence[Blocks], scoring: Scoring, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor]:
    merged = RunningSoftmax(q, v.shape[-1])
    for blocks in steps:
        kernel.forward(q, k, v, blocks, scoring, merged)
    return merged.result(), merged.lse


def _results(
    kernel: Kernel,
    steps: Sequence[Blocks],
    scoring: Scoring,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dout: Tensor | None = None,
) -> dict[str, Tensor]:
    """Without ``dout``, the output is its own upstream gradient."""
    out, lse = _forward(kernel, steps, scoring, q, k, v)
    gradients = Gradients.like(q, k, v)
    for blocks in steps:
        kernel.backward(q, k, v, blocks, scoring, out, lse, out if dout is None else dout, gradients)
    names = ("query gradient", "key gradient", "value gradient")
    return {"output": out, "log-sum-exp": lse} | {name: x.result() for name, x in zip(names, gradients, strict=True)}


def _compare(actual: dict[str, Tensor], expected: dict[str, Tensor], rows: list[int]) -> None:
    for name, reference in expected.items():
        chosen = slice(None) if name.endswith("gradient") else rows
        _require_close(name, actual[name][chosen], reference[chosen])


def _require_close(name: str, actual: Tensor, expected: Tensor) -> None:
    # A query with a single key has no gradient, though the terms that cancel in it are about 1.
    share = float((actual.to(expected.device) - expected).abs().max() / expected.abs().max().clamp(min=0.1))
    if not share <= _TOLERANCE:
        raise _Mismatch(f"its {name} is off by {share:.0%}")


def _dropout_mask(kernel: Kernel, steps: Sequence[Blocks], scoring: Scoring, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """``[heads, queries, keys]``: the weights that the kernel keeps. With one-hot values they are its output."""
    size = v.shape[-1]
    one_hot = torch.eye(len(v), len(v) + -len(v) % size, dtype=v.dtype).to(v.device)
    values = (part[:, None].expand_as(v).contiguous() for part in one_hot.split(size, 1))
    weights = torch.cat([_forward(kernel, steps, scoring, q, k, each)[0] for each in values], -1)
    kept = weights.cpu()[..., : len(v)].transpose(0, 1) != 0
    dropped = 1 - float(kept.sum()) / (len(kept) * sum(blocks.pairs for blocks in steps))
    # About five standard deviations.
    if abs(dropped - scoring.dropout_p) > 0.1:
        raise _Mismatch(f"it drops {dropped:.0%} of the weights in place of {scoring.dropout_p:.0%}")
    return kept


class _WithKnownDropout(PortableKernel):
    def __init__(self, kept: Tensor) -> None:
        super().__init__()
        self.kept = kept

    def dropout(self, scoring: Scoring, device: torch.device) -> Callable[[Block, Tensor], Tensor]:
        factors = self.kept.double() / (1 - scoring.dropout_p)
        return lambda tile, weights: factors[:, tile.queries, tile.keys].reshape(weights.shape).clone()
