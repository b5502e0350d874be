"""A double of torch_npu, written from its documentation: real numbers on CPU tensors, and the documented rules."""

import contextlib
import importlib.machinery
import sys
import types
from itertools import pairwise
from typing import NamedTuple
from unittest import mock

import torch

from lightning_seqpar.kernels import select
from lightning_seqpar.kernels.npu import NpuKernel
from tests.kernels.arithmetic import attend, band, differentiate, joined, seeded_dropout

_UNLIMITED, _LANES = 2**31 - 1, 8
_TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


class ContractError(RuntimeError):
    """A call that the documentation forbids."""


class Call(NamedTuple):
    operator: str
    layout: str
    sparse_mode: int
    sequences: int


class GradScaler(torch.amp.GradScaler):
    def __init__(self, **options):
        super().__init__("cpu", **options)


def _require(condition, rule):
    if not condition:
        raise ContractError(rule)


class _Problem:
    """The arguments that forward and backward share. Layouts and options that the library never passes are left out."""

    def __init__(
        self,
        query,
        key,
        value,
        head_num,
        input_layout,
        *,
        atten_mask=None,
        pre_tockens=_UNLIMITED,
        next_tockens=_UNLIMITED,
        actual_seq_qlen=None,
        actual_seq_kvlen=None,
        sparse_mode=0,
        softmax_layout="",
    ):
        _require(input_layout in ("BSND", "TND"), "The double has the layouts BSND and TND.")
        self.layout, self.mode, self.softmax_layout = input_layout, sparse_mode, softmax_layout
        _require(query.dim() == key.dim() == len(input_layout), "The tensors must have the layout's dimensions.")
        _require(query.dtype == key.dtype == value.dtype, "Query, key and value must share a dtype.")
        _require(query.dtype in (torch.float16, torch.bfloat16, torch.float32), "The dtype must be fp16, bf16 or fp32.")
        _require(key.shape == value.shape, "Key and value must have the same shape.")
        _require(1 <= query.shape[-1] == key.shape[-1] <= 768, "The head size must be between 1 and 768.")
        _require(head_num == query.shape[-2] <= 256, "head_num counts the query heads, of which there are at most 256.")
        _require(head_num % key.shape[-2] == 0, "The K/V heads must divide the query heads.")
        _require(all(1 <= x.shape[-3] <= 10**6 for x in (query, key)), "S and T must be between 1 and 1M.")
        _require(softmax_layout in ("", "TND" if input_layout == "TND" else ""), "softmax_layout is for TND only.")
        if input_layout == "TND":
            ends = actual_seq_qlen, actual_seq_kvlen
            _require(all(type(x) is list and {*map(type, x)} == {int} for x in ends), "TND needs lists of ints.")
            _require(len(ends[0]) == len(ends[1]) <= 1000, "TND takes at most 1K sequences.")
            _require((ends[0][-1], ends[1][-1]) == (len(query), len(key)), "Lengths are cumulative ends.")
            _require(all(a < b for a, b in pairwise([0, *ends[1]])), "Lengths have no leading 0, and keys never are 0.")
        else:
            _require(len(query) == len(key), "The batch sizes must agree.")
            ends = [[x.shape[1] * (row + 1) for row in range(len(x))] for x in (query, key)]
        q, k, v = map(_tokens, (query, key, value))
        self.sequences = []
        for rows, keys in zip(*([slice(*bounds) for bounds in pairwise([0, *x])] for x in ends), strict=True):
            visible = self._visible(len(q[rows]), len(k[keys]), atten_mask, pre_tockens, next_tockens)
            _require(visible.any(1).all(), "A fully masked row is forbidden in TND, and has undocumented statistics.")
            self.sequences.append((rows, (q[rows], k[keys], v[keys], visible)))
        if atten_mask is not None:
            _require(atten_mask.dtype in (torch.bool, torch.uint8), "The mask must be bool or uint8.")
        if atten_mask is not None and sparse_mode >= 2:
            _require(torch.equal(atten_mask.bool(), _TRIANGLE), "Modes 2 to 4 take the 2048 x 2048 upper triangle.")

    def _visible(self, queries, keys, mask, pre, following):
        if mask is None:
            return band(queries, keys, 0)
        _require(self.mode in range(5), "The double has the sparse modes 0 to 4.")
        if self.mode in (0, 1):
            visible = ~mask[:queries, :keys].bool()
            inside = self.mode == 1 or not (visible & ~band(queries, keys, 0, pre, following)).any()
            _require(inside, "In mode 0 the mask must agree with pre_tockens and next_tockens.")
            return visible
        if self.mode == 4:
            _require(pre + following >= 0, "pre_tockens and next_tockens must overlap.")
            return band(queries, keys, keys - queries, pre, following)
        return band(queries, keys, keys - queries if self.mode == 3 else 0, right=0)

    def store(self, statistics):
        """Lay out each sequence's [heads, queries] statistic as the operator does."""
        lanes = [x[..., None].expand(*x.shape, _LANES) for x in statistics]
        if self.layout == "BSND":
            return torch.stack(lanes)
        if self.softmax_layout == "TND":
            return torch.cat(lanes, 1).transpose(0, 1).contiguous()
        # Shaped [T, N, 8], but stored as one [N, length, 8] block after another.
        return torch.cat([x.flatten() for x in lanes]).view(-1, len(lanes[0]), _LANES)

    def load(self, stored):
        """The inverse of `store`."""
        shapes = [(q.shape[1], len(q)) for _, (q, *_) in self.sequences]
        expected = self.store([torch.zeros(shape) for shape in shapes])
        _require(stored.shape == expected.shape and stored.dtype == torch.float32, "Statistics are shaped as returned.")
        _require(torch.equal(stored, stored[..., :1].expand_as(stored)), "Every lane must hold the statistic.")
        if self.softmax_layout == "TND":
            return [stored[rows, :, 0].T for rows, _ in self.sequences]
        parts = stored[..., 0].flatten().split([heads * queries for heads, queries in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def _tokens(x):
    return x.flatten(0, -3)


class TorchNpu(types.ModuleType):
    """The module. `calls` lists the attention calls so far, and `npu.current` is the device last set."""

    def __init__(self, devices, draw_seed=lambda: int(torch.randint(2**62, ()))):
        super().__init__("torch_npu")
        self._draw_seed = draw_seed
        self.__spec__ = importlib.machinery.ModuleSpec("torch_npu", None)
        self.calls = []
        self.npu = types.SimpleNamespace(
            current=None,
            device_count=lambda: devices,
            is_available=lambda: devices > 0,
            set_device=self._set_device,
            empty_cache=lambda: None,
            memory_stats=lambda device: {"allocated_bytes.all.current": 0},
            amp=types.SimpleNamespace(GradScaler=GradScaler),
        )

    def _set_device(self, device):
        _require(device.type == "npu" and device.index < self.npu.device_count(), "There is no such NPU.")
        self.npu.current = device

    def _problem(self, operator, *arguments, **options):
        problem = _Problem(*arguments, **options)
        self.calls.append(Call(operator, problem.layout, problem.mode, len(problem.sequences)))
        return problem

    def npu_fusion_attention(self, query, key, value, head_num, input_layout, *, scale=1.0, keep_prob=1.0, **options):
        _require(0 < keep_prob <= 1, "keep_prob lies in (0, 1].")
        problem = self._problem("forward", query, key, value, head_num, input_layout, **options)
        # The real mask depends on all three numbers.
        seed, offset, numels = (self._draw_seed(), 12, query.numel()) if keep_prob < 1 else (0, 0, 0)
        dropout = seeded_dropout(1 - keep_prob, seed + offset + numels)
        results = (attend(*operands, scale, dropout) for _, operands in problem.sequences)
        outs, tops, totals = zip(*results, strict=True)
        out = torch.cat(outs).reshape(query.shape)
        return out, problem.store(tops), problem.store(totals), query.new_empty(0), seed, offset, numels

    def npu_fusion_attention_grad(
        self,
        query,
        key,
        value,
        dy,
        head_num,
        input_layout,
        *,
        softmax_max,
        softmax_sum,
        attention_in,
        scale_value=1.0,
        keep_prob=1.0,
        seed=0,
        offset=0,
        numels=0,
        **options,
    ):
        problem = self._problem("backward", query, key, value, head_num, input_layout, **options)
        for x in (dy, attention_in):
            _require(x.shape == query.shape and x.dtype == query.dtype, "dy and attention_in must be like the output.")
        statistics = zip(problem.sequences, problem.load(softmax_max), problem.load(softmax_sum), strict=True)
        dropout, out, dout = seeded_dropout(1 - keep_prob, seed + offset + numels), _tokens(attention_in), _tokens(dy)
        gradients = joined(
            differentiate(*operands, scale_value, out[rows], top + total.log(), dout[rows], dropout)
            for (rows, operands), top, total in statistics
        )
        shaped = (gradient.reshape(x.shape) for gradient, x in zip(gradients, (query, key, value), strict=True))
        return *shaped, query.new_empty(0), query.new_empty(0)


@contextlib.contextmanager
def installed(devices=0):
    """Yield the double, as `torch_npu`, and let `kernel="npu"` take CPU tensors.

    The host has no NPUs unless `devices` says so, so that a Trainer may run on the CPU.
    """
    real = sys.modules.get("torch_npu")
    sys.modules["torch_npu"] = double = TorchNpu(devices)
    try:
        with (
            mock.patch.object(NpuKernel, "device_type", "cpu"),
            mock.patch.object(select, "_history", select._History()),
        ):
            yield double
    finally:
        del sys.modules["torch_npu"]
        if real is not None:
            sys.modules["torch_npu"] = real
