"""A sequence gather or reduce-scatter fused with a matmul, in ring form, so that transfer overlaps compute."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_seqpar.distributed.collectives import Group
from lightning_seqpar.distributed.dtypes import accumulation_dtype
from lightning_seqpar.distributed.tensor_ops import part_range, whole_length
from lightning_seqpar.distributed.transfer import Transfer


@torch.compiler.disable
def gather_matmul(x: Tensor, weight: Tensor, group: Group, dim: int = 1, *, length: int | None = None) -> Tensor:
    """``linear(gather_from_sequence_group(x), weight)``, multiplying each part while the next one travels."""
    if group is None or group.size() == 1:
        return torch.nn.functional.linear(x, weight)
    ring = _Ring(group, dim % x.ndim, whole_length(x, dim, length, group))
    return _GatherMatmul.apply(*_autocast(x, weight), ring)


@torch.compiler.disable
def matmul_reduce_scatter(x: Tensor, weight: Tensor, group: Group, dim: int = 1, *, fp32: bool = False) -> Tensor:
    """``reduce_scatter_to_sequence_group(linear(x, weight))``, multiplying each part while the last sum travels."""
    if group is None or group.size() == 1:
        return torch.nn.functional.linear(x, weight)
    return _MatmulReduceScatter.apply(*_autocast(x, weight), _Ring(group, dim % x.ndim, x.shape[dim], fp32))


def _autocast(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Backward runs without autocast, so it must find the operands already cast."""
    if not torch.is_autocast_enabled(x.device.type):
        return x, weight
    dtype = torch.get_autocast_dtype(x.device.type)
    return x.to(dtype), weight.to(dtype)


class _Ring:
    def __init__(self, group: Any, dim: int, length: int, fp32: bool = False) -> None:
        self.group, self.dim, self.length, self.fp32 = group, dim, length, fp32
        self.size, self.rank = group.size(), group.rank()

    def part(self, whole: Tensor, owner: int) -> Tensor:
        return whole.narrow(self.dim, *part_range(self.length, self.size, owner % self.size))

    def _pass_on(self, x: Tensor, arriving_owner: int) -> Callable[[], Tensor]:
        shape = list(x.shape)
        shape[self.dim] = part_range(self.length, self.size, arriving_owner % self.size)[1]
        landing = x.new_empty(shape)
        sent, received = ([each] if each.numel() else [] for each in (x, landing))
        transfer = Transfer(self.group, sent, (self.rank + 1) % self.size, received, (self.rank - 1) % self.size)

        def wait() -> Tensor:
            transfer.received()
            transfer.finish()
            return landing

        return wait

    def gather(self, x: Tensor, use: Callable[[Tensor, int], None]) -> None:
        """Call ``use(part, owner)`` on every rank's part in turn."""
        for step in range(self.size):
            arrival = self._pass_on(x, self.rank - step - 1) if step < self.size - 1 else None
            use(x, self.rank - step)
            x = x if arrival is None else arrival()

    def reduce(self, make: Callable[[int], Tensor]) -> Tensor:
        """The sum over ranks of ``make(owner)``, at its owner."""
        first = make(self.rank - 1)
        total = first.to(accumulation_dtype(first.dtype)) if self.fp32 else first
        for step in range(2, self.size + 1):
            arrival = self._pass_on(total, self.rank - step)
            own = make(self.rank - step)
            total = arrival().add_(own)
        return total.to(first.dtype)

    def gather_matmul(self, x: Tensor, matrix: Tensor, also: Callable[[Tensor, int], Any] | None = None) -> Tensor:
        shape = [*x.shape[:-1], matrix.shape[1]]
        shape[self.dim] = self.length
        out = x.new_empty(shape)

        def use(part: Tensor, owner: int) -> None:
            self.part(out, owner).copy_(part @ matrix)
            if also is not None:
                also(part, owner)

        self.gather(x, use)
        return out


def _add_weight_gradient(total: Tensor, dout: Tensor, x: Tensor) -> None:
    total += dout.flatten(0, -2).T @ x.flatten(0, -2)


class _GatherMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ring: _Ring) -> Tensor:
        ctx.ring = ring
        ctx.save_for_backward(x, weight)
        return ring.gather_matmul(x, weight.T)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, weight), ring, dweight = ctx.saved_tensors, ctx.ring, None
        if ctx.needs_input_grad[1]:
            dweight = total = torch.zeros_like(weight, dtype=accumulation_dtype(weight.dtype))
            ring.gather(x, lambda part, owner: _add_weight_gradient(total, ring.part(dout, owner), part))
        return ring.reduce(lambda owner: ring.part(dout, owner) @ weight), dweight, None


class _MatmulReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ring: _Ring) -> Tensor:
        ctx.ring = ring
        ctx.save_for_backward(x, weight)
        return ring.reduce(lambda owner: ring.part(x, owner) @ weight.T)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, weight), ring = ctx.saved_tensors, ctx.ring
        if not ctx.needs_input_grad[1]:
            return ring.gather_matmul(dout, weight), None, None
        dweight = torch.zeros_like(weight, dtype=accumulation_dtype(weight.dtype))
        dx = ring.gather_matmul(
            dout, weight, lambda part, owner: _add_weight_gradient(dweight, part, ring.part(x, owner))
        )
        return dx, dweight, None
