"""Moving small tensors between host and device without making the host wait.

A host that waits for the device cannot queue further work, so the device then idles.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def to_device(values: np.ndarray | Tensor, device: torch.device | str) -> Tensor:
    """Queue an upload. From memory that is not pinned, it could still wait for the device's earlier work."""
    x = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    return (x.pin_memory() if torch.device(device).type in ("cuda", "npu") else x).to(device, non_blocking=True)


class HostCopies:
    """The host's copies of one step's device tensors. A copy counts until its tensor is changed in place."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Tensor, int, Tensor]] = {}

    def add(self, x: Tensor, copy: Tensor) -> None:
        # An inference tensor has no version to show a change.
        if not x.is_cpu and not x.is_inference() and not x.requires_grad:
            self._copies[id(x)] = x, x._version, copy

    def upload(self, copy: Tensor, device: torch.device) -> Tensor:
        with torch.inference_mode(False):
            x = to_device(copy, device)
        self.add(x, copy)
        return x

    def nearest(self, x: Tensor) -> Tensor:
        """The host's copy if there is one, and otherwise ``x``."""
        base = x if id(x) in self._copies or x._base is None else x._base
        _, version, copy = self._copies.get(id(base), (x, None, x))
        if version is None or version != x._version:
            return x
        if base is x:
            return copy
        # A slice or a view, such as `labels[:, 1:]`, is the same view of the copy.
        if x.dtype != base.dtype or base.stride() != copy.stride():
            return x
        return copy.as_strided(x.shape, x.stride(), copy.storage_offset() + x.storage_offset() - base.storage_offset())

    def read(self, x: Tensor) -> Tensor:
        return self.read_all([x])[0]

    def read_all(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The tensors on the host. Those that it has no copy of are fetched together, with one wait."""
        copies = [self.nearest(x) for x in tensors]
        if missing := [index for index, x in enumerate(copies) if not x.is_cpu]:
            parts = [as_bytes(tensors[index]) for index in missing]
            for index, part in zip(missing, torch.cat(parts).cpu().split([len(x) for x in parts]), strict=True):
                x = tensors[index]
                copies[index] = part.clone().view(x.dtype).view(x.shape)
                self.add(x, copies[index])
        return copies


def as_bytes(x: Tensor) -> Tensor:
    flat = x.detach().flatten()
    # torch calls a lone element contiguous whatever its stride, but will not view it as bytes.
    return (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
