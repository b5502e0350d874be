"""Giving every rank of a group the same batches, and each data rank its own."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sized
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from lightning.fabric.utilities.seed import pl_worker_init_function
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Sampler

from lightning_seqpar.distributed.collectives import broadcast_object, group_rank
from lightning_seqpar.distributed.mesh import Mesh
from lightning_seqpar.rng.ambient import ambient_state, restoring_ambient, seed_ambient, set_ambient_state
from lightning_seqpar.rng.seeds import CPU, derive_seed
from lightning_seqpar.trainer import private


class DataRankSampler(Sampler):
    """Every ``size``-th index of a sampler's order, which all ranks draw from one seed.

    Unlike Lightning's own, it keeps that order, so a loader without shuffling is not shuffled. With ``pad`` it repeats
    indices to make the ranks' counts equal; without, only so that no rank has none.
    """

    def __init__(self, sampler: Any, rank: int, size: int, *, seed: int, epoch: int, pad: bool) -> None:
        if not isinstance(sampler, Sized):
            raise TypeError(
                f"The sampler {type(sampler).__name__} has no length, so it cannot be split between data ranks. Split "
                "it yourself by `strategy.data_rank`, and pass `use_distributed_sampler=False` to the Trainer."
            )
        self.sampler: Any = sampler
        self.rank, self.size, self.seed, self.epoch, self.pad = rank, size, seed, epoch, pad

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        if callable(getattr(self.sampler, "set_epoch", None)):
            self.sampler.set_epoch(epoch)

    def _total(self) -> int:
        count = len(self.sampler)
        return count + -count % self.size if self.pad or count < self.size else count

    def __len__(self) -> int:
        return len(range(self.rank, self._total(), self.size))

    def __iter__(self) -> Iterator[Any]:
        with restoring_ambient(CPU):
            seed_ambient(derive_seed(self.seed, "sampler", self.epoch), CPU)
            order = list(self.sampler)
        return islice(cycle(order), self.rank, self._total(), self.size)


def has_sampler(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def sampler_of(loader: DataLoader) -> Any:
    return getattr(loader.batch_sampler, "sampler", loader.sampler)


def split_by_data_rank(loader: Any, mesh: Mesh, *, seed: int, epoch: int, pad: bool) -> Any:
    if mesh.data_size == 1 or not has_sampler(loader):
        return loader
    sampler = sampler_of(loader)
    if isinstance(sampler, DistributedSampler | DataRankSampler):
        return loader
    split = DataRankSampler(sampler, mesh.data_rank, mesh.data_size, seed=seed, epoch=epoch, pad=pad)
    return private.with_sampler(loader, split)


def prepare_workers(loader: Any, mesh: Mesh, *, outlive_sigterm: bool) -> None:
    if not hasattr(loader, "worker_init_fn"):
        return
    start = loader.worker_init_fn
    start = start.args[0] if getattr(start, "func", None) is _outlive_sigterm else start
    # Lightning would mix the global rank into the workers' seeds, and peers would collate different batches.
    if start is None or getattr(start, "func", None) is pl_worker_init_function:
        start = partial(pl_worker_init_function, rank=mesh.data_rank)
    loader.worker_init_fn = partial(_outlive_sigterm, start) if outlive_sigterm else start


def _outlive_sigterm(start: Callable[[int], None], worker: int) -> None:
    """A scheduler sends it to every process, and the rank needs its batches until it has saved."""

    def exit_when_the_rank_says() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
            pass
        os._exit(0)

    # macOS and Windows cannot tell who sent a signal.
    if hasattr(signal, "sigwaitinfo"):
        parent = getattr(multiprocessing.parent_process(), "pid", None)
        signal.signal(signal.SIGTERM, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=exit_when_the_rank_says, daemon=True).start()
    start(worker)


class BroadcastLoader:
    """Only the first rank of each group reads the loader; the others are sent its batches."""

    def __init__(self, loader: Any, mesh: Mesh, device: torch.device) -> None:
        self.loader, self.group, self.device = loader, mesh.peers, device
        # Lightning looks for these two on the object itself.
        if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
            self.state_dict, self.load_state_dict = loader.state_dict, loader.load_state_dict

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self.loader if group_rank(self.group) == 0 else ())
        while True:
            batch = list(islice(batches, 1))
            # Reading may have drawn random numbers, and the group's generators must stay equal.
            batch, state = broadcast_object((batch, ambient_state(self.device)), self.group)
            set_ambient_state(state, self.device)
            if not batch:
                return
            yield batch[0]
