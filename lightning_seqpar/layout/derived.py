"""Results that are kept as long as the plan they follow from."""

from collections.abc import Callable, Hashable
from typing import Any

import torch


class Memoized:
    """A base for objects that never change, and that every layer of a model passes again."""

    def derived[T](self, key: Hashable, build: Callable[[], T]) -> T:
        """Compute something from this object once."""
        results: dict[Hashable, Any] = vars(self).setdefault("_derived", {})
        if key not in results:
            with torch.inference_mode(False):
                results[key] = build()
        return results[key]
