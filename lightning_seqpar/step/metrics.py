"""Token-weighted metrics that count each token once and need no full logits."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_seqpar.distributed.collectives import raw_all_reduce
from lightning_seqpar.layout.batch import IGNORE_INDEX
from lightning_seqpar.loss.counted import Counted
from lightning_seqpar.loss.logits import statistics
from lightning_seqpar.step.scope import active_scope


class TokenMetric(Metric):
    """A mean over targets. Call it with a shard's logits and targets: ``metric(out.logits, batch["shift_labels"])``."""

    full_state_update = False
    total: Tensor
    count: Tensor
    _forward_cache: Any

    def __init__(self, ignore_index: int = IGNORE_INDEX, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.ignore_index = ignore_index
        self.add_state("total", torch.zeros(()), dist_reduce_fx="sum")
        self.add_state("count", torch.zeros((), dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, logits: Tensor, targets: Tensor) -> None:
        scope = active_scope()
        # Other targets are not gathered, since one rank alone may update a metric.
        shard = next((each for each in scope.step.shards if each.is_field(targets)), None) if scope else None
        counted = Counted.of(targets, self.ignore_index, shard, logits.device)
        scores = statistics(logits, counted)
        total = self._values(scores.negative_log_prob, scores.correct).sum(dtype=torch.float32)
        self._latest = total, len(counted.targets)
        self.total = self.total + self._latest[0]
        self.count = self.count + self._latest[1]

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Update, and return the value of this batch over all its shards, and in training over all data ranks."""
        self.update(logits, targets)
        scope, group = active_scope(), None
        if scope is not None and not scope.is_whole:
            # Data ranks may have different numbers of evaluation batches.
            group = scope.step.mesh.context if scope.step.loss_scale is None else scope.step.mesh.data_context
        total, own_count = self._latest
        total, count = raw_all_reduce(torch.stack([total, torch.full_like(total, own_count)]), group)
        self._forward_cache = self._finish(total / count.clamp(min=1))
        return self._forward_cache

    def compute(self) -> Tensor:
        return self._finish(self.total / self.count.clamp(min=1))

    def _values(self, negative_log_prob: Tensor, correct: Tensor) -> Tensor:
        return negative_log_prob

    def _finish(self, mean: Tensor) -> Tensor:
        return mean


class TokenLoss(TokenMetric):
    """The mean cross-entropy over all targets seen."""

    higher_is_better = False


class Perplexity(TokenMetric):
    """The exponential of :class:`TokenLoss`."""

    higher_is_better = False

    def _finish(self, mean: Tensor) -> Tensor:
        return mean.exp()


class TokenAccuracy(TokenMetric):
    """The share of targets that had the highest logit."""

    higher_is_better = True

    def _values(self, negative_log_prob: Tensor, correct: Tensor) -> Tensor:
        return correct
