"""Token-weighted metrics that count each token once and need no full logits."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_seqpar.distributed.collectives import raw_all_reduce
from lightning_seqpar.layout.fields import IGNORE_INDEX
from lightning_seqpar.step.scope import active_scope
from lightning_seqpar.step.scores import Scorer, on_host


class TokenMetric(Metric):
    """A mean over targets. Call it with logits and their targets: ``metric(out.logits, batch["shift_labels"])``."""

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
        # The shard of a batch field is known on the host.
        shard = (
            next((each for each in scope.step.shards if each.is_local and each.holds(targets)), None) if scope else None
        )
        own = (
            on_host(targets)
            if shard is None
            else shard.shard(shard.whole_on_host(targets), fill=self.ignore_index).numpy()
        )
        scorer = Scorer(logits, own, self.ignore_index)
        scores = scorer.statistics()
        total = self._values(scores.negative_log_prob, scores.correct).sum(dtype=torch.float32)
        total, count = scorer.total(total, "a metric"), torch.full_like(self.count, int(scorer.mask.sum()))
        if scope is not None and scope.is_local:
            total, count = (raw_all_reduce(x, scope.step.mesh.context) for x in (total, count))
        self._latest = total, count
        self.total, self.count = self.total + total, self.count + count

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Update, and return the value of this batch, in training over all data ranks."""
        self.update(logits, targets)
        scope = active_scope()
        # Data ranks may have different numbers of evaluation batches.
        group = scope.step.mesh.data if scope is not None and scope.step.is_training and not scope.is_whole else None
        total, count = raw_all_reduce(torch.stack([x.float() for x in self._latest]), group)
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
