"""A ready LightningModule that fine-tunes a transformers causal language model."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, override

import lightning.pytorch as pl
import torch
from torch import Tensor

from lightning_seqpar.step.metrics import Perplexity, TokenAccuracy, TokenLoss
from lightning_seqpar.trainer.mixins import SequenceParallelMixin
from lightning_seqpar.trainer.private import attached_trainer
from lightning_seqpar.trainer.strategy import SequenceParallelStrategy


class CausalLM(SequenceParallelMixin, pl.LightningModule):
    """Trains with AdamW, a linear warm-up and a cosine decay to a tenth of the rate.

    Args:
        name_or_path: A hub name or a local folder.
        learning_rate: The peak rate.
        weight_decay: For matrices; norms and biases have none.
        warmup_steps: Optimizer steps until the peak rate.
        activation_checkpointing: The strategy's option of that name, unless the strategy has it set. True is "lean".
            Under another strategy, it turns on the model's own.
        loss_reduction: "token", "batch" or "sample".
        export_dir: After training, write a folder here that `from_pretrained` loads.
    """

    def __init__(
        self,
        name_or_path: str,
        learning_rate: float = 2e-5,
        weight_decay: float = 0.0,
        warmup_steps: int = 0,
        activation_checkpointing: bool | Literal["fast", "lean"] = False,
        loss_reduction: str = "token",
        export_dir: str | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.name_or_path, self.export_dir, self.loss_reduction = name_or_path, export_dir, loss_reduction
        self.learning_rate, self.weight_decay, self.warmup_steps = learning_rate, weight_decay, warmup_steps
        self.activation_checkpointing = activation_checkpointing
        # Both would otherwise fail only after the model has loaded, or after it has trained.
        self.loss_settings()
        if activation_checkpointing not in (False, True, "fast", "lean"):
            raise ValueError(
                f"`activation_checkpointing={activation_checkpointing!r}` is unknown. Use 'fast' or 'lean'."
            )
        if export_dir is not None and Path(export_dir).is_file():
            raise ValueError(f"`export_dir` is {export_dir!r}, which is a file. Name a folder.")
        self.model: Any = None
        self.metrics = torch.nn.ModuleDict({"train_loss": TokenLoss()})
        for stage in ("val", "test"):
            kinds = {"loss": TokenLoss, "perplexity": Perplexity, "accuracy": TokenAccuracy}
            self.metrics.update({f"{stage}_{name}": kind() for name, kind in kinds.items()})

    @override
    def configure_model(self) -> None:
        strategy, wanted = getattr(attached_trainer(self), "strategy", None), self.activation_checkpointing
        if isinstance(strategy, SequenceParallelStrategy):
            kind = strategy.settings.activation_checkpointing or ("lean" if wanted is True else wanted)
            strategy.settings, wanted = replace(strategy.settings, activation_checkpointing=kind), False
        if self.model is not None:
            return
        from transformers import AutoModelForCausalLM

        # Small updates vanish in weights that are stored in bf16, so only `precision="bf16-true"` makes them so.
        self.model = self.load_pretrained(AutoModelForCausalLM, self.name_or_path, dtype=torch.get_default_dtype())
        self.model.train()
        if wanted:
            enable = getattr(self.model, "activation_checkpointing_enable", None)
            (enable or self.model.gradient_checkpointing_enable)()

    @override
    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        output = self.model(**batch)
        self.metrics["train_loss"](output.logits, batch["shift_labels"])
        self.log("train_loss", self.metrics["train_loss"], prog_bar=True)
        return output.loss

    def _evaluate(self, stage: str, batch: dict[str, Tensor]) -> None:
        logits = self.model(**batch).logits
        metric: Any
        for name, metric in self.metrics.items():
            if name.startswith(stage):
                metric.update(logits, batch["shift_labels"])
                self.log(name, metric, prog_bar=name.endswith("loss"))

    @override
    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        self._evaluate("val", batch)

    @override
    def test_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        self._evaluate("test", batch)

    @override
    def predict_step(self, batch: dict[str, Tensor], batch_idx: int) -> dict[str, Tensor]:
        """The tokens, and at each the log-probability of the next."""
        inputs = {name: x for name, x in batch.items() if name not in ("labels", "shift_labels")}
        return {**inputs, "log_probs": self.token_log_probs(self.model, inputs)}

    @override
    def configure_optimizers(self) -> Any:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        groups = [
            {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [parameter for parameter in trained if parameter.ndim < 2], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, self.learning_rate)
        warmup, total = self.warmup_steps, self.trainer.estimated_stepping_batches

        def factor(step: int) -> float:
            if step < warmup:
                return (step + 1) / warmup
            progress = min((step - warmup) / max(total - warmup, 1), 1) if total > 0 else 0
            return 0.55 + 0.45 * math.cos(math.pi * progress)

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    @override
    def on_train_end(self) -> None:
        if self.export_dir is not None:
            self.export(self.export_dir)

    def export(self, folder: str | Path) -> None:
        """Write the model, and the data module's tokenizer, for `from_pretrained`. Every rank must call this."""
        tokenizer = getattr(getattr(attached_trainer(self), "datamodule", None), "loaded_tokenizer", None)
        if tokenizer is not None and self.global_rank == 0:
            tokenizer.save_pretrained(folder)
        self.export_pretrained(self.model, folder)
