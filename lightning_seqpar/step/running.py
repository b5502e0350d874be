"""Running a step's body, and the backward passes that the body starts itself."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_seqpar.distributed.collectives import all_reduce, raw_all_reduce
from lightning_seqpar.layout.host import HostCopies
from lightning_seqpar.step.recomputation import tie_scopes
from lightning_seqpar.step.scope import Override, Scope, Step, active_scope, entered, in_backward, overriding
from lightning_seqpar.step.tensor import ShardGradient


class ShardingMismatchError(RuntimeError):
    """A model would give other results on shards than on whole sequences."""


def run_step(step: Step, body: Callable[[], Any]) -> Any:
    try:
        with entered(Scope(step)), overriding(step):
            output = body()
        _refuse_mask_faults(step)
        tie_scopes(step, output)
        return output
    finally:
        # The graph's hooks hold the step, and Python cannot collect a cycle that runs through the graph.
        step.scope_log.clear()
        step.whole_inputs.clear()
        step.host, step.weigher, step.reducing = HostCopies(), None, None
        for shard in step.shards:
            shard.forget_graphs()


def _refuse_mask_faults(step: Step) -> None:
    faults, step.mask_faults = step.mask_faults, []
    if faults:
        flags = raw_all_reduce(torch.stack([flag for flag, _ in faults]).int(), step.mesh.context, dist.ReduceOp.MAX)
        for is_faulty, (_, message) in zip(flags.tolist(), faults, strict=True):
            if is_faulty:
                raise ShardingMismatchError(message)


def _before_backward(step: Step, outputs: Any) -> None:
    _refuse_mask_faults(step)
    tie_scopes(step, outputs)
    if step.mesh.rendezvous is not None and step.local_shards:
        step.mesh.rendezvous.meet("a backward pass")


def _backward(function: Callable, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    scope = active_scope()
    if scope is not None and not in_backward() and scope.region is None:
        if scope.step.weigher is not None:
            scope.step.weigher.settle(outputs)
        _before_backward(scope.step, outputs)
        if scope.step.reducing is not None and not scope.is_whole:
            with scope.step.reducing():
                return function(outputs, *args, **kwargs)
    return function(outputs, *args, **kwargs)


def _grad(function: Callable, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Each rank's result covers its own tokens. As for the optimizer, the mean over the ranks is the gradient."""
    scope = active_scope()
    if scope is None or in_backward() or scope.region is not None or scope.is_whole:
        return function(outputs, inputs, *args, **kwargs)
    mesh = scope.step.mesh
    is_sharded = mesh.context is not None and bool(scope.step.local_shards)
    if any(isinstance(x, DTensor) or (mesh.tensor is not None and isinstance(x, nn.Parameter)) for x in inputs):
        raise NotImplementedError(
            "`torch.autograd.grad` cannot differentiate by parameters under FSDP or tensor parallelism, whose "
            "gradients are put together only in a backward pass. Call `backward` and read `.grad`."
        )
    if is_sharded and scope.is_local and not all(isinstance(x, nn.Parameter) for x in inputs):
        raise NotImplementedError(
            "In a step on shards, `torch.autograd.grad` cannot tell whether a tensor is a shard. Differentiate by "
            "parameters only, or let the step see whole batches with `batch_spec = 'auto'`."
        )
    _before_backward(scope.step, outputs)

    def finished(gradient: Tensor | None) -> Tensor | None:
        if isinstance(gradient, ShardGradient):
            return gradient.whole()
        return (
            gradient if gradient is None or not is_sharded else all_reduce(gradient, mesh.context) / mesh.context_size
        )

    return tuple(map(finished, function(outputs, inputs, *args, **kwargs)))


BACKWARD_OVERRIDES: dict[Callable, Override] = {
    Tensor.backward: _backward,
    torch.autograd.backward: _backward,
    torch.autograd.grad: _grad,
}
