"""Records that hold token ids."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lightning_seqpar.layout.fields import IGNORE_INDEX
from lightning_seqpar.recipes.data.columns import TOKEN_MASKS
from lightning_seqpar.recipes.data.tokenizing import Tokens
from lightning_seqpar.recipes.data.values import DataError, as_nested, is_empty


def read_tokens(field: Callable[[str], Any], vocabulary_size: int) -> list[Tokens]:
    """A record's documents, as they are but for padding. One that is already packed has several."""
    given = {name: field(name) for name in ("input_ids", "attention_mask", "position_ids", "seq_lengths", *TOKEN_MASKS)}
    arrays = {name: _integers(value, name) for name, value in given.items() if not is_empty(value)}
    ids, lengths = arrays["input_ids"], arrays.pop("seq_lengths", None)
    for name in (name for name, array in arrays.items() if len(array) != len(ids)):
        raise DataError(f"has {len(arrays[name])} entries in '{name}' and {len(ids)} in 'input_ids'. Make them equal.")
    real = arrays.get("attention_mask", np.ones_like(ids)) != 0
    for wrong in ids[real & ((ids < 0) | (ids >= vocabulary_size))]:
        raise DataError(f"has the id {wrong}, but the tokenizer has {vocabulary_size}. Set `tokenizer` to the data's.")
    labels = arrays.get("labels", ids)
    targets = labels != IGNORE_INDEX
    if (labels != ids)[targets & real].any():
        raise DataError(
            f"has 'labels' that differ from its 'input_ids'. Store them unshifted, each the id or {IGNORE_INDEX}."
        )
    for name in arrays.keys() & TOKEN_MASKS[1:]:
        targets &= arrays[name] != 0
    begins = arrays.get("position_ids", np.ones_like(ids))[real] == 0
    if "attention_mask" in arrays:
        begins[1:] |= np.diff(arrays["attention_mask"][real]) != 0
    if lengths is not None:
        if lengths.sum() != real.sum() or (lengths < 1).any():
            raise DataError(f"has 'seq_lengths' that do not divide its {real.sum()} tokens. Correct them.")
        begins[np.cumsum(lengths)[:-1]] = True
    cuts = np.flatnonzero(begins[1:]) + 1
    parts = zip(np.split(ids[real].astype(np.int32), cuts), np.split(targets[real], cuts), strict=True)
    return [Tokens(own, flags, not flags[1:].all()) for own, flags in parts if len(own)]


def _integers(value: object, name: str) -> np.ndarray:
    found = as_nested(value, name)
    if not isinstance(found, list) or not set(map(type, found)) <= {int, bool}:
        raise DataError(f"has {found!r:.60} in '{name}'. Store a list of whole numbers there.")
    return np.array(found, np.int64)
