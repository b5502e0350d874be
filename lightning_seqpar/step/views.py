"""Slicing, reshaping and transposing a sharded tensor, which move no data."""

import math
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.step.operations import on_rows
from lightning_seqpar.step.placement import Placement
from lightning_seqpar.step.tensor import ShardedTensor, dense_rows, derive, handles, wrap

_ALL = slice(None)


def _as_view(view: Any, base: ShardedTensor, take: Callable[[Tensor], Tensor]) -> Any:
    """Note that a change in place to either must show in the other. ``take`` makes the view from an ordinary base."""
    if isinstance(view, ShardedTensor) and view is not base:
        root, before = base.origin or (base, None)
        view.origin = root, take if before is None else lambda whole: take(before(whole))
        root.views.append(weakref.ref(view))
    return view


def _again(function: Callable, args: tuple, kwargs: dict[str, Any]) -> Callable[[Tensor], Tensor]:
    rest = args[1:]
    return lambda x: function(x, *rest, **kwargs)


def _ordered(order: list[int]) -> tuple[int, ...] | None:
    ranks = np.argsort(np.argsort(order)).tolist()
    return None if ranks == sorted(ranks) else tuple(ranks)


@handles("detach", "data")
def _detach(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    with torch.no_grad():
        return _as_view(derive(args[0]), args[0], Tensor.detach)


@handles("contiguous")
def _contiguous(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    return args[0]


@handles("transpose", "permute", "movedim", "moveaxis", "swapaxes", "swapdims", "t", "T", "mT")
def _permute(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    x, take = args[0], _again(function, args, kwargs)
    placement, count = x.parts.placement, x.parts.placement.index.ndim
    # Each stride names a dimension.
    moved = take(torch.empty_strided((1,) * x.ndim, tuple(range(1, x.ndim + 1)), device="meta")).stride()
    order = [placement.canonical_dim(stride - 1) for stride in moved]
    # The index takes up the order of the token dimensions.
    tokens = [dim for dim in order if dim < count]
    order = [tokens.index(dim) if dim < count else dim for dim in order]
    index = placement.index if tokens == sorted(tokens) else placement.index.transpose(tokens)
    return _as_view(derive(x, placement=replace(placement, index=index, order=_ordered(order))), x, take)


@handles("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as")
def _reshape(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    x, take = args[0], _again(function, args, kwargs)
    if not isinstance(x, ShardedTensor) or any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())):
        return NotImplemented
    placement, features = x.parts.placement, x.parts.features
    shape = tuple(take(torch.empty(x.shape, device="meta")).shape)
    if shape == x.shape:
        # Autograd does this to an input that a custom function returns, and gives the result a history of its own.
        return derive(x) if not torch.is_grad_enabled() else _as_view(derive(x), x, take)
    splits = [count for count in range(1, len(shape) + 1) if math.prod(shape[:count]) == placement.index.size]
    if placement.order is not None or not splits:
        return NotImplemented
    count = next((count for count in splits if shape[count:] == features), splits[0])
    index = placement.index if shape[:count] == placement.index.shape else placement.index.reshape(shape[:count])
    if shape[count:] == features:
        view = derive(x, placement=replace(placement, index=index))
    else:
        dense, rows = dense_rows(x)
        dense = replace(dense, index=index if dense is placement else dense.index.reshape(index.shape))
        view = wrap(dense, rows.reshape(len(rows), *shape[count:]))
    is_view = index is placement.index or np.may_share_memory(index, placement.index)
    return _as_view(view, x, take) if is_view else view


def _dims_taken(entry: Any) -> int:
    is_mask = isinstance(entry, Tensor) and entry.dtype == torch.bool
    return 0 if entry is None or entry is Ellipsis else entry.ndim if is_mask else 1


@handles("getitem")
def _index(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    x, key = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
    kinds = (int, slice, list, Tensor, type(None), type(Ellipsis))
    if not isinstance(x, ShardedTensor) or any(type(each) is bool or not isinstance(each, kinds) for each in key):
        return NotImplemented
    if any(isinstance(each, ShardedTensor) for each in key) or sum(map(_dims_taken, key)) > x.ndim:
        return NotImplemented
    at = next((at for at, each in enumerate(key) if each is Ellipsis), len(key))
    key = (*key[:at], *[_ALL] * (x.ndim - sum(map(_dims_taken, key))), *key[at + 1 :])
    is_basic = not any(isinstance(each, list | Tensor) for each in key)
    split = _split_key(x.parts.placement, key, is_basic)
    if split is None:
        return NotImplemented
    result = _take(x, *split)
    return _as_view(result, x, lambda whole: whole[key]) if is_basic else result


def _split_key(placement: Placement, key: tuple, is_basic: bool) -> tuple[tuple, tuple, tuple[int, ...] | None] | None:
    """The key's part for the token dimensions, its part for the features, and the order of the result."""
    count = placement.index.ndim
    if placement.order is not None:
        if not is_basic or None in key:
            return None
        entries = [key[dim] for dim in np.argsort(placement.order)]
        kept = [dim for dim, entry in zip(placement.order, key, strict=True) if isinstance(entry, slice)]
        return tuple(entries[:count]), tuple(entries[count:]), _ordered(kept)
    ends = np.cumsum([_dims_taken(each) for each in key]).tolist()
    if count not in ends:
        return None
    tokens, features = key[: ends.index(count) + 1], key[ends.index(count) + 1 :]
    lists = [sum(isinstance(each, list | Tensor) for each in part) for part in (tokens, features)]
    # Several lists are paired with each other.
    return None if lists[1] and sum(lists) > 1 else (tokens, features, None)


def _is_all(key: tuple, sizes: tuple[int, ...]) -> bool:
    return len(key) == len(sizes) and all(
        isinstance(each, slice) and each.indices(size) == (0, size, 1) for each, size in zip(key, sizes, strict=True)
    )


def _take(x: ShardedTensor, tokens: tuple, features: tuple, order: tuple[int, ...] | None) -> Tensor:
    placement = replace(x.parts.placement, order=None)
    if not _is_all(tokens, placement.index.shape):
        on_host = tuple(each.cpu() if isinstance(each, Tensor) else each for each in tokens)
        index = torch.from_numpy(placement.index)[on_host].numpy()
        # Adding a dimension leaves every row its place.
        is_same = index.size == placement.index.size and not any(isinstance(each, list | Tensor) for each in tokens)
        placement = replace(placement, index=index, is_dense=placement.is_dense and is_same)
    if _is_all(features, x.parts.features):
        return derive(x, placement=replace(placement, order=order))
    taken = derive(x, placement=placement)
    if placement.is_small:
        result = taken.clone()[(*[_ALL] * placement.index.ndim, *features)]
    else:
        step = tuple(id(each) if isinstance(each, Tensor) else repr(each) for each in features)
        result = on_rows(taken, lambda rows: rows[(_ALL, *features)], step)
    return result if order is None else result.permute(order)


@handles("narrow", "select", "index_select")
def _along(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    if kwargs or not isinstance(args[0], ShardedTensor) or isinstance(args[2], ShardedTensor):
        return NotImplemented
    x, dim, start, *length = args
    entry = slice(start % x.shape[dim], start % x.shape[dim] + length[0]) if name == "narrow" else start
    return x[(*[_ALL] * (dim % x.ndim), entry)]


@handles("split", "chunk", "tensor_split", "unbind")
def _split(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    x, at = args[0], 1 if name == "unbind" else 2
    dim = kwargs.get("dim", args[at] if len(args) > at else 0) % x.ndim
    if x.parts.deferred is not None and x.parts.placement.canonical_dim(dim) >= x.parts.placement.index.ndim:
        # Each part would run the whole head again.
        x = wrap(*dense_rows(x))
    if name == "unbind":
        return tuple(x.select(dim, index) for index in range(x.shape[dim]))
    sizes = [each.shape[dim] for each in function(torch.empty(x.shape, device="meta"), *args[1:], **kwargs)]
    pieces = tuple(
        x[(*[_ALL] * dim, slice(end - size, end))] for size, end in zip(sizes, np.cumsum(sizes).tolist(), strict=True)
    )
    for piece in pieces:
        if isinstance(piece, ShardedTensor):
            piece.parts = replace(piece.parts, placement=replace(piece.parts.placement, is_piece=True))
    return pieces


def have_one_source(tensors: Any) -> bool:
    """Whether the tensors differ only in which tokens they show."""
    if not all(isinstance(x, ShardedTensor) and x.parts.placement.order is None for x in tensors):
        return False

    def source(x: ShardedTensor) -> tuple:
        parts = x.parts
        return id(parts.rows), parts.deferred and parts.deferred.recipe, parts.placement.index.ndim, x.requires_grad

    return len(set(map(source, tensors))) == 1


@handles("cat", "concat")
def join_tokens(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    tensors, dim = args[0], kwargs.get("dim", args[1] if len(args) > 1 else 0)
    if not have_one_source(tensors) or dim % tensors[0].ndim >= tensors[0].parts.placement.index.ndim:
        return NotImplemented
    index = np.concatenate([x.parts.placement.index for x in tensors], dim % tensors[0].ndim)
    return derive(
        tensors[0], placement=replace(tensors[0].parts.placement, index=index, is_dense=False, is_piece=False)
    )
