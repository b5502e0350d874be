"""Linear layers outside the blocks: they run on a sharded tensor's own rows, and a wide one waits to be read."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_seqpar.layout.tree import map_tensors
from lightning_seqpar.loss.head import Head, LossOptions
from lightning_seqpar.step.deferred import Deferred, autocast_state, versioned
from lightning_seqpar.step.operations import defer, is_token_major, linear_head, on_rows
from lightning_seqpar.step.streams import shard_stream
from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.step.tensor import ShardedTensor, gather


@dataclass(frozen=True)
class HeadSettings:
    options: LossOptions
    # The weights may be freed or updated before the step has read the logits.
    copies_weights: bool


def _is_plain(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward


def _linear_inside(module: nn.Module) -> Any:
    """The linear layer that a module is, or that peft's or litgpt's adapter is around."""
    if _is_plain(module):
        return module
    name = {"peft": "base_layer", "litgpt": "linear"}.get(type(module).__module__.partition(".")[0], "")
    inner = module._modules.get(name)
    return inner if inner is not None and _is_plain(inner) else None


def install_heads(modules: Iterable[nn.Module], settings: HeadSettings, swaps: Swaps) -> None:
    for module in modules:
        weights = (x for x in module.parameters(recurse=False) if isinstance(x, DTensor))
        if (
            "forward" not in vars(module)
            and module._forward_pre_hooks
            and any(x.device_mesh.mesh_dim_names == ("tensor",) for x in weights)
        ):
            # One of torch's parallel styles makes a DTensor of the input in a hook.
            swaps.wrap(module, _on_ordinary_tensors, method="_call_impl")
        elif _linear_inside(module) is not None:
            swaps.wrap(module, _run_linear, module, settings)


def _on_ordinary_tensors(call: Callable, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = map_tensors((args, kwargs), gather)
    return call(*args, **kwargs)


def _run_linear(module: nn.Module, settings: HeadSettings, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs or not isinstance(args[0], ShardedTensor):
        return forward(*args, **kwargs)
    return _on_sharded(module, settings, forward, args[0])


@torch.compiler.disable
def _on_sharded(module: nn.Module, settings: HeadSettings, forward: Callable, x: ShardedTensor) -> Tensor:
    if not is_token_major(x):
        return forward(gather(x, "a linear layer"))
    is_deferrable = not getattr(module, "splits_features", False) and (_is_plain(module) or not settings.copies_weights)
    if is_deferrable and _linear_inside(module).weight.shape[0] > x.shape[-1]:
        deferred = replace(describe_head(module, forward, x, settings.copies_weights), options=settings.options)
        if (result := defer(x, deferred)) is not None:
            return result
    return on_rows(x, forward)


def describe_head(module: Any, forward: Callable, x: Tensor, copies_weights: bool = False) -> Deferred:
    """What any module that maps hidden states to logits would compute."""
    linear, (kind, dtype) = _linear_inside(module) or module, autocast_state(x.device)
    if _is_plain(module) and not isinstance(module.weight, DTensor):
        copies = [each if each is None or not copies_weights else each.clone() for each in (module.weight, module.bias)]
        return replace(linear_head(x, *copies), recipe=(id(module),))
    head = Head.of(module.weight, module.bias) if _is_plain(module) else None
    weights = versioned(list(module.parameters()))
    deferred = Deferred(
        forward, (len(linear.weight),), dtype or x.dtype, weights, (id(module),), head, autocast=(kind, dtype)
    )
    has_dropout = any(isinstance(each, nn.Dropout) and each.p and each.training for each in module.modules())
    if has_dropout and isinstance(x, ShardedTensor):
        deferred = replace(deferred, stream=partial(shard_stream, x.parts.placement.mesh, x.device))
    return deferred
