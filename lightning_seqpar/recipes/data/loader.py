"""Loaders that split rows by data rank. They are not torch DataLoaders, so Lightning gives them no sampler."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_seqpar.recipes.data.packing import Rows

_STATE_VERSION = 1


class RowLoader:
    """Rows in order. Each step takes the next `num_replicas * batch_size`, and each rank its slice of those.

    With `fill`, a rank that the last step leaves without a row gets a row of one token and no target.
    """

    def __init__(self, rows: Rows, batch_size: int, rank: int = 0, num_replicas: int = 1, *, fill: bool = True) -> None:
        self.rows = rows
        self.batch_size = batch_size
        self.rank = rank
        self.num_replicas = num_replicas
        self.fill = fill

    @property
    def rows_per_step(self) -> int:
        return self.batch_size * self.num_replicas

    def __len__(self) -> int:
        return self._steps_from(0 if self.fill else self.rank * self.batch_size)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for batch_idx in range(len(self)):
            yield self.rows.batch(self._share(batch_idx * self.rows_per_step))

    def _steps_from(self, position: int) -> int:
        return len(range(position, len(self.rows), self.rows_per_step))

    def _share(self, position: int) -> range:
        first = position + self.rank * self.batch_size
        return range(first, min(first + self.batch_size, len(self.rows)))


class PredictionLoader(RowLoader):
    """Each record once, so data ranks may differ by one batch."""

    def __init__(self, rows: Rows, batch_size: int, rank: int = 0, num_replicas: int = 1) -> None:
        super().__init__(rows, batch_size, rank, num_replicas, fill=False)

    def record_indices(self, batch_idx: int) -> range:
        """Which records this rank's batch holds, counted over all files from 0."""
        return self._share(batch_idx * self.rows_per_step)


class TrainingLoader(RowLoader):
    """Rows in an order that depends on the seed and the epoch alone, from a position that can be saved."""

    def __init__(
        self,
        rows: Rows,
        batch_size: int,
        rank: int = 0,
        num_replicas: int = 1,
        *,
        sequence_length: int,
        shuffle: bool,
        seed: int,
        trainer: Trainer | None = None,
    ) -> None:
        super().__init__(rows, batch_size, rank, num_replicas)
        self.shuffle = shuffle
        self.seed = seed
        self.trainer = trainer
        self._identity: dict[str, int | str] = {
            "sequence_length": sequence_length,
            "shuffle": int(shuffle),
            "seed": seed if shuffle else 0,
            "data": f"{rows.corpus.digest}:{len(rows)}",
            "rows": rows.digest(),
        }
        self._epoch = 0
        # Rows taken in this epoch by all ranks together. A short last step counts in full, so steps can be undone.
        self._position = 0
        self._resuming = False
        self._unaligned: Mapping[str, Any] | None = None
        self._epoch_shift = 0

    @property
    def sampler(self) -> "TrainingLoader":
        """Where Lightning looks for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        if self._resuming and self.trainer is not None:
            if self._unaligned is not None:
                self._align(self.trainer, self._unaligned)
                self._unaligned = None
            # Lightning's number can run ahead after a resume: it counts an epoch that `max_steps` cut short as done.
            self._epoch_shift = self._epoch - epoch
        elif epoch + self._epoch_shift != self._epoch:
            self._epoch, self._position, self._resuming = epoch + self._epoch_shift, 0, False

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # A generator does nothing until its first batch is asked for. Lightning calls iter() before set_epoch().
        start = self._position if self._resuming else 0
        self._resuming = False
        count = len(self.rows)
        # RandomState, unlike Generator, promises the same numbers in every NumPy release.
        order = np.random.RandomState([self.seed, self._epoch]).permutation(count) if self.shuffle else np.arange(count)
        for position in range(start, count, self.rows_per_step):
            share = self._share(position)
            batch = self.rows.batch(order[share.start : share.stop].tolist())
            self._position = position + self.rows_per_step
            yield batch

    def state_dict(self) -> dict[str, int | str]:
        """The position after the last batch yielded. It is the same on every rank."""
        if self._unaligned is not None and self._resuming:
            return dict(self._unaligned)
        return {
            "version": _STATE_VERSION,
            "epoch": self._epoch,
            "position": self._position,
            "batches": len(self) - self._steps_from(self._position),
            "rows_per_step": self.rows_per_step,
            **self._identity,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass start where `state` was taken."""
        afresh = "or start a new run from the checkpoint's weights instead of resuming it"
        if state.get("version") != _STATE_VERSION:
            raise ValueError(
                "The checkpoint's data position was written by another loader or another release. "
                f"Resume with the one that wrote it, {afresh}."
            )
        for name, value in self._identity.items():
            if state.get(name, value) == value:
                continue
            # Release 0.1.0 saved no "rows", and made other targets of some prompted records.
            if name == "data" and "rows" not in state and self.rows.corpus.is_prompted.any():
                rank_zero_warn(
                    "The checkpoint's training rows differ from this run's, as they do where release 0.1.0 labelled or "
                    "cut records otherwise. The rest of this epoch may repeat or skip some."
                )
                continue
            if name in ("data", "rows"):
                raise ValueError(
                    "The training data has changed since the checkpoint was saved, so its position would skip or "
                    f"repeat rows. Restore the files, the tokenizer and the data settings, {afresh}."
                )
            was, now = (bool(state[name]), bool(value)) if name == "shuffle" else (state[name], value)
            raise ValueError(
                f"The checkpoint was saved with `{name}={was}` and this run has {now}, so its position would skip "
                f"or repeat rows. Set `{name}` back, {afresh}."
            )
        self._epoch, self._position, self._resuming = state["epoch"], state["position"], True
        self._unaligned = state if self.trainer is not None else None

    def resume_at(self, state: Mapping[str, Any], epoch: int, batches: int | None, is_exhausted: bool) -> int | None:
        """Go on after so many batches of the run that saved `state`, or for None with the next epoch.

        The mixins call this, since they know the position. Returns the batch count for this run's rows per step.
        """
        self.load_state_dict(state)
        if batches is None:
            self._epoch, self._position = self._epoch + bool(self._position), 0
        else:
            self._position -= (state["batches"] - batches) * state["rows_per_step"]
        self._unaligned, self._resuming, self._epoch_shift = None, not is_exhausted, self._epoch - epoch
        if batches is None or self.trainer is None or state["rows_per_step"] == self.rows_per_step:
            return batches
        return self._batches_done(self.trainer, state, is_exhausted)

    def _batches_done(self, trainer: Trainer, state: Mapping[str, Any], finished: bool) -> int:
        limit = int(trainer.num_training_batches)
        done = limit if finished else len(self) - self._steps_from(self._position)
        if not finished and done >= limit:
            raise ValueError(
                f"The checkpoint is {self._position} rows into its epoch. At {self.rows_per_step} rows a step, that is "
                f"past the {limit} batches that `limit_train_batches` allows. Raise the limit, or resume with "
                f"{state['rows_per_step']} rows a step (`batch_size` times the data-parallel size)."
            )
        return done

    def _align(self, trainer: Trainer, state: Mapping[str, Any]) -> None:
        """For a module without a mixin: make the position and Lightning's restored batch counter agree.

        Lightning ends an epoch when its counter reaches the loader's length, and reads that length once for the whole
        run. So when a step has another number of rows than before, it is the counter that has to move.
        """
        loop = trainer.fit_loop.epoch_loop
        progress = loop.batch_progress
        counter: Any = progress.current
        count = len(self.rows)
        if self._position == 0:
            finished = progress.is_last_batch  # Saved between epochs: the counter still describes the one before.
        else:
            if counter.ready or self._position < count:
                # A batch that was read ahead, or whose step failed, has not been trained on.
                self._position -= (state["batches"] - counter.processed) * state["rows_per_step"]
            finished = self._position >= count or (progress.is_last_batch and counter.processed == counter.ready)
            if finished:
                self._epoch, self._position = self._epoch + 1, 0
        if self._position and not loop.restarting:
            # After `max_time` or `should_stop`, Lightning would leave out the rest of the epoch.
            loop.restarting = True
        if state["rows_per_step"] == self.rows_per_step or not loop.restarting:
            return
        counter.increment_by(self._batches_done(trainer, state, finished) - counter.processed)
