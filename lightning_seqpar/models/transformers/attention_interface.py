"""Our entries in transformers' attention and mask interfaces."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from lightning_seqpar.layout.fields import PACKING, PER_TOKEN
from lightning_seqpar.layout.reach import Reach
from lightning_seqpar.models.transformers.mask_functions import MaskRecipe
from lightning_seqpar.step.region import attend_on_shard
from lightning_seqpar.step.requests import Request
from lightning_seqpar.step.scope import WHOLE, Scope, active_scope, run_with
from lightning_seqpar.step.sdpa import attend
from lightning_seqpar.step.shard import Settings, Shard
from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.step.tensor import gather

_PREFIX = "seqpar_"
# An attention module hands this keyword on with its others. Its value then computes the attention.
OWN_ATTENTION = "seqpar_attention"
# Arguments that reach attention, but that do not change its result or that the layout already accounts for.
_WITHOUT_EFFECT = {
    *("cache_position", "position_embeddings", "use_cache", "deterministic", "return_dict", "logits_to_keep"),
    *("output_hidden_states", "output_router_logits", "num_items_in_batch", "ignore_index", *PER_TOKEN),
    # The mask is what eager attention obeys, and these two only repeat it.
    *("is_causal", "sliding_window"),
}
_OPTIONS = {"scaling": "scale", "softcap": "softcap", "dropout": "dropout_p", "s_aux": "sinks", "sinks": "sinks"}


@contextmanager
def our_attention(configs: Iterable[Any]) -> Iterator[None]:
    """Point the configs at our functions, for one call only, so that a saved or copied model has its own."""
    with Swaps() as swaps:
        for config in configs:
            original = config._attn_implementation or "eager"
            if not original.startswith(_PREFIX):
                # transformers finds its own kernels' names inside longer ones, but only in lower case.
                name = _PREFIX + original.upper()
                if name not in ALL_ATTENTION_FUNCTIONS:
                    AttentionInterface.register(name, partial(_attention, original))
                    AttentionMaskInterface.register(name, partial(_mask, original))
                swaps.set(config, "_attn_implementation_internal", name)
        yield


@torch.compiler.disable
def run_attention_module(config: Any, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    """For the modules of any model, and for a text model's when they are recomputed after its call."""
    scope = active_scope()
    has_recipe = any(isinstance(x, MaskRecipe) for x in (*args, *kwargs.values()))
    with our_attention([config] if scope is not None and (has_recipe or not scope.is_whole) else ()):
        return forward(*args, **kwargs)


@torch.compiler.disable
def _mask(original: str, *, mask_function: Callable, **arguments: Any) -> Any:
    scope = active_scope()
    documents = scope and scope.text
    if documents and documents.shape == (arguments["batch_size"], arguments["kv_length"]):
        return MaskRecipe(mask_function, documents)
    stock = ALL_MASK_ATTENTION_FUNCTIONS.get(original)
    return None if stock is None else stock(mask_function=mask_function, **arguments)


@torch.compiler.disable
def _attention(
    original: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **arguments: Any
) -> tuple[Tensor, Tensor | None]:
    if OWN_ATTENTION in arguments:
        return arguments.pop(OWN_ATTENTION)(query, key, value, **arguments), None
    scope, mask, weights = active_scope(), attention_mask, []

    def run_locally() -> Tensor:
        if isinstance(mask, MaskRecipe):
            raise NotImplementedError(
                f"{type(module).__name__} attends to other keys than its sequence's, which is not supported on shards."
            )
        tensors = map(gather, (query, key, value))
        out, own_weights = run_with(WHOLE, _stock_attention, original, module, *tensors, mask, **arguments)
        weights.append(own_weights)
        return out.transpose(1, 2)

    if scope is None or (scope.is_whole and not isinstance(mask, MaskRecipe)):
        return run_locally().transpose(1, 2), weights[0]
    options = {ours: arguments[theirs] for theirs, ours in _OPTIONS.items() if arguments.get(theirs) is not None}
    is_causal = arguments.get("is_causal")
    is_causal = (getattr(module, "is_causal", True) if is_causal is None else is_causal) and query.shape[
        2
    ] == key.shape[2]
    # Flash attention is given the padding alone.
    is_padding = isinstance(mask, Tensor) and mask.ndim == 2
    visible = Reach.of(is_causal, arguments.get("sliding_window")) if mask is None or is_padding else Reach()
    request = Request(
        query,
        key,
        value,
        mask.read() if isinstance(mask, MaskRecipe) else visible,
        gather(mask)[:, None, None] != 0 if is_padding else gather(mask) if isinstance(mask, Tensor) else None,
        options,
        run_locally,
        reference=_reference(module, arguments),
        refusal=_refusal(scope, module, mask, arguments),
    )
    if scope.is_whole:
        alone = Shard(mask.documents, Settings(), scope.step.mesh.without_context(), query.device, scope.step.host)
        return attend_on_shard(scope.step, alone, request).transpose(1, 2).contiguous(), None
    return attend(scope, request).transpose(1, 2).contiguous(), weights[0] if weights else None


def _refusal(scope: Scope, module: nn.Module, mask: Any, arguments: dict[str, Any]) -> str | None:
    if not isinstance(mask, Tensor | MaskRecipe | None):
        return f"{type(module).__name__} passes a {type(mask).__name__} to attention, which is not supported on shards."
    for name, given in arguments.items():
        is_passed_along = name in scope.passed_along and name not in ("position_bias", "output_attentions")
        is_known = name in _WITHOUT_EFFECT or name in _OPTIONS or (name in PACKING and scope.text is not None)
        if given is not None and given is not False and not is_known and not is_passed_along:
            return f"{type(module).__name__} passes `{name}` to attention, which is not supported on shards."
    return None


def _eager_of(module: nn.Module) -> Callable | None:
    return getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)


def _reference(module: nn.Module, arguments: dict[str, Any]) -> Callable | None:
    """Only eager attention honours every argument."""
    eager = _eager_of(module)

    def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        assert eager is not None
        mask = torch.full((q.shape[2],) * 2, -torch.inf, device=q.device).triu(1)[None, None]
        return eager(module, q, k, v, mask, **{**arguments, "dropout": 0.0})[0].transpose(1, 2)

    return eager and causal


def _stock_attention(name: str, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, **arguments: Any) -> Any:
    # A causal layer that runs on one gathered document has no mask, and eager attention knows no other sign.
    is_causal = mask is None and q.shape[2] == k.shape[2] and getattr(module, "is_causal", False)
    if name == "eager":
        return ((not is_causal and _eager_of(module)) or ALL_ATTENTION_FUNCTIONS["sdpa"])(
            module, q, k, v, mask, **arguments
        )
    # Flash attention reads the config to choose its kernel, and would take our name for that of one on the hub.
    with Swaps() as swaps:
        if hasattr(module, "config"):
            swaps.set(module.config, "_attn_implementation_internal", name)
        return ALL_ATTENTION_FUNCTIONS[name](module, q, k, v, mask, **arguments)
