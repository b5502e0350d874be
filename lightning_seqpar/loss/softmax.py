"""One chunk of logits: its scores, and its gradient in its place."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._triton import has_triton

from lightning_seqpar.distributed.collectives import raw_all_reduce
from lightning_seqpar.distributed.dtypes import accumulation_dtype
from lightning_seqpar.loss.head import Head, LossOptions, TokenScores

# Below this many logits, compiling takes longer than it saves.
_WORTH_COMPILING = 2**24


def score_chunk(
    raw: Tensor, targets: Tensor, weights: Tensor | None, head: Head, vocabulary: slice, options: LossOptions
) -> TokenScores:
    """Score the linear layer's ``[tokens, classes]`` output, which is overwritten: with its gradient, given weights.

    ``vocabulary`` goes from this rank's first class to the end of the whole vocabulary.
    """
    column = targets[:, None] - vocabulary.start
    is_here = (column >= 0) & (column < raw.shape[1])
    column = column.where(is_here, 0)
    # The target's column has a term of its own in the gradient, which must be added before anything is rounded.
    own_column = _Passes(raw.gather(1, column).to(accumulation_dtype(raw.dtype)), head, weights is not None)
    chosen = own_column.logits.where(is_here, 0)
    chunk = (_CompiledPasses if _should_compile(raw) else _Passes)(raw, head, weights is not None)

    own_top, best = chunk.top()
    top = raw_all_reduce(own_top, head.vocab_group, dist.ReduceOp.MAX)
    sums = [chosen, (is_here & (best == column) & (own_top == top)).to(top), *chunk.sums(top, options.label_smoothing)]
    chosen, correct, logit_sum, total = raw_all_reduce(torch.cat(sums, 1), head.vocab_group).split(1, 1)
    lse = top + total.log()

    if weights is not None:
        factor, ratio = weights.to(top.dtype)[:, None] * head.scale, (1 + 2 * options.z_loss * lse) / total
        spread = options.label_smoothing / vocabulary.stop
        chunk.write_gradient(top, ratio, spread, factor)
        own_column.sums(top, 0.0)
        own_column.write_gradient(top, ratio, spread + is_here * (1 - options.label_smoothing), factor)
        raw.scatter_(1, column, own_column.raw.to(raw.dtype))
    loss = options.loss(lse, chosen, logit_sum / vocabulary.stop)
    return TokenScores(loss[:, 0], (lse - chosen)[:, 0], correct[:, 0] > 0)


class _Passes:
    """The three passes over the logits, in order. Each works in place on what the one before has left."""

    def __init__(self, raw: Tensor, head: Head, has_gradient: bool) -> None:
        self.raw, self.logits, self.slope = raw, raw, None
        if head.softcap:
            self.logits = raw.to(accumulation_dtype(raw.dtype)).mul_(head.scale / head.softcap).tanh_()
            self.slope = self.logits.square().neg_().add_(1) if has_gradient else None
            self.logits.mul_(head.softcap)
        elif head.scale != 1:
            self.logits = raw.to(accumulation_dtype(raw.dtype)).mul_(head.scale)

    def top(self) -> tuple[Tensor, Tensor]:
        top, best = self.logits.max(-1, keepdim=True)
        return top.to(accumulation_dtype(top.dtype)), best

    def sums(self, top: Tensor, label_smoothing: float) -> tuple[Tensor, Tensor]:
        """The sum of the logits, if smoothing needs it, and of their exponentials."""
        logits = self.logits
        logit_sum = logits.sum(-1, keepdim=True, dtype=top.dtype) if label_smoothing else torch.zeros_like(top)
        self.exponentials = (logits.sub_(top) if logits.dtype == top.dtype else logits - top).exp_()
        return logit_sum, self.exponentials.sum(-1, keepdim=True)

    def write_gradient(self, top: Tensor, ratio: Tensor, wanted: Tensor | float, factor: Tensor) -> None:
        """``(exponentials * ratio - wanted) * slope * factor``"""
        gradient = self.exponentials
        if isinstance(wanted, Tensor) or wanted:
            gradient.mul_(ratio).sub_(wanted)
        else:
            factor = factor * ratio
        torch.mul(gradient if self.slope is None else gradient.mul_(self.slope), factor, out=self.raw)


class _CompiledPasses:
    """The same passes on 16-bit logits, each as one kernel that starts from them, so that none stores fp32 ones."""

    def __init__(self, raw: Tensor, head: Head, has_gradient: bool) -> None:
        self.operands = raw, Head(raw.new_empty(0), scale=head.scale, softcap=head.softcap)

    def top(self) -> tuple[Tensor, Tensor]:
        return _compiler.run(_top, *self.operands)

    def sums(self, top: Tensor, label_smoothing: float) -> tuple[Tensor, Tensor]:
        return _compiler.run(_sums, *self.operands, top, label_smoothing)

    def write_gradient(self, top: Tensor, ratio: Tensor, wanted: float, factor: Tensor) -> None:
        _compiler.run(_write_gradient, *self.operands, top, ratio, wanted, factor)


def _top(raw: Tensor, head: Head) -> tuple[Tensor, Tensor]:
    return _Passes(raw, head, False).top()


def _sums(raw: Tensor, head: Head, top: Tensor, label_smoothing: float) -> tuple[Tensor, Tensor]:
    return _Passes(raw, head, False).sums(top, label_smoothing)


def _write_gradient(raw: Tensor, head: Head, top: Tensor, ratio: Tensor, wanted: float, factor: Tensor) -> None:
    passes = _Passes(raw, head, True)
    passes.sums(top, 0.0)
    passes.write_gradient(top, ratio, wanted, factor)


class _Compiler:
    def __init__(self) -> None:
        self.has_failed = False
        self._compile = functools.cache(torch.compile)

    def targets(self, device: torch.device) -> bool:
        return device.type == "cuda" and not self.has_failed and has_triton()

    def run(self, function: Callable, *args: Any) -> Any:
        if not self.has_failed:
            try:
                # A step's torch function mode has nothing to override here, and would only be traced.
                with torch._C.DisableTorchFunction(), torch.no_grad():
                    return self._compile(function)(*args)
            except torch._dynamo.exc.TorchDynamoException as error:
                # Triton needs a C compiler and Python's headers, which many containers lack.
                self.has_failed = True
                warnings.warn(f"The loss runs uncompiled, and slower: `torch.compile` failed. {error}", stacklevel=2)
        return function(*args)


_compiler = _Compiler()


def _should_compile(raw: Tensor) -> bool:
    return raw.itemsize == 2 and raw.numel() >= _WORTH_COMPILING and _compiler.targets(raw.device)
