"""Which rank loads what."""

import random

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SubsetRandomSampler, random_split

from tests import fitting, ranks, tiny

DP2_CP2 = {"context_parallel_size": 2}


def sample(number, length=12):
    return {"input_ids": torch.full((length,), number), "labels": torch.full((length,), number)}


class Logs(fitting.LanguageModel):
    def __init__(self):
        super().__init__(tiny.model())
        self.loaded = []

    def on_train_batch_start(self, batch, batch_idx):
        self.loaded.append(batch["input_ids"].tolist())

    def on_train_start(self):
        self.steps = self.trainer.estimated_stepping_batches


def first_tokens(module):
    return [row[0] for batch in module.loaded for row in batch]


def fit_samples(kind, strategy):
    samples, module = [sample(number) for number in range(64)], Logs()
    order = {"in order": {}, "shuffled": {"shuffle": True}, "own sampler": {"sampler": SubsetRandomSampler(range(64))}}
    trainer = fitting.trainer(strategy, accumulate_grad_batches=2, max_epochs=2)
    trainer.fit(module, DataLoader(samples, batch_size=2, **order[kind]))
    return first_tokens(module), module.steps


@pytest.mark.parametrize("kind", ["in order", "shuffled", "own sampler"])
@pytest.mark.abridged
def test_samplers_follow_the_data_rank(kind):
    (a, steps), (b, _), (c, _), (d, _) = ranks.run(4, fit_samples, kind, DP2_CP2)
    assert a == b and c == d and steps == 2 * 8
    assert sorted(a[:32] + c[:32]) == sorted(a[32:] + c[32:]) == list(range(64))
    assert (a[:32] == a[32:] == list(range(0, 64, 2))) if kind == "in order" else (a[:32] != a[32:])


def shuffled_order(strategy):
    torch.manual_seed(3)
    return fit_samples("shuffled", strategy)[0]


def test_one_data_rank_shuffles_as_one_device_does():
    assert ranks.run(2, shuffled_order, {}) == ranks.run(1, shuffled_order, "auto") * 2


def crop_and_mask(rows):
    start = random.randrange(8)
    ids = torch.stack(rows)[:, start : start + np.random.randint(10, 20)]
    return {"input_ids": ids.masked_fill(torch.rand(ids.shape) < 0.15, 1), "labels": ids}


def fit_random_collator(is_seeded):
    L.seed_everything(0, workers=True) if is_seeded else torch.manual_seed(dist.get_rank())
    module = Logs()
    batches = DataLoader(
        [torch.arange(3, 43)] * 8, 2, collate_fn=crop_and_mask, num_workers=2, multiprocessing_context="fork"
    )
    fitting.trainer(DP2_CP2, max_epochs=2).fit(module, batches)
    return module.loaded


@pytest.mark.parametrize("is_seeded", [True, False])
def test_random_collators_in_workers_agree_within_a_group(is_seeded):
    a, b, c, d = ranks.run(4, fit_random_collator, is_seeded)
    assert a == b and c == d and a != c and a[:2] != a[2:]


class Splits(Logs):
    def setup(self, stage):
        self.part = random_split([sample(number) for number in range(16)], [4, 12])[0]

    def train_dataloader(self):
        return DataLoader(self.part)


def fit_split():
    torch.manual_seed(dist.get_rank())
    module = Splits()
    fitting.trainer(DP2_CP2).fit(module)
    return module.part.indices


def test_random_split_agrees_on_all_ranks():
    assert len({tuple(indices) for indices in ranks.run(4, fit_split)}) == 1


class Stream(IterableDataset):
    def __init__(self, rank, size):
        self.rank, self.size = rank, size

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return map(sample, list(range(16))[self.rank :: self.size][worker.id :: worker.num_workers])


def fit_loader(kind, strategy=DP2_CP2):
    module, trainer, rank = Logs(), fitting.trainer(strategy), dist.get_rank()
    samples, workers = [sample(number) for number in range(16)], {"num_workers": 2, "multiprocessing_context": "fork"}
    loaders = {
        "lengths": lambda: DataLoader([sample(3, 16 + 8 * (rank % 2))] * 2),
        "own DistributedSampler": lambda: DataLoader(samples, sampler=DistributedSampler(samples)),
        "global rank": lambda: DataLoader(Stream(rank, 4), **workers),
        "data rank": lambda: DataLoader(Stream(trainer.strategy.data_rank, trainer.strategy.data_size), **workers),
        "private randomness": lambda: DataLoader(
            samples, collate_fn=lambda _: tiny.collate(tiny.rows([12], seed=rank))
        ),
    }
    trainer.fit(module, loaders[kind]())
    return first_tokens(module)


@pytest.mark.parametrize("kind", ["lengths", "own DistributedSampler", "global rank", "private randomness"])
def test_peers_with_different_batches_all_stop_with_the_fix(kind):
    for message in ranks.errors(4, fit_loader, kind, timeout=20):
        assert "loaded different batches" in message and "data_rank" in message and "broadcast_batches" in message
        assert ("(1, 16) and (1, 24)" in message) == (kind == "lengths")


def test_a_stream_split_by_data_rank_reads_each_sample_once():
    a, b, c, d = ranks.run(4, fit_loader, "data rank")
    assert a == b and c == d and sorted(a + c) == list(range(16))


def test_one_rank_can_read_for_its_group():
    a, b, c, d = ranks.run(4, fit_loader, "private randomness", {**DP2_CP2, "broadcast_batches": True})
    assert a == b and c == d and a != c and len(a) == 8


@pytest.mark.parametrize(
    ("count", "options"),
    [(5, {"sized": True}), (5, {"sized": False, "accumulate_grad_batches": 2}), (1, {"sized": False})],
)
def test_data_ranks_that_run_out_at_different_times_stop_training(count, options):
    batches = [tiny.collate(tiny.rows([12]))] * count
    for message in ranks.errors(4, fitting.fit_tiny, batches, DP2_CP2, **options, timeout=20):
        assert "Data ranks [1] have fewer batches" in message
