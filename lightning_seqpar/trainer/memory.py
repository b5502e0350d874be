"""The settings that save device memory, in the order to try them, and the host memory that they may take."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from lightning_seqpar.distributed.gradients import is_offloaded, local

# Loaders and the processes themselves grow after set-up.
_SHARE_OF_HOST = 0.9
# A weight comes with its gradient and Adam's two moments.
TRAINING_COPIES = 4


@dataclass(frozen=True)
class Savings:
    """The strategy's options of these names."""

    fsdp: bool = False
    activation_checkpointing: bool | str = False
    activation_offload: bool = False
    optimizer_offload: bool = False

    def next(self) -> "Savings | None":
        """With one more saving, the one that costs the least time."""
        if not self.fsdp:
            return replace(self, fsdp=True)
        if self.activation_checkpointing != "lean":
            return replace(self, activation_checkpointing="lean" if self.activation_checkpointing else "fast")
        if not self.activation_offload:
            return replace(self, activation_offload=True)
        return None if self.optimizer_offload else replace(self, optimizer_offload=True)

    def beyond(self, other: "Savings") -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value != getattr(other, name)}


def advise_on_memory(error: BaseException, strategy: Any) -> None:
    """Add a note with the next setting to a device's out-of-memory error."""
    if not isinstance(error, torch.OutOfMemoryError):
        return
    settings, ranks = strategy.settings, strategy.mesh.data_size * strategy.mesh.context_size
    # One rank has nothing to shard, and a module's own `fully_shard` has its own offload.
    has_offload = strategy.optimizer_offload or strategy.fsdp == "manual"
    is_sharded = bool(strategy.fsdp) or ranks == 1
    now = Savings(is_sharded, settings.activation_checkpointing, settings.activation_offload, has_offload)
    if (then := now.next()) is None:
        advice = "more devices in each context group, `precision='bf16-true'` or shorter rows"
    else:
        options = {"fsdp": True} if then.optimizer_offload and not strategy.fsdp else {}
        advice = ", ".join(f"{name}={value!r}" for name, value in (options | then.beyond(now)).items())
        advice = f"`{advice}` in the strategy"
    note = f"Try {advice}. `lightning-seqpar plan --memory` estimates what fits."
    if note not in getattr(error, "__notes__", ()):
        error.add_note(note)


def host_memory() -> float:
    """The free bytes of this host, or of its container."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        group = Path("/sys/fs/cgroup")
        usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        # The rest of a container's usage is cached files, which give way.
        free = min(free, int((group / "memory.max").read_text()) - int(usage["anon"]) - int(usage["shmem"]))
    return _SHARE_OF_HOST * free


def room_for_activations(parameters: Iterable[Tensor], room: float) -> float:
    """What is left of a rank's ``room`` on the host once offloaded weights have gradients and optimizer state."""
    offloaded = [x for x in parameters if is_offloaded(x) and x.requires_grad]
    needed = (TRAINING_COPIES - 1) * sum(local(x).nbytes for x in offloaded)
    if needed > room:
        raise MemoryError(
            f"Offloading the optimizer needs {needed / 2**30:,.2f} GiB of host memory for each rank, and this host has "
            f"{room / 2**30:,.2f} GiB for each. Turn `optimizer_offload` off, or use more hosts."
        )
    return room - needed
