"""The token-wise test: a token's values must not depend on which other tokens are there, or on where it stands."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.layout.host import to_device
from lightning_seqpar.verify.trial import Subject, Trace, spread


class Axis(NamedTuple):
    """Where a tensor has its tokens."""

    dim: int
    # How often the tokens repeat along it, as when rows are flattened into it.
    repeats: int
    # Entries beside the tokens, in joint attention.
    extra: int


class Form(NamedTuple):
    """Choices that shapes leave open, and that hold for a whole trial."""

    is_sequence_major: bool = False
    is_extra_first: bool = False


def token_axis(short: torch.Size, long: torch.Size, counts: tuple[int, int]) -> Axis | None:
    """From a tensor's shapes in two trials."""
    dims = (
        [dim for dim, (a, b) in enumerate(zip(short, long, strict=True)) if a != b] if len(short) == len(long) else []
    )
    if len(dims) != 1:
        return None
    repeats, rest = divmod(long[dims[0]] - short[dims[0]], counts[1] - counts[0])
    extra = short[dims[0]] - repeats * counts[0]
    return (
        Axis(dims[0], repeats, extra)
        if not rest and repeats > 0 and extra >= 0 and (repeats == 1 or not extra)
        else None
    )


class Watcher:
    """Keeps of each tensor of a longer trial what the shortest trial has too."""

    def __init__(self, short: Trace, count: int, form: Form, at: np.ndarray | None = None) -> None:
        self.short, self.count, self.form = short, count, form
        self.at = spread(short.count, count) if at is None else at
        self.axes: dict[tuple, Axis] = {}

    def __call__(self, key: tuple, x: Tensor) -> Tensor | None:
        shape = self.short.shapes.get(key)
        if shape == x.shape:
            return x
        axis = None if shape is None else token_axis(shape, x.shape, (self.short.count, self.count))
        if axis is None:
            return None
        self.axes[key] = axis
        repeats, extra = np.arange(axis.repeats), np.arange(axis.extra)
        if axis.extra:
            parts = (extra, self.at + axis.extra) if self.form.is_extra_first else (self.at, extra + self.count)
            index = np.concatenate(parts)
        elif self.form.is_sequence_major:
            index = (self.at[:, None] * axis.repeats + repeats).ravel()
        else:
            index = (repeats[:, None] * self.count + self.at).ravel()
        return x.index_select(axis.dim, to_device(index, x.device))


class Difference(NamedTuple):
    key: tuple
    error: float
    is_per_token: bool
    # The last module before it that agreed.
    after: str | None


def multiplies_coarsely(*, convolutions: bool = False) -> bool:
    """Whether fp32 products are made with fewer bits, as cuDNN's convolutions are by default."""
    backends = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    backends += [torch.backends.cudnn.conv] * (convolutions and torch.cuda.is_available())  # type: ignore[attr-defined]
    return any(backend.fp32_precision in ("tf32", "bf16") for backend in backends)


def is_imprecise(subject: Subject) -> bool:
    return subject.has_16_bit_weights or multiplies_coarsely()


def first_difference(subject: Subject, one: Trace, other: Trace, axes: dict[tuple, Axis]) -> Difference | None:
    """In the order in which the module computed them."""
    keys = [key for key, x in one.values.items() if key in other.values and _is_compared(key, x, axes.get(key))]
    if not keys:
        return None
    # Rounding may flip a router's choice for a few tokens.
    tolerance, flips = (4e-2, 0.25) if is_imprecise(subject) else (1e-3, 0.0)
    errors = torch.stack([_error(one.values[key], other.values[key], axes.get(key), flips) for key in keys]).tolist()
    after = None
    for key, error in zip(keys, errors, strict=True):
        if error > tolerance:
            return Difference(key, error, key in axes, after)
        after = key[1] if key[0] == "module" else after
    return None


def _is_compared(key: tuple, x: Tensor, axis: Axis | None) -> bool:
    if key[0] == "kept":
        # A table that is kept for each length is the module's own business.
        return axis is None and x.numel() > 0
    if key[0] == "module":
        return axis is not None and axis.repeats == 1 and x.ndim >= 2 + x.is_floating_point() - (axis.dim == 0)
    return x.numel() > 0


def _error(a: Tensor, b: Tensor, axis: Axis | None, flips: float) -> Tensor:
    """The relative error of the worst token, leaving out a share ``flips`` of the tokens."""
    a, b = (torch.view_as_real(x) if x.is_complex() else x for x in (a, b))
    dim = None if axis is None else axis.dim
    a, b = (x.float().nan_to_num(0, 1e4, -1e4).clamp(-1e15, 1e15) for x in (a, b))
    if dim is None:
        return (a - b).norm() / a.norm().clamp(min=1e-12)
    # Each row's tokens count by themselves.
    a, b = (x.movedim(dim, 0).reshape(x.shape[dim] * (len(x) if dim else 1), -1) for x in (a, b))
    errors = (a - b).norm(dim=1) / torch.maximum(a.norm(dim=1), a.norm() / len(a) ** 0.5).clamp(min=1e-12)
    return errors.sort().values[len(errors) - 1 - int(flips * len(errors))]
