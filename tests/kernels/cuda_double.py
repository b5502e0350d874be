"""CPU implementations of torch's CUDA attention operators, with their conventions, limits and quirks.

They are registered under the real operators, so the dispatcher holds every call to the real schema.
"""

import contextlib
import math
from functools import partial
from itertools import pairwise
from unittest import mock

import torch
from torch.nn.attention import _registry, current_flash_attention_impl
from torch.nn.attention.flex_attention import AuxOutput

from lightning_seqpar.kernels import cuda, flash, flex, matmul, select
from tests.kernels.arithmetic import attend, band, differentiate, joined, seeded_dropout

HALF = (torch.float16, torch.bfloat16)


def _check_operands(dtypes, *tensors):
    for x in tensors:
        assert x.dtype == tensors[0].dtype and x.dtype in dtypes, "unsupported or mixed dtypes"
        assert x.stride(-1) == 1, "the last dimension must be contiguous"
        steps = (x.shape[-1], x.storage_offset(), *(s for s, n in zip(x.stride(), x.shape[:-1], strict=False) if n > 1))
        assert all(step * x.element_size() % 16 == 0 for step in steps), "rows must be aligned to 16 bytes"


def _draw_state(dropout_p):
    """A seed and an offset from the default generator, which only dropout advances."""
    return torch.randint(2**40, (2,)) if dropout_p else torch.zeros(2, dtype=torch.int64)


def _sequences(q, k, cu_q, cu_k, max_q, max_k):
    runs = []
    for x, offsets, longest in ((q, cu_q, max_q), (k, cu_k, max_k)):
        assert offsets.dtype == torch.int32 and offsets.is_contiguous()
        assert offsets[0] == 0 and offsets[-1] == len(x)
        assert offsets.diff().min() > 0 and offsets.diff().max() <= longest
        runs.append([slice(*bounds) for bounds in pairwise(offsets.tolist())])
    return zip(*runs, strict=True)


def _flash_sequences(q, k, v, cu_q, cu_k, max_q, max_k, is_causal, window_size_left=None, window_size_right=None):
    _check_operands(HALF, q, k, v)
    assert q.dim() == 3 and k.shape == v.shape and q.shape[2] == k.shape[2] <= 256
    assert max_q > 1 or q.shape[1] == k.shape[1], "the decoding path lays out its log-sum-exp differently"
    # A side of max_k or more counts as open, and an open side is then given the size max_k.
    sides = window_size_left, window_size_right
    assert -1 not in sides, "version 4 takes -1 for a bound"
    left, right = (side if side is not None and side < max_k else None for side in sides)
    right = 0 if is_causal else right
    if (left, right) != (None, None):
        left, right = (max_k if side is None else side for side in (left, right))
    for rows, keys in _sequences(q, k, cu_q, cu_k, max_q, max_k):
        n, m = len(q[rows]), len(k[keys])
        yield rows, (q[rows], k[keys], v[keys], band(n, m, m - n, left, right))


def _flash_attention_forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout_p, is_causal, debug, *, scale, **window):
    sequences = _flash_sequences(q, k, v, cu_q, cu_k, max_q, max_k, is_causal, **window)
    assert not dropout_p or current_flash_attention_impl() is None, "only version 2 has dropout"
    state = _draw_state(dropout_p).view(torch.uint64)
    dropout = seeded_dropout(dropout_p, state.view(torch.int64).sum())
    outs, tops, totals = zip(*(attend(*operands, scale, dropout) for _, operands in sequences), strict=True)
    return torch.cat(outs), torch.cat(tops, 1) + torch.cat(totals, 1).log(), state, state[0], q.new_empty(0)


def _flash_attention_backward(
    dout, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout_p, is_causal, state, unused, *, scale, **window
):
    _check_operands(HALF, q, out, dout)
    assert lse.shape == (q.shape[1], len(q)) and lse.dtype == torch.float32 and lse.is_contiguous()
    assert state.dtype == torch.uint64 and state.shape == (2,) and out.shape == dout.shape == q.shape
    sequences = _flash_sequences(q, k, v, cu_q, cu_k, max_q, max_k, is_causal, **window)
    dropout = seeded_dropout(dropout_p, state.view(torch.int64).sum())
    return joined(
        differentiate(*operands, scale, out[rows], lse[:, rows], dout[rows], dropout) for rows, operands in sequences
    )


def _efficient_sequences(q, k, v, bias, cu_q, cu_k, max_q, max_k, mask_type):
    _check_operands((*HALF, torch.float32), q, k, v)
    assert q.dim() == 4 and len(q) == len(k) == len(v) == 1, "packed sequences need a batch of one"
    assert q.shape[2] == k.shape[2] == v.shape[2], "there is no grouped-query attention"
    assert bias is None and max_q <= q.shape[1] and max_k <= k.shape[1]
    for rows, keys in _sequences(q[0], k[0], cu_q, cu_k, max_q, max_k):
        n, m = len(q[0, rows]), len(k[0, keys])
        visible = band(n, m, m - n if mask_type == 2 else 0, right=0 if mask_type else None)
        yield rows, (q[0, rows], k[0, keys], v[0, keys], visible)


def _efficient_lse_shape(q, cu_q, max_q):
    return len(cu_q) - 1, q.shape[2], math.ceil(max_q / 32) * 32


def _efficient_attention_forward(q, k, v, bias, cu_q, cu_k, max_q, max_k, dropout_p, mask_type, with_lse, *, scale):
    assert with_lse
    sequences = _efficient_sequences(q, k, v, bias, cu_q, cu_k, max_q, max_k, mask_type)
    outs, lse = [], torch.full(_efficient_lse_shape(q, cu_q, max_q), math.inf)
    seed, offset = _draw_state(dropout_p)
    dropout = seeded_dropout(dropout_p, seed + 2 * offset)
    for index, (_, operands) in enumerate(sequences):
        out, top, total = attend(*operands, scale, dropout)
        outs.append(out)
        lse[index, :, : len(out)] = top + total.log()
    return torch.cat(outs)[None], lse, seed, offset, max_q, max_k


def _efficient_attention_backward(
    dout, q, k, v, bias, out, cu_q, cu_k, max_q, max_k, lse, dropout_p, seed, offset, mask_type, bias_grad, *, scale
):
    assert lse.shape == _efficient_lse_shape(q, cu_q, max_q) and lse.dtype == torch.float32 and lse.is_contiguous()
    assert out.is_contiguous() and out.dtype == dout.dtype == q.dtype and not bias_grad
    sequences = _efficient_sequences(q, k, v, bias, cu_q, cu_k, max_q, max_k, mask_type)
    dropout = seeded_dropout(dropout_p, dropout_p and seed + 2 * offset)
    gradients = joined(
        differentiate(*operands, scale, out[0, rows], lse[index, :, : rows.stop - rows.start], dout[0, rows], dropout)
        for index, (rows, operands) in enumerate(sequences)
    )
    return *(gradient[None] for gradient in gradients), q.new_empty(0)


def _cudnn_sequence(q, k, v, bias, dropout_p, is_causal):
    _check_operands(HALF, q, k, v)
    assert len(q) == 1 and k.shape[2] > 1 and max(q.shape[3], v.shape[3]) <= 128 and bias is None and dropout_p == 0
    visible = band(q.shape[2], k.shape[2], 0, right=0 if is_causal else None)
    return *(x[0].transpose(0, 1) for x in (q, k, v)), visible


def _scaled_dot_product_cudnn_attention(q, k, v, bias, with_lse, dropout_p=0.0, is_causal=False, *, scale):
    assert with_lse
    out, top, total = attend(*_cudnn_sequence(q, k, v, bias, dropout_p, is_causal), scale)
    lse, nothing = (top + total.log())[None, :, :, None], q.new_empty(0)
    return out.transpose(0, 1)[None], lse, nothing, nothing, q.shape[2], k.shape[2], nothing, nothing, nothing


def _scaled_dot_product_cudnn_attention_backward(
    dout, q, k, v, out, lse, seed, offset, bias, cu_q, cu_k, max_q, max_k, dropout_p, is_causal, *, scale
):
    assert lse.shape == (*q.shape[:3], 1) and lse.dtype == torch.float32 and lse.is_contiguous()
    assert cu_q is None and cu_k is None and (max_q, max_k) == (q.shape[2], k.shape[2])
    assert dout.stride()[1:] == out.stride()[1:] and out.dtype == dout.dtype == q.dtype
    out, dout = out[0].transpose(0, 1), dout[0].transpose(0, 1)
    gradients = differentiate(*_cudnn_sequence(q, k, v, bias, dropout_p, is_causal), scale, out, lse[0, :, :, 0], dout)
    return tuple(gradient.transpose(0, 1)[None] for gradient in gradients)


def visible_to_flex(mask):
    """[queries, keys], as the compiled kernel reads a block mask: `mask_mod` counts only in partial tiles."""

    def tiles(counts, indices):
        listed = torch.arange(indices.shape[-1]) < counts[0, 0, :, None]
        table = torch.zeros_like(listed).scatter(1, indices[0, 0].long(), listed)
        return table.repeat_interleave(flex.TILE, 0).repeat_interleave(flex.TILE, 1)

    queries, keys = map(torch.arange, mask.seq_lengths)
    masked = tiles(mask.kv_num_blocks, mask.kv_indices) & mask.mask_mod(0, 0, queries[:, None], keys)
    return masked | tiles(mask.full_kv_num_blocks, mask.full_kv_indices)


def _flex_attention(q, k, v, score_mod, block_mask, scale, *, enable_gqa, return_aux):
    assert min(q.shape[3], v.shape[3]) >= 16 and block_mask.seq_lengths == (q.shape[2], k.shape[2])
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT * scale
    scores = score_mod(scores).masked_fill(~visible_to_flex(block_mask), -math.inf)
    return (scores.softmax(-1) @ v).to(q.dtype), AuxOutput(lse=scores.logsumexp(-1).float())


def _with_wide_output(library):
    library.impl("mm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")
    library.impl("bmm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")
    library.impl("addmm.dtype_out", lambda x, a, b, dtype, out: out.copy_(x + a.to(dtype) @ b.to(dtype)), "CPU")


class _Package:
    """The handle of an activated FlashAttention 3 or 4."""

    def __init__(self, name, packages):
        if name not in packages:
            raise ModuleNotFoundError(name)

    def remove(self):
        pass


OPERATORS = (
    _flash_attention_forward,
    _flash_attention_backward,
    _efficient_attention_forward,
    _efficient_attention_backward,
    _scaled_dot_product_cudnn_attention,
    _scaled_dot_product_cudnn_attention_backward,
)


@contextlib.contextmanager
def installed(capability=(9, 0), packages=()):
    """Make CPU tensors stand for those of a GPU with this compute capability, and packages such as "FA3"."""

    def accepts(largest):
        return lambda params: capability >= (8, 0) and max(params.query.shape[-1], params.value.shape[-1]) <= largest

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(cuda.CudaKernel, "device_type", "cpu"),
        mock.patch.object(cuda, "_torch_accepts", cuda._torch_accepts.__wrapped__),
        mock.patch.object(flex.FlexKernel, "device_type", "cpu"),
        mock.patch.multiple(
            flex, has_triton=lambda: True, flex_attention=_flex_attention, _compiled=lambda: flex._flex
        ),
        mock.patch.object(flash, "_is_installed", flash._is_installed.__wrapped__),
        mock.patch.dict(_registry._FLASH_ATTENTION_IMPLS, {x: partial(_Package, x, packages) for x in ("FA3", "FA4")}),
        mock.patch.object(matmul, "_has_wide_output", lambda device: capability >= (8, 0)),
        mock.patch.object(select, "_history", select._History()),
        mock.patch.dict(select.KERNELS, cudnn=cuda.CudnnKernel()),
        mock.patch.object(torch.cuda, "get_device_capability", lambda device: capability),
        mock.patch.multiple(
            torch.backends.cuda,
            can_use_flash_attention=accepts(256),
            can_use_cudnn_attention=accepts(128),
            can_use_efficient_attention=lambda params: True,
        ),
    ):
        del select.KERNELS["cpu"]
        _with_wide_output(library)
        for operator in OPERATORS:
            library.impl(operator.__name__, operator, "CPU")
        yield
