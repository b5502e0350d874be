"""What a device's attention kernel is given, and what it must do."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_seqpar.kernels.sums import Gradients, RunningSoftmax
from lightning_seqpar.layout.derived import Memoized


class Block(NamedTuple):
    """A run of queries against a run of keys of the same document.

    Counting from the block's own corner, query ``i`` sees key ``j`` when ``lower <= j - i <= upper``. A bound that
    hides nothing is ``None``, so a full block has neither and a square causal one has ``upper == 0``. Blocks made by
    :func:`banded` are never empty, each query sees a key and each key is seen.
    """

    q_start: int
    q_length: int
    k_start: int
    k_length: int
    lower: int | None = None
    upper: int | None = None

    @property
    def queries(self) -> slice:
        return slice(self.q_start, self.q_start + self.q_length)

    @property
    def keys(self) -> slice:
        return slice(self.k_start, self.k_start + self.k_length)

    @property
    def pairs(self) -> int:
        """How many query-key pairs are visible."""
        above = 0 if self.upper is None else self.k_length - 1 - self.upper
        below = 0 if self.lower is None else self.q_length - 1 + self.lower
        return self.q_length * self.k_length - above * (above + 1) // 2 - below * (below + 1) // 2

    def part(self, q_from: int, q_to: int, k_from: int, k_to: int) -> "Block | None":
        """The visible part of a rectangle of this block, or ``None``."""
        shift = q_from - k_from
        return banded(
            self.q_start + q_from,
            min(q_to, self.q_length) - q_from,
            self.k_start + k_from,
            min(k_to, self.k_length) - k_from,
            None if self.lower is None else self.lower + shift,
            None if self.upper is None else self.upper + shift,
        )

    def tiles(self, size: int) -> Iterator["Block"]:
        """The visible parts of a grid whose cells have at most ``size`` queries and keys."""
        for q_from in range(0, self.q_length, size):
            strip = self.part(q_from, q_from + size, 0, self.k_length)
            assert strip is not None
            yield from filter(None, (strip.part(0, size, at, at + size) for at in range(0, strip.k_length, size)))

    def hidden(self, device: torch.device) -> Tensor:
        """``[q_length, k_length]``, True where the query does not see the key."""
        visible = torch.ones(self.q_length, self.k_length, dtype=torch.bool, device=device)
        if self.upper is not None:
            visible.tril_(self.upper)
        if self.lower is not None:
            visible.triu_(self.lower)
        return visible.logical_not_()


def banded(
    q_start: int, q_length: int, k_start: int, k_length: int, lower: int | None, upper: int | None
) -> Block | None:
    """The smallest block that holds the band's part of a rectangle, or ``None`` if they do not meet."""
    low = -q_length if lower is None else lower
    high = k_length if upper is None else upper
    q_from, k_from = max(0, -high), max(0, low)
    q_length, k_length = min(q_length, k_length - low) - q_from, min(k_length, q_length + high) - k_from
    if q_length <= 0 or k_length <= 0:
        return None
    low, high = low + q_from - k_from, high + q_from - k_from
    return Block(
        q_start + q_from,
        q_length,
        k_start + k_from,
        k_length,
        low if low > 1 - q_length else None,
        high if high < k_length - 1 else None,
    )


class Blocks(Memoized):
    """The blocks of one ring step. They may share queries or keys, but no pair appears twice.

    Every layer passes the same object, forward and backward, so a kernel keeps what it derives with :meth:`derived`.
    """

    def __init__(self, blocks: Iterable[Block]) -> None:
        self._blocks = tuple(blocks)

    def __iter__(self) -> Iterator[Block]:
        return iter(self._blocks)

    def __len__(self) -> int:
        return len(self._blocks)

    @property
    def pairs(self) -> int:
        return sum(block.pairs for block in self._blocks)


@dataclass(frozen=True)
class Scoring:
    """How scores become weights: scale, soft cap, bias, softmax, dropout, in that order."""

    scale: float
    softcap: float | None = None
    # Maps slices of the step's queries and keys to an additive [heads or 1, queries, keys] tile. It may hold -inf.
    bias: Callable[[slice, slice], Tensor] | None = None
    dropout_p: float = 0.0
    # Differs between steps, and is the same in a step's forward and backward.
    seed: int = 0
    # What a fused operator's forward leaves for its backward to draw the same mask, by launch.
    rng_states: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)


class Kernel(Protocol):
    """Attention on one device.

    ``q`` is ``[tokens, heads, size]``; ``k`` and ``v`` are ``[keys, kv_heads, size]``, where ``kv_heads`` divides
    ``heads`` and the value size may differ. The last dimension has stride 1; the others may be views.
    """

    name: str

    def refusal(self, q: Tensor, v: Tensor, scoring: Scoring) -> str | None:
        """What this kernel cannot do with these inputs, such as ``"a logit softcap"``, or ``None``."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scoring: Scoring, into: RunningSoftmax) -> None:
        """Merge every block's output into ``into``."""

    def backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        blocks: Blocks,
        scoring: Scoring,
        out: Tensor,
        lse: Tensor,
        dout: Tensor,
        into: Gradients,
    ) -> None:
        """Add every block's gradients to ``into``. ``out`` (in q's dtype) and ``lse`` are merged over all steps."""
