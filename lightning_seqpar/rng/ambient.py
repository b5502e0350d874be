"""The default generators of torch, Python and NumPy, taken together."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from lightning_seqpar.distributed.collectives import Group, broadcast_object
from lightning_seqpar.rng.seeds import CPU, derive_seed, get_state, seeded_state, set_state


def ambient_state(device: torch.device) -> dict[str, Any]:
    """The state of torch's, Python's and NumPy's default generators, as types that a checkpoint may hold."""
    kind, keys, *rest = np.random.get_state(legacy=True)
    return {
        "torch": {each.type: get_state(each) for each in {CPU, device}},
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
    }


def ambient_checksum(device: torch.device) -> int:
    _, keys, *rest = np.random.get_state(legacy=True)
    parts = [get_state(CPU).numpy(), get_state(device).numpy(), np.asarray(keys)]
    # Python hashes a tuple of integers alike in every process.
    return zlib.crc32(repr(([zlib.crc32(part.data) for part in parts], rest, hash(random.getstate()[1]))).encode())


def set_ambient_state(state: dict[str, Any], device: torch.device) -> None:
    for each in {CPU, device}:
        if each.type in state["torch"]:
            set_state(each, state["torch"][each.type])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])


def seed_ambient(seed: int, device: torch.device) -> None:
    for each in {CPU, device}:
        set_state(each, seeded_state(each, derive_seed(seed, each.type)))
    random.seed(derive_seed(seed, "python"))
    np.random.seed(derive_seed(seed, "numpy") % 2**32)


def share_ambient_state(group: Group, device: torch.device) -> None:
    """Give every rank of the group the generators of its first."""
    if group is not None:
        set_ambient_state(broadcast_object(ambient_state(device), group), device)


@contextmanager
def restoring_ambient(device: torch.device) -> Iterator[None]:
    state = ambient_state(device)
    try:
        yield
    finally:
        set_ambient_state(state, device)
