"""What a checkpointed block keeps for backward, on the device or in pinned host memory."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# torch rounds each pinned allocation up to a power of two, so a large tensor is stored in chunks of one.
_CHUNK_BYTES = 2**26


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


class _Storage:
    """The bytes under one or more kept tensors."""

    def __init__(self, x: Tensor) -> None:
        self.device, self.size = x.device, x.untyped_storage().nbytes()
        self.on_device: Tensor | None = x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())
        self.on_host: list[Tensor] = []
        self._copying: Any = None

    def store(self) -> None:
        assert self.on_device is not None
        chunks = self.on_device.split(_CHUNK_BYTES)
        self.on_host = [torch.empty(len(chunk), dtype=torch.uint8, device="cpu", pin_memory=True) for chunk in chunks]
        self._copy(self.on_host, chunks)

    def fetch(self) -> None:
        if self.on_device is None:
            self.on_device = torch.empty(self.size, dtype=torch.uint8, device=self.device)
            self._copy(self.on_device.split(_CHUNK_BYTES), self.on_host)

    def drop(self) -> None:
        self.wait()
        self.on_device = None

    def wait(self) -> None:
        """The device's main stream waits for the copy. Only then may it read the memory, or use it for other things."""
        if self._copying is not None:
            torch.get_device_module(self.device).current_stream(self.device).wait_event(self._copying)
            self._copying = None

    __del__ = wait

    def _copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        module, side = torch.get_device_module(self.device), _side_stream(self.device)
        side.wait_stream(module.current_stream(self.device))
        with module.stream(side):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        self._copying = side.record_event()


class Kept:
    """A tensor's values, for a recomputation."""

    def __init__(self, shelf: "Shelf", x: Tensor) -> None:
        self.shelf, self.requires_grad = shelf, x.requires_grad
        self._tensor: Tensor | None = x.detach()
        self._storage: _Storage | None = None
        self._version = x._version
        self._form = x.dtype, x.storage_offset(), x.shape, x.stride()

    def get(self) -> Tensor:
        x = self._tensor
        if x is None:
            assert self._storage is not None
            self.shelf.open()
            self._storage.wait()
            memory, (dtype, *view) = self._storage.on_device, self._form
            assert memory is not None
            x = memory.new_empty(0, dtype=dtype).set_(memory.untyped_storage(), *view)
        elif x._version != self._version:
            raise RuntimeError("A tensor that activation checkpointing has kept for a block was changed in place.")
        return x.detach().requires_grad_(self.requires_grad)


class Shelf:
    """The tensors of one call of a block that may leave the device."""

    def __init__(self) -> None:
        self._storages: weakref.WeakSet[_Storage] = weakref.WeakSet()
        self.earlier: weakref.ref[Shelf] | None = None
        self.later: weakref.ref[Shelf] | None = None

    def store(self, kept: Sequence[Kept]) -> None:
        """Start copying. Views of one storage share its copy."""
        storages: dict[Any, _Storage] = {}
        for each in kept:
            assert each._tensor is not None
            if (key := each._tensor.untyped_storage()) not in storages:
                storages[key] = _Storage(each._tensor)
                storages[key].store()
            each._tensor, each._storage = None, storages[key]
        self._storages.update(storages.values())

    @property
    def size(self) -> int:
        return sum(storage.size for storage in self._storages)

    def open(self) -> None:
        """Backward has reached this block, so the later one is done and the earlier one is next."""
        earlier, later = (None if each is None else each() for each in (self.earlier, self.later))
        if later is not None:
            later.drop()
        for shelf in filter(None, (self, earlier)):
            for storage in shelf._storages:
                storage.fetch()

    def drop(self) -> None:
        for storage in self._storages:
            storage.drop()


class Offloader:
    """The shelves of a step, in the order of their blocks."""

    def __init__(self) -> None:
        self._shelves: list[weakref.ref[Shelf]] = []

    def add(self, shelf: Shelf, kept: Sequence[Kept], blocks_left: int, room: float) -> None:
        """Call after a block's forward. Its copies run beside the next block, and leave the device after that."""
        alive = list(filter(None, (each() for each in self._shelves)))
        own = sum(each.nbytes() for each in {each.get().untyped_storage() for each in kept})
        if (needed := sum(each.size for each in alive) + blocks_left * own) > room:
            raise MemoryError(
                f"`activation_offload=True` needs {needed / 2**30:,.2f} GiB of host memory for each rank, and this "
                f"host has {room / 2**30:,.2f} GiB for each. Use `activation_checkpointing='lean'`, "
                "`precision='bf16-true'`, shorter rows or more hosts."
            )
        if alive:
            alive[-1].drop()
            alive[-1].later, shelf.earlier = weakref.ref(shelf), weakref.ref(alive[-1])
        shelf.store(kept)
        self._shelves.append(weakref.ref(shelf))
