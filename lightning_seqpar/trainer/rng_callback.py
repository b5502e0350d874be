"""Keeping the ambient random streams equal within a group, and different between data ranks."""

from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.trainer.states import TrainerFn
from typing_extensions import override

from lightning_seqpar.distributed.collectives import broadcast_object, gather_objects
from lightning_seqpar.rng.ambient import ambient_state, seed_ambient, set_ambient_state, share_ambient_state
from lightning_seqpar.rng.seeds import CPU, derive_seed, get_state
from lightning_seqpar.trainer.checkpoints import FORMAT_VERSION, check_version
from lightning_seqpar.trainer.resume import is_mid_epoch
from lightning_seqpar.trainer.strategy import mesh_of


class RNGSyncCallback(pl.Callback):
    """Sets up the random streams and saves them in checkpoints. The mixins add it when it is absent.

    torch's, Python's and NumPy's default generators agree within a context x tensor group and differ between data
    ranks. They part only once `setup` and `configure_model` have run. Dropout and `shard_rng()` derive from them.

    Args:
        seed: Reseeds the streams from that point on. By default data rank 0 keeps the ambient ones.
    """

    def __init__(self, seed: int | None = None) -> None:
        self.seed = seed
        self._trainer: pl.Trainer | None = None
        self._saved: dict[str, Any] | None = None

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._trainer, self._saved = trainer, None

    @override
    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        mesh, device = mesh_of(trainer), trainer.strategy.root_device
        saved = [] if self._saved is None else self._saved["data_ranks"]
        if mesh.data_rank < len(saved):
            set_ambient_state(saved[mesh.data_rank], device)
        elif self.seed is not None and not saved:
            seed_ambient(derive_seed(self.seed, "ambient", mesh.data_rank), device)
        elif mesh.data_rank:
            base = saved[0]["torch"]["cpu"] if saved else get_state(CPU)
            seed_ambient(derive_seed(base.numpy().tobytes(), "ambient", mesh.data_rank), device)
        share_ambient_state(mesh.peers, device)

    def _on_evaluation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.state.fn != TrainerFn.FITTING:
            self._saved = None
            self.on_fit_start(trainer, pl_module)

    on_validation_start = on_test_start = on_predict_start = _on_evaluation_start

    @override
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # Restarting the loader has drawn numbers that an unbroken epoch would not have.
        if self._saved is not None and self._saved["mid_epoch"]:
            self.on_fit_start(trainer, pl_module)
        self._saved = None

    @override
    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # Code that runs on rank 0 alone may have drawn numbers, and the peers are about to shuffle.
        share_ambient_state(mesh_of(trainer).peers, trainer.strategy.root_device)

    @override
    def state_dict(self) -> dict[str, Any]:
        if self._trainer is None:
            return {}
        mesh = mesh_of(self._trainer)
        own = broadcast_object(ambient_state(self._trainer.strategy.root_device), mesh.peers)
        streams = gather_objects(own, mesh.data)
        return {"version": FORMAT_VERSION, "data_ranks": streams, "mid_epoch": is_mid_epoch(self._trainer)}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict["version"])
        self._saved = state_dict
