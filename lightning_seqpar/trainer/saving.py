"""The strategy's side of saving and loading checkpoints."""

from pathlib import Path
from typing import Any, override

import torch.distributed as dist
from fsspec.utils import get_protocol
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch.optim import Optimizer

from lightning_seqpar.trainer import checkpoints
from lightning_seqpar.trainer.failures import FailingStrategy
from lightning_seqpar.trainer.files import load_file, save_file
from lightning_seqpar.trainer.shard_folders import load_index, read_shards, save_shards


class SavingStrategy(FailingStrategy):
    """Checkpoints hold whole tensors under the plain model's keys, whichever parameters are sharded."""

    sharded_checkpoints: bool

    def _whole_or_sharded(self, state: dict[str, Any]) -> dict[str, Any]:
        if not self.can_save:
            raise RuntimeError("Not all ranks have failed alike, and this one has only a part of the weights to save.")
        return state if self.sharded_checkpoints else checkpoints.gather_tensors(state)

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        return self._whole_or_sharded(checkpoints.plain_state_dict(self.lightning_module))

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._whole_or_sharded(super().optimizer_state(optimizer))

    def _is_plain_file(self, path: Any) -> bool:
        return get_protocol(str(path)) == "file" and type(self.checkpoint_io) is TorchCheckpointIO

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        # A callback may have added shards, such as those of averaged weights.
        checkpoint = self._whole_or_sharded(checkpoint) if self.shards_parameters else checkpoint
        if self.sharded_checkpoints:
            if get_protocol(str(filepath)) != "file":
                raise ValueError(f"Sharded checkpoints need a folder that all ranks can reach, not {filepath}.")
            if self.writes_files or not self.is_alone:
                save_shards(
                    checkpoint, Path(self.broadcast(str(filepath))), None if self.is_alone else dist.group.WORLD
                )
        elif self.writes_files and self._is_plain_file(filepath) and storage_options is None:
            save_file(checkpoint, Path(filepath))
        elif self.writes_files:
            self.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options=storage_options)

    @override
    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        if Path(checkpoint_path).is_dir():
            checkpoint = load_index(Path(checkpoint_path), weights_only)
            return checkpoint if self.shards_parameters else read_shards(checkpoint, {})
        if self.shards_parameters and self._is_plain_file(checkpoint_path):
            return load_file(Path(checkpoint_path), weights_only)
        return super().load_checkpoint(checkpoint_path, weights_only)

    @override
    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        module = self.lightning_module
        assert module is not None
        module.load_state_dict(
            checkpoints.model_state_like(checkpoint["state_dict"], module.state_dict()), strict=strict
        )

    @override
    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(checkpoints.optimizer_state_for(optimizer, saved))
