"""Operations that treat each token by itself, and so run on a sharded tensor's local rows."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from lightning_seqpar.loss.chunked import map_chunks
from lightning_seqpar.loss.head import Head
from lightning_seqpar.step.deferred import Deferred, autocast_state, follow_head, versioned
from lightning_seqpar.step.placement import Placement
from lightning_seqpar.step.scope import in_backward, in_checkpoint
from lightning_seqpar.step.streams import shard_stream
from lightning_seqpar.step.tensor import (
    HANDLERS,
    ShardedTensor,
    adopt,
    dense_rows,
    derive,
    from_parts,
    gather,
    handles,
    input_rows,
    separate_rows,
    stored_rows,
    wrap,
)

_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "floordiv", "pow", "and", "or")
_ELEMENTWISE = (
    *(*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), "true_divide", "neg", "abs", "sign", "invert", "square"),
    *("sqrt", "rsqrt", "reciprocal", "exp", "expm1", "log", "log1p", "erf", "sin", "cos", "tanh", "sigmoid", "floor"),
    *("relu", "gelu", "silu", "elu", "leaky_relu", "mish", "softplus", "log_sigmoid", "hardtanh", "hardswish"),
    *("clamp", "clip", "clamp_min", "clamp_max", "maximum", "minimum", "lerp", "addcmul", "where", "masked_fill"),
    *("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "isfinite", "nan_to_num"),
)
_CASTS = ("float", "double", "half", "bfloat16", "to", "type", "type_as")
# Where each takes its dimensions.
_REDUCTIONS = dict.fromkeys(("sum", "mean", "var", "std", "logsumexp", "max", "min", "amax", "amin"), 1)
_REDUCTIONS |= {"argmax": 1, "argmin": 1, "norm": 2, "linalg_vector_norm": 2, "topk": 2}
_ALONG_FEATURES = {"softmax": 1, "log_softmax": 1, "normalize": 2}


def _in_custom_function() -> bool:
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _result(placement: Placement, rows: Tensor, purpose: str) -> Tensor:
    """One value for each token is small enough to be an ordinary tensor."""
    if rows.ndim > 1:
        return wrap(placement, rows)
    return placement.refuse_gradient_at_padding(placement.gather(rows, purpose))


def on_rows(x: ShardedTensor, function: Callable[[Tensor], Tensor], step: tuple | None = None) -> Tensor:
    """Apply a function of ``[rows, *features]``. With ``step`` to name it, a deferred tensor stays deferred."""
    deferred = x.parts.deferred
    if deferred is not None and step is not None and not _in_custom_function():
        sample = _sample(function, x)
        if sample.ndim > 1:
            after = deferred.then(lambda rows: function(deferred.compute(rows)), step, sample, [])
            return derive(x, deferred=after, features=after.features)
        return reduce_rows(x, function, "an index")
    placement, rows = dense_rows(x)
    return _result(placement, function(rows), "an operation on each token")


def _sample(function: Callable[..., Tensor], *operands: ShardedTensor) -> Tensor:
    with torch.no_grad():
        return function(*(x.parts.rows.new_ones(1, *x.parts.features, dtype=x.dtype) for x in operands))


def reduce_rows(x: ShardedTensor, function: Callable[..., Any], purpose: str, *per_token: Tensor) -> Any:
    """Apply a function that makes each row small. A deferred tensor is computed a chunk at a time for it."""
    placement, deferred = x.parts.placement, x.parts.deferred
    if deferred is None:
        placement, rows = separate_rows(*dense_rows(x)) if per_token else dense_rows(x)
        results = function(rows, *(placement.rows_of_whole(each, len(rows)) for each in per_token))
    else:
        placement, rows = placement.compacted, placement.select(input_rows(x))
        others = [placement.rows_of_whole(each, len(rows)) for each in per_token]
        size = deferred.options.chunk_for(len(rows), math.prod(deferred.features), rows.device)
        with deferred.running(x.requires_grad):
            compute, dtype = deferred.compute, deferred.dtype
            results = map_chunks(lambda part, *rest: function(compute(part).to(dtype), *rest), size, rows, *others)
    return tree_map(lambda rows: _result(placement, rows, purpose), results)


def defer(x: ShardedTensor, deferred: Deferred) -> ShardedTensor | None:
    """The output of a head on ``x``, not yet computed, or ``None`` if it must be computed now."""
    # A recomputation, or a custom function's backward, counts on the tensors that forward made.
    if len(x.parts.features) != 1 or deferred.features[0] <= x.shape[-1] or _in_custom_function():
        return None
    if in_checkpoint() or in_backward():
        return None
    return with_deferred(x, deferred)


def with_deferred(x: ShardedTensor, deferred: Deferred) -> ShardedTensor:
    x = x if x.parts.deferred is None else wrap(*dense_rows(x))
    parts = replace(x.parts, deferred=deferred, features=deferred.features)
    if deferred.head is None and parts.placement.is_shared:
        # More than a linear layer may draw noise, so each copy of a token runs through it.
        parts = replace(parts, placement=replace(parts.placement, is_dense=False, is_shared=False))
    return from_parts(parts, stored_rows(x))


def linear_head(x: Tensor, weight: Tensor, bias: Tensor | None) -> Deferred:
    kind, dtype = autocast_state(x.device)
    weights = versioned([each for each in (weight, bias) if each is not None])
    compute = partial(F.linear, weight=weight, bias=bias)
    recipe = (tuple(id(each) for each, _ in weights),)
    return Deferred(
        compute, (len(weight),), dtype or x.dtype, weights, recipe, Head.of(weight, bias), autocast=(kind, dtype)
    )


def is_token_major(x: Any, features: int = 1) -> bool:
    """Whether ``x`` is sharded along all its tokens, and its last dimensions are features."""
    if not isinstance(x, ShardedTensor) or x.replacement is not None or x.parts.pending is not None:
        return False
    return x.parts.placement.order is None and len(x.parts.features) >= features and not x.parts.placement.is_small


@handles("linear", "matmul", "layer_norm", "rms_norm")
def _on_last_dims(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    x, rest = args[0], args[1:]
    if not rest or any(isinstance(each, ShardedTensor) for each in tree_leaves((rest, kwargs))):
        return NotImplemented
    if not is_token_major(x, len(rest[0]) if "norm" in name else 1) or (name == "matmul" and rest[0].ndim != 2):
        return NotImplemented
    # FSDP frees a weight after its module's forward. The heads that it manages are deferred by their module.
    if "norm" not in name and not kwargs and not x.parts.placement.mesh.frees_weights and rest[0].ndim == 2:
        weight, bias = rest[0] if name == "linear" else rest[0].T, rest[1] if len(rest) > 1 else None
        if (deferred := defer(x, linear_head(x, weight, bias))) is not None:
            return deferred
    return on_rows(x, lambda rows: function(rows, *rest, **kwargs))


@handles("dropout", "alpha_dropout")
def _dropout(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    x, given = args[0], dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
    if not given["p"] or not given.get("training", given.get("train")):
        return x
    if x.parts.placement.is_small:
        return NotImplemented
    placement, rows = separate_rows(*dense_rows(x))
    with shard_stream(placement.mesh, x.device):
        return wrap(placement, function(rows, *args[1:], **kwargs))


@handles(*_CASTS)
def _cast(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    x = args[0]
    sample = function(x.parts.rows.new_empty(0, dtype=x.dtype), *args[1:], **kwargs)
    if not isinstance(sample, Tensor):
        return sample
    if sample.device != x.device or kwargs.get("copy"):
        return NotImplemented
    return x if sample.dtype == x.dtype else _elementwise("cast", Tensor.to, (x, sample.dtype), {})


@handles(*_ELEMENTWISE)
def _elementwise(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    if name == "where" and len(args) + len(kwargs) == 1:
        return NotImplemented
    args, kwargs = tree_map_only(
        ShardedTensor, lambda x: gather(x) if x.parts.placement.is_small else x, (args, kwargs)
    )
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    operands = [x for x in tensors if isinstance(x, ShardedTensor)]
    if not operands:
        return function(*args, **kwargs)
    lead, shape = operands[0], torch.broadcast_shapes(*(x.shape for x in tensors))
    placement = lead.parts.placement
    token_dims = [dim for dim in range(lead.ndim) if placement.canonical_dim(dim) < placement.index.ndim]
    if any(x.ndim != len(shape) for x in operands) or any(shape[dim] != lead.shape[dim] for dim in token_dims):
        return NotImplemented
    plain = [x for x in tensors if not isinstance(x, ShardedTensor)]
    per_token = [
        x for x in plain if any(x.shape[dim - len(shape)] > 1 for dim in token_dims if len(shape) - dim <= x.ndim)
    ]
    # A mask may follow. Only after the gather does backward show whether the loss reads the padding all the same.
    if name in ("mul", "rmul", "masked_fill", "where") and per_token and (placement.index < 0).any():
        return NotImplemented
    return _apply(name, function, args, kwargs, operands, per_token)


def _apply(
    name: str, function: Callable, args: tuple, kwargs: dict[str, Any], operands: list[Any], per_token: list[Tensor]
) -> Any:
    """Run a function that keeps the dimensions on the rows of these operands, and of ordinary per-token tensors."""
    lead, slots = operands[0], {id(x): at for at, x in enumerate([*operands, *per_token])}
    flat = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    # The function must not keep the operands themselves alive.
    template = tree_map_only(Tensor, lambda x: _Slot(slots[id(x)]) if id(x) in slots else x, (args, kwargs))

    def on(placement: Placement, *rows: Tensor) -> Tensor:
        own_args, own_kwargs = tree_map_only(_Slot, lambda slot: placement.spread(rows[slot.at]), template)
        return placement.rows(function(*own_args, **own_kwargs))

    before, placement = lead.parts.deferred, lead.parts.placement
    is_one_head = before is not None and all(
        x.parts.deferred and x.parts.rows is lead.parts.rows and placement.joined_with(x.parts.placement) is placement
        for x in operands
    )
    if is_one_head and not per_token and not _in_custom_function() and len({x.requires_grad for x in operands}) == 1:
        reads, sources = [x for x in flat if id(x) not in slots], [x.parts.deferred for x in operands]
        if lead.requires_grad or not any(x.requires_grad for x in reads):
            names = tree_map_only(Tensor, id, tree_map_only(_Slot, lambda slot: sources[slot.at].recipe, template))
            after = before.then(
                lambda rows: on(placement, *(each.compute(rows).to(each.dtype) for each in sources)),
                (name, repr(names)),
                _sample(partial(on, placement), *operands),
                reads
                + [x for each in sources[1:] for x, _ in each.weights if all(x is not y for y, _ in before.weights)],
            )
            after = follow_head(before, after, name, args[1:]) if args[0] is lead else after
            return derive(lead, deferred=after, features=after.features)

    placements, rows = zip(*map(dense_rows, operands), strict=True)
    placement = placements[0]
    for other in placements[1:]:
        if (placement := placement.joined_with(other)) is None:
            return NotImplemented
    per_token = [x[(None,) * (lead.ndim - x.ndim)] for x in per_token]
    if not all(map(placement.has_one_entry_a_row, per_token)):
        placement, rows = placement.compacted, tuple(map(placement.select, rows))
    cut = [placement.rows_of_whole(x, len(rows[0])) for x in per_token]
    return wrap(placement, on(placement, *rows, *cut))


class _Slot:
    def __init__(self, at: int) -> None:
        self.at = at


def _feature_dims(x: Any, dims: Any) -> bool:
    dims = dims if isinstance(dims, list | tuple) else [dims]
    if not isinstance(x, ShardedTensor) or not dims or any(type(dim) is not int for dim in dims):
        return False
    placement = x.parts.placement
    return not placement.is_small and all(placement.canonical_dim(dim % x.ndim) >= placement.index.ndim for dim in dims)


def _dims(args: tuple, kwargs: dict[str, Any], at: int, default: int | None = None) -> Any:
    return kwargs.get("dim", kwargs.get("axis", args[at] if len(args) > at else default))


@handles(*_ALONG_FEATURES)
def _along_features(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    if not _feature_dims(args[0], _dims(args, kwargs, _ALONG_FEATURES[name])):
        return NotImplemented
    return _apply(name, function, args, kwargs, [args[0]], [])


@handles("cat", "concat")
def _join_features(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    if not all(_feature_dims(x, _dims(args, kwargs, 1, 0)) for x in args[0]):
        return NotImplemented
    return _apply(name, function, args, kwargs, list(args[0]), [])


@handles(*_REDUCTIONS)
def _reduce(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    x, rest = args[0], args[1:]
    dims = _dims(args, kwargs, _REDUCTIONS[name], -1 if name == "topk" else None)
    if not _feature_dims(x, dims):
        return NotImplemented
    placement = x.parts.placement
    if placement.order is not None:
        keeps_dims = name != "topk" and kwargs.get("keepdim") and "max" not in name and "min" not in name
        return _apply(name, function, args, kwargs, [x], []) if keeps_dims else NotImplemented
    return reduce_rows(
        x, lambda rows: tree_map(placement.rows, function(placement.spread(rows), *rest, **kwargs)), f"`{name}`"
    )


@handles("in place")
def _in_place(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    x: ShardedTensor = kwargs.get("out", args[0])
    root = x if x.origin is None else x.origin[0]
    family = [view for view in (each() for each in root.views) if view is not None]
    plain_name = name.strip("_").removeprefix("i") if name.startswith("__i") else name.strip("_")
    is_simple = not family and x.replacement is None and x.parts.pending is None and "out" not in kwargs
    if is_simple and torch.is_grad_enabled() >= x.requires_grad and _elementwise in HANDLERS.get(plain_name, ()):
        result = _elementwise(
            plain_name, lambda first, *rest, **options: function(first.clone(), *rest, **options), args, kwargs
        )
        if result is not NotImplemented:
            adopt(x, result)
            return x

    purpose = f"`{name}`, which works in place,"
    with torch.set_grad_enabled(root.requires_grad or torch.is_grad_enabled()):
        whole = gather(root, purpose).clone() if root.replacement is None else root.replacement
    for member in (root, *family):
        member.replacement = whole if member.origin is None else member.origin[1](whole)
    args, kwargs = tree_map_only(ShardedTensor, partial(gather, purpose=purpose), (args, kwargs))
    result = function(*args, **kwargs)
    for member in (root, *family):
        adopt(member, gather(member))
    return result
