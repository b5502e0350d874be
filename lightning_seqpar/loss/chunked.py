"""Cross-entropy from hidden states, one chunk of logits at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint

from lightning_seqpar.distributed.collectives import Group, group_rank, raw_all_gather, raw_all_reduce
from lightning_seqpar.distributed.gradients import local
from lightning_seqpar.kernels.cpu import fast_cpu_dtype
from lightning_seqpar.kernels.interface import accumulation_dtype


@dataclass(frozen=True)
class Head:
    """Logits are ``softcap * tanh(scale * linear(hidden) / softcap)``."""

    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None
    # The ranks that each hold a consecutive part of the vocabulary.
    vocab_group: Group = None
    # Stands in for the weight and bias when the head is more than a linear layer, as with LoRA.
    forward: Callable[[Tensor], Tensor] | None = None

    @classmethod
    def of(cls, module: Any, forward: Callable[[Tensor], Tensor]) -> "Head":
        weight, bias = module.weight, getattr(module, "bias", None)
        if type(module).forward is not nn.Linear.forward:
            return cls(weight, forward=forward)
        if not isinstance(weight, DTensor):
            return cls(weight, bias)
        if weight.device_mesh.mesh_dim_names != ("tensor",) or weight.placements != (Shard(0),):
            raise NotImplementedError(
                "The head is sharded on its own, so the chunked loss cannot read its weight. Leave it out of "
                "`fully_shard`, or shard it with the model that calls it."
            )
        return cls(weight.to_local(), None if bias is None else local(bias), vocab_group=weight.device_mesh.get_group())


@dataclass(frozen=True)
class LossOptions:
    chunk_size: int | None = None
    token_budget: int | None = None
    label_smoothing: float = 0.0
    z_loss: float = 0.0

    def __post_init__(self) -> None:
        for name, value in (("chunk_size", self.chunk_size), ("token_budget", self.token_budget)):
            if value is not None and (not isinstance(value, int) or value < 1):
                raise ValueError(f"The loss's `{name}={value!r}` must be a positive integer, or None.")
        if not 0 <= self.label_smoothing <= 1:
            raise ValueError(f"`label_smoothing={self.label_smoothing}` must lie between 0 and 1.")

    def chunk_for(self, tokens: int, vocabulary: int, device: torch.device) -> int:
        """The chunk size: as given, or that of the fewest equal chunks within the token budget."""
        if self.chunk_size is not None:
            return self.chunk_size
        budget = self.token_budget or max(16, (2**24 if device.type == "cpu" else 2**28) // vocabulary)
        return -(-tokens // -(-tokens // budget)) if tokens else 1


class TokenScores(NamedTuple):
    """For each token: zero or False where there is no target."""

    # With weights, their scalar sum; otherwise one for each token. Differentiable.
    loss: Tensor
    negative_log_prob: Tensor
    correct: Tensor


def score_tokens(
    hidden: Tensor, head: Head, targets: Tensor, counted: Tensor, weights: Tensor | None, options: LossOptions
) -> TokenScores:
    """Score the ``counted`` tokens. Giving their weights now saves backward from computing the logits again."""
    if hidden.shape[:-1] != targets.shape:
        raise ValueError(f"Hidden states of shape {tuple(hidden.shape)} do not fit targets of {tuple(targets.shape)}.")
    rows = counted.flatten().nonzero()[:, 0]
    hidden, wanted = hidden.reshape(-1, hidden.shape[-1]), targets.flatten()[rows].long()
    hidden = hidden if len(rows) == len(hidden) else hidden.index_select(0, rows)
    sweep = _Sweep(head, wanted, options, hidden)
    row_weights = None if weights is None else weights.flatten()[rows]
    if head.forward is not None:
        loss, *statistics = sweep.through_module(hidden, row_weights)
    else:
        loss, *statistics = _Chunked.apply(sweep, row_weights, torch.is_grad_enabled(), hidden, head.weight, head.bias)

    def spread(values: Tensor) -> Tensor:
        return values.new_zeros(targets.numel()).index_put((rows,), values).view(targets.shape)

    return TokenScores(spread(loss) if weights is None else loss, *map(spread, statistics))


def check_targets(targets: Tensor, vocabulary: int) -> None:
    if targets.numel():
        low, high = torch.stack(torch.aminmax(targets)).tolist()
        if low < 0 or high >= vocabulary:
            raise ValueError(
                f"The label {low if low < 0 else high} is outside the vocabulary of {vocabulary}. Use the model's own "
                "tokenizer or resize its embeddings, and mark tokens without a target with -100."
            )


def score_logits(logits: Tensor, targets: Tensor, options: LossOptions) -> TokenScores:
    """The same scores from ``[tokens, vocabulary]`` logits that already exist."""
    logits = logits.to(accumulation_dtype(logits.dtype))
    lse, chosen = logits.logsumexp(-1), logits.gather(1, targets[:, None])[:, 0]
    mean = logits.mean(-1) if options.label_smoothing else None
    return TokenScores(_loss(lse, chosen, mean, options), (lse - chosen).detach(), logits.argmax(-1) == targets)


def _loss(lse: Tensor, chosen: Tensor, mean: Tensor | None, options: LossOptions) -> Tensor:
    loss = lse - (chosen if mean is None else chosen.lerp(mean, options.label_smoothing))
    return loss + options.z_loss * lse.square() if options.z_loss else loss


class _Sweep:
    """One pass over the chunks: always their scores, and their gradients when told each token's weight."""

    def __init__(self, head: Head, targets: Tensor, options: LossOptions, hidden: Tensor) -> None:
        self.head, self.targets, self.options = head, targets, options
        device = hidden.device
        self.dtype = torch.promote_types(hidden.dtype, head.weight.dtype)
        if torch.is_autocast_enabled(device.type) and self.dtype != torch.float64:
            self.dtype = torch.get_autocast_dtype(device.type)
        self.dtype = fast_cpu_dtype(self.dtype) if device.type == "cpu" else self.dtype
        sizes = [len(head.weight)]
        if head.vocab_group is not None:
            sizes = raw_all_gather(torch.tensor(sizes, device=device), 0, head.vocab_group).tolist()
        self.first_class, self.vocabulary = sum(sizes[: group_rank(head.vocab_group)]), sum(sizes)
        check_targets(targets, self.vocabulary)
        self.chunk = options.chunk_for(len(targets), max(sizes), device)

    def through_module(self, hidden: Tensor, weights: Tensor | None) -> TokenScores:
        head = self.head

        def score(part: Tensor, targets: Tensor) -> TokenScores:
            assert head.forward is not None
            logits = head.forward(part) * (head.scale / (head.softcap or 1.0))
            return score_logits(logits.tanh() * head.softcap if head.softcap else logits, targets, self.options)

        chunks = zip(hidden.split(self.chunk), self.targets.split(self.chunk), strict=True)
        scored = [checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks]
        loss, *statistics = map(torch.cat, zip(*scored, strict=True))
        return TokenScores(loss if weights is None else (loss * weights).sum(), *statistics)

    def run(
        self, inputs: tuple[Tensor, Tensor, Tensor | None], weights: Tensor | None, needed: tuple[bool, ...]
    ) -> tuple[TokenScores, list[Tensor | None]]:
        precise = accumulation_dtype(self.dtype)
        hidden, weight, bias = (None if x is None else x.to(self.dtype) for x in inputs)
        assert hidden is not None and weight is not None
        count = len(hidden)
        scores = TokenScores(*(hidden.new_empty(count, dtype=dtype) for dtype in (precise, precise, torch.bool)))
        gradients = [
            torch.zeros_like(x, dtype=precise) if need and x is not None else None
            for x, need in zip(inputs, needed, strict=True)
        ]
        dhidden, dweight, dbias = gradients
        # One buffer serves every chunk, so two chunks of logits never live at once.
        buffer = hidden.new_empty(min(self.chunk, count), len(weight))
        with torch.autocast(hidden.device.type, enabled=False):
            for start in range(0, count, self.chunk):
                rows = slice(start, start + self.chunk)
                part = hidden[rows]
                logits = torch.mm(part, weight.T, out=buffer[: len(part)])
                logits = (logits if bias is None else logits.add_(bias)).to(precise)
                self._score(logits, rows, scores, weights[rows] if any(needed) and weights is not None else None)
                if dbias is not None:
                    dbias += logits.sum(0)
                dlogits = logits if precise == self.dtype or not any(needed) else buffer[: len(part)].copy_(logits)
                del logits
                if dhidden is not None:
                    dhidden[rows] = dlogits @ weight
                if dweight is not None and precise == self.dtype:
                    dweight.addmm_(dlogits.T, part)
                elif dweight is not None:
                    dweight += dlogits.T @ part
        if dhidden is not None:
            gradients[0] = raw_all_reduce(dhidden, self.head.vocab_group)
        return scores, gradients

    def _score(self, logits: Tensor, rows: slice, into: TokenScores, weights: Tensor | None) -> None:
        """Fill in a chunk's scores. With weights, leave the gradient of the head's output in ``logits``."""
        head, options = self.head, self.options
        slope = None
        if head.softcap:
            logits.mul_(head.scale / head.softcap).tanh_()
            slope = None if weights is None else logits.square().neg_().add_(1)
            logits.mul_(head.softcap)
        elif head.scale != 1:
            logits.mul_(head.scale)

        column = self.targets[rows, None] - self.first_class
        is_here = (column >= 0) & (column < logits.shape[1])
        column = column.where(is_here, 0)
        own_top, best = logits.max(-1, keepdim=True)
        top = raw_all_reduce(own_top, head.vocab_group, dist.ReduceOp.MAX)
        sums = [logits.gather(1, column).where(is_here, 0), (is_here & (best == column) & (own_top == top)).to(top)]
        sums.append(logits.sum(-1, keepdim=True) if options.label_smoothing else torch.zeros_like(top))
        sums.append(logits.sub_(top).exp_().sum(-1, keepdim=True))
        chosen, correct, logit_sum, total = raw_all_reduce(torch.cat(sums, 1), head.vocab_group).unbind(1)

        lse = top[:, 0] + total.log()
        mean = logit_sum / self.vocabulary if options.label_smoothing else None
        into.loss[rows], into.negative_log_prob[rows] = _loss(lse, chosen, mean, options), lse - chosen
        into.correct[rows] = correct > 0
        if weights is None:
            return
        factor = (weights.to(logits.dtype) * head.scale)[:, None]
        logits.mul_(factor * ((1 + 2 * options.z_loss * lse) / total)[:, None])
        logits.scatter_add_(1, column, factor * is_here * (options.label_smoothing - 1))
        if options.label_smoothing:
            logits.sub_(factor * (options.label_smoothing / self.vocabulary))
        if slope is not None:
            logits.mul_(slope)


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sweep: _Sweep, weights: Tensor | None, grad_enabled: bool, *inputs: Any) -> Any:
        # fp16 gradients need the loss scale, which only backward knows.
        now = grad_enabled and weights is not None and sweep.dtype != torch.float16
        scores, gradients = sweep.run(inputs, weights, ctx.needs_input_grad[3:] if now else (False,) * 3)
        ctx.sweep, ctx.weights, ctx.gradients = sweep, weights, gradients if now else None
        ctx.save_for_backward(*inputs)
        ctx.mark_non_differentiable(*scores[1:])
        return scores.loss if weights is None else (scores.loss * weights).sum(), *scores[1:]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        # The gradients are handed on without a copy; a second backward computes them anew.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            weights = upstream if ctx.weights is None else upstream * ctx.weights
            gradients = ctx.sweep.run(ctx.saved_tensors, weights, ctx.needs_input_grad[3:])[1]
        else:
            gradients = [None if gradient is None else gradient.mul_(upstream) for gradient in gradients]
        return None, None, None, *gradients
