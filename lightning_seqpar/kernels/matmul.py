"""Products of 16-bit matrices with an fp32 result."""

import functools

import torch
from torch import Tensor

from lightning_seqpar.distributed.dtypes import accumulation_dtype


@functools.cache
def _has_wide_output(device: torch.device) -> bool:
    """Whether a matmul can write its fp32 accumulator out as it is."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


def wide_matmul(a: Tensor, b: Tensor) -> Tensor:
    """``a @ b`` for matrices or batches of them, computed in their dtype and returned in at least fp32."""
    wide = accumulation_dtype(a.dtype)
    if a.dtype != wide and _has_wide_output(a.device):
        return (torch.mm if a.ndim == 2 else torch.bmm)(a, b, out_dtype=wide)
    return (a @ b).to(wide)


def add_matmul(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """``total += a @ b``, inside the matmul where the device can."""
    if a.dtype == total.dtype:
        return total.addmm_(a, b)
    if _has_wide_output(a.device):
        return torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    return total.add_(a @ b)
