"""transformers' causal loss, with each packed document's last token predicting nothing."""

from typing import Any

import torch
from torch import Tensor

from lightning_seqpar.layout.fields import IGNORE_INDEX
from lightning_seqpar.step.losses import next_token_targets
from lightning_seqpar.step.scope import Scope
from lightning_seqpar.step.scores import Scorer, on_host


def causal_loss(
    scope: Scope,
    mask: Any,
    shifted: Tensor | None,
    logits: Tensor,
    labels: Tensor,
    vocab_size: int | None = None,
    num_items_in_batch: Any = None,
    ignore_index: int = IGNORE_INDEX,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """After the first three arguments, those of ``ForCausalLMLoss``."""
    assert scope.text is not None and scope.loss is not None
    shifted = shift_labels if shifted is None else shifted
    if shifted is not None:
        targets = on_host(shifted)
    else:
        # A model may have added tokens of its own to both.
        documents = scope.text if labels.shape == scope.text.shape else scope.step.plain_documents(labels.shape)  # type: ignore[arg-type]
        targets = next_token_targets(documents, labels, mask, scope.step.host, ignore_index)
    scorer = Scorer(logits, targets, ignore_index)
    if num_items_in_batch is None:
        return scorer.loss(scope.loss)
    return scorer.loss(scope.loss, is_sum=True) / torch.as_tensor(num_items_in_batch).clamp(min=1e-30).reshape(())
