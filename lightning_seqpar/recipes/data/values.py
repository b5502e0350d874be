"""The values in a record, which files store in many ways."""

import itertools
import json
import math
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

_BOOLEANS = {"true": True, "false": False}


class DataError(ValueError):
    """A data file cannot be used as it is. About one record, the message continues a sentence that names its place."""


def field_key(name: str) -> str:
    """Field names match whatever their case and the space around them."""
    return name.strip().lower()


def is_empty(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def as_text(value: object, name: str | None) -> str:
    if isinstance(value, str):
        return value
    if is_empty(value):
        return ""
    if isinstance(value, int | float | Decimal):
        return json.dumps(value) if isinstance(value, bool) else str(value)
    raise DataError(
        f"has {value!r:.60} in '{name}', where text is expected. "
        "Store a string there; a list of chat messages belongs in `messages_field`."
    )


def as_nested(value: object, name: str | None) -> Any:
    """A table holds a list or an object as JSON text."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise DataError(f"has {value!r:.60} in '{name}', which is not JSON ({error.msg}). Store JSON there.") from error


def as_mark(value: Any) -> Any:
    """A boolean or a number that a table holds as text. Any other value stays as it is."""
    if not isinstance(value, str):
        return value
    try:
        return float(value)
    except ValueError:
        return _BOOLEANS.get(field_key(value), value)


def common_start[T](first: Iterable[T], second: Iterable[T]) -> list[T]:
    pairs = zip(first, second, strict=False)
    return [own for own, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
