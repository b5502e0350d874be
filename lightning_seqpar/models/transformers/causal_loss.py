"""The loss of a transformers model with a per-token head, chunked and reduced over the shards."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss, ForMaskedLMLoss

from lightning_seqpar.layout.batch import IGNORE_INDEX
from lightning_seqpar.layout.tree import tensors
from lightning_seqpar.loss.counted import Counted, check_targets
from lightning_seqpar.loss.head import Head
from lightning_seqpar.loss.logits import LazyLogits, score
from lightning_seqpar.step.losses import LossSettings
from lightning_seqpar.step.scope import Step, active_scope
from lightning_seqpar.step.shard import Shard
from lightning_seqpar.step.swaps import Swaps


def swap_loss(model: Any, swaps: Swaps) -> None:
    head = model.get_output_embeddings()
    if head is not None:
        swaps.wrap(head, _run_head, head)


@torch.compiler.disable
def _run_head(head: Any, forward: Callable, hidden: Tensor) -> Tensor:
    scope = active_scope()
    call = None if scope is None else scope.model_call
    if (
        scope is None
        or call is None
        or call.targets is None
        or not call.targets.settings.is_chunked
        or scope.step.is_reference
    ):
        return forward(hidden)
    return LazyLogits.defer(hidden, Head.of(head, forward), forward, len(head.weight), call.on_cross_entropy)


class Targets:
    """Takes a call's labels, and answers whichever way the model asks for its loss."""

    def __init__(
        self, model: Any, shard: Shard, inputs: dict[str, Any], settings: LossSettings, step: Step, is_causal: bool
    ) -> None:
        self.model, self.shard, self.settings, self.step, self.is_causal = model, shard, settings, step, is_causal
        if step.probe is not None:
            # The check compares with the model's own loss, which is a plain mean.
            plain = replace(settings.options, label_smoothing=0.0, z_loss=0.0)
            self.settings = replace(settings, reduction="batch", options=plain)
        self.shifted, self.labels = inputs.pop("shift_labels", None), inputs.pop("labels", None)
        self.num_items, self.ignore_index = inputs.get("num_items_in_batch"), inputs.get("ignore_index", IGNORE_INDEX)
        self.has_head = model.get_output_embeddings() is not None
        self.has_loss = self.labels is not None or self.shifted is not None
        self.is_answered = False
        self.swaps = Swaps()
        for given in (self.labels, self.shifted):
            if given is not None and given.shape != shard.layout.local_shape:
                raise ValueError(f"Labels of shape {tuple(given.shape)} are not a shard of {shard.layout}.")
            # A bad label is found before the model runs.
            if self.has_head and given is not None and shard.is_field(given):
                vocabulary = len(model.get_output_embeddings().weight)
                check_targets(shard.whole_on_host(given), vocabulary, self.ignore_index)

    def hand_over(self, inputs: dict[str, Any], on_cross_entropy: list[Callable]) -> None:
        """Give the model labels, so that it adds its own further terms, such as a router's, to our loss."""
        if not self.has_loss or (not self.has_head and not self.step.is_reference):
            return
        inputs["labels"] = self.shifted if self.labels is None else self.labels
        if self.step.is_reference:
            if self.is_causal and self.labels is not None:
                # The stock loss knows nothing of documents.
                begins = torch.from_numpy(self.shard.documents.begins).to(self.shard.device)
                labels = self.labels
                if labels is self.shard.fields.get("labels") and self.shard.original(labels) is not None:
                    # As the loader gave them, even if `batch_spec` has shifted the field.
                    labels = self.shard.known["labels"]
                inputs["labels"] = labels.masked_fill(begins | ~self.shard.valid, self.ignore_index)
            if self.is_causal and self.shifted is not None and not self.shard.is_generated(self.shifted):
                inputs["shift_labels"] = self.shifted
            return
        on_cross_entropy.append(self._cross_entropy)
        self.stock_loss = self.model.loss_function if self.is_causal or self.model.loss_type else None
        self.swaps.set(self.model, "_loss_function", self._loss_function)

    def finish(self, output: Any) -> Any:
        if not self.has_loss or self.is_answered or self.step.is_reference:
            return output
        # The model either had no labels, or took a plain mean over its own shard.
        if self.is_causal or self.labels is None:
            raise NotImplementedError(
                f"{type(self.model).__name__} computes its loss without `loss_function`, so it would shift and average "
                "within each shard. Call it without labels, and use `self.token_mean(-self.token_log_probs(...))`."
            )
        if isinstance(output, tuple):
            rest = output[1:] if self.has_head else output
            return self._loss(tensors(rest)[0], self.labels), *rest
        return type(output)(**{**output, "loss": self._loss(output.logits, self.labels)})

    def _loss_function(self, logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.stock_loss is ForCausalLMLoss:
            given = self.shifted if self.labels is None else self.shard.next_token_targets(self.labels, self.shifted)
            return self._loss(logits, given)
        if self.stock_loss is ForMaskedLMLoss or self.stock_loss is None:
            return self._loss(logits, labels)
        raise NotImplementedError(
            f"{type(self.model).__name__} has its own `loss_function`, which would average within each shard. Call the "
            "model without labels, and reduce your per-token loss with `self.token_mean`."
        )

    def _cross_entropy(self, logits: Tensor, target: Tensor, **options: Any) -> Tensor:
        """Models such as BERT hand unsliced logits and their labels to ``nn.CrossEntropyLoss``."""
        if options.get("weight") is not None or options.get("reduction", "mean") != "mean":
            raise NotImplementedError(f"{type(self.model).__name__} has a weighted loss, which is not supported.")
        return self._loss(logits, target)

    def _loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        self.is_answered = True
        shape = self.shard.layout.local_shape
        is_shard = targets.numel() == shape[0] * shape[1]
        targets = targets.reshape(shape) if is_shard and targets.shape != shape else targets
        counted = Counted.of(targets, self.ignore_index, self.shard if is_shard else None, logits.device)
        reduction = self.settings.over(self.shard, self.num_items)
        return reduction(counted, lambda weights: score(logits, counted, weights, self.settings.options).loss)
