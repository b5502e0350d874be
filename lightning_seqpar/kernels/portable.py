"""A tiled kernel in plain torch: every device, every variant, one tile of scores at a time."""

import math
from collections.abc import Callable

import torch
from einops import rearrange
from torch import Tensor

from lightning_seqpar.distributed.dtypes import accumulation_dtype
from lightning_seqpar.kernels.interface import Block, Blocks, Scoring
from lightning_seqpar.kernels.matmul import wide_matmul
from lightning_seqpar.kernels.sums import Gradients, RunningSoftmax


class PortableKernel:
    name = "portable"

    def __init__(self, tile: int | None = None) -> None:
        self.tile = tile

    def refusal(self, q: Tensor, v: Tensor, scoring: Scoring) -> str | None:
        return None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scoring: Scoring, into: RunningSoftmax) -> None:
        dropout = self.dropout(scoring, q.device) if scoring.dropout_p else None
        for tile in self._tiles(blocks, q):
            queries, keys, values = _operands(k.shape[1], q[tile.queries], k[tile.keys], v[tile.keys])
            scores = _hide(_scores(queries, keys, scoring), tile, scoring)
            top = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)
            weights = scores.sub_(top).exp_()
            total = weights.sum(-1, keepdim=True)
            if dropout is not None:
                weights *= dropout(tile, weights)
            # The top score adds 1 to the total, so the clamp only touches rows that see no key.
            out = wide_matmul(weights.to(values.dtype), values).div_(total.clamp(min=1))
            into.merge_tile(tile.queries, _by_token(out, tile), _by_token(top + total.log(), tile)[..., 0])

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
        dropout = self.dropout(scoring, q.device) if scoring.dropout_p else None
        dq, dk, dv = (each.total() for each in into)
        for tile in self._tiles(blocks, q):
            rows = tile.queries
            queries, keys, values, upstream, output, row_lse = _operands(
                k.shape[1], q[rows], k[tile.keys], v[tile.keys], dout[rows], out[rows], lse[rows, :, None]
            )
            scores = _scores(queries, keys, scoring)
            cap_slope = 1 - (scores / scoring.softcap).square_() if scoring.softcap else None
            weights = kept = _hide(scores, tile, scoring).sub_(row_lse).exp_()
            dweights = wide_matmul(upstream, values.mT)
            if dropout is not None:
                keep = dropout(tile, weights)
                dweights *= keep
                kept = keep.mul_(weights)
            dscores = dweights.sub_((upstream.to(weights.dtype) * output).sum(-1, keepdim=True)).mul_(weights)
            dscores = (dscores if cap_slope is None else dscores.mul_(cap_slope)).to(keys.dtype)
            dq[rows].add_(_by_token(wide_matmul(dscores, keys), tile), alpha=scoring.scale)
            dk[tile.keys].add_(wide_matmul(dscores.mT, queries).transpose(0, 1), alpha=scoring.scale)
            dv[tile.keys].add_(wide_matmul(kept.to(values.dtype).mT, upstream).transpose(0, 1))

    def dropout(self, scoring: Scoring, device: torch.device) -> Callable[[Block, Tensor], Tensor]:
        """Gives the factors for a tile's weights. Backward gets forward's by visiting the tiles in the same order."""
        p, generator = scoring.dropout_p, torch.Generator(device).manual_seed(scoring.seed)

        def draw(tile: Block, weights: Tensor) -> Tensor:
            keep = torch.empty_like(weights).uniform_(generator=generator).ge_(p)
            return keep.div_(1 - p) if p < 1 else keep

        return draw

    def _tiles(self, blocks: Blocks, q: Tensor) -> list[Block]:
        # A CPU wants the scores in its cache; an accelerator wants few launches.
        size = self.tile or (256 if q.device.type == "cpu" else 1024)
        return blocks.derived((self.name, size), lambda: [tile for block in blocks for tile in block.tiles(size)])


def _operands(kv_heads: int, *tensors: Tensor) -> list[Tensor]:
    """Stack the query heads that share a K/V head along the tokens, so that K and V are never repeated.

    An accelerator multiplies 16-bit matrices many times faster than fp32 ones, and a CPU does not.
    """
    widened = (x.to(accumulation_dtype(x.dtype)) if x.is_cpu else x for x in tensors)
    return [rearrange(x, "t (h g) d -> h (g t) d", h=kv_heads) for x in widened]


def _by_token(x: Tensor, tile: Block) -> Tensor:
    return rearrange(x, "h (g t) d -> t (h g) d", t=tile.q_length)


def _scores(queries: Tensor, keys: Tensor, scoring: Scoring) -> Tensor:
    factor = scoring.scale / (scoring.softcap or 1.0)
    # Scaling the queries is less work, but would round 16-bit ones again.
    scores = (queries * factor) @ keys.mT if queries.itemsize > 2 else wide_matmul(queries, keys.mT).mul_(factor)
    return scores.tanh_().mul_(scoring.softcap) if scoring.softcap else scores


def _hide(scores: Tensor, tile: Block, scoring: Scoring) -> Tensor:
    by_head = scores.view(-1, tile.q_length, tile.k_length)
    if scoring.bias is not None:
        by_head += scoring.bias(tile.queries, tile.keys)
    if tile.lower is not None or tile.upper is not None:
        by_head.masked_fill_(tile.hidden(scores.device), -math.inf)
    return scores
