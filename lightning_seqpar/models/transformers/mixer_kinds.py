"""The layers of transformers that mix tokens outside dense attention, and what each one's kernels are."""

import inspect
import sys
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from lightning_seqpar.mixing.batching import DocumentBatches
from lightning_seqpar.models.declared import Convolved, Recurring
from lightning_seqpar.models.opened import Opened
from lightning_seqpar.models.plan import Convolution, Recurrence
from lightning_seqpar.models.transformers.indexers import Indexed, is_indexed, refuse_indexer
from lightning_seqpar.models.transformers.lightning_attention import open_lightning_attention
from lightning_seqpar.step.scope import active_scope
from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.step.wrappers import plain_name

# A modeling file calls its kernels through functions of these names, which choose the installed package or torch.
_CONVOLUTION = "causal_conv1d_fn"
_RECURRENCES = {
    "torch_chunk_gated_delta_rule": Recurrence(offsets="cu_seqlens"),
    "chunk_kimi_delta_attention": Recurrence(offsets="cu_seqlens"),
    "mamba2_chunk_scan": Recurrence(per_head=("A", "D", "dt_bias"), offsets="seq_idx"),
    "mamba_selective_scan": Recurrence(dim=2, head_dim=1, shared=("B", "C"), per_head=("A", "D", "delta_bias")),
}
# These run a whole layer in one kernel. A layer that gets None from them calls the others.
_FUSED = ("mamba2_split_conv1d_scan_combined", "mamba_inner_fn")


def adapt_mixers(backbone: nn.Module, layer_name: str, layer: nn.Module, swaps: Swaps) -> None:
    supported = {module.indexer for module in layer.modules() if is_indexed(module)}
    for path, module in layer.named_modules(prefix=layer_name):
        name, kind = plain_name(path), type(module).__name__
        if module is layer:
            continue
        if kind.endswith("MiniMaxLightningAttention"):
            swaps.wrap(module, Opened(name, module, open_lightning_attention).run)
        elif kind.startswith("Qwen4") and kind.endswith("NGramEmbedding"):
            swaps.wrap(module, Convolved(name, Convolution(1, module.ngram_size), module).run)
        elif any(isinstance(child, nn.Conv1d) for child in module.children()):
            swaps.wrap(module, Opened(name, module, _open_kernels).run)
        elif is_indexed(module):
            swaps.wrap(module, Indexed(name, module).run)
        elif kind.endswith("Indexer") and module not in supported:
            swaps.wrap(backbone, refuse_indexer, kind)


def _open_kernels(module: nn.Module, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    file = sys.modules[type(module).forward.__module__]
    wrappers: dict[str, Callable] = {name: partial(_recur, name) for name in _RECURRENCES}
    with Swaps() as swaps:
        for name, wrapper in (wrappers | {_CONVOLUTION: _convolve} | dict.fromkeys(_FUSED, _decline)).items():
            # A mixer around this one may have swapped it already.
            if hasattr(file, name) and not isinstance(kernel := getattr(file, name), partial):
                swaps.set(file, name, partial(wrapper, kernel))
        return forward(*args, **kwargs)


def _decline(kernel: Callable, *args: Any, **kwargs: Any) -> Any:
    return kernel(*args, **kwargs) if active_scope() is None else None


def _convolve(kernel: Callable, x: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    width = (weight.shape[-1] - 1) * kwargs.get("dilation", 1) + 1
    mixer = Convolved(_CONVOLUTION, Convolution(2, width), None)
    return mixer.run(lambda x: kernel(x, weight, *args, **kwargs), x)


class _Kernel(Recurring):
    def offsets(self, batches: DocumentBatches) -> Tensor:
        return batches.numbers() if self.entry.offsets == "seq_idx" else batches.offsets()


def _recur(name: str, kernel: Callable, *args: Any, **kwargs: Any) -> Any:
    entry, (names, applicable, devices) = _RECURRENCES[name], _description(kernel)
    if entry.offsets not in applicable or (devices and args[0].device.type not in devices):
        entry = replace(entry, offsets=None)

    # The packages name their arguments in other ways than transformers does.
    def in_order(**named: Any) -> Any:
        return kernel(*[named.pop(key) for key in names[: len(args)]], **named)

    return _Kernel(name, entry, None).run(in_order, **dict(zip(names, args, strict=False)), **kwargs)


@cache
def _description(kernel: Callable) -> tuple[list[str], Collection[str], Collection[str] | None]:
    """A kernel's parameters, those that its installed package really has, and that package's devices, if limited.

    transformers' torch code accepts any keyword, so its signature does not show whether offsets have an effect.
    """
    if isinstance(kernel, nn.Module):
        # The `kernels` library wraps the function.
        kernel = inspect.getclosurevars(type(kernel).forward).nonlocals.get("func", kernel.forward)
    choice = inspect.getclosurevars(kernel).nonlocals
    return (
        list(inspect.signature(kernel).parameters),
        choice.get("applicable_params", ()),
        choice.get("supported_devices"),
    )
