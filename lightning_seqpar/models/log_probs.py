"""The log-probability that a causal model gives to each token's target."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_seqpar.layout.batch import read_documents
from lightning_seqpar.layout.fields import CUMULATIVE_LENGTHS, IGNORE_INDEX, TARGETS
from lightning_seqpar.layout.host import HostCopies
from lightning_seqpar.layout.tree import tensors
from lightning_seqpar.loss.head import LossOptions
from lightning_seqpar.step.losses import next_token_targets
from lightning_seqpar.step.scope import WHOLE, active_scope, entered
from lightning_seqpar.step.scores import Scorer, on_host
from lightning_seqpar.step.shard import Shard

# The fields that several batches can be joined in.
_JOINABLE = {"input_ids", "attention_mask", "position_ids", "token_type_ids"}


def token_log_probs(model: nn.Module, batches: Sequence[Mapping[str, Any]], options: LossOptions) -> list[Tensor]:
    """See ``ChunkedLossMixin.token_log_probs``."""
    scope = active_scope()
    is_pooled = scope is not None and scope.may_start_sharding and scope.step.settings.pools_rows
    if scope is None or not is_pooled or len(batches) == 1 or not (joined := _joined(model, batches, scope.step.host)):
        return [_of_one(model, batch, options) for batch in batches]
    shapes = [batch["input_ids"].shape for batch in batches]
    parts = _of_one(model, joined, options).split([rows for rows, _ in shapes])
    return [part[:, :length] for part, (_, length) in zip(parts, shapes, strict=True)]


def _joined(model: nn.Module, batches: Sequence[Mapping[str, Any]], host: HostCopies) -> dict[str, Tensor] | None:
    """All rows as one batch, in which they can share prefixes. ``None`` if the model would read that in another way."""
    given = [_inputs(model, batch, in_step=True) for batch in batches]
    if given[0] is None or any(inputs is None or inputs.keys() - _JOINABLE for inputs in given):
        return None
    names = given[0].keys() - {"attention_mask"}
    documents = [read_documents(batch["input_ids"].shape, batch, host) for batch in batches]
    for inputs, own in zip(given, documents, strict=True):
        assert inputs is not None
        is_alike = inputs.keys() - {"attention_mask"} == names and own.is_packed == documents[0].is_packed
        if not is_alike or any(x.shape != own.shape for x in inputs.values()):
            return None
    length, device = max(own.shape[1] for own in documents), batches[0]["input_ids"].device

    def join(parts: list[Any], fill: int) -> Tensor:
        padded = [F.pad(torch.as_tensor(x), (0, length - x.shape[1]), value=fill) for x in parts]
        return host.upload(torch.cat(padded), device)

    joined = {name: join(host.read_all([batch[name] for batch in batches]), 0) for name in names}
    masks = [own.begins.cumsum(1) * own.real for own in documents]
    targets = [_targets(batch, None, host) for batch in batches]
    return joined | {"attention_mask": join(masks, 0), "shift_labels": join(targets, IGNORE_INDEX)}


def _of_one(model: nn.Module, batch: Mapping[str, Any], options: LossOptions) -> Tensor:
    scope, ids = active_scope(), batch["input_ids"]
    scope = scope and scope.for_inputs([ids])
    shard = scope.resolve() if scope is not None and scope.is_local else None
    if shard is not None and not shard.holds(ids):
        scope, shard = scope and replace(scope, **WHOLE), None
    targets = _targets(batch, shard, HostCopies() if scope is None else scope.step.host)
    with entered(scope):
        logits = _logits(model, batch, in_step=scope is not None and not scope.is_whole)
    log_probs = -Scorer(logits, targets).losses(replace(options, label_smoothing=0.0, z_loss=0.0))
    if shard is not None:
        shard.results[log_probs] = None
    return log_probs


def _targets(batch: Mapping[str, Any], shard: Shard | None, host: HostCopies) -> np.ndarray:
    """The batch's labels, or else every next token."""
    ids, labels, shifted = batch["input_ids"], batch.get("labels"), batch.get("shift_labels")
    if shard is None:
        if shifted is not None:
            return on_host(shifted)
        documents, mask = read_documents(ids.shape, batch, host), batch.get("attention_mask")
        return next_token_targets(documents, ids if labels is None else labels, None if labels is None else mask, host)
    if shifted is not None and not shard.is_generated(shifted):
        whole = shard.whole_on_host(shifted, fill=IGNORE_INDEX).masked_fill(
            torch.from_numpy(~shard.documents.real), IGNORE_INDEX
        )
    elif labels is None:
        whole = torch.from_numpy(next_token_targets(shard.documents, shard.whole(ids), None, host))
    else:
        mask = shard.known.get("attention_mask")
        whole = torch.from_numpy(next_token_targets(shard.documents, shard.whole_labels(labels), mask, host))
    return shard.shard(whole, fill=IGNORE_INDEX).numpy()


def _logits(model: nn.Module, batch: Mapping[str, Any], *, in_step: bool) -> Tensor:
    inputs = _inputs(model, batch, in_step=in_step)
    return tensors(model(batch["input_ids"]))[0] if inputs is None else model(**inputs, use_cache=False).logits


def _inputs(model: nn.Module, batch: Mapping[str, Any], *, in_step: bool) -> dict[str, Any] | None:
    """A transformers model is given every field that it names, images too. Any other is given the ids alone."""
    inner = next((each for each in model.modules() if hasattr(type(each), "base_model_prefix")), None)
    if inner is None:
        return None
    names = {*inspect.signature(inner.forward).parameters, *CUMULATIVE_LENGTHS * in_step} - {*TARGETS, "use_cache"}
    return {key: value for key, value in batch.items() if key in names and value is not None}
