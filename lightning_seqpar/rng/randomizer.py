"""Random streams with a state of their own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch.utils.module_tracker import ModuleTracker

from lightning_seqpar.distributed.collectives import Group, broadcast_object, gather_objects, group_rank
from lightning_seqpar.rng.seeds import CPU, derive_seed, get_state, restoring, seeded_state, set_state


class Randomizer:
    """A random stream apart from the ambient one, with a CPU and a device generator.

    Args:
        seed: The stream's seed.
        device: The device that it draws on; by default the current accelerator, or the CPU.
    """

    _index: ClassVar[int] = 0

    def __init__(self, seed: int, device: torch.device | str | None = None) -> None:
        self.seed = seed
        self.device = torch.device(device or torch.accelerator.current_accelerator(check_available=True) or CPU)
        self._states = {each.type: seeded_state(each, derive_seed(seed, each.type)) for each in {CPU, self.device}}

    @classmethod
    def create(
        cls,
        seed: int,
        group: Group = None,
        *,
        by_rank: bool = True,
        by_index: bool = True,
        device: torch.device | str | None = None,
    ) -> "Randomizer":
        """A stream that differs between the ranks of ``group``, and from the streams created before it.

        Args:
            seed: The base seed.
            group: The ranks; ``None`` is the default group.
            by_rank: Hash this rank into the seed.
            by_index: Hash the index into the seed, and increment it. All ranks of the group must have the same index.
            device: As in the constructor.
        """
        index = -1
        if by_index:
            if not cls.is_index_synchronized(group):
                raise RuntimeError(
                    "The ranks have created different numbers of Randomizers, so their streams would not match up. "
                    "Create the same ones on every rank, or call `Randomizer.synchronize_index(group)`."
                )
            index = cls.index()
            cls.increment_index()
        return cls(derive_seed(seed, group_rank(_or_default(group)) if by_rank else -1, index), device)

    @contextmanager
    def fork_rng(self, enable_cpu: bool = False) -> Iterator[None]:
        """Draw from this stream on the device, and with ``enable_cpu`` on the CPU too. The stream advances."""
        if ModuleTracker().is_bw:
            raise RuntimeError(
                "`Randomizer.fork_rng()` was entered during recomputation, where it would draw other numbers than in "
                "forward. Inside checkpointed code use `self.shard_rng()`, or draw before that code."
            )
        devices = {self.device, CPU} if enable_cpu else {self.device}
        with restoring(devices):
            for device in devices:
                set_state(device, self._states[device.type])
            try:
                yield
            finally:
                self._states |= {device.type: get_state(device) for device in devices}

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "states": {kind: state.clone() for kind, state in self._states.items()}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seed = state_dict["seed"]
        self._states |= {kind: state.cpu().clone() for kind, state in state_dict["states"].items()}

    @staticmethod
    def index() -> int:
        """How many streams this process has created by index."""
        return Randomizer._index

    @staticmethod
    def increment_index() -> None:
        Randomizer._index += 1

    @staticmethod
    def reset_index() -> None:
        Randomizer._index = 0

    @staticmethod
    def is_index_synchronized(group: Group = None) -> bool:
        return len(set(gather_objects(Randomizer._index, _or_default(group)))) == 1

    @staticmethod
    def synchronize_index(group: Group = None) -> None:
        """Take the index of the group's first rank."""
        Randomizer._index = broadcast_object(Randomizer._index, _or_default(group))


def _or_default(group: Group) -> Group:
    return dist.group.WORLD if group is None and dist.is_initialized() else group
