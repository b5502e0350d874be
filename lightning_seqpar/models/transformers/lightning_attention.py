"""MiniMax's lightning attention, whose recurrence is a part of its ``forward`` and no function of its own."""

import inspect
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_seqpar.models.declared import Recurring
from lightning_seqpar.models.plan import Recurrence

_DECAYS = "slope_rate", "query_decay", "key_decay", "diagonal_decay"


def open_lightning_attention(module: Any, forward: Callable, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
    qkv = module.act_fn(module.qkv_proj(hidden_states)).unflatten(2, (module.num_attention_heads, -1))
    decays = {name: getattr(module, name) for name in _DECAYS}
    decays["diagonal_decay"] = decays["diagonal_decay"][0]
    mixer = Recurring("lightning attention", Recurrence(per_head=_DECAYS), None)
    mixed = mixer.run(partial(_recurrence, module), qkv=qkv, **decays).flatten(2)
    return module.out_proj(module.output_gate(hidden_states).sigmoid() * module.norm(mixed)), None


def _recurrence(module: Any, qkv: Tensor, **decays: Tensor) -> Tensor:
    """The class's own ``forward``, on a stand-in in which all around the recurrence does nothing."""
    stand_in = SimpleNamespace(
        **dict.fromkeys(("qkv_proj", "act_fn", "norm", "out_proj"), nn.Identity()),
        **decays | {"diagonal_decay": decays["diagonal_decay"][None]},
        output_gate=lambda x: x.new_full((), torch.inf),
        num_attention_heads=qkv.shape[2],
        head_dim=module.head_dim,
        block_size=module.block_size,
    )
    return inspect.unwrap(type(module).forward)(stand_in, qkv.flatten(2), None, None)[0].unflatten(
        2, (qkv.shape[2], -1)
    )
