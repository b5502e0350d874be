"""`fit`, `validate`, `test` and `predict`: LightningCLI around the ready modules."""

import json
from dataclasses import dataclass
from typing import Any, override

from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, LRSchedulerTypeTuple
from torch.optim import Optimizer

from lightning_seqpar.recipes.causal_lm import CausalLM
from lightning_seqpar.recipes.data import TextDataModule
from lightning_seqpar.recipes.dpo import DPO, Reference
from lightning_seqpar.recipes.precedence import resolve, take_nested_flags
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
    """A checkpoint's settings are defaults here. In LightningCLI itself, they override what was typed."""

    def __init__(self, args: list[str], name: str) -> None:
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
        words, nested = take_nested_flags(args)
        quiet = [word for word in words if not word.startswith("--print_config")]
        typed = parser.parse_args(quiet, defaults=False)[self.name].as_dict()
        self.config = parser.parse_args([*words, f"--config={json.dumps(resolve(typed, nested), ensure_ascii=False)}"])
        # LightningCLI reads the checkpoint next, unless it is hidden until `before_instantiate_classes`.
        self.checkpoint, self.config[self.name].ckpt_path = self.config[self.name].ckpt_path, None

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
