"""Averaging gradients in buckets while backward still runs, for whichever parameters are trainable at the time."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from lightning_seqpar.distributed.collectives import gather_objects
from lightning_seqpar.distributed.gradients import in_buckets, local, reduce_gradients, used_on_any_rank

# Alternating optimizers each have their own set of trainable parameters.
_PLANS_KEPT = 8


class Bucket:
    """Gradients as views of one flat tensor. It has the methods of DDP's bucket, for communication hooks."""

    def __init__(self, number: int, members: list[Tensor], is_last: bool) -> None:
        self._number, self._members, self._is_last = number, members, is_last
        for parameter in members:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        own = [local(parameter.grad) for parameter in members]  # type: ignore[arg-type]
        self._flat = torch.cat([gradient.flatten() for gradient in own])
        parts = self._flat.split([gradient.numel() for gradient in own])
        self._pairs = [(gradient, part.view_as(gradient)) for gradient, part in zip(own, parts, strict=True)]
        for gradient, part in self._pairs:
            # Frees the old memory. Fused optimizers want the parameter's own strides, so other layouts are copied back.
            if gradient.is_contiguous():
                gradient.data = part

    def take(self, mean: Tensor | None) -> None:
        """``mean`` is a hook's result."""
        if mean is not None and mean is not self._flat:
            self._flat.copy_(mean)
        for gradient, part in self._pairs:
            if not gradient.is_contiguous():
                gradient.copy_(part)

    def index(self) -> int:
        return self._number

    def is_last(self) -> bool:
        return self._is_last

    def buffer(self) -> Tensor:
        return vars(self).get("_replaced", self._flat)

    def set_buffer(self, buffer: Tensor) -> None:
        self._replaced = buffer

    def parameters(self) -> list[Tensor]:
        return self._members

    def gradients(self) -> list[Tensor]:
        return [part for _, part in self._pairs]


@dataclass(frozen=True)
class _Plan:
    buckets: list[list[Tensor]]
    # How often backward adds to each of their gradients. Reentrant checkpointing makes that more than once.
    additions: Counter[Tensor]


class OverlappedMean:
    """The first backward over a set of parameters shows the order of their gradients, and later ones overlap by it.

    Every rank sends the same buckets in the same order, with zeros for a gradient that it lacks.
    """

    def __init__(self, group: ProcessGroup, bucket_bytes: int, hook: Callable[[Bucket], Any] | None = None) -> None:
        self.group, self.bucket_bytes, self.hook = group, bucket_bytes, hook
        self._plans: dict[frozenset[Tensor], _Plan] = {}

    @contextmanager
    def of(self, parameters: list[Tensor]) -> Iterator[None]:
        """Run a backward inside. Afterwards each gradient is the group's mean, or None if no rank has one."""
        key = frozenset(parameters)
        backward = _Backward(self, self._plans.get(key, _Plan([], Counter())))
        with ExitStack() as hooks:
            for parameter in parameters:
                if parameter.requires_grad and _has_fixed_layout(parameter):
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(backward.note))
            yield
        backward.finish()
        reduce_gradients([x for x in parameters if x not in backward.plan.additions], self.group, mean=True)
        if key not in self._plans:
            self._plans = dict(list(self._plans.items())[1 - _PLANS_KEPT :])
            self._plans[key] = self._learn(parameters, backward.additions)

    def _learn(self, parameters: list[Tensor], additions: Counter[Tensor]) -> _Plan:
        numbers = {parameter: number for number, parameter in enumerate(parameters)}
        own = {numbers[x]: count for x, count in additions.items() if x.grad is not None and not x.grad.is_sparse}
        every = gather_objects(own, self.group)
        # A parameter that a rank has left unused would hold up all buckets after its own.
        used = [number for number in every[0] if all(number in each for each in every)]
        counts = Counter({parameters[number]: max(each[number] for each in every) for number in used})
        return _Plan(list(in_buckets(list(counts), self.bucket_bytes)), counts)


class _Backward:
    def __init__(self, owner: OverlappedMean, plan: _Plan) -> None:
        self.owner, self.plan = owner, plan
        # In the order in which the gradients were last added to.
        self.additions: Counter[Tensor] = Counter()
        self._waiting = deque(deque(members) for members in plan.buckets)
        self._sent: list[tuple[Bucket, Any]] = []
        self._had_gradient: dict[Tensor, bool] = {}

    def note(self, parameter: Tensor) -> None:
        if parameter in self._had_gradient:
            raise RuntimeError(
                "Backward has added to a gradient that was already being averaged: reentrant activation checkpointing "
                "uses a parameter more often than in the first step. Pass `use_reentrant=False`."
            )
        self.additions[parameter] = self.additions.pop(parameter, 0) + 1
        while self._waiting:
            members = self._waiting[0]
            while members and self.additions[members[0]] >= self.plan.additions[members[0]]:
                members.popleft()
            if members:
                return
            self._send()

    def _send(self) -> None:
        self._waiting.popleft()
        members, group, hook = self.plan.buckets[len(self._sent)], self.owner.group, self.owner.hook
        self._had_gradient |= {parameter: parameter.grad is not None for parameter in members}
        with torch.no_grad(), torch._C.DisableTorchFunction():
            bucket = Bucket(len(self._sent), members, not self._waiting)
            if hook is None:
                work = dist.all_reduce(bucket.buffer().div_(group.size()), group=group, async_op=True)
            else:
                work = hook(bucket)
        self._sent.append((bucket, work))

    @torch.no_grad()
    def finish(self) -> None:
        while self._waiting:
            self._send()
        # No earlier: a rank whose backward has missed a gradient sends its buckets only here.
        for bucket, work in self._sent:
            result = work.wait()
            bucket.take(None if self.owner.hook is None else result)
        for parameter, is_used in used_on_any_rank(self._had_gradient, self.owner.group).items():
            # As on one device, the optimizer then leaves it alone.
            parameter.grad = parameter.grad if is_used else None


def _has_fixed_layout(parameter: Tensor) -> bool:
    """The gradient of a replicated DTensor may be a partial sum or a whole one."""
    return not isinstance(parameter, DTensor) or not any(how.is_replicate() for how in parameter.placements)
