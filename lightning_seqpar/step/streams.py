"""The random stream that differs from shard to shard, and from tile to tile."""

from contextlib import AbstractContextManager

import torch

from lightning_seqpar.distributed.mesh import Mesh
from lightning_seqpar.rng.seeds import draw_seed, seeded
from lightning_seqpar.step.scope import active_scope


def shard_stream(mesh: Mesh, device: torch.device, *, per_tensor_rank: bool = False) -> AbstractContextManager[None]:
    """Each use is seeded from the ambient generator and keeps no state, so a recomputation repeats it."""
    scope = active_scope()
    tile = () if scope is None or scope.tile is None else (scope.tile,)
    ranks = mesh.data_rank, mesh.context_rank, mesh.tensor_rank * per_tensor_rank
    return seeded(draw_seed("shard", *ranks, *tile), device)
