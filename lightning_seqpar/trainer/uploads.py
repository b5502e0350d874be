"""Keeping the host's copy of a batch, so that planning, counting and checksums need not read from the device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_seqpar.layout.host import HostCopies


def transfer_batch(trainer: Any, copies: HostCopies, move: Callable[[], Any]) -> Any:
    """Run Lightning's transfer, and note what it uploads."""
    if trainer.strategy.root_device.type == "cpu" or _user_code_sees_batch(trainer):
        return move()
    with _NotingUploads(copies):
        return move()


def _user_code_sees_batch(trainer: Any) -> bool:
    """A hook may write to the device's batch in ways that leave no trace, as `torch.distributed.broadcast` does."""
    owners = [each for each in (trainer.lightning_module, trainer.datamodule) if each is not None]
    hooks = [
        getattr(owner, name) for owner in owners for name in ("transfer_batch_to_device", "on_after_batch_transfer")
    ]
    return has_batch_hook(trainer, "start") or _has_users(hooks)


def has_batch_hook(trainer: Any, moment: str) -> bool:
    """Whether user code runs at the ``"start"`` or the ``"end"`` of each batch of the current loop."""
    stage = "train" if trainer.training else "test" if trainer.testing else "predict" if trainer.predicting else None
    name = f"on_{stage or 'validation'}_batch_{moment}"
    return _has_users([getattr(each, name) for each in (trainer.lightning_module, *trainer.callbacks)])


def _has_users(hooks: list[Callable]) -> bool:
    return not all(
        str(getattr(hook, "__module__", "")).startswith(("lightning.", "lightning_seqpar.")) for hook in hooks
    )


class _NotingUploads(TorchFunctionMode):
    def __init__(self, copies: HostCopies) -> None:
        self.copies = copies

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function is not Tensor.to or not args[0].is_cpu or args[0].requires_grad:
            return function(*args, **kwargs or {})
        with torch.inference_mode(False):
            source, moved = args[0], function(*args, **kwargs or {})
        if moved.dtype == source.dtype:
            # A loader may fill the same memory again when the next batch is read ahead.
            self.copies.add(moved, source.clone() if source.ndim < 3 else source)
        return moved
