"""The losses that a step calls by name, on whole-shaped tensors and on shards alike."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.distributed.collectives import Group, group_rank
from lightning_seqpar.layout.documents import Documents
from lightning_seqpar.layout.fields import IGNORE_INDEX
from lightning_seqpar.layout.host import HostCopies
from lightning_seqpar.layout.layout import Layout
from lightning_seqpar.loss.chunked import vocabulary_of
from lightning_seqpar.loss.head import Head, LossOptions
from lightning_seqpar.step.deferred import Deferred, autocast_state, versioned
from lightning_seqpar.step.operations import with_deferred
from lightning_seqpar.step.placement import Placement
from lightning_seqpar.step.scores import MEANS, Counted, LossSettings, ModelLoss, Scorer, as_sharded, on_host
from lightning_seqpar.step.shard import Shard, refuse_targets_on_padding
from lightning_seqpar.step.tensor import ShardedTensor, dense_rows, gather, wrap


def whole_shaped(x: Tensor, shard: Shard | None) -> Tensor:
    """The whole-shaped tensor that a ``[rows, local, ...]`` one is this rank's part of."""
    if shard is None or not shard.is_local:
        return x
    if x.shape[:2] != shard.layout.local_shape:
        raise ValueError(f"A tensor of shape {tuple(x.shape)} is not a shard of {shard.layout}.")
    return wrap(Placement.of(shard), gather(x).flatten(0, 1))


def whole_on_host(x: Tensor, shard: Shard | None, fill: int = 0) -> np.ndarray:
    """Whole rows of per-token integers. For a batch field this costs no wait."""
    if shard is None or not shard.is_local:
        return on_host(x)
    if x.shape != shard.layout.local_shape:
        raise ValueError(f"Targets of shape {tuple(x.shape)} are not a shard of {shard.layout}.")
    return shard.whole_on_host(x, fill=fill).numpy()


def next_token_targets(
    documents: Documents, labels: Tensor, mask: Tensor | None, host: HostCopies, ignore_index: int = IGNORE_INDEX
) -> np.ndarray:
    """From whole rows of labels: each token's next one, never across a document's end."""
    whole = host.read(gather(labels))
    refuse_targets_on_padding(whole, mask, host, ignore_index)
    return documents.shift(whole, ignore_index).numpy()


def loss_over(settings: LossSettings, shard: Shard | None, documents: Documents | None = None) -> ModelLoss:
    documents = shard.documents if documents is None and shard is not None else documents
    sequences = shard and shard.sequences
    samples = documents.numbers if documents and settings.reduction == "sample" else None
    return ModelLoss(settings, samples, sequences and (sequences.parent, sequences.prefix))


def without_padding(targets: np.ndarray, shard: Shard | None, fill: int = IGNORE_INDEX) -> np.ndarray:
    fits = shard is not None and targets.shape == shard.documents.shape
    return np.where(shard.documents.real, targets, fill) if shard is not None and fits else targets


def token_mean(values: Tensor, mask: Tensor | None, shard: Shard | None, settings: LossSettings) -> Tensor:
    """See ``ChunkedLossMixin.token_mean``."""
    if shard is not None:
        shape = shard.layout.local_shape
        flat = (shape[0] * shape[1],)
        values = values.view(shape) if values.shape == flat else values
        mask = mask.view(shape) if mask is not None and mask.shape == flat else mask
        if values.shape[:2] != shape or (mask is not None and mask.shape != shape):
            if shard.is_local or (mask is None and not shard.documents.is_plain):
                raise ValueError(
                    f"`token_mean` needs a value for each slot of {shard.layout}, but it got {tuple(values.shape)}. Do "
                    "not shift or slice them: use the batch's `shift_labels`, or `Field(shift=True)`."
                )
            shard = None
    targets = None if shard is None else shard.targets
    if mask is not None:
        mask = mask.expand(values.shape[:2]) if shard is None else mask
        is_counted = whole_on_host(mask.bool() if mask.is_floating_point() else mask, shard) != 0
    elif targets is not None and not targets.is_floating_point():
        is_counted = whole_on_host(targets, shard, IGNORE_INDEX) != IGNORE_INDEX
    else:
        is_counted = np.ones(values.shape[:2] if shard is None else shard.documents.shape, dtype=bool)
    is_counted = without_padding(is_counted, shard, False).astype(bool)
    counted = Counted(wrap(*dense_rows(as_sharded(whole_shaped(values, shard), is_counted.ndim))), is_counted)

    def weighted_sum(weights: Tensor) -> Tensor:
        # A selection, not a product with zero: a token that does not count may hold NaN.
        rows = counted.rows()
        return ((rows.flatten(1).mean(1) if rows.ndim > 1 else rows) * weights).sum()

    return counted.reduce(weighted_sum, loss_over(settings, shard))


def logits_of(hidden: Tensor, head: Head | None, compute: Callable, classes: int, weights: list[Tensor]) -> Tensor:
    """Deferred logits for a loss that scores them at once."""
    sharded = as_sharded(hidden, hidden.ndim - 1)
    kind, dtype = autocast_state(hidden.device)
    deferred = Deferred(
        compute, (classes,), dtype or hidden.dtype, versioned(weights), (), head, autocast=(kind, dtype)
    )
    return with_deferred(sharded, deferred)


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
            ``"token"`` as ``"batch"``, with a gradient that a training step weights for its whole optimizer step;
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
    if hidden.shape[:-1] != targets.shape:
        raise ValueError(f"Hidden states of shape {tuple(hidden.shape)} do not fit targets of {tuple(targets.shape)}.")
    samples = None if layout is None else layout.documents(group_rank(group) if layout.size > 1 else 0).numpy()
    # A sharded result knows its other ranks itself.
    group = None if isinstance(hidden, ShardedTensor) else group
    head = replace(head, vocabulary=vocabulary_of(head))
    weights = [x for x in (weight, bias) if x is not None]
    scorer = Scorer(logits_of(hidden, head, _never, len(weight), weights), on_host(targets), ignore_index)
    if reduction == "none":
        return scorer.losses(options)
    settings = LossSettings("batch" if reduction == "sum" else reduction, options, is_weighted=True)
    loss = scorer.loss(
        ModelLoss(settings, samples), is_sum=reduction == "sum" or num_items_in_batch is not None, group=group
    )
    return (
        loss if num_items_in_batch is None else loss / torch.as_tensor(num_items_in_batch).clamp(min=1e-30).reshape(())
    )


def _never(rows: Tensor) -> Tensor:
    raise AssertionError("The chunked loss computes these logits itself.")
