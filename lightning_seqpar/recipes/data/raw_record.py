"""A record as a file holds it."""

import re
from collections.abc import Iterable
from typing import Any

from lightning_seqpar.recipes.data.messages import Message
from lightning_seqpar.recipes.data.tables import Cells
from lightning_seqpar.recipes.data.values import as_nested, as_text, field_key, is_empty

_MESSAGES_AS_JSON = re.compile(r'\s*\[\s*\{\s*"(role|content)"\s*:\s*".*"(?!\1)(role|content)"\s*:', re.DOTALL)


class Record:
    """Its fields by key. It remembers which were asked for, so that the others can be reported."""

    def __init__(self, raw: dict[str, Any]) -> None:
        self.names = list(raw)
        self.values = {field_key(name): value for name, value in raw.items()}
        if isinstance(raw, Cells):
            lists = [
                key
                for key in ("prompt", "completion", "chosen", "rejected")
                if _MESSAGES_AS_JSON.match(self.values.get(key, ""))
            ]
            self.values |= {key: as_nested(self.values[key], key) for key in lists}
        self.used: set[str] = set()
        # What both answers of a preference pair started with.
        self.prompt: str | list[Message] | None = None

    def find(self, keys: Iterable[str]) -> str | None:
        return next((key for key in keys if not is_empty(self.values.get(key))), None)

    def has(self, keys: Iterable[str]) -> bool:
        return not self.values.keys().isdisjoint(keys)

    def take(self, key: str | None) -> Any:
        if key is None:
            return None
        self.used.add(key)
        return self.values.get(key)

    def text(self, keys: Iterable[str]) -> str:
        key = self.find(keys) or next((key for key in keys if key in self.values), None)
        return as_text(self.take(key), key)
