"""The precision of sums, within a device and between devices."""

import torch


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
