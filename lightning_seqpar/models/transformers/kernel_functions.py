"""The functions through which transformers' layers call a convolution or a recurrence, and their forms for shards.

Each function chooses between an installed package, such as flash-linear-attention, and transformers' torch code.
"""

import inspect
import sys
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_seqpar.mixing.batching import DocumentBatches
from lightning_seqpar.models.declared import Convolved, Recurring
from lightning_seqpar.models.plan import Convolution, Recurrence
from lightning_seqpar.step.scope import active_scope
from lightning_seqpar.step.swaps import Swaps


class _Kind(NamedTuple):
    entry: Recurrence
    # The keywords that give the first state and that ask for the last, if it has them.
    states: tuple[str, str] | None = None


_DELTA_RULE = _Kind(Recurrence(offsets="cu_seqlens"), ("initial_state", "output_final_state"))
_RECURRENCES = {
    "torch_chunk_gated_delta_rule": _DELTA_RULE,
    "chunk_kimi_delta_attention": _DELTA_RULE,
    "mamba2_chunk_scan": _Kind(
        Recurrence(per_head=("A", "D", "dt_bias"), offsets="seq_idx"), ("initial_states", "return_final_states")
    ),
    "mamba_selective_scan": _Kind(Recurrence(dim=2, head_dim=1, shared=("B", "C"), per_head=("A", "D", "delta_bias"))),
}
_CONVOLUTION = "causal_conv1d_fn"
# These run a whole layer in one kernel. A layer that gets None from them calls the others.
_FUSED = ("mamba2_split_conv1d_scan_combined", "mamba_inner_fn")


def open_kernels(module: nn.Module, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    """The functions are globals of the modeling file, so they are swapped for this one call."""
    file = sys.modules[type(module).forward.__module__]
    wrappers: dict[str, Callable] = {name: partial(_recur, name) for name in _RECURRENCES}
    with Swaps() as swaps:
        for name, wrapper in (wrappers | {_CONVOLUTION: _convolve} | dict.fromkeys(_FUSED, _decline)).items():
            # A mixer around this one may have swapped it already.
            if hasattr(file, name) and not isinstance(kernel := getattr(file, name), partial):
                swaps.set(file, name, partial(wrapper, kernel))
        return forward(*args, **kwargs)


def _decline(kernel: Callable, *args: Any, **kwargs: Any) -> Any:
    scope = active_scope()
    return kernel(*args, **kwargs) if scope is None or scope.is_whole else None


def _convolve(kernel: Callable, x: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    width = (weight.shape[-1] - 1) * kwargs.get("dilation", 1) + 1
    mixer = Convolved(_CONVOLUTION, Convolution(2, width), None)
    return mixer.run(lambda x: kernel(x, weight, *args, **kwargs), x)


class _Kernel(Recurring):
    def offsets(self, batches: DocumentBatches) -> Tensor:
        return batches.numbers() if self.entry.offsets == "seq_idx" else batches.offsets()


def _recur(name: str, kernel: Callable, *args: Any, **kwargs: Any) -> Any:
    if active_scope() is None:
        return kernel(*args, **kwargs)
    (entry, states), (names, applicable, devices) = _RECURRENCES[name], _description(kernel)

    # The packages name their arguments in other ways than transformers does.
    def in_order(**named: Any) -> Any:
        return kernel(*[named.pop(key) for key in names[: len(args)]], **named)

    forward: Callable = in_order
    if entry.offsets not in applicable or (devices and args[0].device.type not in devices):
        entry = replace(entry, offsets=None)
        forward = partial(_in_segments, in_order, *states) if states else in_order
    return _Kernel(name, entry, None).run(forward, **dict(zip(names, args, strict=False)), **kwargs)


def _in_segments(kernel: Callable, first: str, asks: str, **named: Any) -> Any:
    """The torch code's backward takes time by the square of the length, so it runs on segments that hand on a state."""
    like = next(iter(named.values()))
    tokens = {key: x for key, x in named.items() if isinstance(x, Tensor) and x.shape[:2] == like.shape[:2]}
    # An accelerator needs longer ones to outweigh its launches.
    size = 512 if like.is_cpu else 2048
    if like.shape[1] <= size or named.get(first) is not None or named.get(asks):
        return kernel(**named)
    state, results = None, []
    for parts in zip(*(x.split(size, 1) for x in tokens.values()), strict=True):
        result, state = kernel(**named | dict(zip(tokens, parts, strict=True)) | {first: state, asks: True})
        results.append(result)
    # Unlike Mamba, a delta rule returns a pair whether or not it is asked for its state.
    return (torch.cat(results, 1), None) if (first, asks) == _DELTA_RULE.states else torch.cat(results, 1)


@cache
def _description(kernel: Callable) -> tuple[list[str], Collection[str], Collection[str] | None]:
    """A kernel's parameters, those that its installed package really has, and that package's devices, if limited.

    transformers' torch code accepts any keyword, so its signature does not show whether offsets have an effect.
    """
    if isinstance(kernel, nn.Module):
        # The `kernels` library wraps the function.
        kernel = inspect.getclosurevars(type(kernel).forward).nonlocals.get("func", kernel.forward)
    choice, names = inspect.getclosurevars(kernel).nonlocals, list(inspect.signature(kernel).parameters)
    return names, choice.get("applicable_params", ()), choice.get("supported_devices")
