"""The strategy for ``L.Fabric``: ``fabric.setup(model)`` shards the model, and the loop stays as it is."""

from lightning_seqpar.trainer.fabric_strategy import FabricStrategy as SequenceParallelStrategy

__all__ = ["SequenceParallelStrategy"]
