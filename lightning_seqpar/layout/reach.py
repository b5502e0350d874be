"""Which keys of its own document a query sees."""

from dataclasses import dataclass

import numpy as np

Window = int | tuple[int | None, int | None] | None


@dataclass(frozen=True)
class Reach:
    """How many keys a query sees before and after its own; ``None`` is all of them."""

    left: int | None = None
    right: int | None = None

    @classmethod
    def of(cls, is_causal: bool, window: Window) -> "Reach":
        if window is None:
            sides: tuple[int | None, ...] = (None, None)
        elif isinstance(window, int) and window >= 1:
            sides = (window - 1, window - 1)
        elif isinstance(window, tuple | list) and len(window) == 2 and all(s is None or s >= -1 for s in window):
            sides = tuple(None if side == -1 else side for side in window)
        else:
            raise ValueError(
                f"`window={window!r}` is not valid. Give a positive number of keys, or (left, right) with None or -1 "
                "for a side without a limit."
            )
        return cls(sides[0], 0 if is_causal else sides[1])

    def pairs_before(self, position: np.ndarray, length: np.ndarray) -> np.ndarray:
        """The query-key pairs of the first ``position`` queries in a document of ``length`` tokens."""
        behind = _capped_series(position, self.left)
        ahead = _capped_series(length, self.right) - _capped_series(length - position, self.right)
        return behind + position + ahead

    def keys_across(self, position: np.ndarray, length: np.ndarray) -> np.ndarray:
        """The keys that are read across a cut before ``position`` in a document of ``length`` tokens."""
        across = _capped(position, self.left) + _capped(length - position, self.right)
        return np.where((position > 0) & (position < length), across, 0)


def _capped(count: np.ndarray, cap: int | None) -> np.ndarray:
    return count if cap is None else np.minimum(count, cap)


def _capped_series(count: np.ndarray, cap: int | None) -> np.ndarray:
    """The sum of ``min(i, cap)`` over ``i < count``."""
    rising = _capped(count, cap).astype(np.float64)
    return rising * (rising - 1) / 2 + rising * (count - rising)
