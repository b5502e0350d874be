"""The model that a run starts from: its weights, a changed config, and a LoRA adapter."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from lightning_seqpar.recipes.data.sources import require

type Loader = Callable[..., Any]


def from_pretrained(model_class: Any, name: str, **options: Any) -> Any:
    with torch.device("cpu"):
        return model_class.from_pretrained(name, **options)


@dataclass(frozen=True)
class Pretrained:
    """See `CausalLM` for the fields. The same ones always build a model with the same keys."""

    name_or_path: str
    config: Mapping[str, Any] | None = None
    lora: Mapping[str, Any] | None = None
    trust_remote_code: bool = False

    @cached_property
    def _adapter_file(self) -> str | None:
        return find_file(self.name_or_path, "adapter_config.json")

    @property
    def continues_adapter(self) -> bool:
        return self._adapter_file is not None

    @property
    def has_adapter(self) -> bool:
        return self.lora is not None or self.continues_adapter

    @cached_property
    def base(self) -> str:
        if self._adapter_file is None:
            return os.path.expanduser(self.name_or_path)
        if not (base := json.loads(Path(self._adapter_file).read_text()).get("base_model_name_or_path")):
            raise ValueError(f"{self._adapter_file} does not name its model. Set `base_model_name_or_path` there.")
        return base

    @property
    def tokenizer(self) -> str:
        """An adapter may come without one."""
        has_own = not self.continues_adapter or find_file(self.name_or_path, "tokenizer_config.json")
        return self.name_or_path if has_own else self.base

    def load_config(self) -> Any:
        try:
            config = require("transformers").AutoConfig.from_pretrained(self.base, **self._hub_options)
        except (OSError, ValueError) as error:
            raise ValueError(f"The model '{self.base}' cannot be loaded. transformers says: {error}") from error
        return _overridden(config, self.config) if self.config else config

    def check(self) -> None:
        """Raise now what would otherwise be raised after the data is tokenised."""
        self.load_config()
        if self.has_adapter:
            self._lora_config()

    def load(self, dtype: torch.dtype | str, loader: Loader = from_pretrained) -> Any:
        """As it is trained. That is without the vision tower where transformers has such a class, and no adapter."""
        model = self.load_base(dtype, loader, whole=self.has_adapter)
        for parameter in tower_parameters(model):
            parameter.requires_grad_(False)
        return self._with_adapter(model) if self.has_adapter else model

    def load_base(self, dtype: torch.dtype | str, loader: Loader = from_pretrained, *, whole: bool) -> Any:
        transformers, config = require("transformers"), self.load_config()
        has_tower = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        has_text_class = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        is_whole = has_tower and (whole or not has_text_class)
        kind = transformers.AutoModelForImageTextToText if is_whole else transformers.AutoModelForCausalLM
        return loader(kind, self.base, config=config, dtype=dtype, **self._hub_options)

    def _with_adapter(self, model: Any) -> Any:
        peft, config = require("peft"), self._lora_config()
        if self.lora is not None and config.exclude_modules is None:
            config.exclude_modules = _outside_text_model(model)
        # With sharded parameters, rank 0 sends the other ranks their weights.
        if is_meta := next(model.parameters()).is_meta:
            config.init_lora_weights = True
        try:
            model = peft.get_peft_model(model, config)
        except ValueError as error:
            raise ValueError(f"The LoRA settings do not fit '{self.base}'. peft says: {error}") from error
        if self.continues_adapter and not is_meta:
            weights = peft.load_peft_weights(os.path.expanduser(self.name_or_path), device="cpu")
            result = peft.set_peft_model_state_dict(model, weights)
            for key in [*result.unexpected_keys, *(key for key in result.missing_keys if "lora_" in key)]:
                raise ValueError(f"The adapter '{self.name_or_path}' and its base model differ in `{key}`.")
        return model

    @property
    def _hub_options(self) -> dict[str, bool]:
        return {"trust_remote_code": self.trust_remote_code}

    def _lora_config(self) -> Any:
        peft = require("peft")
        if self.continues_adapter:
            if self.lora is not None:
                raise ValueError(f"'{self.name_or_path}' is an adapter, which has its own settings. Remove `lora`.")
            config = peft.PeftConfig.from_pretrained(os.path.expanduser(self.name_or_path))
            if not isinstance(config, peft.LoraConfig):
                raise ValueError(f"'{self.name_or_path}' is a {config.peft_type} adapter. Only LoRA and DoRA train.")
            config.inference_mode = False
            return config
        try:
            return peft.LoraConfig(**{"task_type": "CAUSAL_LM", "target_modules": "all-linear", **(self.lora or {})})
        except TypeError as error:
            raise ValueError(f"`lora` takes the arguments of peft's LoraConfig: {error}.") from error


def find_file(name_or_path: str, file: str) -> str | None:
    """In a folder or on the hub."""
    utils, path = require("transformers.utils"), os.path.expanduser(name_or_path)
    # As `from_pretrained` does in recent releases. At a known commit, the cache answers for a missing file too.
    revision = utils.resolve_revision(path, None) if hasattr(utils, "resolve_revision") else None
    try:
        return utils.cached_file(path, file, revision=revision)
    except OSError:
        return None


def tower_parameters(model: Any) -> list[torch.nn.Parameter]:
    pattern = _outside_text_model(model)
    return [x for name, x in model.named_parameters() if pattern and re.fullmatch(pattern, name)]


def _outside_text_model(model: Any) -> str | None:
    """A pattern for the modules of a vision or audio tower, which text does not train."""
    if model.config.get_text_config() is model.config:
        return None
    inside = [name for name, x in model.named_modules() if x in (model.get_decoder(), model.get_output_embeddings())]
    return rf"(?!({'|'.join(map(re.escape, inside))})(\.|$)).*" if all(inside) else None


def _overridden(config: Any, changes: Mapping[str, Any]) -> Any:
    """A change is to the text model's config, if the outer one lacks its key."""
    values, text_config = config.to_dict(), config.get_text_config()
    text_key = next((key for key in config.sub_configs if getattr(config, key) is text_config), None)
    text_values = values[text_key] if text_key else values
    trained_length = getattr(text_config, "max_position_embeddings", None)
    for given, value in changes.items():
        key = {"rope_scaling": "rope_parameters", **text_config.attribute_map}.get(given, given)
        owner = text_values if key in text_values else values
        if key not in owner:
            raise ValueError(f"`config` sets `{given}`, which {type(text_config).__name__} does not have.")
        if key == "rope_parameters" and isinstance(value, Mapping):
            value, length = _rope_changes(owner[key], value, trained_length)
            if length and "max_position_embeddings" not in changes:
                owner["max_position_embeddings"] = length
        owner[key] = merged(owner[key], value)
    try:
        return type(config).from_dict(values)
    except Exception as error:  # Configs validate themselves, with exception types of the hub client's.
        raise ValueError(f"`config` is refused by {type(config).__name__}: {error}") from error


def _rope_changes(old: Mapping[str, Any], new: Mapping[str, Any], length: int | None) -> tuple[dict[str, Any], int]:
    """Filled in so that the scaling is from the length that the model was trained on. Also the length that it gives."""
    if kinds := [key for key, value in old.items() if isinstance(value, Mapping)]:
        if new.keys() - set(kinds):
            raise ValueError(
                f"This model has `rope_parameters` for each kind of layer. Put yours under one of {kinds}."
            )
        changed = {kind: _rope_changes(old[kind], value, length) for kind, value in new.items()}
        return {kind: x for kind, (x, _) in changed.items()}, max((x for _, x in changed.values()), default=0)
    filled = {"rope_type" if key == "type" else key: value for key, value in new.items()}
    if filled.get("rope_type", old.get("rope_type")) not in ("yarn", "llama3", "longrope") or "factor" not in filled:
        return filled, 0
    trained = filled.setdefault("original_max_position_embeddings", old.get("original_max_position_embeddings", length))
    return filled, int(trained * filled["factor"])


def merged(old: Any, new: Any) -> Any:
    """Dicts key by key, at any depth. Any other new value replaces the old one."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {**old, **{key: merged(old.get(key), value) for key, value in new.items()}}
    return new
