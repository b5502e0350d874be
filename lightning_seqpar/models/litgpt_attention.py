"""litgpt builds its window masks in each layer and writes soft-capped attention by hand. Its config declares both."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lightning_seqpar.step.requests import Attention
from lightning_seqpar.step.scope import WHOLE, active_scope, entered, run_with
from lightning_seqpar.step.swaps import Swaps


def _is_litgpts(module: nn.Module, *names: str) -> bool:
    return any(kind.__module__ == "litgpt.model" and kind.__name__ in names for kind in type(module).__mro__)


def adapt_litgpt(root: nn.Module, swaps: Swaps) -> list[Attention]:
    """Returns what each attention layer declares."""
    declared = []
    for module in root.modules():
        if _is_litgpts(module, "GPT"):
            swaps.wrap(module, _run_gpt)
        elif _is_litgpts(module, "CausalSelfAttention", "MultiheadLatentAttention"):
            config: Any = module.config
            window = config.sliding_window_size if getattr(module, "apply_sliding_window_attention", False) else None
            repeats = config.n_head // config.n_query_groups if _is_litgpts(module, "CausalSelfAttention") else 1
            declared.append(Attention(True, window, config.attention_logit_softcapping, kv_repeats=repeats))
            swaps.wrap(module, _run_attention, module, declared[-1])
    return declared


def _run_gpt(forward: Callable, idx: Any, input_pos: Any = None, *args: Any, **kwargs: Any) -> Any:
    """With positions it decodes from its cache, which holds whole sequences."""
    if input_pos is None:
        return forward(idx, input_pos, *args, **kwargs)
    return run_with(WHOLE, forward, idx, input_pos, *args, **kwargs)


@torch.compiler.disable
def _run_attention(module: Any, declared: Attention, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    scope = active_scope()
    if scope is None or scope.is_whole or not scope.step.overrides:
        return forward(*args, **kwargs)
    config = copy.copy(module.config)
    config.attention_logit_softcapping = None
    with Swaps() as swaps, entered(replace(scope, declared=declared)):
        swaps.set(module, "config", config)
        swaps.set(module, "apply_sliding_window_attention", False)
        return forward(*args, **kwargs)
