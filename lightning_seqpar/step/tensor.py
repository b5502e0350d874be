"""A tensor that is whole in shape and sharded in memory."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_seqpar.step.deferred import Deferred
from lightning_seqpar.step.placement import Placement
from lightning_seqpar.step.scope import in_backward, in_checkpoint
from lightning_seqpar.step.shard import UNSHARE

# By an operation's name: a function of that name, the torch function, and its arguments. It may return NotImplemented.
Handler = Callable[[str, Callable, tuple, dict[str, Any]], Any]
HANDLERS: dict[str, list[Handler]] = {}


def handles(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        for name in names:
            HANDLERS.setdefault(name, []).append(handler)
        return handler

    return register


@dataclass(frozen=True, eq=False)
class Parts:
    """What a sharded tensor is made of."""

    placement: Placement
    # This rank's rows, without their graph. Views share the very object.
    rows: Tensor
    features: tuple[int, ...]
    deferred: Deferred | None = None
    # Makes the rows from `rows`, where the tensor-parallel ranks have split them once more.
    join: Callable[[Tensor], Tensor] | None = None
    # For per-token losses that wait to be joined: computes the ordinary tensor from the sharded one.
    pending: Callable[["ShardedTensor"], Tensor] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.placement.shape(() if self.pending else self.features)

    @property
    def dtype(self) -> torch.dtype:
        return self.rows.dtype if self.deferred is None else self.deferred.dtype


class ShardedTensor(Tensor):
    """Holds this rank's tokens, and an index of the token that each of its places stands for.

    Slicing and reshaping act on the index, and token-wise operations on the local rows. Any other operation gathers
    the tensor and is then ordinary torch. In autograd it is a node of its own, so hooks and checkpoints see it.
    """

    parts: Parts
    # The tensor that this one is a view of, and how to take the same view of another.
    origin: tuple["ShardedTensor", Callable[[Tensor], Tensor]] | None = None
    views: "list[weakref.ref[ShardedTensor]]"
    # Once it has been changed in place, the ordinary tensor that it now stands for.
    replacement: Tensor | None = None
    _kept: dict[str, tuple[Tensor, int]]

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(function.__self__, "__name__", "")
        if name in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                is_replaced = name in _AUTOGRAD and getattr(args[0], "replacement", None) is not None
                return function(args[0].replacement if is_replaced else args[0], *args[1:], **kwargs)
        if name in _SHAPE_ONLY:
            return function(*tree_map_only(cls, stand_in, args), **kwargs)
        if name in _OTHER_AS_MODEL:
            args = args[0], *tree_map_only(cls, stand_in, args[1:])
        if _changes_in_place(name, kwargs) and isinstance(kwargs.get("out", args[0]), cls):
            return HANDLERS["in place"][0](name, function, args, kwargs)
        operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, cls)]
        if any(x.replacement is not None for x in operands):
            args, kwargs = tree_map_only(cls, lambda x: x if x.replacement is None else x.replacement, (args, kwargs))
            return function(*args, **kwargs)
        key = f"{name} of losses" if any(x.parts.pending for x in operands) else name.strip("_")
        for handler in HANDLERS.get(key, ()) if operands and "out" not in kwargs else ():
            if (result := handler(key, function, args, kwargs)) is not NotImplemented:
                return result
        return on_whole(name, function, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return _make(args[0].parts)
        return on_whole(str(function), function, args, kwargs or {})

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ShardedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return gather(self, "`pickle`").detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return gather(self, "`deepcopy`").detach().clone()


_AUTOGRAD = {"grad_fn", "is_leaf", "grad", "register_hook", "retain_grad", "retains_grad"}
_METADATA = _AUTOGRAD | {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "__hash__", "stride"),
    *("dtype", "device", "layout", "element_size", "itemsize", "nbytes", "get_device", "is_contiguous", "names"),
    *("is_floating_point", "is_complex", "is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse", "is_quantized"),
    *("is_mkldnn", "is_xla", "is_inference", "is_conj", "is_neg", "storage_offset", "output_nr", "backward"),
    *("requires_grad", "requires_grad_", "_is_view", "_base", "_version", "_backward_hooks"),
}
_SHAPE_ONLY = {f"new_{kind}" for kind in ("zeros", "ones", "empty", "full", "tensor")} | {
    f"{kind}_like" for kind in ("zeros", "ones", "empty", "full", "rand", "randn", "randint")
}
_OTHER_AS_MODEL = {"to", "type_as", "view_as", "reshape_as", "expand_as"}


def _changes_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    is_dunder = name.startswith("__")
    by_name = name in _IN_PLACE_OPERATORS if is_dunder else name.endswith("_")
    return by_name or bool(kwargs.get("inplace")) or "out" in kwargs


_IN_PLACE_OPERATORS = {"__setitem__"} | {
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
}


def stand_in(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An ordinary tensor of the same shape, dtype and device that takes no memory."""
    return torch.empty((), dtype=dtype or x.dtype, device=x.device).expand(x.shape)


def on_whole(name: str, function: Callable, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(ShardedTensor, lambda x: gather(x, f"`{name}`"), (args, kwargs))
    return function(*args, **kwargs)


def _make(parts: Parts) -> ShardedTensor:
    x: Any = Tensor._make_wrapper_subclass(ShardedTensor, parts.shape, dtype=parts.dtype, device=parts.rows.device)
    x.parts, x.views, x._kept = parts, [], {}
    return x


def wrap(placement: Placement, rows: Tensor) -> ShardedTensor:
    """The whole-shaped tensor of which this rank holds these rows."""
    return from_parts(Parts(placement, rows.detach(), tuple(rows.shape[1:])), rows)


def from_parts(parts: Parts, rows: Tensor) -> ShardedTensor:
    """``rows`` are ``parts.rows`` with their graph."""
    weights = () if parts.deferred is None else (x for x, _ in parts.deferred.weights)
    return _Wrap.apply(parts, rows, *weights) if torch.is_grad_enabled() else _make(parts)


def derive(x: ShardedTensor, **changes: Any) -> ShardedTensor:
    """A tensor on the same rows, with other parts."""
    with torch.set_grad_enabled(x.requires_grad and torch.is_grad_enabled()):
        return from_parts(replace(x.parts, **changes), stored_rows(x))


def stored_rows(x: ShardedTensor) -> Tensor:
    """``x.parts.rows`` with their graph."""
    return _Unwrap.apply(x) if x.requires_grad and torch.is_grad_enabled() else x.parts.rows


def input_rows(x: ShardedTensor) -> Tensor:
    """This rank's rows. If the tensor is deferred, they are its head's input."""
    return stored_rows(x) if x.parts.join is None else x.parts.join(stored_rows(x))


def dense_rows(x: ShardedTensor) -> tuple[Placement, Tensor]:
    """A dense placement for the tensor, and this rank's values under it."""
    placement, deferred = x.parts.placement, x.parts.deferred

    def compute() -> Tensor:
        rows = input_rows(x) if placement.is_dense else placement.select(input_rows(x))
        if deferred is None:
            return rows
        with deferred.running(x.requires_grad):
            return deferred.compute(rows).to(deferred.dtype)

    return placement if placement.is_dense else placement.compacted, _kept(
        x, "rows", compute
    ) if deferred else compute()


def separate_rows(placement: Placement, rows: Tensor) -> tuple[Placement, Tensor]:
    """Dense rows in which each place has its own, for an operation that tells a shared token from its copies."""
    return (placement.compacted, placement.select(rows)) if placement.is_shared else (placement, rows)


def gather(x: Any, purpose: str = "a gather") -> Any:
    """The ordinary tensor that a sharded one stands for, on every rank. Anything else is returned as it is."""
    if not isinstance(x, ShardedTensor):
        return x
    if x.replacement is not None:
        return x.replacement

    def compute() -> Tensor:
        if x.parts.pending is not None:
            return x.parts.pending(x)
        x.parts.placement.require_room(x.parts.features, stand_in(x), purpose)
        placement, rows = dense_rows(x)
        return placement.refuse_gradient_at_padding(placement.gather(rows, purpose))

    return _kept(x, "whole", compute)


def _kept(x: ShardedTensor, key: str, compute: Callable[[], Tensor]) -> Tensor:
    # A recomputation must run the operations that forward ran.
    if in_backward() or in_checkpoint():
        return compute()
    value, version = x._kept.get(key, (None, 0))
    if value is not None and not value.is_inference() and value._version != version:
        raise RuntimeError(
            "A sharded result was changed in place through a tensor that shares its memory on one device, such as one "
            "from `view`, `expand` or `numpy`. Call `.clone()` on it first."
        )
    if value is None or (x.requires_grad and torch.is_grad_enabled() and not value.requires_grad):
        value = compute()
        x._kept[key] = value, 0 if value.is_inference() else value._version
    return value


def adopt(x: ShardedTensor, new: Tensor) -> None:
    """Make ``x`` stand for another tensor of its shape from now on, in autograd too."""
    if torch.is_grad_enabled() and new.requires_grad:
        _Adopt.apply(x, new)
    if isinstance(new, ShardedTensor):
        x.parts = new.parts
    else:
        x.replacement = new
    x._kept = {}


class ShardGradient(Tensor):
    """A sharded tensor's gradient: that of its local rows, and any that ordinary code has given for the whole shape."""

    placement: Placement | None
    rows: Tensor | None
    plain: Tensor | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(like: Tensor, placement: Placement | None, rows: Tensor | None, plain: Tensor | None) -> "ShardGradient":
        x: Any = Tensor._make_wrapper_subclass(ShardGradient, like.shape, dtype=like.dtype, device=like.device)
        x.placement, x.rows, x.plain = placement, rows, plain
        return x

    def whole(self) -> Tensor:
        """The gradient as one device would have it, for a hook or a custom function that reads it."""
        if self.placement is None or self.rows is None or self.plain is not None:
            raise RuntimeError("This gradient of a sharded result cannot be read. Call `.clone()` on the result first.")
        placement, rows = self.placement, self.rows
        if placement.is_shared:
            raise RuntimeError(f"Only the sum of a token's gradients in all its documents is known. {UNSHARE}")
        if not placement.is_dense:
            placement, rows = placement.compacted, placement.select(rows)
        # Every rank's loss has sent its gradient to these rows.
        return placement.gather(rows, "reading a gradient") / placement.mesh.context_size

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, aten = args[0], torch.ops.aten
        if function in (aten.detach.default, aten.alias.default, aten.clone.default):
            return cls.of(first, first.placement, first.rows, first.plain)
        if function is aten.add.Tensor and not kwargs and getattr(args[1], "shape", None) == first.shape:
            sharded = [x for x in args if isinstance(x, cls)]
            if all(x.placement is sharded[0].placement for x in sharded):
                plain = [x.plain if isinstance(x, cls) else x for x in args]
                return cls.of(first, sharded[0].placement, _total([x.rows for x in sharded]), _total(plain))
        args, kwargs = tree_map_only(cls, cls.whole, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ShardGradient(shape={tuple(self.shape)})"


def _total(parts: list[Tensor | None]) -> Tensor | None:
    present = [x for x in parts if x is not None]
    return sum(present[1:], present[0]) if present else None


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: ShardedTensor) -> Tensor:
        parts = x.parts
        # Only then are the rows' gradients those of the tensor's own values.
        is_readable = parts.deferred is None and parts.join is None and parts.pending is None
        ctx.like, ctx.placement = stand_in(x), parts.placement if is_readable else None
        return parts.rows.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return ShardGradient.of(ctx.like, ctx.placement, gradient, None)


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Parts, rows: Tensor, *weights: Tensor) -> Tensor:
        ctx.parts = replace(parts, rows=stand_in(rows))
        # Only a head needs its input's values again. Saved this way, they are freed before the blocks' backward.
        ctx.save_for_backward(*[parts.rows] * (parts.deferred is not None))
        ctx.set_materialize_grads(False)
        return _make(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        rows, plain = (gradient.rows, gradient.plain) if isinstance(gradient, ShardGradient) else (None, gradient)
        results: list[Tensor | None] = [None] * (len(ctx.needs_input_grad) - 1)
        if plain is not None:
            # A custom autograd function has read the whole tensor behind autograd's back.
            with torch.enable_grad():
                values = (*ctx.saved_tensors, ctx.parts.rows)[0]
                leaf = values.detach().requires_grad_()
                inputs = [leaf, *(x for x, _ in (ctx.parts.deferred.weights if ctx.parts.deferred else ()))]
                needed = [index for index, x in enumerate(inputs) if x.requires_grad]
                whole = gather(from_parts(replace(ctx.parts, rows=values), leaf))
            found = torch.autograd.grad(whole, [inputs[index] for index in needed], plain, allow_unused=True)
            for index, each in zip(needed, found, strict=True):
                results[index] = each
        return None, _total([rows, results[0]]), *results[1:]


class _Adopt(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, new: Tensor) -> Tensor:
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient
