"""Context parallelism for code that calls torch's own attention."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from lightning_seqpar.step.scope import Override, active_scope
from lightning_seqpar.step.sdpa import scaled_dot_product_attention
from lightning_seqpar.step.swaps import Swaps

_MULTI_HEAD = inspect.signature(F.multi_head_attention_forward)
_UNSUPPORTED = ("bias_k", "static_k", "static_v", "add_zero_attn")


def _sdpa(function: Callable, *args: Any, **kwargs: Any) -> Tensor:
    return scaled_dot_product_attention(*args, **kwargs)


@torch.compiler.disable
def _multi_head(function: Callable, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """The body of ``nn.MultiheadAttention``, whose own call to attention an override cannot see."""
    scope = active_scope()
    bound = _MULTI_HEAD.bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    query, key, value = given["query"], given["key"], given["value"]
    if scope is None or scope.is_whole:
        return function(*args, **kwargs)
    unusual = [name for name in _UNSUPPORTED if given[name] is not None and given[name] is not False]
    obstacle = f"with `{unusual[0]}`" if unusual else "without a batch dimension" if query.ndim != 3 else None
    if not scope.is_local:
        is_as_it_is = scope.declared is None and scope.documents_of((query.shape[1], len(query))).is_plain
        # Its weights need the whole matrix of scores, which whole sequences can have.
        if obstacle or (is_as_it_is and (given["need_weights"] or scope.step.mesh.context is None)):
            scope.step.obstacles.append(f"`nn.MultiheadAttention` is called {obstacle or 'with `need_weights=True`'}.")
            return function(*args, **kwargs)
    elif obstacle:
        raise NotImplementedError(f"`nn.MultiheadAttention` {obstacle} is not supported on shards.")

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
    mask = None if given["is_causal"] else _as_in_sdpa(given["attn_mask"])
    if mask is not None and mask.ndim == 3:
        mask = mask.unflatten(0, q.shape[:2])
    if (padding := _as_in_sdpa(given["key_padding_mask"])) is not None:
        padding = padding[:, None, None]
        mask = padding if mask is None else _additive(mask, q) + _additive(padding, q)
    dropout_p = given["dropout_p"] if given["training"] else 0.0
    out = scaled_dot_product_attention(q, k, v, mask, dropout_p, given["is_causal"])
    # The weights would be the matrix that must never exist, so there are none.
    return F.linear(rearrange(out, "b h s d -> s b (h d)"), given["out_proj_weight"], given["out_proj_bias"]), None


def _as_in_sdpa(mask: Tensor | None) -> Tensor | None:
    """Here, unlike in ``scaled_dot_product_attention``, True hides a key."""
    return ~mask if mask is not None and mask.dtype == torch.bool else mask


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    return (torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask).to(like.dtype)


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
    scope = active_scope()
    if scope is not None and scope.is_local and scope.step.mesh.context is not None:
        bound = inspect.signature(forward).bind(*args, **kwargs)
        if bound.arguments.get(flag_name) is None and bound.arguments.get(mask_name) is not None:
            bound.arguments[flag_name] = False
            args, kwargs = bound.args, bound.kwargs
    return forward(*args, **kwargs)
