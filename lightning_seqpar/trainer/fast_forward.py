"""Bringing loaders to a place inside an epoch."""

from collections.abc import Iterator
from itertools import chain, cycle, islice
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_seqpar.distributed.mesh import Mesh
from lightning_seqpar.rng.ambient import ambient_state, set_ambient_state
from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.trainer.loaders import DataRankSampler, has_sampler, sampler_of

# All that an epoch's order is drawn from.
Order = dict[str, Any]


def _generators(loader: Any) -> list[torch.Generator]:
    sampler = own_sampler(loader) if has_sampler(loader) else None
    found = (getattr(owner, "generator", None) for owner in (loader, sampler))
    return [each for each in found if isinstance(each, torch.Generator)]


def generator_states(loader: Any) -> list[torch.Tensor]:
    return [generator.get_state() for generator in _generators(loader)]


def set_generators(loader: Any, states: list[torch.Tensor]) -> None:
    for generator, state in zip(_generators(loader), states, strict=False):
        generator.set_state(state)


def note_order(loader: Any, device: torch.device, *, is_first: bool) -> Order:
    """Call just before the loader is iterated."""
    return {
        "at_start": ambient_state(device),
        "generators": generator_states(loader),
        "has_workers": bool(getattr(loader, "num_workers", 0)),
        "seeds_workers": is_first or not getattr(loader, "persistent_workers", False),
    }


def _rewind(loader: Any, order: Order, device: torch.device) -> None:
    set_ambient_state(order["at_start"], device)
    set_generators(loader, order["generators"])


def _drawn_again(sampler: Any, loader: DataLoader, order: Order | None, device: torch.device) -> Iterator[Any]:
    """The sampler's iterator, after the very draws with which the DataLoader began the epoch."""
    if order is None:
        return iter(sampler)
    _rewind(loader, order, device)
    if order["seeds_workers"]:
        indices = iter(sampler)
        torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator)
    if order["has_workers"]:
        indices = iter(sampler)
    else:
        set_ambient_state(order["at_first_batch"], device)
    # Most samplers draw their order when the first index is asked for.
    return chain(list(islice(indices, 1)), indices)


class _Remainder:
    """Stands for a sampler: what is left of this epoch, and after that the sampler itself, for persistent workers."""

    def __init__(self, sampler: Any, left: Iterator[Any]) -> None:
        self.sampler = sampler
        self.left: Iterator[Any] | None = left

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        left, self.left = self.left, None
        yield from self.sampler if left is None else left


def _index_sampler_name(loader: DataLoader) -> str:
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


def _continue_with(fetcher: Any, loader: DataLoader, left: Iterator[Any]) -> None:
    name, states = _index_sampler_name(loader), generator_states(loader)
    fetcher.teardown()
    with Swaps() as swaps:
        swaps.set(loader, name, _Remainder(getattr(loader, name), left))
        iter(fetcher)
    set_generators(loader, states)


def skip_indices(fetcher: Any, loader: DataLoader, order: Order | None, batches: int, device: torch.device) -> None:
    """No skipped sample is loaded."""
    indices = _drawn_again(getattr(loader, _index_sampler_name(loader)), loader, order, device)
    next(islice(indices, batches, batches), None)
    _continue_with(fetcher, loader, indices)


def skip_batches(fetcher: Any, loaders: list[Any], order: Order | None, batches: int, device: torch.device) -> None:
    """For any loaders: start the epoch as it started, and drop what has been trained on."""
    # Iterating the fetcher restarts it. An iterator cannot start again, and Lightning may have taken its first batch.
    if not any(isinstance(loader, Iterator) for loader in loaders):
        if order is not None:
            if order["seeds_workers"]:
                fetcher.teardown()
            _rewind(loaders[0], order, device)
        iter(fetcher)
    if order is not None:
        set_ambient_state(order["at_first_batch"], device)
    if batches:
        rank_zero_info(f"Reading past the {batches} batches of this epoch that have been trained on.")
    if (found := sum(1 for _ in islice(iter(fetcher.__next__, None), batches))) < batches:
        raise RuntimeError(
            f"The checkpoint is {batches} batches into its epoch, but the training data ends after {found}. Resume "
            "with the same data, or start a new run from the checkpoint's weights."
        )
    fetcher.fetched -= batches


def samples_per_batch(loaders: list[Any], data_size: int) -> int | None:
    """Over all data ranks, if the only loader takes equal batches from one order that is dealt out to them."""
    if len(loaders) != 1 or not has_sampler(loader := loaders[0]):
        return None
    sampler, batching = sampler_of(loader), loader.batch_sampler
    is_dealt = isinstance(sampler, DataRankSampler) or (data_size == 1 and not isinstance(sampler, DistributedSampler))
    if not is_dealt or (batching is not None and type(batching) is not BatchSampler):
        return None
    return data_size * (1 if batching is None else batching.batch_size)


def deal_remainder(
    fetcher: Any, loader: Any, whole: DataRankSampler | Order, samples: int, mesh: Mesh, device: torch.device
) -> int:
    """Deal an epoch's remaining samples out to another data or batch size. Returns how many batches that makes.

    ``whole`` gives the epoch's order: it began on several data ranks with this sampler, or on one with these draws.
    """
    order = list(
        whole if isinstance(whole, DataRankSampler) else _drawn_again(own_sampler(loader), loader, whole, device)
    )
    end = len(order) + -(len(order) - samples) % mesh.data_size
    left: list[Any] = (
        list(islice(cycle(order), samples + mesh.data_rank, end, mesh.data_size)) if samples < len(order) else []
    )
    if loader.batch_sampler is not None:
        left = list(BatchSampler(left, loader.batch_sampler.batch_size, loader.batch_sampler.drop_last))
    _continue_with(fetcher, loader, iter(left))
    return len(left)


def own_sampler(loader: DataLoader) -> Any:
    """The user's, before it was dealt out."""
    sampler = sampler_of(loader)
    return sampler.sampler if isinstance(sampler, DataRankSampler) else sampler
