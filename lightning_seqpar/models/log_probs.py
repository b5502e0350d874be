"""The log-probability that a causal model gives to each token's target."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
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


def token_log_probs(model: nn.Module, batch: Mapping[str, Any], options: LossOptions) -> Tensor:
    """See ``ChunkedLossMixin.token_log_probs``."""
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
    """A transformers model is given every field that it names, images too. Any other is given the ids."""
    inner = next((each for each in model.modules() if hasattr(type(each), "base_model_prefix")), None)
    if inner is None:
        return tensors(model(batch["input_ids"]))[0]
    names = {*inspect.signature(inner.forward).parameters, *CUMULATIVE_LENGTHS * in_step} - {*TARGETS, "use_cache"}
    return model(**{key: value for key, value in batch.items() if key in names}, use_cache=False).logits
