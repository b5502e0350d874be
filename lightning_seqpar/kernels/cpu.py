"""torch's fused CPU flash attention."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_seqpar.kernels.interface import Block, Blocks, Gradients, RunningSoftmax, Scoring

# The operator has no window, so a band is cut into strips of this many queries, each with a small mask.
_STRIP = 128


class CpuKernel:
    name = "cpu"

    def refusal(self, q: Tensor, v: Tensor, scoring: Scoring) -> str | None:
        refused = {
            f"tensors on {q.device.type}": q.device.type != "cpu",
            "a logit softcap": scoring.softcap is not None,
            "an explicit mask": scoring.bias is not None,
            "attention dropout": scoring.dropout_p > 0,
            "a value head size that differs from the key's": v.shape[-1] != q.shape[-1],
        }
        return next((reason for reason, applies in refused.items() if applies), None)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scoring: Scoring, into: RunningSoftmax) -> None:
        q, k, v = map(_heads_first, (q, k, v))
        for call in _calls(blocks):
            out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                q[:, :, call.queries], k[:, :, call.keys], v[:, :, call.keys], **_options(call, q, scoring)
            )
            into.merge(call.queries, out[0].transpose(0, 1), lse[0].T)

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
        q, k, v, out, lse, dout = map(_heads_first, (q, k, v, out, lse, dout))
        for call in _calls(blocks):
            rows, keys = call.queries, call.keys
            gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                dout[:, :, rows],
                q[:, :, rows],
                k[:, :, keys],
                v[:, :, keys],
                out[:, :, rows],
                lse[:, :, rows],
                **_options(call, q, scoring),
            )
            for total, tokens, gradient in zip(into, (rows, keys, keys), gradients, strict=True):
                total[tokens].add_(gradient[0].transpose(0, 1))


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1).unsqueeze(0)


def _calls(blocks: Blocks) -> list[Block]:
    return blocks.derived("cpu", lambda: [call for block in blocks for call in _cut(block) if call])


def _cut(block: Block) -> Iterator[Block | None]:
    if block.lower is not None:
        for start in range(0, block.q_length, _STRIP):
            yield block.part(start, start + _STRIP, 0, block.k_length)
    elif block.upper:
        # The operator's causal diagonal starts in the top left corner.
        yield block.part(0, block.q_length, 0, block.upper)
        yield block.part(0, block.q_length, block.upper, block.k_length)
    else:
        yield block


def _options(call: Block, q: Tensor, scoring: Scoring) -> dict[str, Any]:
    is_causal = call.lower is None and call.upper == 0
    needs_mask = not is_causal and (call.lower is not None or call.upper is not None)
    mask = _additive_mask(call._replace(q_start=0, k_start=0), q.dtype) if needs_mask else None
    return {"dropout_p": 0.0, "is_causal": is_causal, "attn_mask": mask, "scale": scoring.scale}


@functools.lru_cache(maxsize=8)
def _additive_mask(shape: Block, dtype: torch.dtype) -> Tensor:
    hidden = shape.hidden(torch.device("cpu"))
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)
