"""A ready LightningModule that fine-tunes a transformers causal language model."""

import warnings
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal, get_args, override

import lightning.pytorch as pl
import torch
from torch import Tensor

from lightning_seqpar.distributed.gradients import gradient_norm
from lightning_seqpar.recipes.data import TextDataModule
from lightning_seqpar.recipes.exporting import ExportDtype, check_destination, write_export
from lightning_seqpar.recipes.frozen_base import FROZEN_BASE_KEY, FrozenBase
from lightning_seqpar.recipes.limits import check_limits
from lightning_seqpar.recipes.optimization import Optimization
from lightning_seqpar.recipes.pretrained import Pretrained, tower_parameters
from lightning_seqpar.recipes.saved_runs import (
    TOKENIZATION_KEY,
    Tokenization,
    describe_tokenization,
    require_same_tensors,
    trained_tokenizer,
)
from lightning_seqpar.step.metrics import Perplexity, TokenAccuracy, TokenLoss
from lightning_seqpar.trainer.checkpoints import gather_tensors, plain_state_dict
from lightning_seqpar.trainer.mixins import SequenceParallelMixin
from lightning_seqpar.trainer.monitor import SequenceParallelMonitor
from lightning_seqpar.trainer.private import attached_trainer
from lightning_seqpar.trainer.strategy import SequenceParallelStrategy


class CausalLM(SequenceParallelMixin, pl.LightningModule):
    """Trains on each next token. By default with AdamW, and a cosine decay to a tenth of the rate.

    Args:
        name_or_path: A hub name or a local folder, of a model or of a LoRA adapter to go on with.
        learning_rate: The peak rate.
        weight_decay: For matrices; norms and biases have none.
        warmup_steps: Optimizer steps until the peak rate.
        activation_checkpointing: The strategy's option of that name, unless the strategy has it set. True is "lean".
            Under another strategy, it turns on the model's own.
        loss_reduction: "token", "batch" or "sample".
        export_dir: After training, write a folder here that `from_pretrained` loads.
        lora: Train an adapter, with these arguments of peft's LoraConfig. By default it is on all linear layers.
        config: Changes to the model's config, such as `rope_parameters`.
        trust_remote_code: Whether the model may run code from its repository.
        warmup_ratio: The warm-up as a share of all steps.
        optimizer: A class of torch.optim, or an import path.
        optimizer_args: Its further arguments.
        schedule: The name of one of transformers' schedules, or a class of torch's.
        schedule_args: Its further arguments.
        export_dtype: That of the weights in `export_dir`: as "trained", as in the "source", or a named one.
        merge_adapter: Whether `export_dir` gets the model with its adapter merged in, or else the adapter alone.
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
        *,
        lora: dict[str, Any] | None = None,
        config: dict[str, Any] | None = None,
        trust_remote_code: bool = False,
        warmup_ratio: float = 0.0,
        optimizer: str = "AdamW",
        optimizer_args: dict[str, Any] | None = None,
        schedule: str | None = None,
        schedule_args: dict[str, Any] | None = None,
        export_dtype: ExportDtype = "trained",
        merge_adapter: bool = True,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        # A checkpoint that holds a Path would not load with `weights_only`.
        name_or_path, export_dir = str(name_or_path), export_dir and str(export_dir)
        self.hparams.update(name_or_path=name_or_path, export_dir=export_dir)
        self.source = Pretrained(name_or_path, config, lora, trust_remote_code)
        self.optimization = Optimization(
            learning_rate,
            weight_decay,
            warmup_steps,
            warmup_ratio,
            optimizer,
            optimizer_args or {},
            schedule,
            schedule_args or {},
        )
        # Lightning's learning-rate finder sets this.
        self.learning_rate = learning_rate
        self.loss_reduction, self.activation_checkpointing = loss_reduction, activation_checkpointing
        self.export_dir, self.export_dtype, self.merge_adapter = export_dir, export_dtype, merge_adapter
        # These would otherwise fail only after the model has loaded, or after it has trained.
        self.loss_settings()
        self.source.check()
        self.optimization.check()
        if activation_checkpointing not in (False, True, "fast", "lean"):
            raise ValueError(
                f"`activation_checkpointing={activation_checkpointing!r}` is unknown. Use 'fast' or 'lean'."
            )
        if export_dir is not None:
            check_destination(Path(export_dir), self.source)
        if export_dtype not in get_args(ExportDtype):
            raise ValueError(f"`export_dtype` is {export_dtype!r}. Use one of {', '.join(get_args(ExportDtype))}.")
        self.model: Any = None
        self._frozen = FrozenBase(frozenset(), "")
        self.metrics = torch.nn.ModuleDict({"train_loss": TokenLoss()})
        for stage in ("val", "test"):
            kinds = {"loss": TokenLoss, "perplexity": Perplexity, "accuracy": TokenAccuracy}
            self.metrics.update({f"{stage}_{name}": kind() for name, kind in kinds.items()})
        # Over the optimizer step's micro-batches: each logged value's sum, and under "count" what they are means over.
        self._totals: dict[str, Tensor] = {}
        self._has_new_settings = False
        self._tokenization: Tokenization = {}

    @override
    def configure_callbacks(self) -> list[pl.Callback]:
        has_monitor = any(isinstance(each, SequenceParallelMonitor) for each in vars(self.trainer)["callbacks"])
        return [] if has_monitor else [SequenceParallelMonitor()]

    @override
    def configure_model(self) -> None:
        strategy, wanted = getattr(attached_trainer(self), "strategy", None), self.activation_checkpointing
        if isinstance(strategy, SequenceParallelStrategy):
            kind = strategy.settings.activation_checkpointing or ("lean" if wanted is True else wanted)
            strategy.settings, wanted = replace(strategy.settings, activation_checkpointing=kind), False
        if self.model is None:
            self.model = self._load().train()
            if self.source.has_adapter:
                frozen = FrozenBase.of(self.model)
                self._frozen = frozen if strategy is None else strategy.broadcast(frozen)
            if wanted:
                enable = getattr(self.model, "activation_checkpointing_enable", None)
                (enable or self.model.gradient_checkpointing_enable)()
        for rows in self._data.rows.values() if self._data else ():
            check_limits(self.model, rows)

    def _load(self) -> Any:
        # Small updates vanish in weights that are stored in bf16, so only `precision="bf16-true"` makes them so.
        return self.source.load(torch.get_default_dtype(), self.load_pretrained)

    @property
    def _data(self) -> TextDataModule | None:
        data = getattr(attached_trainer(self), "datamodule", None)
        return data if isinstance(data, TextDataModule) else None

    @override
    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        output, metric = self.model(**batch), self.metrics["train_loss"]
        assert isinstance(metric, TokenLoss)
        metric.update(output.logits, batch["shift_labels"])
        self._add_to_step(count=metric.count, train_loss=metric.total)
        metric.reset()
        return output.loss

    def _add_to_step(self, **totals: Tensor) -> None:
        self._totals = {name: self._totals.get(name, 0) + x.detach().float() for name, x in totals.items()}

    @override
    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        totals, self._totals = self._totals, {}
        if totals:
            # Peers add the same sums and the same count, which cancels.
            reduced = self.trainer.strategy.reduce(torch.stack(list(totals.values())), reduce_op="sum")
            sums = dict(zip(totals, reduced, strict=True))
            count = sums.pop("count").clamp(min=1)
            for name, total in sums.items():
                self.log(name, total / count, prog_bar=name == "train_loss")
        self.log("grad_norm", gradient_norm(self.parameters()))
        self.log("learning_rate", float(optimizer.param_groups[0]["lr"]))

    def _evaluate(self, stage: str, batch: dict[str, Any]) -> None:
        logits = self.model(**batch).logits
        metric: Any
        for name, metric in self.metrics.items():
            if name.startswith(stage):
                metric.update(logits, batch["shift_labels"])
                self.log(name, metric, prog_bar=name.endswith("loss"))

    @override
    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self._evaluate("val", batch)

    @override
    def test_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self._evaluate("test", batch)

    @override
    def predict_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, Tensor]:
        """The batch, and at each token the log-probability of the next."""
        inputs = {name: x for name, x in batch.items() if name not in ("labels", "shift_labels")}
        return {**batch, "log_probs": self.token_log_probs(self.model, inputs)}

    @override
    def configure_optimizers(self) -> Any:
        settings = replace(self.optimization, learning_rate=self.learning_rate)
        # Checkpoints of format 1 have a tower among their optimizer's parameters.
        optimizer = settings.build_optimizer(
            self.model, set() if self.source.has_adapter else set(tower_parameters(self.model))
        )
        schedule = settings.build_schedule(optimizer, self.trainer.estimated_stepping_batches)
        self._fresh_groups = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._frozen.names:
            checkpoint[FROZEN_BASE_KEY] = self._frozen.digest
            for key in self._frozen.left_out_of(checkpoint["state_dict"]):
                del checkpoint["state_dict"][key]
        checkpoint[TOKENIZATION_KEY] = self._current_tokenization()

    def _current_tokenization(self) -> Tokenization:
        return self._tokenization | describe_tokenization(self._data, self.source) if self._data else self._tokenization

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved, trainer = checkpoint.get("hyper_parameters", {}), attached_trainer(self)
        self._tokenization = checkpoint.get(TOKENIZATION_KEY, {})
        state, own = checkpoint["state_dict"], plain_state_dict(self)
        # DPO's reference, where this module has none.
        for key in [key for key in state if key.startswith("reference.") and not hasattr(self, "reference")]:
            del state[key]
        if self.strict_loading:
            require_same_tensors(state, own, frozenset(self._frozen.left_out_of(own)))
        self._frozen.check(checkpoint.get(FROZEN_BASE_KEY), self.source.base)
        if trainer is None or trainer.state.fn != "fit" or "optimizer_states" not in checkpoint:
            return
        before = replace(self.optimization, optimizer=saved.get("optimizer", "AdamW"))
        if before.optimizer_class is not self.optimization.optimizer_class:
            raise ValueError(f"The checkpoint holds the state of {before.optimizer}. Set `optimizer` back to resume.")
        # The saved states would undo settings that have been changed since.
        self._has_new_settings = any(
            (saved.get(name) or None) != (value or None)
            for name, value in asdict(self.optimization).items()
            if name != "optimizer"
        )
        if self._has_new_settings:
            checkpoint["lr_schedulers"] = []

    @override
    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        return super().load_state_dict(
            {**self._frozen.left_out_of(plain_state_dict(self)), **state_dict}, *args, **kwargs
        )

    @override
    def on_train_start(self) -> None:
        self._totals = {}
        if not self._has_new_settings:
            return
        self._has_new_settings = False
        for group, fresh in zip(self.trainer.optimizers[0].param_groups, self._fresh_groups, strict=True):
            group.update(fresh)
        with warnings.catch_warnings(action="ignore"):  # torch warns of a schedule that steps before its optimizer.
            schedule: Any = self.trainer.lr_scheduler_configs[0]
            for _ in range(self.trainer.global_step if schedule.interval == "step" else 0):
                schedule.scheduler.step()

    @override
    def on_train_end(self) -> None:
        if self.export_dir is not None:
            self.export(self.export_dir)

    def export(self, folder: str | Path) -> None:
        """Write the model, and the data module's tokenizer, for `from_pretrained`. Every rank must call this."""
        trained = {name: x for name, x in plain_state_dict(self.model).items() if name not in self._frozen.names}
        state, trainer = gather_tensors(trained), attached_trainer(self)
        if self.global_rank == 0:
            used = self._current_tokenization()
            tokenizer = getattr(getattr(trainer, "datamodule", None), "loaded_tokenizer", None)
            if tokenizer is None and used:
                tokenizer = trained_tokenizer(used, self.source)
            options: dict[str, Any] = {"dtype": self.export_dtype, "merge_adapter": self.merge_adapter}
            options["frozen_digest"] = self._frozen.digest
            # Loading a model draws random numbers, and the other ranks do not.
            with torch.random.fork_rng(devices=[]):
                write_export(Path(folder), self.source, state, tokenizer, used.get("stop_tokens", []), **options)
        if trainer is not None:
            trainer.strategy.barrier()
