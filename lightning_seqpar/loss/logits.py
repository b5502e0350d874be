"""Logits that are not computed until something reads them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lightning_seqpar.loss.chunked import score_logits, score_tokens
from lightning_seqpar.loss.counted import Counted
from lightning_seqpar.loss.head import Head, LossOptions, TokenScores


@dataclass
class _Recipe:
    hidden: Tensor
    head: Head
    compute: Callable[[], Tensor]
    # While the model's own forward runs: what to call when it hands these logits to torch's cross-entropy.
    on_cross_entropy: list[Callable[..., Tensor]]
    value: Tensor | None = None
    scored: tuple[Counted, TokenScores] | None = None


class LazyLogits(Tensor):
    """A head's output, kept as its input.

    The scaling, soft cap and reshaping that a model applies are noted, so the chunked loss repeats exactly what this
    model does. Any other operation computes the shard's logits and carries on with those.
    """

    _recipe: _Recipe

    @staticmethod
    def defer(
        hidden: Tensor, head: Head, forward: Callable[[Tensor], Tensor], classes: int, on_cross_entropy: list
    ) -> "LazyLogits":
        kind, version, grad_enabled = hidden.device.type, head.weight._version, torch.is_grad_enabled()
        autocast = torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if autocast else hidden.dtype

        def compute() -> Tensor:
            if head.weight._version != version:
                raise RuntimeError(
                    "These logits were never computed, and the head's weights have changed since. To keep logits "
                    "beyond the step, call `.clone()` on them inside it."
                )
            with_grad = grad_enabled and torch.is_grad_enabled()
            with torch.autocast(kind, dtype if autocast else None, autocast), torch.set_grad_enabled(with_grad):
                return forward(hidden)

        return _Unread.apply(_Recipe(hidden, head, compute, on_cross_entropy), classes, dtype, hidden, head.weight)

    def materialize(self) -> Tensor:
        recipe = self._recipe
        if recipe.value is not None:
            return recipe.value
        value = recipe.compute()
        # A read under `no_grad` must not cut later readers off from the graph.
        if value.requires_grad or not self.requires_grad:
            recipe.value = value
        return value

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "__get__":
            name = function.__self__.__name__
        if name in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if args and isinstance(args[0], LazyLogits) and args[0]._recipe.value is None:
            if function is F.cross_entropy and args[0]._recipe.on_cross_entropy:
                return args[0]._recipe.on_cross_entropy[0](*args, **kwargs)
            if not kwargs and (noted := args[0]._note(name, function, args[1:])) is not None:
                return noted
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(LazyLogits, LazyLogits.materialize, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _note(self, name: str, function: Callable, args: tuple) -> "LazyLogits | None":
        recipe, dtype, classes = self._recipe, self.dtype, self.shape[-1]
        hidden, head = recipe.hidden, recipe.head
        number = args[0] if len(args) == 1 and isinstance(args[0], int | float) and args[0] else None
        if name in ("mul", "__mul__", "__rmul__", "div", "__truediv__") and number is not None:
            factor = 1 / number if "div" in name else number
            head = replace(head, scale=head.scale * factor, softcap=head.softcap and head.softcap * factor)
        elif name == "tanh" and head.softcap is None:
            head = replace(head, softcap=1.0)
        elif name == "float" or (name == "to" and args == (torch.float32,)):
            dtype = torch.float32
        elif name in ("view", "reshape") and len(args) > 1 and args[-1] == classes:
            hidden = hidden.reshape(*args[:-1], hidden.shape[-1])
        elif name == "detach":
            hidden = hidden.detach()
            head = replace(head, weight=head.weight.detach(), bias=None if head.bias is None else head.bias.detach())
        elif name == "contiguous":
            return self
        else:
            return None
        scored = recipe.scored if name == "detach" else None
        noted = _Recipe(hidden, head, lambda: function(recipe.compute(), *args), recipe.on_cross_entropy, None, scored)
        return _Unread.apply(noted, classes, dtype, hidden, head.weight)


_METADATA = {
    *("shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "device", "layout", "is_floating_point"),
    *("is_cpu", "is_cuda", "is_meta", "is_nested", "requires_grad", "grad_fn", "is_leaf", "register_hook"),
    *("_is_view", "_base", "__hash__"),
}


class _Unread(torch.autograd.Function):
    """A custom autograd function gets its inputs without asking them. This stops it from losing the gradient."""

    @staticmethod
    def forward(ctx: Any, recipe: _Recipe, classes: int, dtype: torch.dtype, hidden: Tensor, weight: Tensor) -> Tensor:
        shape = (*hidden.shape[:-1], classes)
        logits = Tensor._make_wrapper_subclass(LazyLogits, shape, dtype=dtype, device=hidden.device)
        logits._recipe = recipe
        return logits

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        raise RuntimeError("Logits that were never computed went into a custom function. Pass `logits.clone()`.")


def score(logits: Tensor, counted: Counted, weights: Tensor | None, options: LossOptions) -> TokenScores:
    """Score any logits: in chunks while they are lazy, and otherwise as they are."""
    shape = counted.mask.shape
    if logits.shape[:-1].numel() != shape.numel():
        raise ValueError(f"Logits of shape {tuple(logits.shape)} do not fit targets of shape {tuple(shape)}.")
    if isinstance(logits, LazyLogits) and logits._recipe.value is None:
        recipe = logits._recipe
        hidden = recipe.hidden.reshape(*shape, recipe.hidden.shape[-1])
        scores = score_tokens(hidden, recipe.head, counted, weights, options)
        recipe.scored = counted, scores._replace(loss=scores.loss.detach())
        return scores
    # Selecting the counted rows first would copy the logits.
    targets = counted.spread(counted.classes(logits.shape[-1])).flatten()
    loss, *statistics = map(counted.select, score_logits(logits.flatten(0, -2), targets, options))
    loss = counted.spread(loss) if weights is None else (loss * weights).sum()
    return TokenScores(loss, *map(counted.spread, statistics))


def statistics(logits: Tensor, counted: Counted) -> TokenScores:
    """Scores without a gradient. Those that the loss has computed already cost nothing."""
    if isinstance(logits, LazyLogits) and logits._recipe.value is None and logits._recipe.scored is not None:
        earlier, scores = logits._recipe.scored
        if earlier.is_same(counted):
            return scores
    with torch.no_grad():
        return score(logits, counted, None, LossOptions())
