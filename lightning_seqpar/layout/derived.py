"""Results that are kept as long as the plan they follow from."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class Memoized:
    """A base for objects that never change, and that every layer of a model passes again."""

    def derived(self, key: Hashable, build: Callable[[], T]) -> T:
        """Compute something from this object once."""
        results: dict[Hashable, Any] = vars(self).setdefault("_derived", {})
        if key not in results:
            with torch.inference_mode(False):
                results[key] = build()
        return results[key]
