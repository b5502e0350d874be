"""A checkpoint's file, and the version of what the library puts into it."""

import os
from pathlib import Path
from typing import Any

import torch

FORMAT_VERSION = 2


def check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise RuntimeError(
            f"The checkpoint has lightning_seqpar's format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade lightning_seqpar."
        )


def save_file(checkpoint: dict[str, Any], path: Path) -> None:
    """Write beside the target and rename, so that a save which is killed leaves the old file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load_file(path: Path, weights_only: bool | None) -> dict[str, Any]:
    """Mapped, not read: each rank touches only its own part, and ranks of a node share the pages."""
    return torch.load(path, map_location=lambda storage, _: storage, weights_only=weights_only, mmap=True)
