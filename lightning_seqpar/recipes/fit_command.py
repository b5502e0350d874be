"""`fit`, `validate`, `test` and `predict`: LightningCLI around the ready modules."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, override

from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, LRSchedulerTypeTuple
from lightning.pytorch.utilities import rank_zero_info
from torch.optim import Optimizer

from lightning_seqpar.recipes.causal_lm import CausalLM
from lightning_seqpar.recipes.data import TextDataModule
from lightning_seqpar.recipes.dpo import DPO, Reference
from lightning_seqpar.recipes.export_command import open_checkpoint
from lightning_seqpar.recipes.exporting import holds_model
from lightning_seqpar.recipes.predictions import PredictionFile
from lightning_seqpar.recipes.pretrained import Pretrained


@dataclass
class DPOSettings:
    """Given these, the model trains on preference pairs.

    Args:
        beta: The higher, the closer the model stays to its reference.
        reference: A frozen "copy" of the model as it starts, or the "base" under its adapter.
    """

    beta: float = 0.1
    reference: Reference = "auto"


class Command(LightningCLI):
    """A checkpoint's model settings are defaults here. In LightningCLI itself, they override what was typed."""

    def __init__(self, args: list[str] | None, name: str) -> None:
        self.name = name
        options: dict[str, Any] = {"auto_configure_optimizers": False, "load_from_checkpoint_support": False}
        super().__init__(CausalLM, TextDataModule, args=args, trainer_defaults={"strategy": "seqpar"}, **options)

    @override
    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(self.trainer_class, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in self.trainer_defaults.items()})
        # Its class depends on `dpo`, and its name can come from a checkpoint.
        parser.add_class_arguments(CausalLM, "model", skip={"name_or_path"}, instantiate=False, sub_configs=True)
        parser.add_argument(
            "--model.name_or_path", type=str | None, help="A hub name or a folder: a model or an adapter."
        )
        parser.add_argument(
            "--dpo", type=DPOSettings | None, help="Train on preference pairs, as with `--dpo.beta 0.1`."
        )
        parser.add_lightning_class_args(TextDataModule, "data")
        parser.add_lightning_class_args(PredictionFile, "predictions")
        parser.add_optimizer_args((Optimizer,))
        parser.add_lr_scheduler_args(LRSchedulerTypeTuple)

    @override
    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        super().parse_arguments(parser, args)
        config, typed = self.config[self.name], parser.parse_args(args, defaults=False)[self.name]
        # LightningCLI reads the checkpoint next, unless it is hidden until `before_instantiate_classes`.
        self.checkpoint, config.ckpt_path = config.ckpt_path, None
        _move_optimizer_flags(config, typed)
        if self.checkpoint and Path(self.checkpoint).exists():
            _inherit(config, typed, open_checkpoint(Path(self.checkpoint)).get("hyper_parameters", {}))

    @override
    def before_instantiate_classes(self) -> None:
        config = self.config[self.name]
        config.ckpt_path, model, data = self.checkpoint, config.model, config.data
        data.trust_remote_code = data.trust_remote_code or model.trust_remote_code
        data.pairs = data.pairs or config.dpo is not None
        if not data.tokenizer and model.name_or_path:
            data.tokenizer = Pretrained(model.name_or_path).tokenizer
        if self.name == "predict":
            config.return_predictions = False

    @override
    def instantiate_classes(self) -> None:
        config = self.config[self.name]
        if not config.model.name_or_path:
            raise ValueError("There is no model. Set `--model.name_or_path` to a hub name or a folder.")
        if config.data.pairs and config.dpo is None:
            raise ValueError("`data.pairs` is for DPO. Turn that on with `--dpo.beta 0.1`.")
        settings = {name: value for name, value in config.model.as_dict().items() if not name.startswith("__")}
        self.config_init = self.parser.instantiate_classes(self.config)
        self.datamodule = self.config_init[self.name].data
        self.model = CausalLM(**settings) if config.dpo is None else DPO(**settings, **config.dpo.as_dict())
        self.trainer = self.instantiate_trainer()


def _move_optimizer_flags(config: Namespace, typed: Namespace) -> None:
    """LightningCLI's `--optimizer` and `--lr_scheduler` are another way to write the model's settings."""
    for flag, setting in (("optimizer", "optimizer"), ("lr_scheduler", "schedule")):
        if not typed.get(flag):
            continue
        arguments = {**typed[flag].get("init_args", Namespace()).as_dict(), **typed[flag].get("dict_kwargs", {})}
        names = {"lr": "learning_rate", "weight_decay": "weight_decay"} if flag == "optimizer" else {}
        changes = {names[name]: arguments.pop(name) for name in list(arguments) if name in names}
        for name, value in (changes | {setting: typed[flag].class_path, f"{setting}_args": arguments}).items():
            config.model[name] = typed[f"model.{name}"] = value
        config[flag] = None


def _inherit(config: Namespace, typed: Namespace, saved: dict[str, Any]) -> None:
    # A checkpoint must not be able to make foreign code run.
    inherited = {name: value for name, value in saved.items() if name in config.model and name != "trust_remote_code"}
    for group in (("warmup_steps", "warmup_ratio"), ("schedule", "schedule_args")):
        if any(f"model.{name}" in typed for name in group if not name.endswith("_args")):
            inherited = {name: value for name, value in inherited.items() if name not in group}
    for name, value in inherited.items():
        if f"model.{name}" in typed:
            continue
        if name == "export_dir" and value and holds_model(value):
            rank_zero_info(f"{value} holds an export already. To write another, set `--model.export_dir`.")
        else:
            config.model[name] = value
    if "beta" in saved and ("dpo" not in typed or typed.dpo is not None):
        given = typed.dpo.as_dict() if "dpo" in typed else {}
        config.dpo = Namespace({"beta": saved["beta"], "reference": saved["reference"]} | given)
