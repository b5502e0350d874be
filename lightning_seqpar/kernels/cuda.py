"""torch's own CUDA operators: what they have in common, and the memory-efficient and cuDNN ones."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_seqpar.kernels.fused import FusedKernel
from lightning_seqpar.kernels.interface import Block, Blocks, Scoring
from lightning_seqpar.kernels.launch import CAUSAL, Launch, Limits, split_below_diagonal

aten = torch.ops.aten
_MAX_ODD_SHAPES = 64


class CudaKernel(FusedKernel):
    device_type = "cuda"
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16)
    # The names in torch.backends.cuda's `can_use_<backend>_attention` and `<switch>_sdp_enabled`.
    backend: str
    switch: str

    def device_refusal(self, q: Tensor, size: int, value_size: int, scoring: Scoring) -> str | None:
        if torch.version.hip:
            return "ROCm, whose operators follow other conventions"
        if not getattr(torch.backends.cuda, f"{self.switch}_sdp_enabled")():
            return f"being switched off by `torch.backends.cuda.enable_{self.switch}_sdp(False)` or `sdpa_kernel`"
        deterministic = torch.are_deterministic_algorithms_enabled()
        if _torch_accepts(self.backend, q.device, q.dtype, size, value_size, scoring.dropout_p, deterministic):
            return None
        mode = " in deterministic mode" if deterministic else ""
        return f"{q.dtype} heads of size {max(size, value_size)} on this GPU{mode}"


@functools.cache
def _torch_accepts(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    size: int,
    value_size: int,
    dropout_p: float,
    deterministic: bool,
) -> bool:
    """torch knows the limits of each GPU and library version. ``deterministic`` is one more thing that it reads."""
    # Some limits apply only to inputs that need gradients.
    with torch.inference_mode(False), torch.enable_grad():
        q, k, v = (
            torch.empty((1, 1, 128, last), dtype=dtype, device=device, requires_grad=True)
            for last in (size, size, value_size)
        )
        params = torch.backends.cuda.SDPAParams(q, k, v, None, dropout_p, False, False)
        return getattr(torch.backends.cuda, f"can_use_{name}_attention")(params)


class EfficientKernel(CudaKernel):
    """The memory-efficient operator: fp32, heads above 256, and GPUs older than Ampere."""

    name = backend = "efficient"
    switch = "mem_efficient"
    dtypes = (*CudaKernel.dtypes, torch.float32)
    limits = Limits(blocks=256, pads_queries=True)
    needs_equal_sizes = False

    def cut(self, block: Block) -> Iterator[Block]:
        return split_below_diagonal(block)

    def takes(self, piece: Block) -> bool:
        # The operator has a window, but forward and backward measure it from different diagonals.
        return piece.lower is None

    def attend(self, launch: Launch, scoring: Scoring, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, seed, offset, *_ = aten._efficient_attention_forward(
            **self._arguments(launch, scoring, q, k, v), compute_log_sumexp=True
        )
        scoring.rng_states[launch] = seed, offset
        run, place = launch.queries.cells
        return out[0], lse[run, :, place]

    def differentiate(
        self, launch: Launch, scoring: Scoring, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor
    ) -> Sequence[Tensor]:
        rows = launch.queries
        # As forward returns it: one row for each block and head, filled up to a multiple of 32 with +inf.
        padded = lse.new_full((len(rows.lengths), q.shape[1], rows.longest + -rows.longest % 32), math.inf)
        run, place = rows.cells
        padded[run, :, place] = lse
        unread = torch.empty((), dtype=torch.int64, device="cpu")
        seed, offset = scoring.rng_states[launch] if scoring.dropout_p else (unread, unread)
        dq, dk, dv, _ = aten._efficient_attention_backward(
            dout[None],
            out=out[None],
            logsumexp=padded,
            philox_seed=seed,
            philox_offset=offset,
            bias_requires_grad=False,
            **self._arguments(launch, scoring, q, k, v),
        )
        if q.shape[1] > k.shape[1]:
            dk, dv = (x.unflatten(2, (k.shape[1], -1)).sum(3) for x in (dk, dv))
        return dq[0], dk[0], dv[0]

    def _arguments(self, launch: Launch, scoring: Scoring, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Any]:
        if (group := q.shape[1] // k.shape[1]) > 1:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        return {
            "query": q[None],
            "key": k[None],
            "value": v[None],
            "bias": None,
            "cu_seqlens_q": launch.queries.offsets,
            "cu_seqlens_k": launch.keys.offsets,
            "max_seqlen_q": launch.queries.longest,
            "max_seqlen_k": launch.keys.longest,
            "dropout_p": scoring.dropout_p,
            "custom_mask_type": 2 if launch.window == CAUSAL else 0,  # 2: causal from the bottom right.
            "scale": scoring.scale,
        }


class CudnnKernel(CudaKernel):
    """cuDNN, one full or square causal block at a time."""

    name = backend = switch = "cudnn"
    limits = Limits(blocks=1)
    needs_equal_sizes = False
    # It rounds the probability to a multiple of 1/16.
    has_dropout = False

    def __init__(self) -> None:
        self._odd_shapes: set[Block] = set()

    def suits(self, blocks: Blocks, device: torch.device) -> bool:
        """Whether the GPU is Hopper or newer, and the blocks are few, large and of shapes that will come again."""

        def decide() -> bool:
            if len(blocks) > 4 or torch.cuda.get_device_capability(device) < (9, 0):
                return False
            shapes = {piece._replace(q_start=0, k_start=0) for block in blocks for piece in self.cut(block)}
            if not all(self.takes(shape) and min(shape.q_length, shape.k_length) >= 1024 for shape in shapes):
                return False
            # cuDNN compiles a graph for each new shape. Rows of any fixed length make a few. Packed documents would
            # make new ones forever, so past a limit only round lengths and shapes from before are taken.
            odd = self._odd_shapes | {shape for shape in shapes if shape.q_length % 128 or shape.k_length % 128}
            if len(odd) > _MAX_ODD_SHAPES:
                return False
            self._odd_shapes = odd
            return True

        return blocks.derived(("cudnn suits", device), decide)

    def cut(self, block: Block) -> Iterator[Block]:
        for piece in split_below_diagonal(block):
            # The operator's diagonal starts in the top left corner, so the keys before it go separately.
            edge = piece.upper or 0
            yield from filter(
                None, (piece.part(0, piece.q_length, *keys) for keys in ((0, edge), (edge, piece.k_length)))
            )

    def takes(self, piece: Block) -> bool:
        return piece.lower is None and piece.q_length > 1 and piece.k_length > 1

    def attend(self, launch: Launch, scoring: Scoring, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(
            *map(_batch_of_one, (q, k, v)), None, True, is_causal=launch.window == CAUSAL, scale=scoring.scale
        )
        return out[0].transpose(0, 1), lse[0, :, :, 0].T

    def differentiate(
        self, launch: Launch, scoring: Scoring, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor
    ) -> Sequence[Tensor]:
        state = q.new_empty((), dtype=torch.int64)  # Read only with dropout.
        gradients = aten._scaled_dot_product_cudnn_attention_backward(
            *map(_batch_of_one, (dout, q, k, v, out)),
            logsumexp=lse.T.contiguous()[None, :, :, None],
            philox_seed=state,
            philox_offset=state,
            attn_bias=None,
            cum_seq_q=None,
            cum_seq_k=None,
            max_q=len(q),
            max_k=len(k),
            dropout_p=0.0,
            is_causal=launch.window == CAUSAL,
            scale=scoring.scale,
        )
        return [gradient[0].transpose(0, 1) for gradient in gradients]


def _batch_of_one(x: Tensor) -> Tensor:
    # Strides are compiled into cuDNN's cached graphs, so every call uses the same ones.
    return x.contiguous()[None].transpose(1, 2)
