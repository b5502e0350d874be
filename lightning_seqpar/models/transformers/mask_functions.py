"""Reading transformers' masks. It composes each from small closures, which say what it is at any length."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from lightning_seqpar.layout.documents import Documents
from lightning_seqpar.layout.ranges import Mask, mask_of
from lightning_seqpar.layout.reach import Reach
from lightning_seqpar.step.masks import LateMask
from lightning_seqpar.step.scores import on_host

# The first and the last key that each query sees, counted in its row. Both broadcast to [rows, length].
_Keys = tuple[np.ndarray, np.ndarray]


class MaskRecipe(LateMask):
    """Takes the place of a mask, which would have the square of the length.

    It is not a dataclass, because FSDP's mixed precision copies those among a block's arguments.
    """

    def __init__(self, function: Callable, documents: Documents) -> None:
        self.function, self.documents = function, documents
        self._mask: Mask | None = None

    def read(self) -> Mask:
        """Models build masks for layer types that they do not have, so one is read, or refused, when it is used."""
        if self._mask is None:
            is_causal = _parts(self.function)[0] == "causal_mask_function"
            self._mask = Reach(right=0) if is_causal else mask_of(*_keys(self.function, self.documents), self.documents)
        return self._mask

    def __getitem__(self, key: Any) -> "MaskRecipe":
        if any(
            each not in (slice(None), slice(0, None), Ellipsis) for each in (key if isinstance(key, tuple) else (key,))
        ):
            raise NotImplementedError("This model slices its attention mask, which does not exist on shards.")
        return self

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"This model reads `.{name}` of its attention mask, which does not exist on shards.")


def _parts(function: Callable) -> tuple[str, dict[str, Any]]:
    name = getattr(function, "__qualname__", repr(function)).split(".")[0]
    return name, dict(inspect.getclosurevars(function).nonlocals) if getattr(function, "__closure__", None) else {}


def _keys(function: Callable, documents: Documents) -> _Keys:
    (name, captured), length = _parts(function), documents.shape[1]
    index = np.arange(length)
    start, end = np.zeros(1, dtype=np.int64), np.full(1, length - 1)
    if name in ("and_masks", "or_masks"):
        # Each part lets a query see itself, so a union has no gap.
        firsts, lasts = zip(
            *(np.broadcast_arrays(*_keys(part, documents), documents.real)[:2] for part in captured["mask_functions"]),
            strict=True,
        )
        inner, outer = (np.maximum, np.minimum) if name == "and_masks" else (np.minimum, np.maximum)
        return inner.reduce(firsts), outer.reduce(lasts)
    if name == "remap_positions_for_packed_sequence":
        return _keys(captured["mask_function"], documents)
    if name == "causal_mask_function":
        return start, index
    if name in ("bidirectional_mask_function", "packed_sequence_mask_function"):
        return start, end
    if name == "sliding_window_overlay":
        return index - captured["sliding_window"] + 1, end
    if name == "sliding_window_bidirectional_overlay":
        return index - captured["sliding_window"], index + captured["sliding_window"]
    if name == "chunked_overlay":
        first = index - (index - documents.extents[0]) % captured["chunk_size"]
        return first, first + captured["chunk_size"] - 1
    if name == "blockwise_overlay":
        return _blocks(on_host(captured["block_sequence_ids"]))
    raise NotImplementedError(f"The attention mask `{name}` is not supported on shards.")


def _blocks(numbers: np.ndarray) -> _Keys:
    """The tokens of a block, such as an image, all see each other. Others have the number -1."""
    begins = (np.diff(numbers, prepend=-1) != 0) | (numbers < 0)
    if any(
        len(set(starts := row[is_start & (row >= 0)].tolist())) < len(starts)
        for row, is_start in zip(numbers, begins, strict=True)
    ):
        raise NotImplementedError("A block of tokens that see each other has a gap, which is not supported on shards.")
    return Documents(np.ones_like(begins), begins).extents
