"""Finding a few rows of the mask that a module would build for the whole length, without the memory for it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

aten = torch.ops.aten
_FILLS = {"ones": 1, "zeros": 0, "empty": 0, "full": None, "fill": None, "zero": 0}


class SampledRows(TorchDispatchMode):
    """Large tensors have a shape but no values, except for the chosen rows of those that are length x length."""

    def __init__(self, length: int, queries: list[int], limit: int) -> None:
        super().__init__()
        self.length, self.queries, self.limit = length, queries, limit
        # For each tensor without values, its chosen rows where they are known.
        self.hollow: WeakIdKeyDictionary = WeakIdKeyDictionary()

    def like(self, shape: Any, dtype: torch.dtype, device: torch.device, rows: Tensor | None = None) -> Tensor:
        x = torch.zeros((), dtype=dtype, device=device).expand(shape)
        self.hollow[x] = rows
        return x

    def rows_of(self, x: Tensor) -> Tensor | None:
        if x in self.hollow:
            return self.hollow[x]
        has_queries = x.ndim > 1 and x.shape[-2] == self.length
        return torch.stack([x.select(-2, query) for query in self.queries], -2) if has_queries else x

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        is_hollow = any(x in self.hollow for x in inputs)
        if not is_hollow and (operator.is_view or torch.Tag.data_dependent_output in operator.tags):
            return operator(*args, **kwargs)
        meta_args, meta_kwargs = tree_map_only(Tensor, lambda x: torch.empty_like(x, device="meta"), (args, kwargs))
        if any(each.name == "device" for each in operator._schema.arguments):
            meta_kwargs["device"] = torch.device("meta")
        view = operator(*args, **kwargs) if operator.is_view else None
        shapes = view if view is not None else operator(*meta_args, **meta_kwargs)
        if not is_hollow and all(x.numel() <= self.limit for x in tree_leaves(shapes) if isinstance(x, Tensor)):
            return operator(*args, **kwargs)
        device = kwargs.get("device") or (inputs[0].device if inputs else torch.device("cpu"))
        rows = self._rows(operator, args, kwargs, shapes, device) if isinstance(shapes, Tensor) else None
        if operator._schema.is_mutable:
            if args[0]._base is not None and args[0]._base in self.hollow:
                self.hollow[args[0]._base] = None
            self.hollow[args[0]] = rows
            return args[0]
        if view is not None:
            for x in tree_leaves(view):
                self.hollow[x] = rows
            return view
        return tree_map(lambda x: self.like(x.shape, x.dtype, device, rows) if isinstance(x, Tensor) else x, shapes)

    def _rows(self, operator: Any, args: tuple, kwargs: dict[str, Any], result: Tensor, device: Any) -> Tensor | None:
        if result.shape[-2:] != (self.length, self.length):
            return None
        name = operator.overloadpacket.__name__.strip("_").removeprefix("new_").removesuffix("_like")
        shape = (*result.shape[:-2], len(self.queries), self.length)
        if name in _FILLS:
            value: Any = args[-1] if _FILLS[name] is None else _FILLS[name]
            return torch.full(shape, value, dtype=result.dtype, device=device)
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if not inputs or any(self.rows_of(x) is None for x in inputs):
            return None
        first: Any = self.rows_of(inputs[0])
        if name in ("triu", "tril"):
            offsets = torch.arange(self.length, device=device) - torch.tensor(self.queries, device=device)[:, None]
            diagonal = args[1] if len(args) > 1 else 0
            return first.masked_fill(offsets < diagonal if name == "triu" else offsets > diagonal, 0)
        if name in ("view", "unsafe_view", "unsqueeze", "squeeze", "alias", "detach", "slice", "expand"):
            return first.expand(shape) if name == "expand" else first.reshape(shape)
        if torch.Tag.pointwise in operator.tags or name in ("to_copy", "masked_fill"):
            rows = {id(x): self.rows_of(x) for x in inputs}
            own_args, own_kwargs = tree_map_only(Tensor, lambda x: torch.clone(rows[id(x)]), (args, kwargs))  # type: ignore[arg-type]
            return operator(*own_args, **own_kwargs).expand(shape)
        return None
