"""From a checkpoint of any moment, a run goes on as the unbroken one did."""

import warnings
from dataclasses import replace

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from tests import ranks, tiny
from tests.trainer import twins
from tests.trainer.twins import DP2, Plain, samples

pytestmark = pytest.mark.filterwarnings("ignore")
COUNT = 6


class Counts(Plain):
    """Its weight depends on the order of the samples, on the optimizer steps, and on a random number in each step."""

    def build(self):
        return torch.nn.Linear(1, 1)

    def loss(self, batch):
        return (self.model(batch["number"][:, None] / COUNT) - torch.rand(())).square().mean()


class SavesEverywhere(L.Callback):
    def __init__(self, folder, hooks):
        self.folder, self.saved = folder, []
        for hook in hooks:
            setattr(self, hook, self.save)

    def save(self, trainer, module, *_):
        self.saved.append(self.folder / f"{len(self.saved)}.ckpt")
        trainer.save_checkpoint(self.saved[-1])


class Shuffled(IterableDataset):
    def __iter__(self):
        return (samples(COUNT)[number] for number in torch.randperm(COUNT))


class Loads(list):
    loads = 0

    def __getitem__(self, index):
        Loads.loads += 1
        return super().__getitem__(index)


WORKERS = {"num_workers": 1, "multiprocessing_context": "fork"}
LOADERS = {
    "shuffled": lambda: DataLoader(samples(COUNT), 2, shuffle=True),
    "own generator": lambda: DataLoader(samples(COUNT), 2, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "workers": lambda: DataLoader(samples(COUNT), 2, shuffle=True, **WORKERS),
    "persistent workers": lambda: DataLoader(samples(COUNT), 2, shuffle=True, persistent_workers=True, **WORKERS),
    "stateful": lambda: StatefulDataLoader(samples(COUNT), 2, shuffle=True),
    "stateful workers": lambda: StatefulDataLoader(samples(COUNT), 2, shuffle=True, **WORKERS),
    "stream": lambda: DataLoader(Shuffled(), 2),
    "any iterable": lambda: type("Batches", (), {"__iter__": lambda _: iter(DataLoader(samples(COUNT), 2))})(),
}


def train(strategy, kind, path=None, callbacks=(), validates=False, kind_of_module=Counts, **options):
    torch.manual_seed(bool(path))
    module, trainer = twins.make(
        kind_of_module, strategy, callbacks=list(callbacks), **{"max_epochs": 2, "accelerator": "cpu", **options}
    )
    trainer.fit(module, LOADERS[kind](), DataLoader(samples(2), 2) if validates else None, ckpt_path=path)
    return module.seen, twins.weights(module), trainer.global_step


HOOKS = "on_train_epoch_start", "on_before_backward", "on_train_batch_end", "on_validation_end", "on_train_epoch_end"


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("shuffled", {}),
        ("shuffled", {"accumulate_grad_batches": 2, "max_steps": 4}),
        ("shuffled", {"validates": True, "val_check_interval": 2}),
        ("shuffled", {"limit_train_batches": 2}),
        ("own generator", {}),
        ("workers", {}),
        ("persistent workers", {}),
        ("stateful", {}),
        ("stateful", {"accumulate_grad_batches": 3, "validates": True, "val_check_interval": 2}),
        ("stateful", {"limit_train_batches": 2, "max_steps": 4}),
        ("stream", {}),
        ("any iterable", {"accumulate_grad_batches": 2}),
        ("own generator", {"accumulate_grad_batches": 3, "validates": True, "val_check_interval": 2}),
    ],
)
def test_from_any_moment(tmp_path, kind, options):
    saver, (seen, weights, steps) = SavesEverywhere(tmp_path, HOOKS), train(None, kind, **options)
    tiny.assert_close(train("auto", kind, callbacks=[saver], **options), (seen, weights, steps))
    # Before the first batch there is no order to keep.
    for path in saver.saved[1:]:
        resumed = train("auto", kind, path, **options)
        assert resumed[0] == seen[len(seen) - len(resumed[0]) :] and resumed[2] == steps, path.name
        tiny.assert_close(resumed[1], weights, where=path.name)


def test_skipped_samples_are_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setitem(LOADERS, "counted", lambda: DataLoader(Loads(samples(COUNT)), 2, shuffle=True))
    saver = SavesEverywhere(tmp_path, ["on_train_batch_end"])
    train("auto", "counted", callbacks=[saver])
    Loads.loads = 0
    assert len(train("auto", "counted", saver.saved[4])[0]) == Loads.loads == 2


def test_an_epoch_that_was_cut_short_is_finished_first(tmp_path):
    saver = SavesEverywhere(tmp_path, ["on_train_epoch_end"])
    callbacks = [GradientAccumulationScheduler({0: 2})]
    first, unbroken = (
        train("auto", "shuffled", callbacks=[saver, *callbacks], max_steps=1),
        train(None, "shuffled", callbacks=callbacks),
    )
    rest = train("auto", "shuffled", saver.saved[0], callbacks=callbacks)
    tiny.assert_close((first[0] + rest[0], *rest[1:]), unbroken)


class TakesTwo(Counts):
    def training_step(self, dataloader_iter):
        first, second = next(dataloader_iter)[0], next(dataloader_iter)[0]
        return super().training_step(first, 0) + super().training_step(second, 0)


def train_in_pairs(kind, path=None, callbacks=()):
    module, trainer = twins.make(TakesTwo, "auto", callbacks=list(callbacks))
    trainer.fit(module, kind(samples(COUNT)), ckpt_path=path)
    return module.seen


def test_a_step_that_takes_the_iterator_needs_a_stateful_loader(tmp_path):
    saver = SavesEverywhere(tmp_path, ["on_train_batch_end"])
    train_in_pairs(StatefulDataLoader, callbacks=[saver]), train_in_pairs(DataLoader, callbacks=[saver])
    assert train_in_pairs(StatefulDataLoader, saver.saved[0]) == [2, 3, 4, 5]
    with pytest.raises(RuntimeError, match="takes `dataloader_iter`"):
        train_in_pairs(DataLoader, saver.saved[3])


def test_loaders_of_mixed_kinds(tmp_path, monkeypatch):
    monkeypatch.setitem(LOADERS, "mixed", lambda: [LOADERS[kind]() for kind in ("stateful", "shuffled")])
    monkeypatch.setattr(
        Counts, "training_step", lambda self, pair, _: sum(Plain.training_step(self, x, 0) for x in pair)
    )
    saver = SavesEverywhere(tmp_path, ["on_train_batch_end"])
    seen = train("auto", "mixed", callbacks=[saver])[0]
    assert [train("auto", "mixed", path)[0] for path in saver.saved[:5]] == [seen[4 * done :] for done in range(1, 6)]


class FailsToMove(Counts):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        if len(self.seen) == COUNT - 2:
            raise MemoryError
        return batch


@pytest.mark.parametrize("kind", ["shuffled", "stateful"])
def test_an_exception_between_loading_the_last_batch_and_its_step(tmp_path, kind):
    with pytest.raises(MemoryError):
        train("auto", kind, callbacks=[SavesEverywhere(tmp_path, ["on_exception"])], kind_of_module=FailsToMove)
    tiny.assert_close(train("auto", kind, tmp_path / "0.ckpt")[1:], train(None, kind)[1:])


@pytest.mark.parametrize("kind", ["shuffled", "stateful"])
@pytest.mark.parametrize("steps", [2, 3])
def test_a_checkpoint_after_fit_and_validate(tmp_path, kind, steps):
    module, trainer = twins.make(Counts, "auto", max_steps=steps)
    trainer.fit(module, LOADERS[kind]())
    trainer.validate(module, DataLoader(samples(2)), verbose=False)
    trainer.save_checkpoint(tmp_path / "after.ckpt")
    seen = module.seen + train("auto", kind, tmp_path / "after.ckpt")[0]
    assert sorted(seen[:COUNT]) == sorted(seen[COUNT:]) == list(range(COUNT))


def read_for_the_group(folder, path=None):
    saver = SavesEverywhere(folder, [] if path else ["on_train_batch_end"])
    return train({"broadcast_batches": True}, "shuffled", path, [saver], kind_of_module=Plain)


def test_where_one_rank_reads_for_its_group(tmp_path):
    seen, weights, _ = ranks.run(2, read_for_the_group, tmp_path)[0]
    for done in (1, 5):
        for resumed in ranks.run(2, read_for_the_group, tmp_path, tmp_path / f"{done - 1}.ckpt"):
            tiny.assert_close(resumed[:2], (seen[2 * done :], weights))


def unseeded(strategy, batch_size, folder, path=None, **options):
    torch.seed()
    module, trainer = twins.make(Plain, strategy, **options)
    trainer.fit(module, DataLoader(samples(24), batch_size, shuffle=True), ckpt_path=path)
    trainer.save_checkpoint(folder / "stopped.ckpt")
    return module.seen if trainer.strategy.mesh.context_rank == 0 else []


@pytest.mark.parametrize(
    "parts", [[(DP2, 2), (DP2, 2), (twins.CP2, 3), (DP2, 1)], [(twins.CP2, 4), (DP2, 2), (DP2, 2), (DP2, 3)]]
)
def test_an_unseeded_run_sees_each_sample_once_on_changing_data_and_batch_sizes(tmp_path, parts):
    seen, path = [], None
    for steps, ((world, strategy), batch_size) in zip((1, 2, 4, -1), parts, strict=True):
        for own in ranks.run(world, unseeded, strategy, batch_size, tmp_path, path, max_steps=steps):
            seen += own
        path = tmp_path / "stopped.ckpt"
    assert sorted(seen) == list(range(24)) != seen


class InOneNode(Counts):
    node_size = 2

    def on_fit_start(self):
        self.trainer.strategy.settings = replace(self.trainer.strategy.settings, node_size=self.node_size)
        # Only its data matters here.
        warnings.filterwarnings("ignore", "No attention was sharded")


class OverNodes(InOneNode):
    """The next batch is read and planned before its step."""

    node_size = 1


def resume_over_nodes(kind, folder):
    saver, options = SavesEverywhere(folder, ["on_train_batch_end"]), {"kind_of_module": OverNodes}
    unbroken = train({}, kind, callbacks=[saver], **options)
    return (
        train({}, kind, kind_of_module=InOneNode),
        unbroken,
        [train({}, kind, path, **options) for path in saver.saved[:2]],
    )


@pytest.mark.parametrize("kind", ["workers", "stateful workers"])
def test_planning_ahead_changes_neither_the_order_nor_a_resume(kind, tmp_path):
    for plain, unbroken, resumed in ranks.run(2, resume_over_nodes, kind, tmp_path):
        assert unbroken[0] == plain[0]
        for done, (seen, _, steps) in enumerate(resumed, 1):
            assert seen[: COUNT - 2 * done] == plain[0][2 * done : COUNT] and steps == plain[2]
