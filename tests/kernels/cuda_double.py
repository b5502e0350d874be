"""CPU implementations of torch's CUDA attention operators, with their conventions, limits and quirks.

They are registered under the real operators, so the dispatcher holds every call to the real schema.
"""

import contextlib
import math
from itertools import pairwise
from unittest import mock

import torch

from lightning_seqpar.kernels import cuda, select
from tests.kernels.arithmetic import attend, band, differentiate, joined

HALF = (torch.float16, torch.bfloat16)


def _check_operands(dtypes, *tensors):
    for x in tensors:
        assert x.dtype == tensors[0].dtype and x.dtype in dtypes, "unsupported or mixed dtypes"
        assert x.stride(-1) == 1, "the last dimension must be contiguous"
        steps = (x.shape[-1], x.storage_offset(), *(s for s, n in zip(x.stride(), x.shape[:-1], strict=False) if n > 1))
        assert all(step * x.element_size() % 16 == 0 for step in steps), "rows must be aligned to 16 bytes"


def _sequences(q, k, cu_q, cu_k, max_q, max_k):
    runs = []
    for x, offsets, longest in ((q, cu_q, max_q), (k, cu_k, max_k)):
        assert offsets.dtype == torch.int32 and offsets.is_contiguous()
        assert offsets[0] == 0 and offsets[-1] == len(x)
        assert offsets.diff().min() > 0 and offsets.diff().max() <= longest
        runs.append([slice(*bounds) for bounds in pairwise(offsets.tolist())])
    return zip(*runs, strict=True)


def _flash_sequences(q, k, v, cu_q, cu_k, max_q, max_k, dropout_p, is_causal, window_size_left, window_size_right):
    _check_operands(HALF, q, k, v)
    assert q.dim() == 3 and k.shape == v.shape and q.shape[2] == k.shape[2] <= 256 and dropout_p == 0
    assert max_q > 1 or q.shape[1] == k.shape[1], "the decoding path lays out its log-sum-exp differently"
    # A side of max_k or more counts as open, and an open side is then given the size max_k.
    left, right = (side if 0 <= side < max_k else None for side in (window_size_left, window_size_right))
    right = 0 if is_causal else right
    if (left, right) != (None, None):
        left, right = (max_k if side is None else side for side in (left, right))
    for rows, keys in _sequences(q, k, cu_q, cu_k, max_q, max_k):
        n, m = len(q[rows]), len(k[keys])
        yield rows, (q[rows], k[keys], v[keys], band(n, m, m - n, left, right))


def _flash_attention_forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout_p, is_causal, debug, *, scale, **window):
    sequences = _flash_sequences(q, k, v, cu_q, cu_k, max_q, max_k, dropout_p, is_causal, **window)
    outs, tops, totals = zip(*(attend(*operands, scale) for _, operands in sequences), strict=True)
    state = torch.empty(2, dtype=torch.uint64)
    return torch.cat(outs), torch.cat(tops, 1) + torch.cat(totals, 1).log(), state, state[0], q.new_empty(0)


def _flash_attention_backward(
    dout, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout_p, is_causal, state, unused, *, scale, **window
):
    _check_operands(HALF, q, out, dout)
    assert lse.shape == (q.shape[1], len(q)) and lse.dtype == torch.float32 and lse.is_contiguous()
    assert state.dtype == torch.uint64 and state.shape == (2,) and out.shape == dout.shape == q.shape
    sequences = _flash_sequences(q, k, v, cu_q, cu_k, max_q, max_k, dropout_p, is_causal, **window)
    return joined(differentiate(*operands, scale, out[rows], lse[:, rows], dout[rows]) for rows, operands in sequences)


def _efficient_sequences(q, k, v, bias, cu_q, cu_k, max_q, max_k, dropout_p, mask_type):
    _check_operands((*HALF, torch.float32), q, k, v)
    assert q.dim() == 4 and len(q) == len(k) == len(v) == 1, "packed sequences need a batch of one"
    assert q.shape[2] == k.shape[2] == v.shape[2], "there is no grouped-query attention"
    assert bias is None and dropout_p == 0 and max_q <= q.shape[1] and max_k <= k.shape[1]
    for rows, keys in _sequences(q[0], k[0], cu_q, cu_k, max_q, max_k):
        n, m = len(q[0, rows]), len(k[0, keys])
        visible = band(n, m, m - n if mask_type == 2 else 0, right=0 if mask_type else None)
        yield rows, (q[0, rows], k[0, keys], v[0, keys], visible)


def _efficient_lse_shape(q, cu_q, max_q):
    return len(cu_q) - 1, q.shape[2], math.ceil(max_q / 32) * 32


def _efficient_attention_forward(q, k, v, bias, cu_q, cu_k, max_q, max_k, dropout_p, mask_type, with_lse, *, scale):
    assert with_lse
    sequences = _efficient_sequences(q, k, v, bias, cu_q, cu_k, max_q, max_k, dropout_p, mask_type)
    outs, lse = [], torch.full(_efficient_lse_shape(q, cu_q, max_q), math.inf)
    for index, (_, operands) in enumerate(sequences):
        out, top, total = attend(*operands, scale)
        outs.append(out)
        lse[index, :, : len(out)] = top + total.log()
    return torch.cat(outs)[None], lse, torch.tensor(0), torch.tensor(0), max_q, max_k


def _efficient_attention_backward(
    dout, q, k, v, bias, out, cu_q, cu_k, max_q, max_k, lse, dropout_p, seed, offset, mask_type, bias_grad, *, scale
):
    assert lse.shape == _efficient_lse_shape(q, cu_q, max_q) and lse.dtype == torch.float32 and lse.is_contiguous()
    assert out.is_contiguous() and out.dtype == dout.dtype == q.dtype and not bias_grad
    sequences = _efficient_sequences(q, k, v, bias, cu_q, cu_k, max_q, max_k, dropout_p, mask_type)
    gradients = joined(
        differentiate(*operands, scale, out[0, rows], lse[index, :, : rows.stop - rows.start], dout[0, rows])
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


OPERATORS = (
    _flash_attention_forward,
    _flash_attention_backward,
    _efficient_attention_forward,
    _efficient_attention_backward,
    _scaled_dot_product_cudnn_attention,
    _scaled_dot_product_cudnn_attention_backward,
)


@contextlib.contextmanager
def installed(capability=(9, 0)):
    """Make CPU tensors stand for those of a GPU with this compute capability."""

    def accepts(largest):
        return lambda params: capability >= (8, 0) and max(params.query.shape[-1], params.value.shape[-1]) <= largest

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(cuda._CudaKernel, "device_type", "cpu"),
        mock.patch.object(cuda, "_torch_accepts", cuda._torch_accepts.__wrapped__),
        mock.patch.object(select, "_checked", set()),
        mock.patch.dict(select.KERNELS),
        mock.patch.object(torch.cuda, "get_device_capability", lambda device: capability),
        mock.patch.multiple(
            torch.backends.cuda,
            can_use_flash_attention=accepts(256),
            can_use_cudnn_attention=accepts(128),
            can_use_efficient_attention=lambda params: True,
        ),
    ):
        del select.KERNELS["cpu"]
        for operator in OPERATORS:
            library.impl(operator.__name__, operator, "CPU")
        yield
