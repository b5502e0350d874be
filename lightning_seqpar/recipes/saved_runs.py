"""What the ready modules read from a checkpoint, and add to it."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from torch import Tensor

from lightning_seqpar.recipes.data import TextDataModule
from lightning_seqpar.recipes.data.tokenizing import load_tokenizer
from lightning_seqpar.recipes.pretrained import Pretrained
from lightning_seqpar.trainer.files import load_file
from lightning_seqpar.trainer.shard_folders import load_index

TOKENIZATION_KEY = "tokenization"


class Tokenization(TypedDict, total=False):
    """How the training data became tokens. Without `tokenizer` or `chat_template`, those were the model's own."""

    tokenizer: str
    chat_template: str | dict[str, str]
    chat_template_kwargs: dict[str, Any]
    stop_tokens: list[str]


def describe_tokenization(data: TextDataModule, source: Pretrained) -> Tokenization:
    used: Tokenization = {"chat_template_kwargs": data.chat_template_kwargs}
    if str(data.tokenizer) != source.tokenizer:
        used["tokenizer"] = str(data.tokenizer)
    if data.chat_template:
        used["chat_template"] = data.loaded_tokenizer.chat_template
    if "train" in data.rows:
        used["stop_tokens"] = data.rows["train"].corpus.stop_tokens
    return used


def trained_tokenizer(used: Tokenization, source: Pretrained) -> Any:
    tokenizer = load_tokenizer(used.get("tokenizer", source.tokenizer), None, source.trust_remote_code)
    tokenizer.chat_template = used.get("chat_template", tokenizer.chat_template)
    return tokenizer


def open_checkpoint(path: Path) -> dict[str, Any]:
    """Of either form. No weights are read yet."""
    try:
        return (load_index if path.is_dir() else load_file)(path, True)
    except (OSError, RuntimeError, pickle.UnpicklingError) as error:
        raise ValueError(f"{path} cannot be read as a checkpoint: {error}") from error


def require_same_tensors(saved: Mapping[str, Tensor], own: Mapping[str, Tensor], optional: frozenset[str]) -> None:
    for name in sorted((own.keys() - optional) | saved.keys()):
        if name not in own or name not in saved or own[name].shape != saved[name].shape:
            raise ValueError(
                f"The trained weights and this model differ in `{name}`. Use the run's own model, `lora`, `config` and "
                "`dpo`. To change those, start from a folder that `lightning-seqpar export` has written."
            )
