"""Mixed precision and clipping, where parameters are sharded or must stay precise."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.plugins import Precision
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_seqpar.distributed.gradients import gradient_norm, local, parameters_of, working_device
from lightning_seqpar.step.swaps import Swaps


def autocast_dtype(plugin: Any) -> torch.dtype | None:
    return {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(plugin.precision)


@contextmanager
def readable_matmul_precision() -> Iterator[None]:
    """Lightning sets a GPU up with `get_float32_matmul_precision()`, which raises after `fp32_precision = "tf32"`."""
    backends: tuple[Any, ...] = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    try:
        torch.get_float32_matmul_precision()
        changed = []
    except RuntimeError:
        # The older setter brings torch's two records of this setting into agreement.
        torch.set_float32_matmul_precision("high" if before[0] == "tf32" else "highest")
        changed = list(zip(backends, before, strict=True))
    try:
        yield
    finally:
        for backend, precision in changed:
            backend.fp32_precision = precision


def keep_rope_precise(convert: Callable, module: nn.Module) -> nn.Module:
    """In bf16 a rotary frequency is off by 0.4%, which at position 100,000 is many turns."""
    kept = [
        (owner, name, buffer)
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False)
        if "inv_freq" in name
    ]
    converted = convert(module)
    for owner, name, buffer in kept:
        owner._buffers[name] = buffer
    return converted


def adapt_to_shards(plugin: Precision, swaps: Swaps) -> None:
    """torch's own clipping and unscaling cannot take a mix of plain tensors and DTensors of several meshes."""
    swaps.set(plugin, "clip_grad_by_norm", _clip_by_norm)
    swaps.set(plugin, "clip_grad_by_value", clip_by_value)
    unscale_shards(plugin, swaps)


def unscale_shards(plugin: Any, swaps: Swaps) -> None:
    if (scaler := getattr(plugin, "scaler", None)) is not None:
        swaps.wrap(scaler, _unscale, method="_unscale_grads_")


def _local_gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [local(parameter.grad) for parameter in parameters if parameter.grad is not None]


def _clip_by_norm(optimizer: Optimizer, clip_val: float) -> None:
    clip_to_norm(optimizer, clip_val, gradient_norm(parameters_of(optimizer)))


@torch.no_grad()
def clip_to_norm(optimizer: Optimizer, largest: float, norm: Tensor) -> None:
    gradients, factor = _local_gradients(parameters_of(optimizer)), (largest / (norm + 1e-6)).clamp(max=1)
    for device in {x.device for x in gradients}:
        torch._foreach_mul_([x for x in gradients if x.device == device], factor.to(device))


@torch.no_grad()
def clip_by_value(optimizer: Optimizer, clip_val: float) -> None:
    for gradient in _local_gradients(parameters_of(optimizer)):
        gradient.clamp_(-clip_val, clip_val)


@torch.no_grad()
def _unscale(unscale: Callable, optimizer: Optimizer, *args: Any) -> dict[torch.device, Tensor]:
    """Unscale the local shards, and let every rank skip the step if any has overflowed."""
    shards = []
    for gradient in _local_gradients(parameters_of(optimizer)):
        shards.append(gradient.detach())
        shards[-1].grad = gradient
    overflows = unscale(SimpleNamespace(param_groups=[{"params": shards}]), *args)
    for overflow in overflows.values():
        on_device = overflow.to(working_device(parameters_of(optimizer)[0]))
        dist.all_reduce(on_device, dist.ReduceOp.MAX)
        overflow.copy_(on_device)
    return overflows
