"""Turn a checkpoint of `fit` into a folder that `from_pretrained` loads."""

import argparse
from pathlib import Path
from typing import Any, get_args

from lightning_seqpar.recipes.exporting import ExportDtype, write_export
from lightning_seqpar.recipes.frozen_base import FROZEN_BASE_KEY
from lightning_seqpar.recipes.pretrained import Pretrained
from lightning_seqpar.recipes.saved_runs import TOKENIZATION_KEY, open_checkpoint, trained_tokenizer
from lightning_seqpar.trainer.shard_folders import read_shards


def main(args: list[str]) -> None:
    parser = argparse.ArgumentParser("lightning-seqpar export", description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a file, or a folder of shards")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dtype", choices=get_args(ExportDtype), default="source", help="default: the source model's")
    parser.add_argument("--adapter", choices=("merged", "apart"), default="merged", help="default: merged")
    parser.add_argument("--source", help="the model that the run started from, if it has moved")
    parser.add_argument("--trust_remote_code", action="store_true", help="let the source's own code run")
    given = parser.parse_args(args)
    checkpoint = open_checkpoint(given.checkpoint)
    settings = checkpoint.get("hyper_parameters", {})
    if "name_or_path" not in settings:
        raise ValueError(
            f"{given.checkpoint} is not from `lightning-seqpar fit`. Use your module's `export_pretrained`."
        )
    name = given.source or settings["name_or_path"]
    source = Pretrained(name, settings.get("config"), settings.get("lora"), given.trust_remote_code)
    source.check()
    if given.adapter == "apart" and not source.has_adapter:
        raise ValueError(f"{given.checkpoint} has no adapter. Leave out `--adapter`.")

    used = checkpoint.get(TOKENIZATION_KEY, {})
    tokenizer = trained_tokenizer(used, source)
    state = {key.removeprefix("model."): x for key, x in checkpoint["state_dict"].items() if key.startswith("model.")}
    stop_tokens = used.get("stop_tokens", [tokenizer.eos_token])
    options: dict[str, Any] = {"dtype": given.dtype, "merge_adapter": given.adapter == "merged"}
    options["frozen_digest"] = checkpoint.get(FROZEN_BASE_KEY)
    write_export(given.folder, source, read_shards(state, {}), tokenizer, stop_tokens, **options)
