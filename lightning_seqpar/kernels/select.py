"""Choosing a kernel."""

from torch import Tensor

from lightning_seqpar.kernels.cpu import CpuKernel
from lightning_seqpar.kernels.interface import Blocks, Kernel, Scoring
from lightning_seqpar.kernels.portable import PortableKernel

KERNELS: dict[str, Kernel] = {kernel.name: kernel for kernel in (CpuKernel(), PortableKernel())}


def check_kernel_name(name: str) -> None:
    if name != "auto" and name not in KERNELS:
        raise ValueError(f"`kernel={name!r}` is unknown. Choose from {['auto', *KERNELS]}.")


def select_kernel(name: str, q: Tensor, v: Tensor, blocks: Blocks, scoring: Scoring) -> Kernel:
    """The kernel for one ring step: the named one, or for ``"auto"`` the fastest that can do the work."""
    check_kernel_name(name)
    if name == "auto":
        return next(kernel for kernel in KERNELS.values() if kernel.refusal(q, v, scoring) is None)
    if reason := KERNELS[name].refusal(q, v, scoring):
        raise ValueError(f"The {name!r} attention kernel cannot handle {reason}. Use `kernel='auto'`.")
    return KERNELS[name]
