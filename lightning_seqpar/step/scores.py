"""Cross-entropy and its relatives on sharded logits: on each rank's own tokens, a chunk at a time."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_seqpar.distributed.collectives import Group, all_reduce, raw_all_reduce
from lightning_seqpar.layout.fields import IGNORE_INDEX
from lightning_seqpar.layout.host import to_device
from lightning_seqpar.loss.chunked import map_chunks, score_logits, score_tokens, vocabulary_of
from lightning_seqpar.loss.head import LossOptions, TokenScores
from lightning_seqpar.step.head_work import HeadWork
from lightning_seqpar.step.operations import is_token_major, reduce_rows
from lightning_seqpar.step.placement import READS_PADDING, Placement
from lightning_seqpar.step.scope import active_scope
from lightning_seqpar.step.tensor import ShardedTensor, derive, gather, handles, input_rows, wrap
from lightning_seqpar.step.views import have_one_source, join_tokens
from lightning_seqpar.step.weighting import Mean

MEANS = ("token", "batch", "sample")


@dataclass(frozen=True)
class LossSettings:
    """A module's loss. The default is for one without the loss mixin: what the model gives on one device."""

    reduction: str = "batch"
    options: LossOptions = LossOptions()  # noqa: RUF009
    # Whether a training step weights the mean for its optimizer step.
    is_weighted: bool = False

    def __post_init__(self) -> None:
        if self.reduction not in MEANS:
            raise ValueError(f"`loss_reduction = {self.reduction!r}` is unknown. Choose from {list(MEANS)}.")


@dataclass(frozen=True)
class ModelLoss:
    """How the mean over a batch's tokens is taken, where that is the library's to say."""

    settings: LossSettings
    # Each token's document, in the shape of its rows. Without them the samples are the rows.
    samples: np.ndarray | None = None
    # Which of the batch's sets of sequences the tokens are from, where that is known.
    source: Hashable | None = None


def on_host(x: Tensor) -> np.ndarray:
    """For a batch field, or a view of one, this costs no wait."""
    scope, x = active_scope(), gather(x)
    return (x.cpu() if scope is None else scope.step.host.read(x)).detach().numpy()


def as_sharded(x: Tensor, token_dims: int) -> ShardedTensor:
    """Any tensor whose first dimensions are tokens. An ordinary one is this rank's alone."""
    if is_token_major(x, 0) and x.parts.placement.index.ndim == token_dims:  # type: ignore[attr-defined]
        return x  # type: ignore[return-value]
    x = gather(x)
    return wrap(Placement.local(x.shape[:token_dims]), x.reshape(-1, *x.shape[token_dims:]))


class Counted:
    """The places of a sharded tensor that a loss counts, worked out on the host."""

    def __init__(self, x: ShardedTensor, is_counted: np.ndarray) -> None:
        placement = x.parts.placement
        if is_counted.size != placement.index.size:
            raise ValueError(f"A tensor of shape {tuple(x.shape)} does not fit targets of shape {is_counted.shape}.")
        self.x, self.mask = x, is_counted.reshape(placement.index.shape)
        if (placement.index[self.mask] < 0).any():
            raise ValueError(READS_PADDING)
        self.placement = placement.only(self.mask)

    def rows(self) -> Tensor:
        return self.placement.select(input_rows(self.x))

    def own(self, values: np.ndarray) -> np.ndarray:
        """From one value for each place to one for each counted place of this rank."""
        return values.ravel()[self.placement.own_places]

    def spread(self, values: Tensor, purpose: str) -> Tensor:
        """The inverse of :meth:`own`, on every rank, with zero where nothing counts."""
        return self.placement.compacted.gather(values, purpose)

    def total(self, value: Tensor, purpose: str) -> Tensor:
        self.placement.meet(purpose)
        return all_reduce(value, self.placement.mesh.context)

    def reduce(
        self, weighted_sum: Callable[[Tensor], Tensor], loss: ModelLoss, *, is_sum: bool = False, group: Group = None
    ) -> Tensor:
        """The mean that ``loss`` asks for, given a function that sums this rank's losses under a weight for each.

        ``group`` holds further tokens of the same samples, of which the placement knows nothing.
        """
        settings, device = loss.settings, self.x.device
        samples, count = np.zeros(self.mask.shape, dtype=np.int64), 1
        if by_sample := settings.reduction == "sample":
            samples, count = self._samples(loss.samples)
        sizes = np.bincount(samples[self.mask], minlength=count)
        if group is not None:
            if by_sample:
                # A rank may hold no token of the last samples.
                count = int(raw_all_reduce(to_device(np.array(count), device), group, dist.ReduceOp.MAX))
            sizes = raw_all_reduce(to_device(np.pad(sizes, (0, count - len(sizes))), device), group).cpu().numpy()
        count = int(np.count_nonzero(sizes) if by_sample else sizes.sum())
        weights = torch.ones(len(self.placement.own_places), dtype=torch.float32, device=device)
        weights = to_device(1 / sizes[self.own(samples)].astype(np.float32), device) if by_sample else weights
        total = all_reduce(self.total(weighted_sum(weights), "a loss"), group)
        if is_sum:
            return total
        scope, mean = active_scope(), total / max(count, 1)
        if not settings.is_weighted or scope is None or scope.step.weigher is None:
            return mean
        return scope.step.weigher.mark(mean, Mean(count, settings.reduction, loss.source))

    def _samples(self, numbers: np.ndarray | None) -> tuple[np.ndarray, int]:
        """Each place's sample, and how many there are."""
        if numbers is not None and numbers.size == self.mask.size:
            return numbers.reshape(self.mask.shape).clip(min=0), max(int(numbers.max()) + 1, 1)
        rows = len(numbers) if numbers is not None else len(self.mask) if self.mask.ndim > 1 else 1
        return (np.arange(self.mask.size) * rows // max(self.mask.size, 1)).reshape(self.mask.shape), rows


class Scorer(Counted):
    """Scores the logits of the places that have a target."""

    def __init__(self, logits: Tensor, targets: np.ndarray, ignore_index: int | None = IGNORE_INDEX) -> None:
        sharded = as_sharded(logits, logits.ndim - 1)
        super().__init__(sharded, targets != ignore_index)
        self.deferred, self.targets = sharded.parts.deferred, targets.reshape(self.mask.shape)
        self.head = None if self.deferred is None else self.deferred.head
        check_targets(self.targets[self.mask], logits.shape[-1] if self.head is None else vocabulary_of(self.head).stop)
        self._source, self._work = self.placement, None
        if self.deferred is not None:
            self._work = HeadWork.of(self.placement, self.targets, sharded.parts.rows.shape[-1] * logits.shape[-1])
            self.placement = self.placement if self._work is None else self._work.placement

    def scores(self, weights: Tensor | None, options: LossOptions) -> TokenScores:
        """For this rank's places. With weights, the loss is their weighted sum."""
        targets, work = self.own(self.targets).astype(np.int64), self._work
        if work is None:
            scores = self._scores(self.rows(), targets, weights, options)
        else:
            by_row = None if weights is None else work.weights(weights)
            scores = self._scores(work.rows(input_rows(self.x)), work.targets(targets), by_row, options)
            scores = TokenScores(*(self.placement.select(x) if x.ndim else x for x in scores))
        if self.deferred is not None:
            self.deferred.memo["scores"] = self._identity(), scores._replace(loss=scores.loss.detach())
        return scores

    def _scores(self, rows: Tensor, classes: np.ndarray, weights: Tensor | None, options: LossOptions) -> TokenScores:
        deferred, targets = self.deferred, to_device(classes, rows.device)
        if deferred is None:
            scores = score_logits(rows, targets, options)
        else:
            options = replace(options, chunk_size=options.chunk_size or deferred.options.chunk_size)
            options = replace(options, token_budget=options.token_budget or deferred.options.token_budget)
            with deferred.running(self.x.requires_grad):
                if deferred.head is not None:
                    scores, weights = score_tokens(rows, deferred.head, targets, weights, options), None
                else:
                    size = options.chunk_for(len(rows), deferred.features[0], rows.device)
                    scores = map_chunks(partial(_score_through, deferred.compute, options), size, rows, targets)
        return scores if weights is None else scores._replace(loss=(scores.loss * weights).sum())

    def statistics(self) -> TokenScores:
        """Scores without a gradient. Those that a loss has computed already cost nothing."""
        earlier, scores = self.deferred.memo.get("scores", (None, None)) if self.deferred else (None, None)
        if scores is not None and earlier == self._identity():
            return scores
        with torch.no_grad():
            return self.scores(None, LossOptions())

    def _identity(self) -> tuple:
        recipe = self.deferred and self.deferred.recipe if self.head is None else (self.head.scale, self.head.softcap)
        return recipe, self._source.index[self.mask].tobytes(), self.targets[self.mask].tobytes()

    def losses(self, options: LossOptions) -> Tensor:
        """One for each place, and zero where there is no target."""
        return self.spread(self.scores(None, options).loss, "a loss for each token")

    def loss(self, loss: ModelLoss, **options: Any) -> Tensor:
        return self.reduce(lambda weights: self.scores(weights, loss.settings.options).loss, loss, **options)


def _score_through(compute: Callable, options: LossOptions, rows: Tensor, targets: Tensor) -> TokenScores:
    return score_logits(compute(rows), targets, options)


def check_targets(targets: np.ndarray, vocabulary: int) -> None:
    """On the device a bad target would give no clear error, and only on the rank that holds it."""
    if (outside := targets[(targets < 0) | (targets >= vocabulary)]).size:
        raise ValueError(
            f"The label {outside[0]} is outside the vocabulary of {vocabulary}. Use the model's own tokenizer or "
            "resize its embeddings, and mark tokens without a target with -100."
        )


@dataclass(frozen=True)
class _PendingLosses:
    """The targets of a piece of the logits. Scoring the pieces one by one would keep one rank busy at a time."""

    targets: Tensor
    ignore_index: int
    options: LossOptions
    dtype: torch.dtype

    def scorer(self, x: ShardedTensor) -> Scorer:
        return Scorer(derive(x, pending=None), on_host(self.targets), self.ignore_index)

    def __call__(self, x: ShardedTensor) -> Tensor:
        # Whether the loss reads the padding shows only in backward, since a mask usually follows.
        placement, targets = x.parts.placement, on_host(self.targets)
        real = np.where(placement.index < 0, self.ignore_index, targets)
        losses = Scorer(derive(x, pending=None), real, self.ignore_index).losses(self.options).to(self.dtype)
        return placement.refuse_gradient_at_padding(losses, targets != self.ignore_index)


_LOSS_ARGUMENTS = (
    "input",
    "target",
    "weight",
    "size_average",
    "ignore_index",
    "reduce",
    "reduction",
    "label_smoothing",
)


@handles("cross_entropy", "nll_loss")
def _cross_entropy(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    given = dict(zip(_LOSS_ARGUMENTS, args, strict=False)) | kwargs
    logits, targets, reduction = given["input"], given["target"], given.get("reduction", "mean")
    if not isinstance(logits, ShardedTensor) or logits.ndim < 2 or targets.is_floating_point():
        return NotImplemented
    logits, ignore_index = cast(ShardedTensor, logits.movedim(1, -1)), given.get("ignore_index", IGNORE_INDEX)
    is_known = reduction in ("mean", "sum", "none") and given.get("size_average") is given.get("reduce") is None
    if not is_known or not is_token_major(logits) or logits.parts.placement.index.shape != targets.shape:
        return NotImplemented
    deferred, targets = logits.parts.deferred, gather(targets)
    dtype = torch.float32 if torch.is_autocast_enabled(logits.device.type) else logits.dtype
    options, weight = LossOptions(label_smoothing=given.get("label_smoothing", 0.0)), given.get("weight")
    if weight is not None or (name == "nll_loss" and not (deferred and deferred.is_log_softmax)):
        return _by_torch(function, logits, targets, given)
    if reduction == "none":
        pending = _PendingLosses(targets, ignore_index, options, dtype)
        if logits.parts.placement.is_piece and deferred is not None:
            return derive(logits, pending=pending, deferred=replace(deferred, dtype=dtype))
        return pending(logits)
    scorer, scope = Scorer(logits, on_host(targets), ignore_index), active_scope()
    if reduction == "mean" and scope is not None and scope.loss is not None:
        # Inside a transformers model, this is its `.loss`.
        settings = scope.loss.settings
        options = replace(settings.options, label_smoothing=options.label_smoothing or settings.options.label_smoothing)
        return scorer.loss(replace(scope.loss, settings=replace(settings, options=options)))
    total = scorer.loss(ModelLoss(LossSettings(options=options)), is_sum=True)
    return (total if reduction == "sum" else total / int(scorer.mask.sum())).to(dtype)


def _by_torch(function: Callable, logits: ShardedTensor, targets: Tensor, given: dict[str, Any]) -> Tensor:
    """The forms that the chunked loss does not have, by torch's own function on each rank's rows."""
    options = {name: given[name] for name in ("weight", "ignore_index", "label_smoothing") if name in given}
    is_counted = on_host(targets) != given.get("ignore_index", IGNORE_INDEX)
    counted = derive(logits, placement=Counted(logits, is_counted).placement)
    losses = reduce_rows(counted, partial(function, reduction="none", **options), "a loss", targets)
    losses = losses.masked_fill(to_device(~is_counted, losses.device), 0)
    if given.get("reduction", "mean") != "mean":
        return losses if given["reduction"] == "none" else losses.sum()
    weight = given.get("weight")
    classes = to_device(on_host(targets)[is_counted], losses.device)
    return losses.sum() / (len(classes) if weight is None else weight[classes].sum())


@handles("cat of losses", "concat of losses")
def _join_losses(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    pending: list[Any] = [x.parts.pending for x in args[0]] if have_one_source(args[0]) else [None]
    if None in pending or len({(each.ignore_index, each.options, each.dtype) for each in pending}) > 1:
        return NotImplemented
    targets = function([each.targets for each in pending], *args[1:], **kwargs)
    joined = join_tokens(name, function, args, kwargs)
    return derive(joined, pending=replace(pending[0], targets=targets))


@handles("sum of losses", "mean of losses")
def _sum_losses(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    if len(args) > 1 or kwargs:
        return NotImplemented
    x, pending = args[0], args[0].parts.pending
    total = pending.scorer(x).loss(ModelLoss(LossSettings(options=pending.options)), is_sum=True)
    return (total if name.startswith("sum") else total / x.numel()).to(pending.dtype)


@handles("gather", "take_along_dim")
def _pick(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    names = ("input", "dim", "index") if name == "gather" else ("input", "index", "dim")
    given = dict(zip(names, args, strict=False)) | kwargs
    x, dim, index = given["input"], given.get("dim"), gather(given.get("index", given.get("indices")))
    if not is_token_major(x) or dim not in (-1, x.ndim - 1) or index.shape[:-1] != x.parts.placement.index.shape:
        return NotImplemented
    deferred = x.parts.deferred
    if index.shape[-1] == 1 and deferred is not None and deferred.is_log_softmax:
        return -_PendingLosses(index[..., 0], _NO_TARGET, LossOptions(), x.dtype)(x)[..., None]
    return gather(reduce_rows(x, lambda rows, own: rows.gather(1, own), "`gather`", index), "`gather`")


_NO_TARGET = np.iinfo(np.int32).min
