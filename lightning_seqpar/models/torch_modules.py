"""Context parallelism for code that calls torch's own attention."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from lightning_seqpar.step.scope import Override, active_scope, current_shard
from lightning_seqpar.step.sdpa import is_padding_mask, scaled_dot_product_attention
from lightning_seqpar.step.swaps import Swaps

_MULTI_HEAD = inspect.signature(F.multi_head_attention_forward)


def _sdpa(function: Callable, *args: Any, **kwargs: Any) -> Tensor:
    return scaled_dot_product_attention(*args, **kwargs)


@torch.compiler.disable
def _multi_head(function: Callable, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """The body of ``nn.MultiheadAttention``, whose own call to attention an override cannot see."""
    scope = active_scope()
    shard = None if scope is None else scope.resolve()
    bound = _MULTI_HEAD.bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    query, key, value = given["query"], given["key"], given["value"]
    if scope is None or shard is None or shard.layout.local_length not in (len(query), len(key)):
        return function(*args, **kwargs)
    if shard.layout.is_plain and scope.declared is None:
        shard.attention_calls += 1
        return function(*args, **{**kwargs, "training": given["training"] and scope.step.probe is None})
    for name in ("bias_k", "static_k", "static_v", "add_zero_attn"):
        if given[name] is not None and given[name] is not False:
            raise NotImplementedError(f"`nn.MultiheadAttention` with `{name}` is not supported on shards.")
    if query.ndim != 3:
        raise NotImplementedError("`nn.MultiheadAttention` needs a batch dimension on shards.")

    if given["use_separate_proj_weight"]:
        weights = [given[f"{name}_proj_weight"] for name in "qkv"]
    else:
        weights = given["in_proj_weight"].chunk(3)
    biases = (None,) * 3 if given["in_proj_bias"] is None else given["in_proj_bias"].chunk(3)
    q, k, v = (
        rearrange(F.linear(*projection), "s b (h d) -> b h s d", h=given["num_heads"])
        for projection in zip((query, key, value), weights, biases, strict=True)
    )
    # `is_causal` says what the mask is, so the mask itself is not needed.
    mask = None if given["is_causal"] else _additive(given["attn_mask"], q)
    if mask is not None and mask.ndim == 3:
        mask = mask.unflatten(0, q.shape[:2])
    if (padding := _additive(given["key_padding_mask"], q)) is not None:
        padding = padding[:, None, None]
        if not is_padding_mask(shard, padding):
            mask = padding if mask is None else mask + padding
    dropout_p = given["dropout_p"] if given["training"] else 0.0
    out = scaled_dot_product_attention(q, k, v, mask, dropout_p, given["is_causal"])
    # The weights would be the matrix that must never exist, so there are none.
    return F.linear(rearrange(out, "b h s d -> s b (h d)"), given["out_proj_weight"], given["out_proj_bias"]), None


def _additive(mask: Tensor | None, like: Tensor) -> Tensor | None:
    """Here, unlike in ``scaled_dot_product_attention``, True hides a key."""
    if mask is None:
        return None
    return (torch.where(mask, -torch.inf, 0.0) if mask.dtype == torch.bool else mask).to(like.dtype)


ATTENTION_OVERRIDES: dict[Callable, Override] = {
    F.scaled_dot_product_attention: _sdpa,
    F.multi_head_attention_forward: _multi_head,
}


def adapt_torch_modules(root: nn.Module, swaps: Swaps) -> None:
    for module in root.modules():
        if isinstance(module, nn.TransformerEncoder):
            swaps.wrap(module, _without_guessing, "mask", "is_causal")
        elif isinstance(module, nn.TransformerDecoder):
            swaps.wrap(module, _without_guessing, "tgt_mask", "tgt_is_causal")


@torch.compiler.disable
def _without_guessing(mask_name: str, flag_name: str, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    """torch calls a triangular mask causal, and a window wider than the shard looks just like one."""
    shard = current_shard()
    if shard is not None and shard.layout.size > 1:
        bound = inspect.signature(forward).bind(*args, **kwargs)
        if bound.arguments.get(flag_name) is None and bound.arguments.get(mask_name) is not None:
            bound.arguments[flag_name] = False
            args, kwargs = bound.args, bound.kwargs
    return forward(*args, **kwargs)
