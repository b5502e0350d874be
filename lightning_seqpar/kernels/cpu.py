"""torch's fused CPU flash attention."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_seqpar.kernels.interface import Block, Blocks, Scoring
from lightning_seqpar.kernels.sums import Gradients, RunningSoftmax

# The operator has no window, so a band is cut into strips of this many queries, each with a small mask.
_STRIP = 128
# It skips hidden keys only 512 at a time, so a causal square is halved until it is no larger than this.
_TRIANGLE = 160
# Neighbouring documents share one masked call up to this many tokens, below which a call costs more than its work.
_BUNDLE = 64
# A call allocates its results, so a longer side is cut. That costs no time.
_LONGEST = 2048
_CPU = torch.device("cpu")


class _Call(NamedTuple):
    # Counted from the corner of the area that it belongs to.
    queries: slice
    keys: slice
    is_causal: bool = False
    mask: Tensor | None = None


class _Area(NamedTuple):
    """Tokens that are converted once, for all the calls on them."""

    queries: slice
    keys: slice
    calls: list[_Call]


class CpuKernel:
    name = device_type = "cpu"

    def refusal(self, q: Tensor, v: Tensor, scoring: Scoring) -> str | None:
        refused = {
            f"tensors on {q.device.type}": q.device.type != "cpu",
            "a logit softcap": scoring.softcap is not None,
            "an explicit mask": scoring.bias is not None,
            "attention dropout": scoring.dropout_p > 0,
        }
        return next((reason for reason, applies in refused.items() if applies), None)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scoring: Scoring, into: RunningSoftmax) -> None:
        for area in _areas(blocks, fast_cpu_dtype(q.dtype)):
            queries, keys, values = _operands(q[area.queries], k[area.keys], v[area.keys])
            for rows, columns, is_causal, mask in area.calls:
                out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                    queries[:, :, rows],
                    keys[:, :, columns],
                    values[:, :, columns],
                    is_causal=is_causal,
                    attn_mask=mask,
                    scale=scoring.scale,
                )
                slots = slice(area.queries.start + rows.start, area.queries.start + rows.stop)
                into.merge_tile(slots, out[0, :, :, : v.shape[-1]].transpose(0, 1), lse[0].T)

    def backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        blocks: Blocks,
        scoring: Scoring,
        out: Tensor,
        lse: Tensor,
        dout: Tensor,
        into: Gradients,
    ) -> None:
        dq, dk, dv = (each.total() for each in into)
        for area in _areas(blocks, fast_cpu_dtype(q.dtype)):
            own, read = area.queries, area.keys
            upstream, queries, keys, values, output = _operands(dout[own], q[own], k[read], v[read], out[own])
            own_lse, totals = lse[own].T[None], (dq[own], dk[read], dv[read])
            for rows, columns, is_causal, mask in area.calls:
                gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                    upstream[:, :, rows],
                    queries[:, :, rows],
                    keys[:, :, columns],
                    values[:, :, columns],
                    output[:, :, rows],
                    own_lse[:, :, rows],
                    dropout_p=0.0,
                    is_causal=is_causal,
                    attn_mask=mask,
                    scale=scoring.scale,
                )
                for total, tokens, gradient in zip(totals, (rows, columns, columns), gradients, strict=True):
                    total[tokens].add_(gradient[0, :, :, : total.shape[-1]].transpose(0, 1))


@functools.cache
def fast_cpu_dtype(dtype: torch.dtype) -> torch.dtype:
    """A CPU without instructions for a 16-bit type multiplies it about ten times slower than fp32."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    if name is None:
        return dtype
    is_native = torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()
    return dtype if is_native else torch.float32


def _operands(*tensors: Tensor) -> list[Tensor]:
    """``[1, heads, tokens, size]``. The operator wants one head size, and zeros beyond a smaller one change nothing."""
    size = max(x.shape[-1] for x in tensors)
    padded = (x if x.shape[-1] == size else torch.nn.functional.pad(x, (0, size - x.shape[-1])) for x in tensors)
    return [x.to(fast_cpu_dtype(x.dtype)).transpose(0, 1)[None] for x in padded]


def _areas(blocks: Blocks, dtype: torch.dtype) -> list[_Area]:
    return blocks.derived(("cpu", dtype), lambda: [_area(bundle, dtype) for bundle in _bundles(blocks)])


def _bundles(blocks: Blocks) -> Iterator[list[Block]]:
    """Runs of small blocks that follow each other in both queries and keys. Any other block is alone."""
    bundle: list[Block] = []
    for block in blocks:
        follows = bundle and (bundle[-1].queries.stop, bundle[-1].keys.stop) == (block.q_start, block.k_start)
        if follows and max(block.queries.stop - bundle[0].q_start, block.keys.stop - bundle[0].k_start) <= _BUNDLE:
            bundle.append(block)
            continue
        if bundle:
            yield bundle
        bundle = [block]
    if bundle:
        yield bundle


def _area(bundle: list[Block], dtype: torch.dtype) -> _Area:
    queries, keys = slice(bundle[0].q_start, bundle[-1].queries.stop), slice(bundle[0].k_start, bundle[-1].keys.stop)
    shapes = [block._replace(q_start=0, k_start=0) for block in bundle]
    if len(bundle) > 1:
        mask = _additive(~torch.block_diag(*map(_visible, shapes)), dtype)
        return _Area(queries, keys, [_Call(slice(0, len(mask)), slice(0, mask.shape[1]), mask=mask)])
    return _Area(queries, keys, [_call(part, dtype) for part in _cut(shapes[0])])


def _cut(block: Block | None) -> Iterator[Block]:
    if block is None:
        return
    rows, columns = block.q_length, block.k_length
    if block.lower is not None:
        yield from filter(None, (block.part(start, start + _STRIP, 0, columns) for start in range(0, rows, _STRIP)))
    elif block.upper:
        # The operator's causal diagonal starts in the top left corner.
        yield from _cut(block.part(0, rows, 0, block.upper))
        yield from _cut(block.part(0, rows, block.upper, columns))
    elif block.upper == 0 and columns > _TRIANGLE:
        half = (columns // 2 + 31) // 32 * 32
        for corners in ((0, half, 0, half), (half, rows, 0, half), (half, rows, half, columns)):
            yield from _cut(block.part(*corners))
    elif block.upper is None and max(rows, columns) > _LONGEST:
        yield from block.tiles(_LONGEST)
    else:
        yield block


def _call(block: Block, dtype: torch.dtype) -> _Call:
    if block.lower is None and not block.upper:
        return _Call(block.queries, block.keys, is_causal=block.upper == 0)
    return _Call(block.queries, block.keys, mask=_band_mask(block._replace(q_start=0, k_start=0), dtype))


@functools.lru_cache(maxsize=_BUNDLE)
def _visible(shape: Block) -> Tensor:
    return ~shape.hidden(_CPU)


@functools.lru_cache(maxsize=8)
def _band_mask(shape: Block, dtype: torch.dtype) -> Tensor:
    return _additive(shape.hidden(_CPU), dtype)


def _additive(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)
