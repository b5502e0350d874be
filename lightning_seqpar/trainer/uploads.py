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
    stage = "train" if trainer.training else "test" if trainer.testing else "predict" if trainer.predicting else None
    module = trainer.lightning_module
    hooks = [getattr(each, f"on_{stage or 'validation'}_batch_start") for each in (module, *trainer.callbacks)]
    for owner in (module, trainer.datamodule) if trainer.datamodule is not None else (module,):
        hooks += [owner.transfer_batch_to_device, owner.on_after_batch_transfer]
    return not all(str(getattr(hook, "__module__", "")).startswith("lightning.") for hook in hooks)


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
