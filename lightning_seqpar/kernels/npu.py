"""Ascend's fused attention: dense (BSND) for one block, packed (TND) for several."""

import functools
import importlib
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from lightning_seqpar.kernels.fused import FusedKernel
from lightning_seqpar.kernels.interface import Block, Scoring
from lightning_seqpar.kernels.launch import CAUSAL, FULL, Launch, Limits

_MAX_HEADS, _MAX_HEAD_SIZE = 256, 768
# Each softmax statistic is stored this many times over.
_LANES = 8


def require_torch_npu() -> ModuleType:
    try:
        return importlib.import_module("torch_npu")
    except ImportError as error:
        version = torch.__version__.partition("+")[0]
        raise ImportError(
            f"Ascend NPUs need the torch_npu package, which could not be imported ({error}). Install Ascend's CANN"
            f" toolkit and the torch-npu release that has your torch's version: `pip install torch-npu=={version}`."
            " If there is no such release, install a torch version that has one."
        ) from error


class NpuKernel(FusedKernel):
    name = device_type = "npu"
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    limits = Limits(blocks=1000, tokens=1_000_000)
    alignment = 1

    def device_refusal(self, q: Tensor, size: int, value_size: int, scoring: Scoring) -> str | None:
        if q.shape[1] > _MAX_HEADS:
            return f"more than {_MAX_HEADS} query heads"
        return f"a head size above {_MAX_HEAD_SIZE}" if size > _MAX_HEAD_SIZE else None

    def cut(self, block: Block) -> Iterator[Block]:
        return block.tiles(self.limits.tokens)

    def attend(self, launch: Launch, scoring: Scoring, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, top, total, _, seed, offset, numels = require_torch_npu().npu_fusion_attention(
            *_operands(launch, q, k, v), scale=scoring.scale, keep_prob=1 - scoring.dropout_p, **_options(launch, q)
        )
        scoring.rng_states[launch] = {"seed": seed, "offset": offset, "numels": numels}
        lse = top[..., 0] + total[..., 0].log()
        return (out[0], lse[0].T) if _is_dense(launch) else (out, lse)

    def differentiate(
        self, launch: Launch, scoring: Scoring, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor
    ) -> Sequence[Tensor]:
        lse = lse.T[None] if _is_dense(launch) else lse
        # Weights are exp(score - max) / sum, so the merged log-sum-exp serves as the max when the sum is 1.
        top = lse[..., None].expand(*lse.shape, _LANES).contiguous()
        *operands, out = _operands(launch, q, k, v, dout, out)
        gradients = require_torch_npu().npu_fusion_attention_grad(
            *operands,
            softmax_max=top,
            softmax_sum=torch.ones_like(top),
            attention_in=out,
            scale_value=scoring.scale,
            keep_prob=1 - scoring.dropout_p,
            **scoring.rng_states[launch] if scoring.dropout_p else {},
            **_options(launch, q),
        )
        # Releases differ in what follows the first three results.
        return [gradient[0] if _is_dense(launch) else gradient for gradient in gradients[:3]]


def _is_dense(launch: Launch) -> bool:
    return len(launch.queries.lengths) == 1


def _operands(launch: Launch, *tensors: Tensor) -> list[Tensor]:
    return [(x[None] if _is_dense(launch) else x).contiguous() for x in tensors]


def _options(launch: Launch, q: Tensor) -> dict[str, Any]:
    options: dict[str, Any] = {"head_num": q.shape[1], "input_layout": "BSND"}
    if not _is_dense(launch):
        options.update(
            input_layout="TND",
            actual_seq_qlen=launch.queries.ends,
            actual_seq_kvlen=launch.keys.ends,
            # Otherwise the statistics are shaped [tokens, heads, 8] but stored head by head.
            softmax_layout="TND",
        )
    if launch.window != FULL:
        # Without a mask the operator ignores sparse_mode and attends to everything.
        options.update(atten_mask=_triangle(q.device), sparse_mode=3 if launch.window == CAUSAL else 4)
    if launch.window not in (FULL, CAUSAL):
        left, right = launch.window
        options.update(
            pre_tockens=launch.keys.longest if left is None else left,
            next_tockens=launch.queries.longest if right is None else right,
        )
    return options


@functools.cache
def _triangle(device: torch.device) -> Tensor:
    """The one mask that the causal and band modes take, whatever the lengths."""
    with _disable_current_modes(), torch.inference_mode(False):
        return Block(0, 2048, 0, 2048, upper=0).hidden(device)
