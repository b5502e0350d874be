"""One call that spans tokens, as a model makes it and as the plan describes it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch import Tensor

from lightning_seqpar.layout.ranges import Mask
from lightning_seqpar.layout.reach import Reach, Window
from lightning_seqpar.layout.tree import Path
from lightning_seqpar.step.shard import Shard


@dataclass(frozen=True)
class Attention:
    """What shapes cannot tell about the attention inside a module. An entry of ``context_parallel_plan()``.

    Args:
        is_causal: Declares the mask. One that the module passes is then only compared with it.
        window: The sliding window of that mask, as in :func:`ring_attention`.
        softcap: A cap on the scores.
        kv: ``"sharded"`` like the queries, or ``"replicated"`` for a context that every rank holds whole.
        kv_repeats: How often the module has repeated each K/V head. Only one copy then travels.
    """

    is_causal: bool | None = None
    window: Window = None
    softcap: float | None = None
    kv: Literal["auto", "sharded", "replicated"] = "auto"
    kv_repeats: int = 1

    def __post_init__(self) -> None:
        Reach.of(True, self.window)
        if self.kv not in ("auto", "sharded", "replicated"):
            raise ValueError(f"`kv={self.kv!r}` is unknown. Choose 'auto', 'sharded' or 'replicated'.")
        if self.window is not None and self.is_causal is None:
            raise ValueError("An `Attention` with a window must say `is_causal=True` or `is_causal=False`.")

    @property
    def reach(self) -> Reach | None:
        return None if self.is_causal is None else Reach.of(self.is_causal, self.window)


@dataclass(frozen=True)
class Request:
    """q, k and v are ``[rows, heads, tokens, size]``, and so is the result."""

    q: Tensor
    k: Tensor
    v: Tensor
    # What each query sees, apart from `mask`.
    visible: Mask
    # ``[rows or 1, heads or 1, queries or 1, keys]``, boolean or additive.
    mask: Tensor | None
    # For `hybrid_attention`: the scale, dropout, soft cap and sinks.
    options: dict[str, Any]
    # Runs the call as the model would without the library.
    run_locally: Callable[[], Tensor]
    declared: Attention = field(default_factory=Attention)
    # The model's own causal attention on other q, k and v, if that is not torch's function.
    reference: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    # Why this call cannot be sharded.
    refusal: str | None = None

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Request":
        return replace(self, q=function(self.q), k=function(self.k), v=function(self.v))


@dataclass(frozen=True)
class Mixing:
    """One call that mixes tokens in another way than dense attention does."""

    name: str
    # ``[rows, tokens, ...]``, as are all tensors in the result.
    tokens: dict[Path, Tensor]
    # Makes the call on the tokens of any shard.
    run: Callable[[Shard, dict[Path, Tensor]], Any]
    # That of the scope in which it was made.
    is_tensor_split: bool = False


@dataclass(frozen=True)
class Role:
    """What an attention call inside a region attends to. The check finds it out."""

    # Its queries and keys are the shard. Otherwise the keys are a context, and the call stays local.
    is_sharded: bool = True
    # Where further tokens that every rank holds, such as a caption's, stand beside the shard's.
    joint: Literal["before", "after"] | None = None
    # What its mask spans: whole rows, the shard's keys, or the shard's queries and keys.
    mask: Literal["whole", "keys", "local"] = "whole"
