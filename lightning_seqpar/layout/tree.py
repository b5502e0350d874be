"""Batches as trees of mappings, sequences and dataclasses."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor

Path = tuple[Any, ...]


def _children(node: Any) -> dict[Any, Any] | None:
    if node is None or isinstance(node, Tensor):
        return None
    if isinstance(node, Mapping):
        return dict(node.items())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return dict(zip(node._fields, node, strict=True))
    if isinstance(node, list | tuple) and not all(isinstance(item, str | int | float) for item in node):
        return dict(enumerate(node))
    return None


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf with the keys, names or indices that lead to it. A list of plain values is one leaf."""
    children = _children(node)
    if children is None:
        yield path, node
    else:
        for key, child in children.items():
            yield from leaves(child, (*path, key))


def tensors(node: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(node) if isinstance(leaf, Tensor)]


def first_float(value: Any) -> tuple[Path, Tensor]:
    """The hidden states of a call or of a result."""
    return next((path, x) for path, x in leaves(value) if isinstance(x, Tensor) and x.is_floating_point())


def map_tensors(node: Any, function: Callable[[Tensor], Any]) -> Any:
    mapped = ((path, leaf, function(leaf)) for path, leaf in leaves(node) if isinstance(leaf, Tensor))
    return rebuild(node, {path: new for path, old, new in mapped if new is not old})


def copy_containers(node: Any, function: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A copy of every container, empty ones too, with ``function(path, leaf)`` for each leaf."""
    children = _children(node)
    if children is None:
        return function(path, copy.copy(node) if isinstance(node, list) else node)
    copies = {key: copy_containers(child, function, (*path, key)) for key, child in children.items()}
    return _with_children(node, children, copies)


def write_leaf(node: Any, source: Any, path: Path) -> None:
    """Make ``node`` hold what ``source`` holds at ``path``, by changing the last mapping or list on the way there."""
    target = None
    for key in path:
        children, source = _children(node) or {}, (_children(source) or {})[key]
        if isinstance(node, MutableMapping | list):
            target = node, key, source
        if key not in children:
            break
        node = children[key]
    if target is not None:
        container, key, value = target
        container[slice(key, key + 1) if isinstance(container, list) else key] = (
            [value] if isinstance(container, list) else value
        )


def with_lookups(node: MutableMapping, lookups: Mapping[str, Callable[[], Any]]) -> MutableMapping:
    """A copy that answers ``node[key]`` for these further keys, but does not list them, so ``**node`` is as it was."""
    if type(node) is dict or not hasattr(node, "__dict__"):
        node = _opened(type(node))(node)
    else:
        node = copy.copy(node)
        node.__class__ = _opened(type(node))
    vars(node)["_lookups"] = lookups
    return node


def rebuild(node: Any, changes: Mapping[Path, Any], attributes: Mapping[Path, dict[str, Any]] | None = None) -> Any:
    """A copy with other leaves, and with attributes set on some of its containers. The original stays as it is.

    A change under a new key adds it to a mapping, and is an attribute of any other container.
    """
    attributes = attributes or {}
    if not changes and not attributes:
        return node
    if () in changes:
        return changes[()]
    children, own = _children(node), dict(attributes.get((), {}))
    assert children is not None
    changed: dict[Any, Any] = {}
    changes_below, attributes_below = _by_first_key(changes), _by_first_key(attributes)
    for key in changes_below | attributes_below:
        child = rebuild(children.get(key), changes_below.get(key, {}), attributes_below.get(key))
        (changed if key in children or isinstance(node, Mapping) else own)[key] = child
    return _with_attributes(_with_children(node, children, changed), own)


def _by_first_key(values: Mapping[Path, Any]) -> dict[Any, dict[Path, Any]]:
    grouped: dict[Any, dict[Path, Any]] = {}
    for path, value in values.items():
        if path:
            grouped.setdefault(path[0], {})[path[1:]] = value
    return grouped


def _with_children(node: Any, children: dict[Any, Any], changed: dict[Any, Any]) -> Any:
    merged = {**children, **changed}
    if isinstance(node, list | tuple):
        return type(node)(*merged.values()) if hasattr(node, "_fields") else type(node)(merged.values())
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return merged
    node = copy.copy(node)
    for key, child in changed.items():
        if isinstance(node, MutableMapping):
            node[key] = child
        else:
            object.__setattr__(node, key, child)
    return node


def _with_attributes(node: Any, attributes: dict[str, Any]) -> Any:
    if attributes and not hasattr(node, "__dict__"):
        opened: Any = _opened(node.__class__)
        if dataclasses.is_dataclass(node):
            node, attributes = object.__new__(opened), {**(_children(node) or {}), **attributes}
        else:
            node = opened(*node) if hasattr(node, "_fields") else opened(node)
    for name, value in attributes.items():
        object.__setattr__(node, name, value)
    return node


@functools.cache
def _opened(kind: type) -> type:
    """A subclass that takes attributes, which dict, list, tuple and classes with slots do not."""

    def pickle_as_base(node: Any, protocol: int) -> Any:
        children = _children(node) or {}
        if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
            return functools.partial(kind, **children), ()
        return kind, (children if isinstance(node, Mapping) else kind(node),)

    def look_up(node: Any, key: Any) -> Any:
        return vars(node).get("_lookups", {})[key]()

    def copy_with_attributes(node: Any) -> Any:
        copied = dict.__new__(type(node)) if isinstance(node, dict) else object.__new__(type(node))
        vars(copied).update({name: copy.copy(value) for name, value in vars(node).items()} | _lasting(node))
        copied.update(node)
        return copied

    methods: dict[str, Any] = {"__reduce_ex__": pickle_as_base}
    if issubclass(kind, MutableMapping):
        methods |= {"__missing__": look_up, "__copy__": copy_with_attributes}
    return type(kind.__name__, (kind,), methods)


def _lasting(node: Any) -> dict[str, Any]:
    """Layouts are known by identity, so a copy of a batch keeps the same ones."""
    return {name: value for name, value in vars(node).items() if name in ("layout", "layouts")}
