"""Seeds for separate random streams."""

import hashlib

import torch


def derive_seed(*parts: int | str) -> int:
    """Hash the parts into a 63-bit seed. Adding them instead would give (rank 1, index 0) the seed of (0, 1)."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def draw_seed(*parts: int | str) -> int:
    """One draw of the ambient CPU generator, hashed with the parts.

    Activation checkpointing rewinds that generator, so a recomputation gets the same seed.
    """
    return derive_seed(int(torch.randint(2**62, (), device="cpu")), *parts)
