"""Weighting a micro-batch's loss for its optimizer step, in the gradient alone, so that its value stays the mean."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_seqpar.layout.tree import tensors

# Nodes through which the objective stays a fixed multiple of a loss, plus other terms.
_LINEAR = (
    *("Add", "Sub", "Rsub", "Neg", "Sum", "Mean", "Stack", "Cat", "Clone", "ToCopy", "Alias"),
    *("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select"),
)


@dataclass(eq=False)
class Mean:
    """A mean loss of one micro-batch."""

    # Its targets, or under "sample" its samples.
    count: int
    reduction: str
    # Which of the batch's sets of sequences it is from, where that is known.
    source: Hashable | None
    weight: Tensor | float | None = None


class _Weighted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, mean: Mean) -> Tensor:
        ctx.mean = mean
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient if ctx.mean.weight is None else gradient * ctx.mean.weight, None


class LossWeigher:
    """Only if the objective is linear in the mean losses does weighting their gradients weight the tokens."""

    def __init__(self, weigh: Callable[[Mean], Tensor | float]) -> None:
        self.weigh = weigh
        self._first_node: int | None = None

    def mark(self, loss: Tensor, mean: Mean) -> Tensor:
        if not loss.requires_grad:
            return loss
        if self._first_node is None:
            self._first_node = torch.autograd._get_sequence_nr()
        return _Weighted.apply(loss, mean)

    def settle(self, objective: Any) -> None:
        """Give each mean behind the objective its weight, unless any of them is used non-linearly."""
        if self._first_node is None:
            return
        means: dict[int, Mean] = {}
        pending: list[tuple[Any, bool]] = [(x.grad_fn, True) for x in tensors(objective)]
        seen = set()
        while pending:
            node, is_linear = entry = pending.pop()
            if node is None or entry in seen or node._sequence_nr() < self._first_node or not node.next_functions:
                continue
            seen.add(entry)
            if isinstance(mean := getattr(node, "mean", None), Mean):
                if not is_linear:
                    return
                means[node._sequence_nr()] = mean
            pending += [(earlier, is_linear and _is_linear(node)) for earlier, _ in node.next_functions]
        for _, mean in sorted(means.items()):
            if mean.weight is None:
                mean.weight = self.weigh(mean)


def _is_linear(node: Any) -> bool:
    name = type(node).__name__.partition("Backward")[0]
    if name not in ("Mul", "Div"):
        return name in _LINEAR
    if len(node.next_functions) > 1 and node.next_functions[1][0] is not None:
        return False
    # A tensor may have been computed from the loss. A Python number arrives as a lone fp64 or int64 on the host.
    factor = node._saved_other
    is_tensor = isinstance(factor, Tensor)
    return not is_tensor or (factor.ndim == 0 and factor.is_cpu and factor.dtype in (torch.float64, torch.int64))
