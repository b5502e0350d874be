"""The command's settings from their sources. Flags come before YAML, and both come before a checkpoint's."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jsonargparse import get_loader
from lightning.pytorch.utilities import rank_zero_info

from lightning_seqpar.recipes.exporting import holds_model
from lightning_seqpar.recipes.pretrained import merged
from lightning_seqpar.recipes.saved_runs import TOKENIZATION_KEY, open_checkpoint

type Tree = dict[str, Any]

_INTO_A_DICT = re.compile(
    r"--((?:model\.(?:lora|config|optimizer_args|schedule_args)|data\.chat_template_kwargs)\.[^=]+)(?:=(.*))?",
    re.DOTALL,
)
_DPO = ("beta", "reference")


def take_nested_flags(words: list[str]) -> tuple[list[str], Tree]:
    """The other words, and the flags that reach into a dict. jsonargparse would replace an inner dict with each."""
    rest, nested, remaining = [], dict[str, Any](), iter(words)
    for word in remaining:
        if (flag := _INTO_A_DICT.fullmatch(word)) is None:
            rest.append(word)
            continue
        if (text := next(remaining, None) if flag[2] is None else flag[2]) is None:
            raise ValueError(f"`{word}` needs a value.")
        value = get_loader("yaml")(text)
        for key in reversed(flag[1].split(".")):
            value = {key: value}
        nested = merged(nested, value)
    return rest, nested


def optimizer_flags(typed: Tree) -> Tree:
    """LightningCLI's `--optimizer` and `--lr_scheduler`, as the model's settings."""
    model: Tree = {}
    for flag, setting in (("optimizer", "optimizer"), ("lr_scheduler", "schedule")):
        if given := typed.get(flag):
            arguments = {**given.get("init_args", {}), **given.get("dict_kwargs", {})}
            names = {"lr": "learning_rate", "weight_decay": "weight_decay"} if flag == "optimizer" else {}
            model |= {names[name]: arguments.pop(name) for name in list(arguments) if name in names}
            model |= {setting: given["class_path"], f"{setting}_args": arguments}
    return {"model": model}


def checkpoint_settings(typed: Tree) -> Tree:
    """Those that still apply beside what was typed."""
    path = typed.get("ckpt_path")
    if not path or path in ("last", "best", "hpc") or (":" in str(path) and not Path(path).exists()):
        return {}
    checkpoint, given = open_checkpoint(Path(path)), typed["model"]
    saved, used = checkpoint.get("hyper_parameters", {}), checkpoint.get(TOKENIZATION_KEY, {})
    # A checkpoint must not be able to make foreign code run.
    left_out = {"trust_remote_code", *_DPO}
    if given.keys() & {"warmup_steps", "warmup_ratio"}:
        left_out |= {"warmup_steps", "warmup_ratio"}
    if given.get("schedule", saved.get("schedule")) != saved.get("schedule"):
        left_out.add("schedule_args")
    if "export_dir" not in given and saved.get("export_dir") and holds_model(saved["export_dir"]):
        rank_zero_info(f"{saved['export_dir']} holds an export already. To write another, set `--model.export_dir`.")
        left_out.add("export_dir")
    model = {name: x for name, x in saved.items() if name not in left_out and not name.startswith("_")}
    data = {name: used[name] for name in ("tokenizer", "chat_template") if isinstance(used.get(name), str)}
    found = {"model": model, "data": data | {"chat_template_kwargs": used.get("chat_template_kwargs") or None}}
    return found | {"dpo": {name: saved[name] for name in _DPO}} if "beta" in saved else found


def resolve(typed: Mapping[str, Any], nested: Tree) -> Tree:
    """The settings that a plain parse would get wrong, to be given after all others."""
    given = merged(merged({"model": {}, "data": {}, **typed}, nested), optimizer_flags(dict(typed)))
    final = merged(checkpoint_settings(given), given)
    data = {name: x for name, x in final["data"].items() if name.startswith(("tokenizer", "chat_template"))}
    model = {name: x for name, x in final["model"].items() if not name.startswith("__")}
    return {"model": model, "data": data, "dpo": final.get("dpo"), "optimizer": None, "lr_scheduler": None}
