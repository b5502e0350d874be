"""Keeping the ambient random streams equal within a group, and different between data ranks."""

from typing import Any, override

import lightning.pytorch as pl
from lightning.pytorch.trainer.states import TrainerFn

from lightning_seqpar.rng.ambient import ambient_state, seed_ambient, set_ambient_state, share_ambient_state
from lightning_seqpar.rng.seeds import CPU, derive_seed, get_state
from lightning_seqpar.trainer.files import FORMAT_VERSION, check_version
from lightning_seqpar.trainer.strategy import from_each_data_rank, mesh_of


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
        self._trainer = self._saved = None

    @override
    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._trainer, mesh, device = trainer, mesh_of(trainer), trainer.strategy.root_device
        saved = [] if self._saved is None else self._saved["data_ranks"]
        if mesh.data_rank < len(saved) and saved[mesh.data_rank] is not None:
            set_ambient_state(saved[mesh.data_rank], device)
        elif self.seed is not None and not saved:
            seed_ambient(derive_seed(self.seed, "ambient", mesh.data_rank), device)
        elif mesh.data_rank or saved:
            base = next(filter(None, saved))["torch"]["cpu"] if saved else get_state(CPU)
            seed_ambient(derive_seed(base.numpy().tobytes(), "ambient", mesh.data_rank), device)
        share_ambient_state(mesh.peers, device)

    def _on_evaluation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.state.fn != TrainerFn.FITTING:
            self._saved = None
            self.on_fit_start(trainer, pl_module)

    on_validation_start = on_test_start = on_predict_start = _on_evaluation_start

    @override
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # Setting the loaders up has drawn numbers that an unbroken run would not have.
        if self._saved is not None:
            self.on_fit_start(trainer, pl_module)
        self._saved = None

    @override
    def state_dict(self) -> dict[str, Any]:
        # Until the data ranks have parted, there is nothing that a resumed run could go on from.
        if self._trainer is None:
            return {}
        streams = from_each_data_rank(self._trainer, ambient_state(self._trainer.strategy.root_device))
        return {"version": FORMAT_VERSION, "data_ranks": streams}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict["version"])
        self._saved = state_dict
