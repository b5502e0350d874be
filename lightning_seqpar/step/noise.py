"""The random stream that differs from shard to shard, and dropout's use of it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_seqpar.distributed.mesh import Mesh
from lightning_seqpar.rng.seeds import draw_seed, seeded
from lightning_seqpar.step.scope import Override, active_scope


def shard_stream(mesh: Mesh, device: torch.device, *, per_tensor_rank: bool = False) -> AbstractContextManager[None]:
    """Each use is seeded from the ambient generator and keeps no state, so a recomputation repeats it."""
    return seeded(draw_seed("shard", mesh.data_rank, mesh.context_rank, mesh.tensor_rank * per_tensor_rank), device)


def _dropout(function: Callable, *args: Any, **kwargs: Any) -> Tensor:
    given = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
    if not given["p"] or not given.get("training", given.get("train")):
        return function(*args, **kwargs)
    return _draw_dropout(given["input"], lambda: function(*args, **kwargs))


@torch.compiler.disable
def _draw_dropout(x: Tensor, draw: Callable[[], Tensor]) -> Tensor:
    scope = active_scope()
    if scope is not None and scope.step.probe is not None:
        return x
    if scope is None or not scope.candidates or scope.step.mesh.peers is None:
        return draw()
    with shard_stream(scope.step.mesh, x.device, per_tensor_rank=scope.is_tensor_split):
        return draw()


# Channel dropout is not here: it drops a channel along the whole sequence, so the shards must agree on it.
DROPOUT_OVERRIDES: dict[Callable, Override] = dict.fromkeys(
    (F.dropout, F.alpha_dropout, torch.dropout, torch.dropout_, torch.alpha_dropout), _dropout
)
