"""The ``lightning-seqpar`` command."""

import importlib.util
import sys
from typing import Any, override

from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lightning_seqpar.recipes.causal_lm import CausalLM
from lightning_seqpar.recipes.data import TextDataModule
from lightning_seqpar.recipes.predictions import PredictionFile

_USAGE = """usage: lightning-seqpar COMMAND [--help]

  demo       Train a small model on two processes, and compare it with one process.
  doctor     Check the kernels, attention, the loss and FSDP on this host's devices, and time them.
  fit        Fine-tune a causal language model, from flags or `--config FILE.yaml`.
  validate   Report its loss, perplexity and accuracy on `data.val_files`.
  test       The same on `data.test_files`.
  predict    Write the log-probability of each token of `data.predict_files`.
  plan       List the meshes that a model can use, with their traffic, balance and memory."""

_MODULES = {"demo": "demo", "doctor": "doctor", "plan": "plan_command"}
_NEEDS = {
    "demo": (),
    "doctor": (),
    "plan": ("transformers",),
    **dict.fromkeys(("fit", "validate", "test", "predict"), ("transformers", "datasets", "jsonargparse")),
}


class _Command(LightningCLI):
    @override
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(PredictionFile, "predictions")

    @override
    def before_instantiate_classes(self) -> None:
        config = self.config[self.subcommand]
        config.data.tokenizer = config.data.tokenizer or config.model.name_or_path
        if self.subcommand == "predict":
            config.return_predictions = False


def main(args: list[str] | None = None) -> None:
    words = sys.argv[1:] if args is None else args
    if not words or words[0] in ("-h", "--help"):
        print(_USAGE)
        return
    name = next((word for word in words if word in _NEEDS), None)
    if name is None:
        sys.exit(f"lightning-seqpar: {words[0]!r} is not a command.\n\n{_USAGE}")
    if missing := [package for package in _NEEDS[name] if importlib.util.find_spec(package) is None]:
        sys.exit(f"lightning-seqpar {name} needs {', '.join(missing)}. Install the extra: `lightning-seqpar[cli]`.")
    try:
        if name in _MODULES:
            command: Any = importlib.import_module(f"lightning_seqpar.recipes.{_MODULES[name]}")
            command.main(words[1:])
        else:
            _Command(CausalLM, TextDataModule, args=args, trainer_defaults={"strategy": "seqpar"})
    except (ValueError, OSError, ImportError) as error:
        # These are about the user's files and settings, and their messages say what to do.
        sys.exit(f"lightning-seqpar {name}: {error}")
