"""Our entries in transformers' attention and mask interfaces."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, and_masks
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from lightning_seqpar.layout.batch import CUMULATIVE_LENGTHS
from lightning_seqpar.layout.reach import Window
from lightning_seqpar.step.scope import Step, active_scope, entered
from lightning_seqpar.step.shard import Shard
from lightning_seqpar.step.swaps import Swaps

_PREFIX = "seqpar_"

# Arguments that reach attention, but that do not change its result or that the layout already accounts for.
_WITHOUT_EFFECT = {
    *("position_ids", "cache_position", "position_embeddings", "use_cache", "deterministic", "return_dict"),
    *("output_hidden_states", "output_router_logits", "labels", "shift_labels", "num_items_in_batch", "ignore_index"),
    *("logits_to_keep", "token_type_ids", "seq_idx", "max_length_q", "max_length_k", *CUMULATIVE_LENGTHS),
}


@dataclass(frozen=True)
class MaskPattern:
    """Which keys a query sees, at any length."""

    is_causal: bool = False
    window: Window = None
    chunk_size: int | None = None
    # Models build masks for layer types that they do not have, so a part that we cannot read is refused on use.
    unknown: str | None = None


class MaskRecipe:
    """Takes the place of a mask. Checkpointed layers keep it, so their recomputation knows its shard.

    It is not a dataclass, because FSDP's mixed precision copies those among a block's arguments.
    """

    def __init__(self, shard: Shard, step: Step, pattern: MaskPattern) -> None:
        self.shard, self.pattern = shard, pattern
        self.batch_keys, self.has_dropout = step.batch_keys, step.probe is None

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"This model reads `.{name}` of its attention mask, which does not exist on shards.")


def swap_attention(config: Any, swaps: Swaps) -> None:
    """Point the config at our functions. Outside a sharded step they call the ones that it named before."""
    original = config._attn_implementation or "eager"
    if original.startswith(_PREFIX):
        return
    # transformers finds its own kernels' names inside longer ones, but only in lower case.
    name = _PREFIX + original.upper()
    AttentionInterface.register(name, partial(_attention, original))
    AttentionMaskInterface.register(name, partial(_mask, original))
    swaps.set(config, "_attn_implementation_internal", name)


def _stock_name(original: str) -> str:
    scope = active_scope()
    # Only eager attention honours every argument, so that is what a check compares with.
    return "eager" if scope is not None and scope.step.is_reference and not scope.is_whole else original


@torch.compiler.disable
def _mask(original: str, *, mask_function: Callable, **arguments: Any) -> Any:
    scope = active_scope()
    call = None if scope is None else scope.model_call
    if scope is not None and call is not None:
        pattern = _read(mask_function, MaskPattern())
        if not scope.step.is_reference:
            return MaskRecipe(call.shard, scope.step, pattern)
        if pattern.chunk_size is not None and call.shard.documents.is_packed:
            mask_function = _from_document_starts(mask_function, call.shard)
        same_document = call.shard.same_document()
        mask_function = and_masks(mask_function, lambda row, head, query, key: same_document[row, query, key])
        arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    stock = ALL_MASK_ATTENTION_FUNCTIONS.get(_stock_name(original))
    return None if stock is None else stock(mask_function=mask_function, **arguments)


def _from_document_starts(mask_function: Callable, shard: Shard) -> Callable:
    """Chunks count from each document's start. transformers takes the left padding off again."""
    index = shard.documents.positions(shard.device) + shard.valid.int().argmax(1, keepdim=True)
    return lambda row, head, query, key: mask_function(row, head, index[row, query], index[row, key])


def _read(mask_function: Callable, pattern: MaskPattern) -> MaskPattern:
    """transformers composes a mask from small closures, which say what it is at any length."""
    name = getattr(mask_function, "__qualname__", repr(mask_function)).split(".")[0]
    captured = inspect.getclosurevars(mask_function).nonlocals if inspect.isfunction(mask_function) else {}
    if name == "and_masks":
        for part in captured["mask_functions"]:
            pattern = _read(part, pattern)
        return pattern
    if name == "or_masks":
        base, *overlays = captured["mask_functions"]
        in_use = [overlay for overlay in overlays if not _marks_no_block(overlay)]
        return replace(pattern, unknown=in_use[0].__qualname__.split(".")[0]) if in_use else _read(base, pattern)
    if name == "causal_mask_function":
        return replace(pattern, is_causal=True)
    if name == "sliding_window_overlay":
        return replace(pattern, window=(captured["sliding_window"] - 1, None))
    if name == "sliding_window_bidirectional_overlay":
        return replace(pattern, window=(captured["sliding_window"],) * 2)
    if name == "chunked_overlay":
        return replace(pattern, chunk_size=captured["chunk_size"])
    return pattern if name == "bidirectional_mask_function" else replace(pattern, unknown=name)


def _marks_no_block(overlay: Callable) -> bool:
    """Models with images lay a block overlay over text-only batches too."""
    if not overlay.__qualname__.startswith("blockwise_overlay."):
        return False
    return bool((inspect.getclosurevars(overlay).nonlocals["block_sequence_ids"] < 0).all())


@torch.compiler.disable
def _attention(
    original: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **arguments: Any
) -> tuple[Tensor, Tensor | None]:
    recipe, explicit = attention_mask, None
    if not isinstance(recipe, MaskRecipe):
        scope = active_scope()
        call = None if scope is None else scope.model_call
        if scope is None or call is None or scope.step.is_reference:
            if scope is not None and scope.step.probe is not None:
                arguments["dropout"] = 0.0
            name = _stock_name(original)
            with entered(scope and replace(scope, is_whole=True)):
                return _stock_attention(name, module, query, key, value, attention_mask, **arguments)
        explicit, pattern = attention_mask, MaskPattern()
        if explicit is None:
            is_causal = arguments.get("is_causal")
            is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
            pattern = MaskPattern(is_causal, arguments.get("sliding_window"))
        recipe = MaskRecipe(call.shard, scope.step, pattern)

    pattern = recipe.pattern
    if pattern.unknown is not None:
        raise NotImplementedError(f"The attention mask `{pattern.unknown}` is not supported on shards.")
    # The mask is what eager attention obeys, and these two only repeat it.
    arguments.pop("is_causal", None)
    arguments.pop("sliding_window", None)
    sinks = [arguments.pop(name, None) for name in ("s_aux", "sinks")]
    options = {
        "scale": arguments.pop("scaling", None),
        "softcap": arguments.pop("softcap", None),
        "dropout_p": arguments.pop("dropout", 0.0) * recipe.has_dropout,
        "sinks": sinks[1] if sinks[0] is None else sinks[0],
    }
    for name, given in arguments.items():
        passed_along = name in recipe.batch_keys and name != "position_bias"
        if given is not None and given is not False and name not in _WITHOUT_EFFECT and not passed_along:
            raise NotImplementedError(
                f"{type(module).__name__} passes `{name}` to attention, which is not supported on shards."
            )
    out = recipe.shard.attend(
        query,
        key,
        value,
        is_causal=pattern.is_causal,
        window=pattern.window,
        chunk_size=pattern.chunk_size,
        attn_mask=explicit,
        **options,
    )
    return out.transpose(1, 2).contiguous(), None


def _stock_attention(name: str, module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    if name == "eager":
        eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
        return (eager or ALL_ATTENTION_FUNCTIONS["sdpa"])(module, *args, **kwargs)
    # Flash attention reads the config to choose its kernel, and would take our name for that of one on the hub.
    with Swaps() as swaps:
        if hasattr(module, "config"):
            swaps.set(module.config, "_attn_implementation_internal", name)
        return ALL_ATTENTION_FUNCTIONS[name](module, *args, **kwargs)
