"""Choosing a kernel."""

import logging

from torch import Tensor

from lightning_seqpar.kernels.check import check_kernel, mask_kinds
from lightning_seqpar.kernels.cpu import CpuKernel
from lightning_seqpar.kernels.cuda import CudnnKernel, EfficientKernel, FlashKernel
from lightning_seqpar.kernels.interface import Blocks, Kernel, Scoring
from lightning_seqpar.kernels.npu import NpuKernel
from lightning_seqpar.kernels.portable import PortableKernel

log = logging.getLogger(__name__)

# In order of preference.
KERNELS: dict[str, Kernel] = {
    kernel.name: kernel
    for kernel in (CpuKernel(), CudnnKernel(), FlashKernel(), EfficientKernel(), NpuKernel(), PortableKernel())
}
_checked: set[tuple[object, ...]] = set()


def check_kernel_name(name: str) -> None:
    if name != "auto" and name not in KERNELS:
        raise ValueError(f"`kernel={name!r}` is unknown. Choose from {['auto', *KERNELS]}.")


def select_kernel(name: str, q: Tensor, v: Tensor, blocks: Blocks, scoring: Scoring) -> Kernel:
    """The kernel for one ring step: the named one, or for ``"auto"`` the fastest that can do the work.

    A fused kernel is checked, and any kernel logged, the first time that it meets a device, dtype, head size and kind
    of mask.
    """
    check_kernel_name(name)
    if name == "auto":
        kernel = next(kernel for kernel in KERNELS.values() if _suits(kernel, q, v, blocks, scoring))
    elif reason := (kernel := KERNELS[name]).refusal(q, v, scoring):
        raise ValueError(f"The {name!r} attention kernel cannot handle {reason}. Use `kernel='auto'`.")
    for kind in mask_kinds(blocks):
        case = (kernel, q.device, q.dtype, q.shape[-1], v.shape[-1], kind)
        if case not in _checked:
            if not isinstance(kernel, PortableKernel):
                check_kernel(kernel, q, v, kind)
            _checked.add(case)
            log.info("The %r kernel runs %s attention in %s on %s.", kernel.name, kind, q.dtype, q.device)
    return kernel


def _suits(kernel: Kernel, q: Tensor, v: Tensor, blocks: Blocks, scoring: Scoring) -> bool:
    if kernel.refusal(q, v, scoring) is not None:
        return False
    return not isinstance(kernel, CudnnKernel) or kernel.is_fastest(blocks, q.device)
