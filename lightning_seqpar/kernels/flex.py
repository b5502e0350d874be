"""FlexAttention, which Triton compiles: for a logit softcap, and for windows that no other operator takes."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._triton import has_triton

from lightning_seqpar.kernels.fused import FusedKernel
from lightning_seqpar.kernels.interface import Block, Scoring
from lightning_seqpar.kernels.launch import Launch, Limits
from lightning_seqpar.layout.layout import ranges

# The side of the tiles that FlexAttention skips or computes.
TILE = 128


class FlexKernel(FusedKernel):
    name, device_type = "flex", "cuda"
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    # The tables of tiles grow with the square of the length.
    limits = Limits(blocks=sys.maxsize, tokens=2**17)
    alignment = 16
    has_softcap, has_dropout = True, False

    def device_refusal(self, q: Tensor, size: int, value_size: int, scoring: Scoring) -> str | None:
        return None if has_triton() else "a torch without Triton"

    def cut(self, block: Block) -> Iterator[Block]:
        return block.tiles(self.limits.tokens)

    def attend(self, launch: Launch, scoring: Scoring, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        # Whole tiles, and more than one, keep other lengths from compiling other kernels.
        operands = (F.pad(x, (0, 0, 0, 0, 0, _padded(len(x)) - len(x)))[None].transpose(1, 2) for x in (q, k, v))
        # Under a mode or past the limit of recompilations, torch would run a version that holds all scores.
        with (
            _disable_current_modes(),
            torch._C.DisableTorchFunction(),
            torch._dynamo.config.patch(recompile_limit=64),
            torch.compiler.set_stance("default"),
        ):
            mask = launch.derived("block mask", lambda: block_mask(launch))
            # As tensors, other values need no other kernel.
            number = functools.partial(q.new_full, (), dtype=torch.float32)
            cap, factor = scoring.softcap, number(scoring.scale / (scoring.softcap or 1.0))
            out, lse = _compiled()(*operands, mask, factor, number(cap) if cap else None)
        return out[0, :, : len(q)].transpose(0, 1), lse[0, :, : len(q)].T

    def differentiate(
        self, launch: Launch, scoring: Scoring, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor
    ) -> Sequence[Tensor]:
        """FlexAttention's backward cannot be given merged results, so this runs forward again and differentiates the
        merge, in which the launch's output counts by ``share``."""
        # The identity hooks keep activation checkpointing from taking this small graph for part of its own.
        with torch.inference_mode(False), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(*[_same] * 2):
            inputs = [x.detach().clone().requires_grad_() for x in (q, k, v)]
            own_out, own_lse = self.attend(launch, scoring, *inputs)
            upstream = dout * (own_lse.detach() - lse).exp().unsqueeze(-1)
            dlse = (upstream * (own_out.detach().float() - out)).sum(-1)
            return torch.autograd.grad((own_out, own_lse), inputs, (upstream.to(q.dtype), dlse))


def _same(x: Tensor) -> Tensor:
    return x


def _padded(length: int) -> int:
    return max(2 * TILE, length + -length % TILE)


def _flex(
    q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, factor: Tensor, cap: Tensor | None
) -> tuple[Tensor, Tensor]:
    def score_mod(score: Tensor, *_: Tensor) -> Tensor:
        return score * factor if cap is None else cap * torch.tanh(score * factor)

    out, extra = flex_attention(q, k, v, score_mod, mask, 1.0, enable_gqa=True, return_aux=AuxRequest(lse=True))
    assert extra.lse is not None
    return out, extra.lse


@functools.cache
def _compiled() -> Callable:
    return torch.compile(_flex, fullgraph=True)


def block_mask(launch: Launch) -> BlockMask:
    """Built from each query's range of keys, with no queries x keys tensor."""
    first, stop = _key_ranges(launch)
    keys = _padded(launch.keys.ends[-1])
    starts, (firsts, stops) = np.arange(0, keys, TILE), (x.reshape(-1, TILE, 1) for x in (first, stop))
    is_full = (starts >= firsts.max(1)) & (starts + TILE <= stops.min(1))
    is_partial = (starts + TILE > firsts.min(1)) & (starts < stops.max(1)) & ~is_full

    def upload(x: np.ndarray) -> Tensor:
        return launch.queries.upload(x.astype(np.int32))

    def table(tiles: np.ndarray) -> tuple[Tensor, Tensor]:
        return upload(tiles.sum(1))[None, None], upload(np.argsort(~tiles, kind="stable"))[None, None]

    low, high = upload(first), upload(stop)

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        # `low[query]` traces only through a torch function mode, and `attend` turns those off.
        return (key >= torch.ops.aten.index(low, [query])) & (key < torch.ops.aten.index(high, [query]))

    return BlockMask.from_kv_blocks(
        *table(is_partial),
        *table(is_full),
        BLOCK_SIZE=TILE,
        mask_mod=is_visible,
        seq_lengths=(len(first), keys),
    )


def _key_ranges(launch: Launch) -> tuple[np.ndarray, np.ndarray]:
    """Where the keys of each query start and stop. Added queries see the last real query's."""
    counts, (left, right) = np.array(launch.queries.lengths), launch.window
    stop = np.repeat(launch.keys.ends, counts)
    first = stop - np.repeat(launch.keys.lengths, counts)
    diagonal = stop + ranges(-counts, counts)
    first = first if left is None else np.maximum(first, diagonal - left)
    stop = stop if right is None else np.minimum(stop, diagonal + right + 1)
    added = (0, _padded(len(first)) - len(first))
    return np.pad(first, added, mode="edge"), np.pad(stop, added, mode="edge")
