"""The random stream that differs from shard to shard."""

from contextlib import AbstractContextManager

import torch

from lightning_seqpar.distributed.mesh import Mesh
from lightning_seqpar.rng.seeds import draw_seed, seeded


def shard_stream(mesh: Mesh, device: torch.device, *, per_tensor_rank: bool = False) -> AbstractContextManager[None]:
    """Each use is seeded from the ambient generator and keeps no state, so a recomputation repeats it."""
    return seeded(draw_seed("shard", mesh.data_rank, mesh.context_rank, mesh.tensor_rank * per_tensor_rank), device)
