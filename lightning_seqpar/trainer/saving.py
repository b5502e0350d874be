"""The strategy's side of saving and loading checkpoints."""

from pathlib import Path
from typing import Any

from fsspec.utils import get_protocol
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch.optim import Optimizer
from typing_extensions import override

from lightning_seqpar.step.wrappers import plain_name
from lightning_seqpar.trainer import checkpoints, private


class SavingStrategy(private.DDPBase):
    """Checkpoints hold whole tensors under the plain model's keys, whichever parameters are sharded."""

    sharded_checkpoints: bool

    @property
    def shards_parameters(self) -> bool:
        return False

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        state = checkpoints.plain_state_dict(self.lightning_module)
        return state if self.sharded_checkpoints else checkpoints.gather_tensors(state)

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        state = super().optimizer_state(optimizer)
        return state if self.sharded_checkpoints else checkpoints.gather_tensors(state)

    def _is_plain_file(self, path: Any) -> bool:
        return get_protocol(str(path)) == "file" and type(self.checkpoint_io) is TorchCheckpointIO

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self.sharded_checkpoints:
            if get_protocol(str(filepath)) != "file":
                raise ValueError(f"Sharded checkpoints need a folder that all ranks can reach, not {filepath}.")
            checkpoints.save_shards(checkpoint, Path(self.broadcast(str(filepath))))
        elif not self._is_plain_file(filepath) or storage_options is not None:
            super().save_checkpoint(checkpoint, filepath, storage_options)
        elif self.is_global_zero:
            checkpoints.save_file(checkpoint, Path(filepath))

    @override
    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        if Path(checkpoint_path).is_dir() or (self.shards_parameters and self._is_plain_file(checkpoint_path)):
            return checkpoints.load_file(Path(checkpoint_path), weights_only)
        return super().load_checkpoint(checkpoint_path, weights_only)

    @override
    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        module = self.lightning_module
        assert module is not None
        likes = {(plain_name(key),): value for key, value in module.state_dict().items()}
        module.load_state_dict(checkpoints.placed_like(checkpoint, ("state_dict",), likes), strict=strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        for index, optimizer in enumerate(self.optimizers[: len(checkpoint["optimizer_states"])]):
            optimizer.load_state_dict(
                checkpoints.optimizer_state_for(optimizer, checkpoint, ("optimizer_states", index))
            )
