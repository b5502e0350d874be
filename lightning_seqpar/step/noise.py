"""Sending each random draw to its stream: per-token noise to the shard's, and all other to the ambient one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_seqpar.step.scope import Override, active_scope
from lightning_seqpar.step.shard import UNSHARE
from lightning_seqpar.step.streams import shard_stream
from lightning_seqpar.step.tensor import ShardedTensor

# Channel dropout is not here: it drops a channel along the whole sequence, so the shards must agree on it.
_DROPOUTS: list[Callable] = [F.dropout, F.alpha_dropout, torch.dropout, torch.dropout_, torch.alpha_dropout]
_SAMPLERS: list[Callable] = [
    *(torch.rand, torch.randn, torch.randint, torch.rand_like, torch.randn_like, torch.randint_like),
    *(torch.normal, torch.bernoulli, torch.poisson, Tensor.bernoulli, F.gumbel_softmax),
    *(Tensor.normal_, Tensor.uniform_, Tensor.bernoulli_, Tensor.random_, Tensor.exponential_),
]


class Draw(NamedTuple):
    function: Callable
    shape: tuple[int, ...]
    # The tensor that is dropped from, filled, or taken as a model.
    source: Tensor | None
    run: Callable[[], Tensor]

    def form(self, rows: int) -> tuple:
        """The shape, whatever the number of rows."""
        return (None, *self.shape[1:]) if self.shape[0] == rows else self.shape

    @property
    def is_dropout(self) -> bool:
        return self.function in _DROPOUTS


def _random(function: Callable, *args: Any, **kwargs: Any) -> Tensor:
    if function in _DROPOUTS:
        given = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
        if not given["p"] or not given.get("training", given.get("train")):
            return function(*args, **kwargs)
    return _draw(function, args, kwargs)


@torch.compiler.disable
def _draw(function: Callable, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    scope, values = active_scope(), (*args, *kwargs.values())
    source = next((x for x in values if isinstance(x, Tensor)), None)
    if scope is None or isinstance(source, ShardedTensor) or kwargs.get("generator") is not None:
        return function(*args, **kwargs)
    size = source.shape if source is not None else next((x for x in values if isinstance(x, tuple | list)), args)
    draw = Draw(function, tuple(size), source, lambda: function(*args, **kwargs))
    # The library draws its seeds like this.
    if not draw.shape:
        return draw.run()
    if scope.region is not None:
        if (replayed := scope.region.replace_noise(draw)) is not None:
            return replayed
        if scope.region.shard.layout.shared is not None:
            raise RuntimeError(f"A block draws random numbers, which it did not when it was checked. {UNSHARE}")
        is_per_token = scope.region.is_per_token(draw)
    else:
        is_per_token = scope.is_local and (draw.is_dropout or any(shard.holds(source) for shard in scope.candidates))
    is_alone = scope.step.mesh.peers is None and scope.tile is None
    if is_alone or (not is_per_token and not (scope.is_tensor_split and draw.is_dropout)):
        return draw.run()
    mesh = scope.step.mesh if is_per_token else scope.step.mesh.without_context()
    device = source.device if source is not None else torch.device(kwargs.get("device") or torch.get_default_device())
    with shard_stream(mesh, device, per_tensor_rank=scope.is_tensor_split):
        return draw.run()


NOISE_OVERRIDES: dict[Callable, Override] = dict.fromkeys((*_DROPOUTS, *_SAMPLERS), _random)
