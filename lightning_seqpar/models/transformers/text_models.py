"""Making unmodified transformers models context-parallel."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial, update_wrapper
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from lightning_seqpar.distributed.collectives import raw_all_reduce
from lightning_seqpar.layout.reach import Window
from lightning_seqpar.layout.tree import map_tensors
from lightning_seqpar.models.gathered import run_gathered
from lightning_seqpar.models.plan import plain_name
from lightning_seqpar.models.transformers.attention_interface import swap_attention
from lightning_seqpar.models.transformers.causal_loss import Targets, swap_loss
from lightning_seqpar.models.transformers.inputs import find_shard, local_inputs, whole_inputs
from lightning_seqpar.step.losses import LossSettings
from lightning_seqpar.step.scope import Scope, active_scope, continue_in, entered
from lightning_seqpar.step.shard import Shard
from lightning_seqpar.step.swaps import Swaps


@dataclass
class ModelCall:
    """One call of an outermost transformers model on a shard."""

    shard: Shard
    # The layers around the backbone see whole sequences: before it, to place images; after it, to pool.
    whole_before: bool
    whole_after: bool
    targets: Targets | None = None
    # Filled while the model runs; see `LazyLogits`.
    on_cross_entropy: list[Callable] = field(default_factory=list)


def outermost_models(root: nn.Module) -> Iterator[Any]:
    for child in root.children():
        if isinstance(child, PreTrainedModel):
            yield child
        else:
            yield from outermost_models(child)


def _submodels(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def _backbones(model: Any) -> list[Any]:
    """The stacks of layers that read text. Vision and audio towers stay whole."""
    innermost = [module for module in _submodels(model) if len(_submodels(module)) == 1]
    text_config = model.config.get_text_config()
    if text_config is not model.config:
        return [module for module in innermost if type(module.config) is type(text_config)]
    return [module for module in innermost if module.main_input_name == "input_ids"]


def predicts_next_token(model: Any) -> bool:
    return model.can_generate() and model.get_output_embeddings() is not None


def attention_pattern(models: list[Any]) -> tuple[bool, Window] | None:
    """The mask that costs these models the most work, which the layout should even out."""
    backbones = [backbone for model in models for backbone in _backbones(model)]
    if not backbones:
        return None
    config = backbones[0].config
    is_causal = any(getattr(module, "is_causal", False) is True for module in backbones[0].modules())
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


def adapt_models(models: list[Any], loss: LossSettings, swaps: Swaps) -> None:
    for model in models:
        backbones = _backbones(model)
        for backbone in backbones:
            swap_attention(backbone.config, swaps)
            swaps.wrap(backbone, _run_backbone, backbone)
            _adapt_layers(backbone, swaps)
        for tower in _submodels(model):
            if not _backbones(tower) or (tower not in backbones and len(_submodels(tower)) == 1):
                swaps.wrap(tower, _run_tower)
        if backbones:
            swap_loss(model, swaps)
            swaps.wrap(model, _run_outermost, model, loss, _refusal(model, backbones))


def _refusal(model: Any, backbones: list[Any]) -> str | None:
    name = type(model).__name__
    if model.config.is_encoder_decoder:
        return f"{name} is an encoder-decoder model, which is not supported on shards."
    if not all(backbone._can_set_attn_implementation() for backbone in backbones):
        return (
            f"{name} computes attention itself, not through transformers' attention interface, so it would only see "
            "this rank's tokens. Use a model that supports `attn_implementation`."
        )
    if any(getattr(module, "attn_temperature_tuning", False) for module in model.modules()):
        return f"{name} scales queries by their index in the shard (`attn_temperature_tuning`), which is not supported."
    return None


def _adapt_layers(backbone: Any, swaps: Swaps) -> None:
    for name, module in backbone.named_modules():
        if any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope")):
            swaps.wrap(module, _run_rotary)
        if isinstance(module, GradientCheckpointingLayer):
            # Short convolutions, Mamba and gated delta nets all keep a Conv1d in the module that mixes tokens.
            for child_name, child in module.named_children():
                if any(isinstance(part, nn.Conv1d) for part in child.children()):
                    swaps.wrap(child, run_gathered, f"{name}.{child_name}", 1)
    if isinstance(getattr(backbone, "pooler", None), nn.Module):
        swaps.wrap(backbone.pooler, _run_pooler)


def _by_name(forward: Callable, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(inspect.signature(forward).parameters, args, strict=False)) | kwargs if args else dict(kwargs)


@torch.compiler.disable
def _run_tower(forward: Callable, *args: Any, **kwargs: Any) -> Any:
    scope = active_scope()
    with entered(scope and replace(scope, is_whole=True, model_call=None)):
        return forward(*args, **kwargs)


@torch.compiler.disable
def _run_outermost(
    model: Any, loss: LossSettings, refusal: str | None, forward: Callable, *args: Any, **kwargs: Any
) -> Any:
    scope = active_scope()
    if scope is None:
        return forward(*args, **kwargs)
    inputs = _by_name(forward, args, kwargs)
    shard = find_shard(scope, inputs, type(model).__name__)
    if shard is None:
        with entered(replace(scope, is_whole=True, model_call=None)):
            return forward(*args, **kwargs)
    if refusal is not None and not shard.layout.is_plain:
        raise NotImplementedError(refusal)

    has_token_head = model.get_output_embeddings() is not None or type(model).__name__.endswith("TokenClassification")
    is_composite = model.config.get_text_config() is not model.config
    is_pooling = not has_token_head and model.base_model is not model
    call = ModelCall(shard, is_composite or is_pooling, is_pooling)
    if has_token_head:
        call.targets = Targets(model, shard, inputs, loss, scope.step, predicts_next_token(model))
    if call.whole_before:
        inputs = whole_inputs(shard, inputs)
    elif model.base_model is not model:
        # The router's balance loss reads this mask, over the gathered logits.
        whole_mask = shard.known.get("attention_mask")
        if shard.original(inputs.get("attention_mask")) is not None or inputs.get("attention_mask") is None:
            inputs["attention_mask"] = whole_mask
    if call.targets is not None:
        call.targets.hand_over(inputs, call.on_cross_entropy)

    calls_before = shard.attention_calls
    try:
        with entered(replace(scope, shard=shard, is_whole=call.whole_before, model_call=call)):
            output = forward(**inputs)
    finally:
        call.on_cross_entropy.clear()
        if call.targets is not None:
            call.targets.swaps.undo()
    if shard.layout.size > 1 and shard.attention_calls == calls_before:
        raise RuntimeError(
            f"No attention of {type(model).__name__} went through transformers' attention interface, so each rank saw "
            "only its own tokens. Call `lightning_seqpar.scaled_dot_product_attention` in its attention layers."
        )
    return output if call.targets is None else call.targets.finish(output)


@torch.compiler.disable
def _run_backbone(backbone: Any, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    scope = active_scope()
    if scope is None:
        return forward(*args, **kwargs)
    call: ModelCall | None = scope.model_call
    if call is None:
        # The step calls the backbone of a larger model itself.
        if scope.is_whole:
            return forward(*args, **kwargs)
        again = update_wrapper(partial(_run_backbone, backbone, forward), forward)
        return _run_outermost(backbone, LossSettings(), _refusal(backbone, [backbone]), again, *args, **kwargs)
    shard = call.shard
    inputs = local_inputs(backbone, shard, _by_name(forward, args, kwargs), scope.step, are_whole=call.whole_before)
    inner = replace(scope, is_whole=False)
    with entered(inner):
        output = forward(**inputs)
    if not call.whole_after:
        continue_in(inner, is_lasting=False)
    return _gather_outputs(scope, call, output)


def _gather_outputs(scope: Scope, call: ModelCall, output: Any) -> Any:
    shard = call.shard
    if getattr(output, "router_logits", None):
        # A balance loss is a product of means over all tokens, which the shards' own losses do not add up to.
        output.router_logits = map_tensors(output.router_logits, lambda x: shard.gather(x.flatten(0, -2), 0))
    if not call.whole_after:
        return output
    scope.step.has_pooled = True
    hidden = shard.gather(output[0])
    if isinstance(output, tuple):
        return hidden, *output[1:]
    output.last_hidden_state = hidden
    return output


@torch.compiler.disable
def _run_pooler(forward: Callable, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    scope = active_scope()
    if scope is None or scope.model_call is None:
        return forward(hidden, *args, **kwargs)
    scope.step.has_pooled = True
    with entered(replace(scope, is_whole=True)):
        return forward(scope.model_call.shard.gather(hidden), *args, **kwargs)


@torch.compiler.disable
def _run_rotary(forward: Callable, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """These kinds of RoPE take their frequencies from the largest position, so show them the whole batch's."""
    scope = active_scope()
    if scope is None or scope.model_call is None:
        return forward(x, position_ids, *args, **kwargs)
    largest = raw_all_reduce(position_ids.max(), scope.model_call.shard.group, dist.ReduceOp.MAX)
    extended = torch.cat([position_ids, largest.expand(*position_ids.shape[:-1], 1)], dim=-1)
    return map_tensors(forward(x, extended, *args, **kwargs), lambda table: table[..., :-1, :])
