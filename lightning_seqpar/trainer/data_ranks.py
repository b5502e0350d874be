"""How a strategy's ranks divide the data, which is known before the mesh is built."""

from typing import Any

from lightning_seqpar.distributed.mesh import mesh_shape


class DataRanks:
    @property
    def _shape(self: Any) -> tuple[int, int, int]:
        return mesh_shape(self.world_size, self.context_parallel_size, self.tensor_parallel_size)

    @property
    def data_size(self) -> int:
        """How many different batches are trained on at once."""
        return self._shape[0]

    @property
    def data_rank(self: Any) -> int:
        """Which of them this rank works on. A dataset that splits itself must use this, not the global rank."""
        return self.global_rank // (self.world_size // self.data_size)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.data_size, "rank": self.data_rank}
