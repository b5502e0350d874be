"""A tiled kernel in plain torch: every device, every variant, one tile of scores at a time."""

import math
from collections.abc import Iterator

import torch
from einops import rearrange
from torch import Tensor

from lightning_seqpar.kernels.interface import Block, Blocks, Gradients, RunningSoftmax, Scoring, accumulation_dtype


class PortableKernel:
    name = "portable"

    def __init__(self, tile: int | None = None) -> None:
        self.tile = tile

    def refusal(self, q: Tensor, v: Tensor, scoring: Scoring) -> str | None:
        return None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scoring: Scoring, into: RunningSoftmax) -> None:
        dropout = _Dropout(scoring, q.device)
        for tile in self._tiles(blocks, q):
            queries, keys, values = _by_kv_head(k.shape[1], q[tile.queries], k[tile.keys], v[tile.keys])
            scores = _hide(_scores(queries, keys, scoring), tile, scoring)
            top = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)
            weights = scores.sub_(top).exp_()
            total = weights.sum(-1, keepdim=True)
            if scoring.dropout_p:
                weights *= dropout.draw(weights)
            # The top score adds 1 to the total, so the clamp only touches rows that see no key.
            out = (weights @ values).div_(total.clamp(min=1))
            into.merge(tile.queries, _by_token(out, tile), _by_token(top + total.log(), tile)[..., 0])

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
        dropout = _Dropout(scoring, q.device)
        for tile in self._tiles(blocks, q):
            rows = tile.queries
            queries, keys, values, upstream, output, row_lse = _by_kv_head(
                k.shape[1], q[rows], k[tile.keys], v[tile.keys], dout[rows], out[rows], lse[rows, :, None]
            )
            scores = _scores(queries, keys, scoring)
            cap_slope = 1 - (scores / scoring.softcap).square_() if scoring.softcap else None
            weights = kept = _hide(scores, tile, scoring).sub_(row_lse).exp_()
            dweights = upstream @ values.mT
            if scoring.dropout_p:
                keep = dropout.draw(weights)
                dweights *= keep
                kept = keep.mul_(weights)
            dscores = dweights.sub_((upstream * output).sum(-1, keepdim=True)).mul_(weights)
            if cap_slope is not None:
                dscores *= cap_slope
            into.q[rows].add_(_by_token(dscores @ keys, tile), alpha=scoring.scale)
            into.k[tile.keys].add_((dscores.mT @ queries).transpose(0, 1), alpha=scoring.scale)
            into.v[tile.keys].add_((kept.mT @ upstream).transpose(0, 1))

    def _tiles(self, blocks: Blocks, q: Tensor) -> list[Block]:
        # A CPU wants the scores in its cache; an accelerator wants few launches.
        size = self.tile or (256 if q.device.type == "cpu" else 1024)
        return blocks.derived((self.name, size), lambda: [tile for block in blocks for tile in _cut(block, size)])


def _cut(block: Block, size: int) -> Iterator[Block]:
    for q_from in range(0, block.q_length, size):
        strip = block.part(q_from, q_from + size, 0, block.k_length)
        assert strip is not None
        for k_from in range(0, strip.k_length, size):
            if tile := strip.part(0, size, k_from, k_from + size):
                yield tile


def _by_kv_head(kv_heads: int, *tensors: Tensor) -> list[Tensor]:
    """Stack the query heads that share a K/V head along the tokens, so that K and V are never repeated."""
    return [rearrange(x.to(accumulation_dtype(x.dtype)), "t (h g) d -> h (g t) d", h=kv_heads) for x in tensors]


def _by_token(x: Tensor, tile: Block) -> Tensor:
    return rearrange(x, "h (g t) d -> t (h g) d", t=tile.q_length)


def _scores(queries: Tensor, keys: Tensor, scoring: Scoring) -> Tensor:
    scores = (queries * (scoring.scale / (scoring.softcap or 1.0))) @ keys.mT
    return scores.tanh_().mul_(scoring.softcap) if scoring.softcap else scores


def _hide(scores: Tensor, tile: Block, scoring: Scoring) -> Tensor:
    by_head = scores.view(-1, tile.q_length, tile.k_length)
    if scoring.bias is not None:
        by_head += scoring.bias(tile.queries, tile.keys)
    if tile.lower is not None or tile.upper is not None:
        by_head.masked_fill_(tile.hidden(scores.device), -math.inf)
    return scores


class _Dropout:
    """Draws tile after tile from a private generator, so backward gets forward's masks by visiting in its order."""

    def __init__(self, scoring: Scoring, device: torch.device) -> None:
        self.p = scoring.dropout_p
        self.generator = torch.Generator(device).manual_seed(scoring.seed) if self.p else None

    def draw(self, like: Tensor) -> Tensor:
        keep = torch.empty_like(like).uniform_(generator=self.generator).ge_(self.p)
        return keep.div_(1 - self.p) if self.p < 1 else keep
