"""Gradients are averaged for whatever is trainable, and replicas that still differ are an error."""

import random
import time
from datetime import timedelta
from unittest import mock

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_seqpar import SequenceParallelStrategy
from tests import ranks, tiny
from tests.trainer import twins
from tests.trainer.twins import CP2, DP2, DP2_CP2, DP2_CP2_FSDP, FSDP, TP2, WIDTH, Plain, assert_alike, assert_refused


class Thaws(Plain):
    """One block joins in the second epoch, as the other is frozen. No step uses the spare layer."""

    def build(self):
        net = twins.Net()
        net.spare = nn.Linear(2, 2)
        net.blocks[0].requires_grad_(False)
        return net

    def on_train_epoch_end(self):
        self.model.blocks[0].requires_grad_(True), self.model.blocks[1].requires_grad_(False)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, weight_decay=0.1)


class PlainBackward(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.loss(batch).backward()
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class Alternates(PlainBackward):
    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                self.manual_backward(self.loss(batch))
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        first = list(self.model.blocks[0].parameters())
        rest = [x for x in self.parameters() if all(x is not each for each in first)]
        return [torch.optim.SGD(part, 0.1) for part in (first, rest)]


class AssignsGradients(PlainBackward):
    def training_step(self, batch, batch_idx):
        for x, gradient in zip(
            self.parameters(), torch.autograd.grad(self.loss(batch), [*self.parameters()]), strict=True
        ):
            x.grad = gradient
        self.optimizers().step()


class Experts(twins.Block):
    """Each rank's batch chooses one, and the third is never chosen."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        return self.experts[self.chosen](super().forward(x))


class IdleExperts(Thaws):
    def build(self):
        return twins.Net(Experts)

    def on_train_epoch_end(self):
        pass

    def loss(self, batch):
        losses = []
        for ids, number in zip(batch["input_ids"], batch["number"].tolist(), strict=True):
            for block in self.model.blocks:
                block.chosen = int(number in (3, 4, 6, 7))
            losses.append(super().loss({"input_ids": ids[None]}))
        return sum(losses) / len(losses)


class SharedBlock(twins.Net):
    def forward(self, ids):
        x = self.embedding(ids)
        for block in [*self.blocks] * 2:
            x = checkpoint(block, x, use_reentrant=True)
        return self.head(x)


class Reentrant(Plain):
    lr = 0.01

    def build(self):
        return SharedBlock()


class Sparse(Plain):
    def build(self):
        net = twins.Net()
        net.embedding.sparse = True
        return net

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class SearchesLines(Plain):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=2, line_search_fn="strong_wolfe")


SMALL_BUCKETS = {"bucket_cap_mb": 1e-4}


@pytest.mark.parametrize(
    ("kind", "mesh"),
    [
        (Thaws, (2, {"static_graph": True, **SMALL_BUCKETS})),
        (Thaws, FSDP),
        (PlainBackward, DP2_CP2),
        (PlainBackward, (4, {"tensor_parallel_size": 2, **SMALL_BUCKETS})),
        (Alternates, (2, {"find_unused_parameters": True})),
        (Alternates, FSDP),
        (AssignsGradients, DP2_CP2),
        (IdleExperts, (2, {**DP2[1], **SMALL_BUCKETS})),
        (IdleExperts, (2, {**DP2[1], "fsdp": True})),
        (Sparse, DP2),
    ],
)
def test_whatever_is_trainable_is_averaged(kind, mesh):
    assert_alike(mesh, twins.fit, kind)


def test_blocks_that_reentrant_checkpointing_adds_to_twice():
    """In fp64, since four rounds of this sharp attention amplify rounding."""
    assert_alike((2, SMALL_BUCKETS), twins.fit, Reentrant, precision="64-true", max_epochs=1, tolerance=1e-9)


def test_a_line_search_follows_the_loss_of_all_data_ranks():
    assert_alike(DP2, twins.fit, SearchesLines, max_steps=1)


def test_a_block_that_thaws_under_fsdp_and_mixed_precision():
    before, after = twins.weights(Thaws()), ranks.run(2, twins.fit, FSDP[1], Thaws, precision="bf16-mixed")[0]
    expected, name = twins.fit(None, Thaws), "model.blocks.0.up.weight"
    # bf16 rounds to 0.4%, and this is the change of four steps.
    tiny.assert_close(after[name] - before[name], expected[name] - before[name], 3e-2)


def reductions_before_the_first_blocks_gradient(strategy):
    module, trainer = twins.make(Thaws, strategy, max_epochs=2)
    counts = []
    module.model.embedding.weight.register_hook(lambda _: counts.append(started()))
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:

        def started():
            calls, spy.call_args_list = spy.call_args_list, []
            return sum(call.kwargs.get("async_op", False) for call in calls)

        module.on_before_backward = lambda loss: started()
        trainer.fit(module, twins.loader(trainer))
    return counts


def test_the_reduction_overlaps_backward_from_the_second_step_with_a_set_of_parameters():
    for counts in ranks.run(2, reductions_before_the_first_blocks_gradient, SMALL_BUCKETS):
        assert [count >= 4 for count in counts] == [False, True, True, True] * 2


def test_ddps_communication_hooks():
    exact = twins.fit(None)
    compressed = ranks.run(2, twins.fit, {"ddp_comm_hook": fp16_compress_hook})[0]
    tiny.assert_close(compressed, exact, 1e-3)
    assert (compressed["model.head.weight"] - exact["model.head.weight"]).norm() > 1e-5


@pytest.mark.parametrize("option", ["model_averaging_period", "mixed_precision"])
def test_options_of_ddp_that_have_no_meaning_here(option):
    with pytest.raises((TypeError, ValueError), match=option):
        SequenceParallelStrategy(**{option: 1})


@pytest.mark.parametrize("mesh", [FSDP, TP2])
def test_autograd_grad_by_sharded_parameters_is_refused(mesh):
    assert_refused(mesh, "Call `backward` and read `.grad`", twins.fit, AssignsGradients)


class Normalises(Plain):
    def build(self):
        self.norm = nn.BatchNorm1d(tiny.VOCABULARY)
        return twins.Net()

    def loss(self, batch):
        return F.cross_entropy(self.norm(self.model(batch["input_ids"]).transpose(1, 2)), batch["input_ids"])


@pytest.mark.parametrize("mesh", [DP2_CP2_FSDP, CP2, (4, {"context_parallel_size": 1, "tensor_parallel_size": 2})])
@pytest.mark.also_simulated
def test_sync_batchnorm(mesh):
    expected = twins.fit(None, Normalises)
    tiny.assert_close(ranks.run(mesh[0], twins.fit, mesh[1], Normalises, sync_batchnorm=True), [expected] * mesh[0])


class Drifts(Plain):
    def on_train_batch_end(self, *_):
        if self.global_step == 3 and self.global_rank == self.trainer.world_size - 1:
            own = self.model.blocks[1].up.weight.detach()
            element = getattr(own, "_local_tensor", own).view(-1)[5:6]
            element += 1e-6


class OwnRate(Plain):
    def on_train_epoch_end(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] /= 1 + self.global_rank


@pytest.mark.parametrize(
    ("kind", "mesh", "message"),
    [
        (Drifts, CP2, "Ranks 0 and 1 should hold the same weights, but 1 differ, first 'model.blocks.1.up.weight'"),
        (Drifts, (4, {"fsdp": True, "fsdp_shard_size": 2}), "Ranks 1 and 3 should hold the same weights"),
        (Drifts, (4, {"tensor_parallel_size": 2}), "Ranks 1 and 3 should hold the same weights"),
        (OwnRate, CP2, "The learning rates are [0.1] on rank 0 and [0.05] on rank 1"),
    ],
)
@pytest.mark.also_simulated
def test_replicas_that_differ_are_an_error(kind, mesh, message):
    assert_refused(mesh, message, twins.fit, kind)


def draw():
    return random.random() + np.random.rand() + float(torch.rand(()))


def with_noise(rows):
    return torch.utils.data.default_collate(rows) | {"noise": torch.tensor(draw())}


class DrawsAlone(Plain):
    def loss(self, batch):
        return super().loss(batch) * (batch["noise"] + draw()) / 3

    def draw_on_one_rank(self, *_):
        if self.trainer.is_global_zero:
            random.random(), np.random.rand()

    on_fit_start = on_train_epoch_start = on_train_batch_start = on_train_batch_end = draw_on_one_rank
    on_validation_batch_end = on_validation_end = on_train_epoch_end = draw_on_one_rank


def fit_with_draws(strategy):
    L.seed_everything(0, verbose=False)
    module, trainer = twins.make(DrawsAlone, strategy, max_epochs=2, val_check_interval=2, accelerator="cpu")
    trainer.fit(module, *(twins.loader(trainer, count, shuffle=True, collate_fn=with_noise) for count in (8, 4)))
    return twins.weights(module)


@pytest.mark.filterwarnings("ignore:Your `val_dataloader`")
def test_what_one_rank_draws_in_a_hook_reaches_its_peers_before_the_next_batch():
    assert_alike(CP2, fit_with_draws)


class DecidesAlone(Plain):
    """Only the last rank has a reason for each decision."""

    lr = 0.02

    def on_train_batch_start(self, batch, batch_idx):
        return -1 if self.is_last_rank and (self.current_epoch, batch_idx) == (0, 2) else None

    def on_train_batch_end(self, *_):
        if self.is_last_rank and self.global_step == 1:
            self.trainer._last_val_time = time.monotonic() - 4000
        self.trainer.should_stop = self.is_last_rank and self.global_step == 5

    def on_validation_start(self):
        self.validated = [*getattr(self, "validated", []), self.global_step]

    @property
    def is_last_rank(self):
        return self.global_rank == self.trainer.world_size - 1


def decide(strategy):
    module, trainer = twins.make(DecidesAlone, strategy, max_epochs=3, val_check_interval=timedelta(hours=1))
    trainer.fit(module, twins.loader(trainer), twins.loader(trainer, 4))
    return module.validated, trainer.global_step, twins.weights(module)


@pytest.mark.also_simulated
def test_one_ranks_clock_or_wish_to_stop_decides_for_all():
    assert assert_alike(DP2_CP2, decide)[:2] == ([1, 5], 5)


class Plateaus(Plain):
    def validation_step(self, batch, batch_idx):
        # The mean over the samples falls, and that of the second data rank rises.
        self.log("value", torch.where(batch["number"] % 2 == 0, -3.0, 1.0).mean() * self.current_epoch)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "value"}}


def test_a_plateau_scheduler_on_a_value_that_is_not_synced():
    assert_alike(DP2, twins.fit, Plateaus, validates=True, max_epochs=3)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, shuffles):
        self.shuffles = shuffles

    def __iter__(self):
        return iter(random.sample(twins.samples(8), 8) if self.shuffles else twins.samples(8))


def read_stream(strategy, stage, shuffles, **options):
    module, trainer = twins.make(Plain, strategy, **options)
    getattr(trainer, stage)(module, DataLoader(Stream(shuffles), 2))
    return len(module.seen)


@pytest.mark.parametrize(("stage", "shuffles"), [("fit", False), ("fit", True), ("validate", False)])
def test_an_iterable_dataset_that_every_data_rank_reads_whole_is_refused(stage, shuffles):
    assert_refused(DP2, "have read the same samples from an IterableDataset", read_stream, stage, shuffles)


def test_unless_the_user_takes_charge_of_splitting():
    assert ranks.run(2, read_stream, DP2[1], "fit", False, use_distributed_sampler=False) == [8, 8]
