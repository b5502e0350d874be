"""A run's position in a checkpoint, and going on from it.

Lightning works out from its counters at which moment a checkpoint was saved, and for several moments it then repeats
or skips data. So the position is saved outright, and the loops are put there.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.utilities.data import sized_len

from lightning_seqpar.rng.ambient import restoring_ambient, set_ambient_state
from lightning_seqpar.trainer import fast_forward, private
from lightning_seqpar.trainer.accumulation import stateful_loaders
from lightning_seqpar.trainer.files import FORMAT_VERSION, check_version
from lightning_seqpar.trainer.follower import Follower, Position, RankPosition
from lightning_seqpar.trainer.loaders import DataRankSampler, has_sampler
from lightning_seqpar.trainer.strategy import from_each_data_rank, mesh_of

_KEY = "lightning_seqpar"


def save_position(follower: Follower, checkpoint: dict[str, Any]) -> None:
    trainer, (position, own) = follower.trainer, follower.position()
    checkpoint[_KEY] = {
        "version": FORMAT_VERSION,
        "run": follower.run,
        "data_size": mesh_of(trainer).data_size,
        "sampler_seed": getattr(trainer.strategy, "sampler_seed", None),
        "position": position and vars(position).copy(),
        "data_ranks": from_each_data_rank(trainer, vars(own).copy()),
    }


def _from_format_1(saved: dict[str, Any], loop: dict[str, Any]) -> dict[str, Any]:
    """It has only Lightning's counters, and each data rank's loader states."""
    epochs, progress = loop["epoch_progress"]["current"], loop["epoch_loop.batch_progress"]
    batches, step = progress["current"], private.saved_logged_step(loop)
    done, total = batches["processed"], progress["total"]["processed"]
    is_exhausted, owes = progress["is_last_batch"] and batches["ready"] == done, batches["completed"] < done
    epoch, position = epochs["started"] - 1, None
    if is_exhausted and (owes or epochs["processed"] > epoch):
        position = Position(epoch + 1, None, total, step + owes)
    elif epoch >= 0:
        position = Position(epoch, done, total, step, is_exhausted, owes)
    # During an epoch's last batch, it saved the states that follow that batch.
    is_known = "loaders" in saved and (is_exhausted or not progress["is_last_batch"])
    ranks = [{"loaders": saved["loaders"][rank] if is_known else None} for rank in range(saved["data_size"])]
    return {**saved, "run": None, "sampler_seed": None, "position": position and vars(position), "data_ranks": ranks}


class Resumption:
    """From loading a checkpoint until the first batch after it."""

    def __init__(self, follower: Follower, checkpoint: dict[str, Any]) -> None:
        self.follower, self.trainer = follower, follower.trainer
        self.mesh, self.device = mesh_of(self.trainer), self.trainer.strategy.root_device
        saved, loop = checkpoint[_KEY], checkpoint["loops"]["fit_loop"]
        self.saved = saved = _from_format_1(saved, loop) if saved["version"] == 1 else saved
        follower.run = saved["run"] or follower.run
        if saved["sampler_seed"] is not None and hasattr(self.trainer.strategy, "sampler_seed"):
            self.trainer.strategy.sampler_seed = saved["sampler_seed"]
        self.position: Any
        self.position = follower.start = position = saved["position"] and Position(**saved["position"])
        if position is None:
            return
        self.is_same_size = saved["data_size"] == self.mesh.data_size
        own = saved["data_ranks"][self.mesh.data_rank if self.is_same_size else 0] or {}
        self.own = follower.loaded = RankPosition(**own if self.is_same_size else {"order": own.get("order")})
        # A loader that places itself has one state for all ranks, and takes one from any moment of the epoch.
        lightnings = loop["state_dict"].pop("combined_loader", None)
        self.latest_states = lightnings or next(filter(None, saved["data_ranks"])).get("loaders") or []
        begun, batches = position.epoch + (position.batches is not None), loop["epoch_loop.batch_progress"]["total"]
        for counters in loop["epoch_progress"].values():
            counters.update(ready=begun, started=begun, processed=position.epoch, completed=position.epoch)
        batches.update(dict.fromkeys(batches, position.total_batches))
        private.set_saved_logged_step(loop, position.logged_step)

    @classmethod
    def of(cls, follower: Follower, checkpoint: dict[str, Any]) -> "Resumption | None":
        if _KEY in checkpoint:
            check_version(checkpoint[_KEY]["version"])
        if _KEY not in checkpoint or "loops" not in checkpoint or follower.trainer.state.fn != "fit":
            return None
        resumption = cls(follower, checkpoint)
        return None if resumption.position is None else resumption

    def start_training(self) -> None:
        trainer, position, loop = self.trainer, self.position, self.trainer.fit_loop
        # The epoch loop then starts as it always does, and is put in its place afterwards.
        for each in (loop.epoch_loop, loop.epoch_loop.val_loop, *[loop] * (position.batches is None)):
            each.on_iteration_done()
        loaders = private.training_loaders(trainer)
        self.places_itself = all(hasattr(loader, "resume_at") for loader in loaders)
        if self.places_itself:
            for loader, state in zip(loaders, self._one_for_each(self.latest_states), strict=True):
                batches = loader.resume_at(state, position.epoch, position.batches, position.is_exhausted)
            self.position = replace(position, batches=batches)
        elif (position.batches is None or position.is_exhausted) and self.own.loaders:
            with restoring_ambient(self.device):
                self._load_between_epochs(self.own.loaders)
        if self.own.generators is not None:
            fast_forward.set_generators(loaders[0], self.own.generators)

    def start_epoch(self, start: Callable, fetcher: Any) -> None:
        trainer, loop = self.trainer, self.trainer.fit_loop
        if self.position.batches is None:
            return start(fetcher)
        # Lightning calls no hook for the start of an epoch that has begun.
        for callback in vars(trainer)["callbacks"]:
            if isinstance(callback, GradientAccumulationScheduler):
                callback.on_train_epoch_start(trainer)
        if not self.position.is_exhausted:
            with restoring_ambient(self.device):
                self._move_loaders(fetcher)
        position = self.follower.start = self.position
        if self.own.ambient is not None:
            set_ambient_state(self.own.ambient, self.device)
        loop.epoch_loop.batch_progress.current.increment_by(position.batches)
        is_exhausted = position.is_exhausted or position.batches >= trainer.num_training_batches
        loop.epoch_loop.batch_progress.is_last_batch = is_exhausted
        start(fetcher)
        if position.owes_batch_end:
            loop.epoch_loop.on_advance_end(fetcher)
        # While it counts as restarting, Lightning steps no plateau scheduler at the epoch's end.
        monitors = {config.monitor for config in trainer.lr_scheduler_configs if config.reduce_on_plateau}
        if not is_exhausted or monitors <= trainer.callback_metrics.keys():
            loop.on_iteration_done()

    def _one_for_each(self, states: list[Any]) -> list[Any]:
        if (count := len(stateful_loaders(self.trainer))) != len(states):
            raise RuntimeError(
                f"The checkpoint has the states of {len(states)} loaders, and this run has {count}. Resume with the "
                "same loaders, or start a new run from the checkpoint's weights."
            )
        return states

    def _load_between_epochs(self, states: list[Any]) -> None:
        """A loader that is given the state after its last batch would spend the next epoch on finding that out."""
        for loader, state in zip(stateful_loaders(self.trainer), self._one_for_each(states), strict=True):
            loader.load_state_dict(state)
            batches, limit = iter(loader), self.trainer.limit_train_batches
            is_read_whole = (isinstance(limit, float) and limit == 1) or sized_len(
                loader
            ) == self.trainer.num_training_batches
            if is_read_whole and next(batches, None) is not None:
                loader.load_state_dict(state)

    def _move_loaders(self, fetcher: Any) -> None:
        position, own, loaders = self.position, self.own, private.training_loaders(self.trainer)
        stateful = stateful_loaders(self.trainer)
        if self.places_itself:
            iter(fetcher)
            return
        each = fast_forward.samples_per_batch(loaders, self.mesh.data_size)
        can_deal = each is not None and position.samples is not None and not stateful
        is_resized = (
            not self.is_same_size or position.first_data_size or (can_deal and each != position.samples_per_batch)
        )
        if is_resized and can_deal:
            self._deal_anew(fetcher, loaders[0])
            return
        # Format 1 does not know an ordinary loader's order on any data size.
        if is_resized and (stateful or self.saved["version"] > 1):
            size = self.saved["data_size"]
            raise RuntimeError(
                f"The checkpoint was saved in the middle of an epoch on {size} data ranks, and this run has "
                f"{self.mesh.data_size}, so its loaders would repeat or skip data. Resume with {size} data ranks, or "
                "from a checkpoint at the end of an epoch."
            )
        is_exact = own.loaders is not None and len(stateful) == len(loaders)
        if not is_exact and position.batches and not isinstance(fetcher, private.PrefetchingFetcher):
            raise RuntimeError(
                "A `training_step` that takes `dataloader_iter` may read any number of batches, so its loaders need "
                "`state_dict` and `load_state_dict` to resume in the middle of an epoch."
            )
        if states := own.loaders if is_exact else own.loaders_at_start:
            for loader, state in zip(stateful, self._one_for_each(states), strict=True):
                loader.load_state_dict(state)
        if is_exact:
            iter(fetcher)
        elif position.batches and len(loaders) == 1 and not stateful and has_sampler(loaders[0]):
            fast_forward.skip_indices(fetcher, loaders[0], own.order, position.batches, self.device)
        else:
            fast_forward.skip_batches(fetcher, loaders, own.order, position.batches, self.device)

    def _deal_anew(self, fetcher: Any, loader: Any) -> None:
        position = self.position
        whole: Any = self.own.order
        first_size = position.first_data_size or self.saved["data_size"]
        if first_size > 1:
            sampler, seed = fast_forward.own_sampler(loader), self.saved["sampler_seed"]
            whole = DataRankSampler(sampler, 0, 1, seed=seed, epoch=position.epoch, pad=False)
        left = fast_forward.deal_remainder(fetcher, loader, whole, position.samples, self.mesh, self.device)
        self.position = replace(position, batches=len(loader) - left, first_data_size=first_size)
