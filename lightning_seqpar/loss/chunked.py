"""Cross-entropy from hidden states, one chunk of logits at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

from lightning_seqpar.distributed.collectives import group_rank, group_size, raw_all_gather, raw_all_reduce
from lightning_seqpar.distributed.dtypes import accumulation_dtype
from lightning_seqpar.kernels.cpu import fast_cpu_dtype
from lightning_seqpar.kernels.matmul import add_matmul, wide_matmul
from lightning_seqpar.loss.head import Head, LossOptions, TokenScores
from lightning_seqpar.loss.softmax import score_chunk


def score_tokens(
    hidden: Tensor, head: Head, targets: Tensor, weights: Tensor | None, options: LossOptions
) -> TokenScores:
    """Score ``[tokens, size]`` hidden states. Giving their weights now saves backward from making the logits again."""
    sweep = _Sweep(head, targets, options, hidden)
    return TokenScores(*_Chunked.apply(sweep, weights, torch.is_grad_enabled(), hidden, head.weight, head.bias))


def map_chunks(function: Callable[..., Any], size: int, *tensors: Tensor) -> Any:
    """Apply a function to a few rows at a time, and join its results. Backward runs it again, so nothing is kept."""
    results = [
        checkpoint(function, *chunk, use_reentrant=False)
        for chunk in zip(*(x.split(size) for x in tensors), strict=True)
    ]
    return tree_map(lambda *parts: torch.cat(parts), *results)


def score_logits(logits: Tensor, targets: Tensor, options: LossOptions) -> TokenScores:
    """The same scores from ``[tokens, vocabulary]`` logits that already exist."""
    logits = logits.to(accumulation_dtype(logits.dtype))
    lse, chosen = logits.logsumexp(-1), logits.gather(1, targets[:, None])[:, 0]
    loss = options.loss(lse, chosen, logits.mean(-1) if options.label_smoothing else chosen)
    return TokenScores(loss, (lse - chosen).detach(), logits.argmax(-1) == targets)


def vocabulary_of(head: Head) -> slice:
    """From this rank's first class to the end of the whole vocabulary."""
    if head.vocabulary is not None or head.vocab_group is None:
        return head.vocabulary or slice(0, len(head.weight))
    sizes = raw_all_gather(torch.full((1,), len(head.weight), device=head.weight.device), 0, head.vocab_group).tolist()
    return slice(sum(sizes[: group_rank(head.vocab_group)]), sum(sizes))


class _Product(NamedTuple):
    """A gradient that is still to be multiplied out."""

    left: Tensor
    right: Tensor


class _Sweep:
    """One pass over the chunks: always their scores, and their gradients when told each token's weight."""

    def __init__(self, head: Head, targets: Tensor, options: LossOptions, hidden: Tensor) -> None:
        self.head, self.options, self.vocabulary = head, options, vocabulary_of(head)
        self.targets = targets
        device = hidden.device
        self.dtype = torch.promote_types(hidden.dtype, head.weight.dtype)
        if torch.is_autocast_enabled(device.type) and self.dtype != torch.float64:
            self.dtype = torch.get_autocast_dtype(device.type)
        self.dtype = fast_cpu_dtype(self.dtype) if device.type == "cpu" else self.dtype
        # Every rank of the vocabulary's group must cut the same chunks.
        classes = -(-self.vocabulary.stop // group_size(head.vocab_group))
        self.chunk = options.chunk_for(len(self.targets), classes, device)

    def run(
        self, inputs: tuple[Tensor, Tensor, Tensor | None], weights: Tensor | None, needed: tuple[bool, ...]
    ) -> tuple[TokenScores, list[Tensor | _Product | None]]:
        precise = accumulation_dtype(self.dtype)
        hidden, weight, bias = (None if x is None else x.to(self.dtype) for x in inputs)
        assert hidden is not None and weight is not None
        count = len(hidden)
        scores = TokenScores(*(hidden.new_empty(count, dtype=dtype) for dtype in (precise, precise, torch.bool)))
        dhidden = torch.empty_like(hidden, dtype=precise) if needed[0] else None
        dbias = torch.zeros_like(bias, dtype=precise) if needed[2] and bias is not None else None
        # With few tokens, all 16-bit logits take at most half the memory of the head's fp32 gradient. Keeping them in
        # its place saves every pass over that gradient.
        keeps_logits = needed[1] and self.dtype != precise and count <= hidden.shape[1]
        dweight = torch.zeros_like(weight) if needed[1] and not count else None
        # Otherwise one buffer serves every chunk, so two chunks of logits never live at once.
        buffer = hidden.new_empty(count if keeps_logits else min(self.chunk, count), len(weight))
        with torch.autocast(hidden.device.type, enabled=False):
            for start in range(0, count, self.chunk):
                rows = slice(start, start + self.chunk)
                part = hidden[rows]
                logits = buffer[rows] if keeps_logits else buffer[: len(part)]
                torch.mm(part, weight.T, out=logits) if bias is None else torch.addmm(bias, part, weight.T, out=logits)
                own_weights = weights[rows] if any(needed) and weights is not None else None
                scored = score_chunk(logits, self.targets[rows], own_weights, self.head, self.vocabulary, self.options)
                for whole, own in zip(scores, scored, strict=True):
                    whole[rows] = own
                # The buffer now holds the logits' gradient.
                if dbias is not None:
                    dbias += logits.sum(0, dtype=precise)
                if dhidden is not None:
                    dhidden[rows] = logits @ weight
                if needed[1] and not keeps_logits:
                    dweight = wide_matmul(logits.T, part) if dweight is None else add_matmul(dweight, logits.T, part)
        dhidden = None if dhidden is None else raw_all_reduce(dhidden, self.head.vocab_group)
        return scores, [dhidden, _Product(buffer.T, hidden) if keeps_logits and count else dweight, dbias]


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sweep: _Sweep, weights: Tensor | None, grad_enabled: bool, *inputs: Any) -> Any:
        # fp16 gradients need the loss scale, which only backward knows.
        now = grad_enabled and weights is not None and sweep.dtype != torch.float16
        scores, gradients = sweep.run(inputs, weights, ctx.needs_input_grad[3:] if now else (False,) * 3)
        ctx.sweep, ctx.weights, ctx.gradients = sweep, weights, gradients if now else None
        ctx.dtypes = [None if x is None else x.dtype for x in inputs]
        ctx.save_for_backward(*inputs)
        ctx.mark_non_differentiable(*scores[1:])
        return scores.loss if weights is None else (scores.loss * weights).sum(), *scores[1:]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        # The gradients are handed on without a copy; a second backward computes them anew.
        gradients, ctx.gradients = ctx.gradients, None
        factor = None if gradients is None else upstream
        if gradients is None:
            weights = upstream if ctx.weights is None else upstream * ctx.weights
            gradients = ctx.sweep.run(ctx.saved_tensors, weights, ctx.needs_input_grad[3:])[1]
        return None, None, None, *(_finished(*pair, factor) for pair in zip(gradients, ctx.dtypes, strict=True))


def _finished(gradient: Tensor | _Product | None, dtype: torch.dtype, factor: Tensor | None) -> Tensor | None:
    """Scale a gradient and round it to its input's dtype, in one pass."""
    if isinstance(gradient, _Product):
        left, right = gradient.left, gradient.right if factor is None else gradient.right * factor
        return left @ right if dtype == left.dtype else wide_matmul(left, right)
    if gradient is None or factor is None:
        return gradient
    out = gradient if gradient.dtype == dtype else torch.empty_like(gradient, dtype=dtype)
    return torch.mul(gradient, factor, out=out)
