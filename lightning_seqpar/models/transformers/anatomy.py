"""What a transformers model is made of, and what its config says."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, PreTrainedModel

from lightning_seqpar.layout.reach import Window
from lightning_seqpar.step.wrappers import plain_name


def outermost_models(root: nn.Module) -> Iterator[Any]:
    for child in root.children():
        if isinstance(child, PreTrainedModel):
            yield child
        else:
            yield from outermost_models(child)


def submodels(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def backbones(model: Any) -> list[Any]:
    """The stacks of layers that read text. An encoder-decoder model's run as any other stack does."""
    if model.config.is_encoder_decoder:
        return []
    innermost = [module for module in submodels(model) if len(submodels(module)) == 1]
    text_config = model.config.get_text_config()
    if text_config is not model.config:
        return [module for module in innermost if type(module.config) is type(text_config)]
    return [module for module in innermost if module.main_input_name == "input_ids"]


def predicts_next_token(model: Any) -> bool:
    return model.can_generate() and model.get_output_embeddings() is not None


def attention_pattern(models: list[Any]) -> tuple[bool, Window] | None:
    """The mask that costs these models the most work, which the layout should even out."""
    texts = [backbone for model in models for backbone in backbones(model)]
    if not texts:
        return None
    config = texts[0].config
    is_causal = any(getattr(module, "is_causal", False) is True for module in texts[0].modules())
    all_sliding = set(getattr(config, "layer_types", None) or ["sliding_attention"]) == {"sliding_attention"}
    return is_causal, getattr(config, "sliding_window", None) or None if all_sliding else None


def head_counts(models: list[Any]) -> tuple[int, int] | None:
    config = models[0].config.get_text_config() if models else None
    heads = getattr(config, "num_attention_heads", None)
    return heads and (heads, getattr(config, "num_key_value_heads", None) or heads)


def tensor_parallel_styles(model: Any) -> dict[nn.Module, str]:
    """The model's own ``tp_plan``, by module."""
    plan = dict(model.tp_plan or {})
    modules = {plain_name(name): module for name, module in model.named_modules()}
    styles: dict[nn.Module, str] = {}
    for pattern, style in plan.items():
        matched = [module for name, module in modules.items() if fnmatchcase(name, pattern)]
        # An entry for a bare parameter marks the module that holds it as one that we cannot shard.
        owners = [name.rpartition(".")[0] for name, _ in model.named_parameters() if fnmatchcase(name, pattern)]
        styles |= dict.fromkeys(matched, style) | {model.get_submodule(owner): f"{style} parameter" for owner in owners}
    return styles


def load_without_weights(auto_class: Any, name: str, **options: Any) -> Any:
    """What ``from_pretrained`` would give, on the meta device."""
    hub = {key: options[key] for key in ("trust_remote_code",) if key in options}
    config, options = options.pop("config", None), {k: v for k, v in options.items() if k != "dtype" or v != "auto"}
    if config is None:
        config = AutoConfig.from_pretrained(name, **options)
    with torch.device("meta"):
        build = getattr(auto_class, "from_config", None)
        model = build(config, **hub) if build else auto_class._from_config(config)
    return model.eval()
