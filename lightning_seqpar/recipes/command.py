"""The ``lightning-seqpar`` command."""

import importlib.util
import sys
import traceback
from pathlib import Path
from typing import Any

_USAGE = """usage: lightning-seqpar COMMAND [--help]

  demo       Train a small model on two processes, and compare it with one process.
  doctor     Check the kernels, attention, the loss and FSDP on this host's devices, and time them.
  preview    Show the data as `fit` would train on it. It takes the same settings.
  fit        Fine-tune a causal language model, from flags or `--config FILE.yaml`.
  validate   Report its loss, perplexity and accuracy on `data.val_files`.
  test       The same on `data.test_files`.
  predict    Write the log-probability of each token of `data.predict_files`.
  export     Turn a checkpoint into a folder that `from_pretrained` loads.
  plan       List the meshes that a model can use, with their traffic, balance and memory."""

_MODULES = {"demo": "demo", "doctor": "doctor", "plan": "plan_command", "export": "export_command"}
_NEEDS = {
    "demo": (),
    "doctor": (),
    **dict.fromkeys(("plan", "export"), ("transformers",)),
    **dict.fromkeys(("preview", "fit", "validate", "test", "predict"), ("transformers", "datasets", "jsonargparse")),
}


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
        _run(name, words)
    except (ValueError, OSError, ImportError) as error:
        # One that the library raised on purpose is about the user's files or settings, and says what to do.
        origin = traceback.extract_tb(error.__traceback__)[-1]
        if not (
            Path(origin.filename).is_relative_to(Path(__file__).parents[1]) and str(origin.line).startswith("raise")
        ):
            raise
        sys.exit(f"lightning-seqpar {name}: {error}")


def _run(name: str, words: list[str]) -> None:
    if name in _MODULES:
        command: Any = importlib.import_module(f"lightning_seqpar.recipes.{_MODULES[name]}")
        command.main(words[1:])
    elif name == "preview":
        from lightning_seqpar.recipes.preview import Preview

        at = words.index(name)
        Preview([*words[:at], "fit", *words[at + 1 :]], "fit")
    else:
        from lightning_seqpar.recipes.fit_command import Command

        Command(words, name)
