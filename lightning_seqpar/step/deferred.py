"""A head's output, such as logits, kept as the head's input until something reads it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lightning_seqpar.distributed.gradients import local
from lightning_seqpar.loss.head import Head, LossOptions


@dataclass(frozen=True, eq=False)
class Deferred:
    """How to compute rows of the output from rows of the input."""

    compute: Callable[[Tensor], Tensor]
    features: tuple[int, ...]
    dtype: torch.dtype
    # Every tensor that `compute` reads beside its input, with the version that it had.
    weights: tuple[tuple[Tensor, int], ...]
    # Equal for two outputs that are computed alike.
    recipe: tuple
    # The same computation, as long as the chunked loss can do it by itself.
    head: Head | None
    is_log_softmax: bool = False
    autocast: tuple[str, torch.dtype | None] = ("cpu", None)
    # The random stream of a head with dropout.
    stream: Callable[[], AbstractContextManager] = nullcontext
    options: LossOptions = field(default_factory=LossOptions)
    # Shared by all that is derived from one call of the head: the scores that the loss has computed.
    memo: dict[str, Any] = field(default_factory=dict)

    def then(
        self, function: Callable[[Tensor], Tensor], step: tuple, sample: Tensor, reads: list[Tensor]
    ) -> "Deferred":
        """With a further operation on the rows, of whose result ``sample`` is one."""
        return replace(
            self,
            compute=function,
            features=tuple(sample.shape[1:]),
            dtype=sample.dtype,
            weights=self.weights + versioned(reads),
            recipe=(*self.recipe, step),
            head=None,
            is_log_softmax=False,
        )

    @contextmanager
    def running(self, needs_gradient: bool) -> Iterator[None]:
        """Compute as the head's call would have."""
        if any(_has_changed(x, version) for x, version in self.weights):
            raise RuntimeError(
                "These logits were never computed, and the head's weights have changed since. To keep logits beyond "
                "the step, return them from it or call `.clone()` on them inside it."
            )
        kind, dtype = self.autocast
        with (
            torch.autocast(kind, dtype, dtype is not None),
            torch.set_grad_enabled(needs_gradient and torch.is_grad_enabled()),
            self.stream(),
        ):
            yield


def _has_changed(x: Tensor, version: int) -> bool:
    is_freed = (own := local(x.detach())).numel() > 0 and own.untyped_storage().size() == 0
    return is_freed or (not x.is_inference() and x._version != version)


def versioned(tensors: list[Tensor]) -> tuple[tuple[Tensor, int], ...]:
    return tuple((x, 0 if x.is_inference() else x._version) for x in tensors)


def autocast_state(device: torch.device) -> tuple[str, torch.dtype | None]:
    return device.type, torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def follow_head(before: Deferred, after: Deferred, name: str, arguments: tuple) -> Deferred:
    """Keep the head's description through the scaling, soft cap and casts that models apply to their logits."""
    head, number = before.head, arguments[0] if len(arguments) == 1 and isinstance(arguments[0], int | float) else None
    if name == "cast" and after.dtype.is_floating_point:
        return replace(after, head=head, is_log_softmax=before.is_log_softmax)
    if head is None or before.is_log_softmax:
        return after
    if name == "log_softmax":
        return replace(after, head=head, is_log_softmax=True)
    if name in ("mul", "rmul", "div", "truediv") and number:
        factor = 1 / number if "div" in name else number
        return replace(
            after, head=replace(head, scale=head.scale * factor, softcap=head.softcap and head.softcap * factor)
        )
    if name == "tanh" and head.softcap is None:
        return replace(after, head=replace(head, softcap=1.0))
    return after
