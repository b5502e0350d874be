"""From per-token losses on each rank to one loss that all ranks share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.distributed.collectives import Group, all_reduce, group_rank, raw_all_reduce
from lightning_seqpar.layout.batch import IGNORE_INDEX
from lightning_seqpar.layout.host import to_device
from lightning_seqpar.layout.layout import Layout
from lightning_seqpar.loss.chunked import score_tokens
from lightning_seqpar.loss.counted import Counted
from lightning_seqpar.loss.head import Head, LossOptions
from lightning_seqpar.step.scope import active_scope
from lightning_seqpar.step.shard import Shard

MEANS = ("token", "batch", "sample")


@dataclass(frozen=True)
class Reduction:
    kind: str
    group: Group = None
    layout: Layout | None = None
    # A divisor that the caller chose.
    num_items: Tensor | float | None = None
    # Whether a training step may scale the mean for its accumulation window.
    follows_step: bool = True

    def __call__(self, counted: Counted, weighted_sum: Callable[[Tensor], Tensor]) -> Tensor:
        """Reduce a loss, given a function that sums it under a weight for each counted token."""
        samples, sizes = self._samples(counted)
        if self.kind == "sample":
            weights, count = to_device(1 / sizes[samples].astype(np.float32), counted.device), np.count_nonzero(sizes)
        else:
            weights, count = torch.ones(len(samples), dtype=torch.float32, device=counted.device), sizes.sum()
        scope = active_scope()
        if self.num_items is not None:
            scale: Tensor | float = 1 / torch.as_tensor(self.num_items).clamp(min=1e-30).reshape(())
        elif self.kind == "sum":
            scale = 1.0
        elif self.follows_step and scope is not None and scope.step.loss_scale is not None:
            scale = scope.step.loss_scale(int(count), self.kind)
        else:
            scale = 1 / max(int(count), 1)
        return all_reduce(weighted_sum(weights), self.group) * scale

    def _samples(self, counted: Counted) -> tuple[np.ndarray, np.ndarray]:
        """The sample of each counted token here, and how many counted tokens each sample has over all ranks."""
        mask = counted.mask.numpy()
        if self.kind != "sample":
            samples, size = np.zeros(len(counted.targets), dtype=np.int64), 1
        elif self.layout is not None:
            documents = self.layout.documents(group_rank(self.group)).numpy().reshape(mask.shape)
            samples, size = documents[mask].clip(min=0), max(self.layout.document_count, 1)
        else:
            size = len(mask) if mask.ndim > 1 else 1
            samples = mask.reshape(size, -1).nonzero()[0]
        if (everywhere := counted.all_documents) is not None:
            return samples, np.bincount(everywhere, minlength=size)
        sizes = np.bincount(samples, minlength=size)
        if self.group is not None:
            sizes = raw_all_reduce(to_device(sizes, counted.device), self.group).cpu().numpy()
        return samples, sizes

    def mean(self, values: Tensor, counted: Counted) -> Tensor:
        # A selection, not a product with zero: a token that does not count may hold NaN.
        return self(counted, lambda weights: (counted.select(values.flatten()) * weights).sum())


@dataclass(frozen=True)
class LossSettings:
    """A module's loss. The default is for one without the loss mixin: what the model gives on one device."""

    reduction: str = "batch"
    options: LossOptions = LossOptions()  # noqa: RUF009
    is_chunked: bool = False

    def __post_init__(self) -> None:
        if self.reduction not in MEANS:
            raise ValueError(f"`loss_reduction = {self.reduction!r}` is unknown. Choose from {list(MEANS)}.")

    def over(self, shard: Shard | None, num_items: Tensor | float | None = None) -> Reduction:
        group, layout = (None, None) if shard is None else (shard.group, shard.layout)
        return Reduction(self.reduction, group, layout, num_items, follows_step=self.is_chunked)


def chunked_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    reduction: str = "batch",
    ignore_index: int = IGNORE_INDEX,
    num_items_in_batch: Tensor | float | None = None,
    group: Group = None,
    vocab_group: Group = None,
    layout: Layout | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    chunk_size: int | None = None,
    token_budget: int | None = None,
) -> Tensor:
    """Cross-entropy of ``hidden @ weight.T + bias`` that never holds more than a chunk of logits.

    Args:
        hidden: ``[..., size]`` hidden states.
        weight: The ``[vocabulary, size]`` head.
        targets: ``[...]`` classes, already shifted. Left on the host, they save it a wait for the device.
        bias: The head's bias.
        reduction: ``"batch"`` for the mean over targets; ``"sample"`` for the mean over samples of their means;
            ``"token"`` for a training step's share of the mean over its optimizer step, and otherwise as ``"batch"``;
            ``"sum"``; or ``"none"`` for this rank's per-token losses.
        ignore_index: Marks tokens without a target. They never reach the head.
        num_items_in_batch: Divide the sum by this instead.
        group: The ranks that hold the other tokens; ``None`` is local. Each gets the whole loss, and the mean of
            their gradients is its gradient.
        vocab_group: The ranks that each hold a consecutive part of ``weight`` and ``bias``, and the same ``hidden``.
        layout: Makes the samples documents. Without it they are rows.
        logit_scale: A factor on the logits.
        softcap: The scaled logits become ``softcap * tanh(logits / softcap)``.
        label_smoothing: As in torch's ``cross_entropy``.
        z_loss: Adds this times the squared log-sum-exp of each token's logits.
        chunk_size: Tokens in a chunk.
        token_budget: Without ``chunk_size``, use the fewest equal chunks of at most this many tokens. By default that
            is 64 MiB of fp32 logits on a CPU and 1 GiB on an accelerator.
    """
    if reduction not in (*MEANS, "sum", "none"):
        raise ValueError(f"`reduction={reduction!r}` is unknown. Choose from {[*MEANS, 'sum', 'none']}.")
    head = Head(weight, bias, logit_scale, softcap, vocab_group)
    options = LossOptions(chunk_size, token_budget, label_smoothing, z_loss)
    counted = Counted.of(targets, ignore_index, None, hidden.device)

    def loss(weights: Tensor | None) -> Tensor:
        return score_tokens(hidden, head, counted, weights, options).loss

    if reduction == "none":
        return loss(None)
    return Reduction(reduction, group, layout, num_items_in_batch)(counted, loss)
