"""A ready LightningModule for direct preference optimization."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, get_args, override

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_seqpar.layout.host import to_device
from lightning_seqpar.recipes.causal_lm import CausalLM

Reference = Literal["auto", "base", "copy"]


class DPO(CausalLM):
    """Trains on the batches of `TextDataModule(pairs=True)`. The prompt of a pair is computed once.

    Args:
        name_or_path: As for `CausalLM`, which also takes the further `settings`.
        beta: The higher, the closer the model stays to its reference.
        reference: A frozen "copy" of the model as it starts, or the "base" under its adapter, which costs no memory.
            "auto" is the base under a new adapter, and otherwise a copy.
    """

    def __init__(self, name_or_path: str, *, beta: float = 0.1, reference: Reference = "auto", **settings: Any) -> None:
        super().__init__(name_or_path, **settings)
        if not beta > 0:
            raise ValueError(f"`beta` is {beta}. Set it to a positive number, such as 0.1.")
        if reference not in get_args(Reference) or (reference == "base" and not self.source.has_adapter):
            raise ValueError(f"`reference` is {reference!r}. Use 'auto', 'copy' or, with an adapter, 'base'.")
        self.beta = beta
        self.uses_base = reference == "base" or (reference == "auto" and self.source.lora is not None)
        self.reference: Any = None

    @override
    def configure_model(self) -> None:
        super().configure_model()
        if self.reference is None and not self.uses_base:
            self.reference = self._load().eval().requires_grad_(False)

    @override
    def count_targets(self, batch: dict[str, Any]) -> int:
        if "answers" not in batch:
            raise ValueError("DPO needs batches of preference pairs. Use `TextDataModule(pairs=True)`.")
        return len(set(batch["answers"])) // 2

    @contextmanager
    def _reference_model(self) -> Iterator[Any]:
        if not self.uses_base:
            yield self.reference
            return
        was_training = self.model.training
        try:
            with self.model.eval().disable_adapter():
                yield self.model
        finally:
            self.model.train(was_training)

    def _scores(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        """For each pair. A batch that only keeps its data rank in step has none."""
        pairs = self.count_targets(batch)
        with torch.no_grad(), self._reference_model() as reference:
            before = self.token_log_probs(reference, batch)
        # Subtracting first keeps the precision that the sums of a long answer would lose.
        ratios = self.sequence_sum(self.token_log_probs(self.model, batch) - before, per_document=True)
        is_part = np.arange(2 * pairs)[:, None] == np.array(batch["answers"] or [-1])
        chosen, rejected = (self.beta * ratios * to_device(is_part, ratios.device)).sum(1).view(pairs, 2).unbind(1)
        margin = chosen - rejected
        rewards = {"chosen_reward": chosen, "rejected_reward": rejected}
        return {"loss": -F.logsigmoid(margin), "accuracy": (margin > 0).float(), "margin": margin, **rewards}

    @override
    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        scores = self._scores(batch)
        losses = scores["loss"]
        self._add_to_step(count=torch.ones_like(losses).sum(), **{f"train_{k}": x.sum() for k, x in scores.items()})
        # One more row, which does not count, so that a batch without pairs has a loss too.
        counted = torch.arange(len(losses) + 1) < len(losses)
        return self.token_mean(F.pad(losses, (0, 1))[:, None], counted[:, None])

    @override
    def _evaluate(self, stage: str, batch: dict[str, Any]) -> None:
        for name, x in self._scores(batch).items():
            mean = x.sum() / max(len(x), 1)
            self.log(f"{stage}_{name}", mean, batch_size=len(x), sync_dist=True, prog_bar=name == "loss")
