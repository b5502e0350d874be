"""FlashAttention: version 2, which ships in torch, and 3 and 4, which torch can put behind the same operator."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import attention

from lightning_seqpar.kernels.cuda import CudaKernel
from lightning_seqpar.kernels.interface import Scoring
from lightning_seqpar.kernels.launch import CAUSAL, Launch, Limits

aten = torch.ops.aten


class FlashKernel(CudaKernel):
    """Variable-length flash attention, whose windows describe every block."""

    name = backend = switch = "flash"
    # Backward allocates 128 fp32 query rows more for every block.
    limits = Limits(blocks=1024)
    # torch's name for the implementation. None is its own.
    implementation: str | None = None

    def attend(self, launch: Launch, scoring: Scoring, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        with _activated(self.implementation):
            out, lse, *state, _ = aten._flash_attention_forward(
                q, k, v, return_debug_mask=False, **_options(launch, scoring)
            )
        scoring.rng_states[launch] = state
        return out, lse.T

    def differentiate(
        self, launch: Launch, scoring: Scoring, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor
    ) -> Sequence[Tensor]:
        unread = q.new_empty(2, dtype=torch.uint64)
        state, unused = scoring.rng_states[launch] if scoring.dropout_p else (unread, unread[0])
        with _activated(self.implementation):
            return aten._flash_attention_backward(
                dout, q, k, v, out, lse.T.contiguous(), rng_state=state, unused=unused, **_options(launch, scoring)
            )


class InstalledFlashKernel(FlashKernel):
    """A newer version from a package of its own, for GPUs of these compute capabilities."""

    has_dropout = False

    def __init__(self, version: int, capabilities: tuple[int, ...]) -> None:
        self.name, self.implementation, self.capabilities = f"flash{version}", f"FA{version}", capabilities

    def device_refusal(self, q: Tensor, size: int, value_size: int, scoring: Scoring) -> str | None:
        if torch.cuda.get_device_capability(q.device)[0] not in self.capabilities:
            return "this generation of GPU"
        if not _is_installed(self.implementation):
            return f"running without the package of {self.implementation}"
        return super().device_refusal(q, size, value_size, scoring)


def _options(launch: Launch, scoring: Scoring) -> dict[str, Any]:
    return {
        "cum_seq_q": launch.queries.offsets,
        "cum_seq_k": launch.keys.offsets,
        # Both lengths are upper bounds. A max_q of 1 selects a decoding path that rearranges the heads.
        "max_q": max(launch.queries.longest, 2),
        # The operator takes max_k to mean "no bound", which holds on the right only if it covers the queries.
        "max_k": max(launch.keys.longest, launch.queries.longest),
        "dropout_p": scoring.dropout_p,
        "is_causal": launch.window == CAUSAL,
        "scale": scoring.scale,
        # None leaves a side open in every version, which -1 does not in version 4.
        "window_size_left": launch.window.left,
        "window_size_right": None if launch.window == CAUSAL else launch.window.right,
    }


@functools.cache
def _is_installed(implementation: str) -> bool:
    try:
        with _activated(implementation):
            return True
    except Exception as error:
        # A package that is there but broken goes on to fail the first-use check, which tells the user.
        return not isinstance(error, ModuleNotFoundError)


@contextmanager
def _activated(implementation: str | None) -> Iterator[None]:
    """For one call only: the switch is global, and would break other code's attention dropout."""
    previous = attention.current_flash_attention_impl()
    try:
        _activate(implementation)
        yield
    finally:
        _activate(previous)


def _activate(implementation: str | None) -> None:
    if implementation == attention.current_flash_attention_impl():
        return
    if implementation is None:
        attention.restore_flash_attention_impl()
    else:
        attention.activate_flash_attention_impl(implementation)
