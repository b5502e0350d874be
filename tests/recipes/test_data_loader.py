"""Data ranks, order and resuming."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI

from lightning_seqpar import SequenceParallelMixin
from lightning_seqpar.recipes.data import TextDataModule, sources
from tests import ranks
from tests.recipes.test_data import Workspace

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROWS = 11
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    """Data modules whose rows hold one record each, told apart by their first token."""
    work = Workspace(tmp_path_factory.mktemp("loader"))
    path = work.write([{"text": letter * 3} for letter in "ABCDEFGHIJK"])
    tokenizer = work.module().loaded_tokenizer

    def module(rank=None, size=None, **settings):
        files = {f"{split}_files": path for split in ("train", "test", "predict")}
        data = work.module(**{**files, "sequence_length": 4, "shuffle": True, "batch_size": 2, **settings})
        data.loaded_tokenizer = tokenizer
        if size:
            data.trainer = SimpleNamespace(distributed_sampler_kwargs={"rank": rank, "num_replicas": size})
        return data

    module.work, module.path = work, path
    return module


def names(batch):
    return batch["input_ids"][batch["attention_mask"].sum(1) > 1, 0].tolist()


def flat(batches):
    return [name for batch in batches for name in names(batch)]


def epochs(data, count):
    loader, rows = data.train_dataloader(), []
    for epoch in range(count):
        loader.sampler.set_epoch(epoch)
        rows += flat(loader)
    return rows


class Recorder(LightningModule):
    def __init__(self, estimate: bool = False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.estimate = estimate
        self.rows, self.validated_after = [], []

    def training_step(self, batch, batch_idx):
        self.rows += names(batch)
        return self.weight * 1

    def validation_step(self, batch, batch_idx):
        if batch_idx == 0:
            self.validated_after.append(len(self.rows))

    def predict_step(self, batch, batch_idx):
        return names(batch)

    def configure_optimizers(self):
        if self.estimate:
            assert self.trainer.estimated_stepping_batches > 0
        return torch.optim.SGD(self.parameters(), lr=0.1)


class SaveEverywhere(Callback):
    """Saves at each point where Lightning can, with the number of rows trained on by then."""

    def __init__(self, folder):
        self.folder, self.saved = folder, []

    def save(self, trainer, module, *args):
        path = self.folder / f"{len(self.saved)}.ckpt"
        trainer.save_checkpoint(path)
        self.saved.append((path, len(module.rows)))

    on_train_batch_start = on_train_batch_end = on_validation_end = on_train_epoch_end = save


class WithMixin(SequenceParallelMixin, Recorder):
    pass


def fit(data, checkpoint=None, estimate=False, kind=Recorder, **options):
    model = kind(estimate)
    trainer = Trainer(**{**QUIET, "enable_checkpointing": False, "num_sanity_val_steps": 0, **options})
    trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
    return model


@pytest.mark.parametrize("stage", ["train", "val", "test"])
@pytest.mark.parametrize(("size", "batch_size"), [(2, 1), (3, 3), (4, 2), (13, 1)])
def test_data_ranks_see_the_rows_of_one_rank(make, stage, size, batch_size):
    def batches(*rank, batch_size):
        return getattr(make(*rank, batch_size=batch_size, val_files=make.path), f"{stage}_dataloader")()

    whole = batches(batch_size=size * batch_size)
    loaders = [batches(rank, size, batch_size=batch_size) for rank in range(size)]
    assert {len(loader) for loader in loaders} == {len(whole)}
    for expected, *step in zip(whole, *loaders, strict=True):
        assert flat(step) == names(expected)
        for filler in (batch for batch in step if not names(batch)):
            assert filler["labels"].tolist() == [[-100]] and filler["attention_mask"].tolist() == [[1]]
    assert len(set(flat(whole))) == len(flat(whole)) == ROWS


@pytest.mark.parametrize("size", [2, 3, 7])
def test_prediction_gives_each_record_once(make, size):
    found = []
    for rank in range(size):
        loader = make(rank, size).predict_dataloader()
        for index, batch in enumerate(loader):
            assert len(batch["input_ids"]) == len(loader.record_indices(index)) > 0
            found += zip(loader.record_indices(index), names(batch), strict=True)
    assert sorted(found) == list(enumerate(epochs(make(shuffle=False), 1)))


def test_order_depends_on_seed_and_epoch_alone(make):
    torch.manual_seed(1)
    first = epochs(make(), 2)
    torch.manual_seed(2)
    assert epochs(make(), 2) == first
    assert first[:ROWS] != first[ROWS:] != epochs(make(seed=1), 1)
    loader = make().train_dataloader()
    early = iter(loader)
    loader.sampler.set_epoch(1)
    assert flat(early) == first[ROWS:]


def test_state_moves_to_another_data_size(make):
    expected = epochs(make(), 3)
    loader = make(batch_size=3).train_dataloader()
    loader.sampler.set_epoch(1)
    next(iter(loader))
    state = loader.state_dict()
    assert {type(value) for value in state.values()} == {int, str}
    loaders = [make(rank, 2).train_dataloader() for rank in range(2)]
    rows = []
    for loader in loaders:
        loader.load_state_dict(state)
    for epoch in (1, 2):
        for loader in loaders:
            loader.sampler.set_epoch(epoch)
        rows += flat(batch for step in zip(*loaders, strict=True) for batch in step)
    assert rows == expected[ROWS + 3 :]


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize(
    ("batch_size", "options"),
    [
        (4, {}),
        (4, {"estimate": True}),
        (4, {"max_steps": 1000}),
        (4, {"reload_dataloaders_every_n_epochs": 1}),
        (1, {}),
        (1, {"max_steps": 1000, "estimate": True}),
        (7, {"accumulate_grad_batches": 2}),
    ],
)
def test_resuming_from_anywhere_neither_repeats_nor_skips(make, tmp_path, validate, batch_size, options):
    settings = {"val_files": make.path if validate else None}
    saver = SaveEverywhere(tmp_path)
    unbroken = fit(make(batch_size=4, **settings), max_epochs=2, callbacks=[saver])
    expected = epochs(make(), 4)
    assert unbroken.rows == expected[: 2 * ROWS]
    for path, done in saver.saved:
        resumed = fit(make(batch_size=batch_size, **settings), path, max_epochs=4, **options)
        total = done + len(resumed.rows)
        assert resumed.rows == expected[done:total], path.name
        # With `max_steps` set, Lightning may spend one epoch number on closing the saved epoch.
        assert total in ((3 * ROWS, 4 * ROWS) if "max_steps" in options else (4 * ROWS,)), path.name
        if validate:
            assert resumed.validated_after[-1] == len(resumed.rows), path.name


@pytest.mark.parametrize(
    ("batch_size", "options", "resumed_options"),
    [
        (4, {}, {"estimate": True, "max_steps": 1000}),
        (4, {"limit_train_batches": 2}, {}),
        (1, {}, {"reload_dataloaders_every_n_epochs": 1}),
        (4, {"accumulate_grad_batches": 3, "val_check_interval": 2}, {}),
    ],
)
def test_with_a_mixin_every_epoch_and_window_is_whole(make, tmp_path, batch_size, options, resumed_options):
    options, saver = {"kind": WithMixin, "max_epochs": 2, **options}, SaveEverywhere(tmp_path)
    unbroken = fit(make(batch_size=4, val_files=make.path), callbacks=[saver], **options).rows
    for path, done in saver.saved:
        rows = fit(make(batch_size=batch_size, val_files=make.path), path, **options, **resumed_options).rows
        # Here a window is a whole epoch.
        done -= done % ROWS if "accumulate_grad_batches" in options else 0
        assert rows == unbroken[done:], path.name


@pytest.mark.parametrize("steps", [2, 6, 8])
def test_a_run_ended_by_max_steps_continues_twice(make, tmp_path, steps):
    rows, path = [], None
    for max_steps in (steps, steps + 5, 24):
        saver = ModelCheckpoint(tmp_path / str(max_steps))
        rows += fit(make(), path, max_steps=max_steps, callbacks=[saver], enable_checkpointing=True).rows
        path = saver.best_model_path
    assert rows == epochs(make(), 4)


def test_a_run_stopped_early_finishes_its_epoch(make, tmp_path):
    class Stop(Callback):
        def on_train_batch_end(self, trainer, *args):
            trainer.should_stop = trainer.global_step == 2

    saver = ModelCheckpoint(tmp_path)
    rows = fit(make(), max_epochs=3, callbacks=[saver, Stop()], enable_checkpointing=True).rows
    assert rows + fit(make(), saver.best_model_path, max_epochs=3).rows == epochs(make(), 2)


def test_batches_that_were_read_ahead_are_trained_on_after_a_resume(make, tmp_path):
    class ReadAhead(Callback):
        def on_train_batch_end(self, trainer, *args):
            if trainer.global_step == 2:
                next(trainer.fit_loop._data_fetcher.iterator)

    saver = SaveEverywhere(tmp_path)
    fit(make(), max_steps=2, callbacks=[ReadAhead(), saver])
    assert fit(make(), saver.saved[3][0], max_epochs=1).rows == epochs(make(), 1)[4:]


def test_resuming_under_a_batch_limit(make, tmp_path):
    saver = SaveEverywhere(tmp_path)
    unbroken = fit(make(), max_epochs=2, limit_train_batches=3, callbacks=[saver])
    for path, done in saver.saved:
        assert fit(make(), path, max_epochs=2, limit_train_batches=3).rows == unbroken.rows[done:], path.name
    with pytest.raises(ValueError, match=r"4 rows into its epoch.*`limit_train_batches`"):
        fit(make(batch_size=1), saver.saved[3][0], max_epochs=2, limit_train_batches=3)


def test_changed_data_stops_a_resume(make, tmp_path):
    saver = SaveEverywhere(tmp_path)
    fit(make(), max_epochs=1, callbacks=[saver])
    other = make.work.write([{"text": letter * 3} for letter in "ABCDEFGHIJZ"], "other.jsonl")
    for path, _ in (saver.saved[1], saver.saved[-1]):
        for settings, message in [
            ({"train_files": other}, "training data has changed"),
            ({"seed": 5}, "`seed=0` and this run has 5"),
            ({"shuffle": False}, "`shuffle=True`"),
            ({"sequence_length": 8}, "`sequence_length=4`"),
        ]:
            with pytest.raises(ValueError, match=message):
                fit(make(**settings), path, max_epochs=2)


def test_stages_without_files(make):
    assert fit(make(), max_epochs=1, num_sanity_val_steps=2).validated_after == []
    with pytest.raises(ValueError, match="needs `val_files`"):
        Trainer(**QUIET).validate(Recorder(), datamodule=make())
    predictions = Trainer(**QUIET).predict(Recorder(), datamodule=make(train_files=None))
    assert [name for batch in predictions for name in batch] == epochs(make(shuffle=False), 1)


def test_lightning_cli(make, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train"])
    data = {
        "tokenizer": make.work.tokenizer,
        "train_files": [make.path],
        "val_files": str(make.work.folder / "dat*.jsonl"),
        "sequence_length": 4,
        "text_unit": "line",
        "cache_dir": str(tmp_path),
    }
    config = tmp_path / "run.yaml"
    config.write_text(
        json.dumps({"data": data, "trainer": {**QUIET, "max_epochs": 1, "default_root_dir": str(tmp_path)}})
    )
    cli = LightningCLI(Recorder, TextDataModule, args=["fit", "--config", str(config)], seed_everything_default=False)
    assert cli.model.rows == epochs(make(), 1)
    assert cli.model.validated_after == [0, ROWS]


def fit_and_count_hashes(settings):
    with mock.patch.object(sources, "file_digest", wraps=sources.file_digest) as digest:
        trainer = Trainer(**QUIET, devices=2, strategy="ddp", max_steps=1, enable_checkpointing=False)
        trainer.fit(Recorder(), datamodule=TextDataModule(**settings))
    return digest.call_count


def test_one_rank_of_a_node_hashes_the_files_once(make):
    settings = {
        "tokenizer": make.work.tokenizer,
        "train_files": make.path,
        "cache_dir": str(make.work.folder / "cache"),
    }
    assert ranks.run(2, fit_and_count_hashes, settings | {"val_share": 0.2}) == [1, 0]
