"""``sync_batchnorm=True``: statistics over the data ranks' batches, on any device and mesh."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_seqpar.distributed.collectives import Group, all_reduce
from lightning_seqpar.distributed.dtypes import accumulation_dtype
from lightning_seqpar.step.scope import active_scope
from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.step.tensor import gather


def sync_batch_norms(root: nn.Module, data: Group, swaps: Swaps) -> None:
    """torch's own conversion replaces the modules, needs a GPU, and would count a batch on each rank that has it."""
    for module in root.modules() if data is not None else ():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            swaps.wrap(module, _forward, module, data)


def _forward(norm: Any, group: Group, forward: Callable, x: Tensor) -> Tensor:
    scope = active_scope()
    # The check, and code that runs unsharded, may be on one rank alone.
    if not norm.training or (scope is not None and (scope.region is not None or scope.is_whole)):
        return forward(x)
    precise = gather(x).to(accumulation_dtype(x.dtype)).movedim(1, -1)
    values = precise.flatten(0, -2)
    totals = all_reduce(torch.cat([values.sum(0), values.new_full((1,), len(values))]), group)
    count = totals[-1].detach()
    mean = totals[:-1] / count
    variance = all_reduce((values - mean).square().sum(0), group) / count
    if norm.track_running_stats:
        with torch.no_grad():
            norm.num_batches_tracked += 1
            rate = 1 / norm.num_batches_tracked if norm.momentum is None else norm.momentum
            for running, value in ((norm.running_mean, mean), (norm.running_var, variance * count / (count - 1))):
                running += rate * (value - running)
    normalised = (precise - mean) * torch.rsqrt(variance + norm.eps)
    normalised = normalised if norm.weight is None else normalised * norm.weight
    return (normalised if norm.bias is None else normalised + norm.bias).movedim(-1, 1).to(x.dtype).contiguous()
