import os
import pickle
import shutil
import signal
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_seqpar import consolidate_checkpoint
from tests import fitting, ranks, tiny
from tests.trainer import twins
from tests.trainer.test_model_parallel import TIED, TP, TSP, with_lora

ROWS = [tiny.rows([5, (24, 9)], seed=seed) for seed in range(8)]
BATCHES = [tiny.collate(rows) for rows in ROWS]
DROPOUT = {"attention_dropout": 0.3}


class Scheduled(fitting.LanguageModel):
    def __init__(self, model=None):
        super().__init__(model or tiny.model(**TIED))

    def configure_optimizers(self):
        # This makes Lightning set the loader up before it restores the loader's state.
        assert self.trainer.estimated_stepping_batches
        optimizer = torch.optim.AdamW(self.parameters(), 1e-2, eps=1e-3)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("loss", loss)
        return loss


class Stream:
    """A stateful loader of this data rank's batches."""

    def __init__(self, trainer):
        self.trainer, self.position, self.is_resuming = trainer, 0, False

    @property
    def batches(self):
        return list(fitting.Batches(BATCHES, self.trainer))

    def __iter__(self):
        self.position, self.is_resuming = self.position * self.is_resuming, False
        while self.position < len(self.batches):
            self.position += 1
            yield self.batches[self.position - 1]

    def state_dict(self):
        return {"position": self.position, "rank": (self.trainer.distributed_sampler_kwargs or {}).get("rank", 0)}

    def load_state_dict(self, state):
        assert state["rank"] == self.state_dict()["rank"]
        self.position, self.is_resuming = state["position"], True


class SizedStream(Stream):
    def __len__(self):
        return len(self.batches)


def fit(strategy, *, folder=None, every=2, ckpt_path=None, model=None, sized=True, callbacks=(), **options):
    torch.manual_seed(1 if ckpt_path else 0)
    recorder = fitting.Recorder()
    saving = [ModelCheckpoint(folder, "{step}", every_n_train_steps=every, save_top_k=-1)] if folder else []
    options = {"max_steps": 4, "enable_checkpointing": bool(folder), **options}
    trainer = fitting.trainer(strategy, callbacks=[recorder, *saving, *callbacks], **options)
    module = Scheduled(tiny.model(**TIED, **model or {}, seed=bool(ckpt_path)))
    trainer.fit(module, (SizedStream if sized else Stream)(trainer), ckpt_path=ckpt_path)
    return recorder.result


def assert_continues(resumed, unbroken, start=2):
    for result in resumed:
        tiny.assert_close(result["losses"], unbroken["losses"][start:])
        tiny.assert_close(result["weights"], unbroken["weights"])


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("saved_on", [pytest.param(TP, marks=pytest.mark.exhaustive), {**TSP, "fsdp": True}])
@pytest.mark.abridged
def test_resuming_on_another_mesh(tmp_path, saved_on, sharded):
    unbroken = ranks.run(4, fit, {**saved_on, "sharded_checkpoints": sharded}, folder=tmp_path)[0]
    path = tmp_path / "step=2.ckpt"
    assert path.is_dir() == sharded
    for world, strategy in ((4, {}), (4, {"fsdp": True}), (2, TP), (1, {})):
        assert_continues(ranks.run(world, fit, strategy, ckpt_path=path), unbroken)
    if sharded:
        consolidate_checkpoint(path, tmp_path / "whole.ckpt")
        path = tmp_path / "whole.ckpt"
    assert_continues(ranks.run(1, fit, "auto", ckpt_path=path), unbroken)


@pytest.mark.parametrize(
    "strategy", [pytest.param(TSP, marks=pytest.mark.exhaustive), {"context_parallel_size": 2, "fsdp": True}]
)
@pytest.mark.also_simulated
def test_dropout_continues_on_the_same_mesh(tmp_path, strategy):
    unbroken = ranks.run(4, fit, strategy, folder=tmp_path, model=DROPOUT)[0]
    assert_continues(ranks.run(4, fit, strategy, ckpt_path=tmp_path / "step=2.ckpt", model=DROPOUT), unbroken)


@pytest.mark.parametrize("sized", [True, False])
def test_a_mid_epoch_resume_neither_repeats_nor_skips(tmp_path, sized):
    options = {"sized": sized, "accumulate_grad_batches": 2, "max_epochs": 2, "every": 1}
    strategy = {"context_parallel_size": 2}
    unbroken = ranks.run(4, fit, strategy, folder=tmp_path, **options)[0]
    for step in (1, 3):
        assert_continues(
            ranks.run(4, fit, strategy, ckpt_path=tmp_path / f"step={step}.ckpt", **options), unbroken, step
        )
    for message in ranks.errors(4, fit, {}, ckpt_path=tmp_path / "step=1.ckpt", **options):
        assert "2 data ranks" in message and "repeat or skip" in message


def save_best(folder, strategy):
    best = ModelCheckpoint(folder, monitor="loss", save_top_k=1, every_n_train_steps=1, save_last=True)
    fit(strategy, callbacks=[best], enable_checkpointing=True)
    return best.best_model_path


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.also_simulated
@pytest.mark.abridged
def test_ranks_agree_on_the_best_checkpoint(tmp_path, sharded):
    paths = ranks.run(4, save_best, tmp_path, {**TP, "sharded_checkpoints": sharded})
    assert {str(path) for path in tmp_path.iterdir()} == {*paths, str(tmp_path / "last.ckpt")} and len(set(paths)) == 1


def save_wrapped(path, strategy):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def module(seed):
        model = tiny.model(**TIED, seed=seed)
        for index, block in enumerate(model.model.layers):
            model.model.layers[index] = torch.compile(checkpoint_wrapper(block), backend="eager")
        return Scheduled(model)

    recorders = [fitting.Recorder(), fitting.Recorder()]
    with torch.compiler.set_stance("force_eager"):
        trainer = fitting.trainer(strategy, max_steps=1, callbacks=recorders[:1])
        trainer.fit(module(0), SizedStream(trainer))
        trainer.save_checkpoint(path)
        trainer = fitting.trainer(strategy, max_steps=2, callbacks=recorders[1:], max_epochs=2)
        trainer.fit(module(1), SizedStream(trainer), ckpt_path=path)
    return [recorder.result for recorder in recorders]


@pytest.mark.parametrize("strategy", [{}, {**TSP, "fsdp": True}])
@pytest.mark.also_simulated
@pytest.mark.abridged
def test_the_file_has_the_plain_models_keys(tmp_path, strategy):
    saved, resumed = ranks.run(4, save_wrapped, tmp_path / "saved.ckpt", strategy)[0]
    model = Scheduled.load_from_checkpoint(tmp_path / "saved.ckpt", strict=True, map_location="cpu").model
    tiny.assert_close(dict(model.named_parameters()), saved["weights"], tolerance=0)
    tiny.assert_close(resumed["losses"], [tiny.token_mean(model, ROWS[1:2])])


class AdaptersOnly(fitting.LanguageModel):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {
            name: x for name, x in checkpoint["state_dict"].items() if "lora" in name or "norm" in name
        }


def save_adapters(path):
    recorder = fitting.Recorder()
    trainer = fitting.trainer(TP, callbacks=[recorder])
    trainer.fit(AdaptersOnly(with_lora(["q_proj", "o_proj"])), fitting.SizedBatches(BATCHES[:2], trainer))
    trainer.save_checkpoint(path, weights_only=True)


def test_adapters_alone_are_saved_whole(tmp_path):
    ranks.run(2, save_adapters, tmp_path / "adapters.ckpt")
    trained, loaded = with_lora(["q_proj", "o_proj"]), fitting.LanguageModel(with_lora(["q_proj", "o_proj"]))
    tiny.train(trained, [ROWS[:1], ROWS[1:2]])
    loaded.load_state_dict(torch.load(tmp_path / "adapters.ckpt")["state_dict"], strict=False)
    ids = BATCHES[0]["input_ids"]
    tiny.assert_close(loaded.model(ids).logits, trained(ids).logits)


class SavesOver(L.Callback):
    def __init__(self, path):
        self.path = path

    def on_train_batch_end(self, trainer, *args):
        if trainer.global_step == 3:
            real = torch.save

            def save_half_and_die(state, file, *args, **kwargs):
                if not isinstance(state, dict):
                    return real(state, file, *args, **kwargs)
                file.write(b"half")
                file.flush()
                os.kill(os.getpid(), signal.SIGKILL)

            torch.save = save_half_and_die
        trainer.save_checkpoint(self.path)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_killed_save_leaves_the_previous_checkpoint_whole(tmp_path, sharded):
    strategy, path = {"fsdp": True, "sharded_checkpoints": sharded}, tmp_path / "only.ckpt"
    with pytest.raises((EOFError, ConnectionError)):
        ranks.run(2, fit, strategy, callbacks=[SavesOver(path)])
    assert_continues(ranks.run(2, fit, strategy, ckpt_path=path), ranks.run(2, fit, strategy)[0])


class Signals(L.Callback):
    def __init__(self, number):
        self.number = number

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 2 and trainer.global_rank == 1:
            os.kill(os.getpid(), self.number)


def stop_on_signal(folder, number):
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    plugins = []
    if number == signal.SIGUSR1:
        rank = str(dist.get_rank())
        os.environ.update(SLURM_JOB_ID="7", SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2", SLURM_NODEID="0")
        os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, PATH=f"{folder}:{os.environ['PATH']}")
        plugins = [SLURMEnvironment()]
    with pytest.raises(SIGTERMException):
        fit(
            {"fsdp": True},
            callbacks=[Signals(number)],
            accumulate_grad_batches=2,
            default_root_dir=folder,
            plugins=plugins,
        )


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_one_rank_saves_and_stops_all_at_the_next_optimizer_step(tmp_path, number):
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/requeued\n')
    (tmp_path / "scontrol").chmod(0o755)
    ranks.run(2, stop_on_signal, tmp_path, number)
    unbroken = ranks.run(2, fit, {}, accumulate_grad_batches=2)[0]
    assert_continues(ranks.run(2, fit, {}, ckpt_path=tmp_path / "hpc_ckpt_1.ckpt", accumulate_grad_batches=2), unbroken)
    requeued = tmp_path / "requeued"
    assert (requeued.read_text() if requeued.exists() else None) == (
        "requeue 7\n" if number == signal.SIGUSR1 else None
    )


def test_a_newer_format_is_refused(tmp_path):
    ranks.run(1, fit, {}, folder=tmp_path)
    checkpoint = torch.load(tmp_path / "step=2.ckpt")
    checkpoint["lightning_seqpar"]["version"] += 1
    torch.save(checkpoint, tmp_path / "newer.ckpt")
    assert "Upgrade lightning_seqpar" in ranks.errors(1, fit, {}, ckpt_path=tmp_path / "newer.ckpt")[0]


class Small(fitting.Base):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(torch.nn.Sequential(torch.nn.Embedding(tiny.VOCABULARY, 4), torch.nn.Sequential(SmallBlock())))

    def training_step(self, batch, batch_idx):
        return self.token_mean(self.model(batch["input_ids"]).square()) * torch.rand(())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


class SmallBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = torch.nn.Linear(4, 4)

    def forward(self, x):
        return torch.nn.functional.scaled_dot_product_attention(self.projection(x), x, x, is_causal=True)


def fit_small(strategy, steps, *, ckpt_path=None, save_to=None):
    recorder = fitting.Recorder()
    trainer = fitting.trainer(strategy, max_steps=steps, max_epochs=2, callbacks=[recorder])
    trainer.fit(Small(), Stream(trainer), ckpt_path=ckpt_path)
    if save_to:
        trainer.save_checkpoint(save_to)
    return recorder.result


def test_a_checkpoint_saved_after_fit_skips_no_prefetched_batch(tmp_path):
    ranks.run(2, fit_small, {}, 2, save_to=tmp_path / "after.ckpt")
    resumed = ranks.run(2, fit_small, {}, 4, ckpt_path=tmp_path / "after.ckpt")
    assert_continues(resumed, ranks.run(2, fit_small, {}, 4)[0])


@pytest.mark.parametrize("name", ["whole.ckpt", "sharded.ckpt"])
@pytest.mark.parametrize("version", ["format_1", "format_2"])
def test_checkpoints_of_every_format_resume(version, name):
    """All were saved by `fit_small` after 2 steps, on 2 ranks with FSDP. Never write them again."""
    resumed = ranks.run(2, fit_small, {}, 4, ckpt_path=Path(__file__).with_name(version) / name)
    assert_continues(resumed, ranks.run(2, fit_small, {}, 4)[0])


class OwnStateDict(twins.Plain):
    strict_loading = False

    def state_dict(self):
        return {"renamed.bias": self.model.head.bias.detach()} | self.model.blocks.state_dict(prefix="model.blocks.")


def save_twice(strategy, path, kind=twins.Plain):
    module, trainer = twins.make(kind, strategy, max_steps=1)
    trainer.fit(module, twins.loader(trainer))
    trainer.save_checkpoint(path), trainer.save_checkpoint(path)
    trainer.strategy.load_model_state_dict(trainer.strategy.load_checkpoint(path), strict=False)
    module, trainer = twins.make(kind, strategy)
    trainer.validate(module, twins.loader(trainer, 2), ckpt_path=path, verbose=False, weights_only=True)
    return twins.weights(module.model.blocks)


@pytest.mark.parametrize("strategy", [{}, {"fsdp": True}])
def test_a_modules_own_state_dict_without_arguments(tmp_path, strategy):
    twins.assert_alike((2, strategy), save_twice, tmp_path / "own.ckpt", OwnStateDict)
    assert "renamed.bias" in torch.load(tmp_path / "own.ckpt")["state_dict"]


SHARDED = {"fsdp": True, "sharded_checkpoints": True}


def test_a_sharded_save_deletes_only_the_shards_of_earlier_saves(tmp_path):
    shutil.copytree(Path(__file__).with_name("format_1") / "sharded.ckpt", tmp_path, dirs_exist_ok=True)
    users = {tmp_path / "shards-of-my-data", tmp_path / "shards-00000001"}
    for folder in users:
        folder.mkdir()
    ranks.run(2, save_twice, SHARDED, tmp_path)
    assert len(set(tmp_path.glob("shards-*")) - users) == 1 and all(folder.exists() for folder in users)
    torch.save({"mine": 1}, tmp_path / "index.pt")
    twins.assert_refused((2, SHARDED), "index.pt is in the way", save_twice, tmp_path)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_sharded_checkpoints_metadata_runs_no_code(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("format_1") / "sharded.ckpt", tmp_path / "copy.ckpt")
    next(folder.glob("*/.metadata")).write_bytes(pickle.dumps(MakesAFolder(str(tmp_path / "made"))))
    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        consolidate_checkpoint(folder, tmp_path / "whole.ckpt", weights_only=True)
    assert not (tmp_path / "made").exists()
