"""Choosing a kernel."""

import logging
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_seqpar.kernels.check import SMALL, KernelCheckError, check_at_size, check_small, mask_kinds
from lightning_seqpar.kernels.cpu import CpuKernel
from lightning_seqpar.kernels.cuda import CudnnKernel, EfficientKernel
from lightning_seqpar.kernels.flash import FlashKernel, InstalledFlashKernel
from lightning_seqpar.kernels.flex import FlexKernel
from lightning_seqpar.kernels.fused import FusedKernel
from lightning_seqpar.kernels.interface import Blocks, Kernel, Scoring
from lightning_seqpar.kernels.npu import NpuKernel
from lightning_seqpar.kernels.portable import PortableKernel

log = logging.getLogger(__name__)

# In order of preference.
KERNELS: dict[str, Kernel] = {
    kernel.name: kernel
    for kernel in (
        CpuKernel(),
        InstalledFlashKernel(3, capabilities=(9,)),
        InstalledFlashKernel(4, capabilities=(9, 10)),
        CudnnKernel(),
        FlashKernel(),
        EfficientKernel(),
        FlexKernel(),
        NpuKernel(),
        PortableKernel(),
    )
}
# A kernel is checked again when its blocks have grown by this factor, as from a tiny input's to a real batch's.
_GROWTH = 8


class _Case(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    size: int
    value_size: int
    has_softcap: bool
    has_dropout: bool


class _History:
    def __init__(self) -> None:
        # For each kernel, case and kind of mask, the longest block that has passed.
        self.passed: dict[tuple[Kernel, _Case, str], int] = {}
        # Windows count apart, since some releases lack only those.
        self.dropped: set[tuple[Kernel, _Case, bool]] = set()
        self.warned: set[str] = set()


_history = _History()


def check_kernel_name(name: str) -> None:
    if name != "auto" and name not in KERNELS:
        raise ValueError(f"`kernel={name!r}` is unknown. Choose from {['auto', *KERNELS]}.")


def select_kernel(name: str, q: Tensor, v: Tensor, blocks: Blocks, scoring: Scoring) -> Kernel:
    """The kernel for one ring step: the named one, or for ``"auto"`` the fastest that can do the work.

    A fused kernel is checked, and any kernel logged, the first time that it meets a case and a kind of mask.
    """
    check_kernel_name(name)
    case = _Case(q.device, q.dtype, q.shape[-1], v.shape[-1], bool(scoring.softcap), bool(scoring.dropout_p))
    if name != "auto":
        if reason := KERNELS[name].refusal(q, v, scoring):
            raise ValueError(f"The {name!r} attention kernel cannot handle {reason}. Use `kernel='auto'`.")
        return _checked(KERNELS[name], case, q, v, blocks, scoring)
    if scoring.dropout_p:
        # Another kernel would draw another mask when the step is recomputed.
        key = ("kernel", case, q.shape[1], scoring.bias is None, scoring.dropout_p)
        return blocks.derived(key, lambda: _fastest(case, q, v, blocks, scoring))
    return _fastest(case, q, v, blocks, scoring)


def _fastest(case: _Case, q: Tensor, v: Tensor, blocks: Blocks, scoring: Scoring) -> Kernel:
    obstacles, has_window = [], "windowed" in mask_kinds(blocks)
    for kernel in KERNELS.values():
        is_fused = isinstance(kernel, FusedKernel) and kernel.device_type == q.device.type
        obstacle = "failed its check" if (kernel, case, has_window) in _history.dropped else None
        if obstacle is None and (reason := kernel.refusal(q, v, scoring)):
            obstacle = f"cannot handle {reason}"
        if obstacle is None and isinstance(kernel, FusedKernel) and not kernel.suits(blocks, q.device):
            obstacle = "does not suit these masks"
        if obstacle is None:
            try:
                _checked(kernel, case, q, v, blocks, scoring)
                break
            except KernelCheckError as error:
                _history.dropped.add((kernel, case, has_window))
                warnings.warn(f"{error.finding} The next kernel runs in its place.", stacklevel=2)
                obstacle = "failed its check"
        obstacles += [f"{kernel.name!r} {obstacle}"] * is_fused
    if isinstance(kernel, PortableKernel) and obstacles and (why := "; ".join(obstacles)) not in _history.warned:
        _history.warned.add(why)
        warnings.warn(
            f"Attention runs on the 'portable' kernel, which is many times slower than a fused one: {why}.",
            stacklevel=2,
        )
    return kernel


def _checked(kernel: Kernel, case: _Case, q: Tensor, v: Tensor, blocks: Blocks, scoring: Scoring) -> Kernel:
    passed, is_fused, kinds = _history.passed, not isinstance(kernel, PortableKernel), mask_kinds(blocks)
    for kind in kinds:
        if (kernel, case, kind) not in passed:
            if is_fused:
                check_small(kernel, q, v, kind, scoring)
            passed[kernel, case, kind] = SMALL
            log.info("The %r kernel runs %s attention in %s on %s.", kernel.name, kind, q.dtype, q.device)
    if is_fused and any(longest > _GROWTH * passed[kernel, case, kind] for kind, longest in kinds.items()):
        check_at_size(kernel, q, v, blocks, scoring)
        for kind, longest in kinds.items():
            passed[kernel, case, kind] = max(longest, passed[kernel, case, kind])
    return kernel
