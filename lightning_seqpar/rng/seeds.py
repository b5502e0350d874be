"""Seeds and generator states for separate random streams."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

CPU = torch.device("cpu")


def derive_seed(*parts: int | str | bytes) -> int:
    """Hash the parts into a 63-bit seed. Adding them instead would give (rank 1, index 0) the seed of (0, 1)."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def draw_seed(*parts: int | str) -> int:
    """One draw of the ambient CPU generator, hashed with the parts.

    Activation checkpointing rewinds that generator, so a recomputation gets the same seed.
    """
    return derive_seed(int(torch.randint(2**62, (), device=CPU)), *parts)


def get_state(device: torch.device) -> Tensor:
    """The state of the device's default generator."""
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def set_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state.cpu())
    else:
        torch.get_device_module(device).set_rng_state(state.cpu(), device)


def seeded_state(device: torch.device, seed: int) -> Tensor:
    return torch.Generator(device).manual_seed(seed).get_state()


@contextmanager
def restoring(devices: Iterable[torch.device]) -> Iterator[None]:
    """Put the default generators back afterwards, after an exception too."""
    before = {device: get_state(device) for device in devices}
    try:
        yield
    finally:
        for device, state in before.items():
            set_state(device, state)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Draw from a stream with this seed, on the CPU and on the device."""
    with restoring({CPU, device}):
        for each in {CPU, device}:
            set_state(each, seeded_state(each, derive_seed(seed, each.type)))
        yield
