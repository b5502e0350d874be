"""Signals, and an exception on one rank: what is saved, and which run resumes from it."""

import multiprocessing
import os
import subprocess
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint, WeightAveraging
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from tests import ranks, tiny
from tests.trainer import twins
from tests.trainer.twins import CP2, DP2, DP2_CP2, DP2_CP2_FSDP, FSDP, Plain

pytestmark = pytest.mark.filterwarnings("ignore")


class Notes(Plain):
    validated, has_ended = 0, False

    def on_validation_batch_end(self, *_):
        self.validated += 1

    def on_train_end(self):
        self.has_ended = True


class Signals(L.Callback):
    """To every process of the job, from outside."""

    def __init__(self, hook, call):
        self.calls_left = call
        setattr(self, hook, self.count)

    def count(self, *_):
        self.calls_left -= 1
        if not self.calls_left:
            workers = [worker.pid for worker in multiprocessing.active_children()]
            subprocess.run(["sh", "-c", 'kill -TERM "$@"', "sh", *map(str, [os.getpid(), *workers])], check=True)


def train(strategy, folder, signal_at=None, path=None, callbacks=(), validation=0, workers=0, **options):
    torch.manual_seed(bool(path))
    callbacks = [*callbacks, *([Signals(*signal_at)] if signal_at else [])]
    saves = any(isinstance(each, ModelCheckpoint | OnExceptionCheckpoint) for each in callbacks)
    options = {"max_epochs": 2, "default_root_dir": folder, "enable_checkpointing": saves, **options}
    module, trainer = twins.make(Notes, strategy, callbacks=callbacks, **options)
    context = {"num_workers": workers, "multiprocessing_context": "fork", "prefetch_factor": 1} if workers else {}
    loaders = twins.loader(trainer, **context), twins.loader(trainer, validation) if validation else None
    try:
        trainer.fit(module, *loaders, ckpt_path=path)
    except SIGTERMException:
        assert signal_at
    else:
        assert not signal_at
    notes = {name: getattr(module, name) for name in ("validated", "has_ended")}
    return {"weights": twins.weights(module), "batches": len(module.seen) // loaders[0].batch_size, **notes}


def run(mesh, *args, **kwargs):
    return ranks.run(mesh[0], train, mesh[1], *args, **kwargs)


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("*.ckpt"))


def test_with_workers_and_twice_and_then_last(tmp_path):
    def saver():
        return [ModelCheckpoint(tmp_path / "epochs", save_last=True)]

    first = run(CP2, tmp_path, ("on_train_batch_start", 2), "last", saver(), workers=1)
    second = run(CP2, tmp_path, ("on_train_batch_start", 3), "last", saver())
    assert checkpoints(tmp_path) == ["hpc_ckpt_2.ckpt"] and len(list(tmp_path.glob(".signal*"))) == 1
    last = run(CP2, tmp_path, None, "last", saver())
    assert [each[0]["batches"] for each in (first, second, last)] == [2, 3, 3]
    tiny.assert_close(last[0]["weights"], train(None, tmp_path)["weights"])
    assert run(CP2, tmp_path, None, "last", saver())[0]["batches"] == 0


@pytest.mark.parametrize(("mesh", "validation"), [(DP2_CP2, 12), (DP2_CP2_FSDP, 5)])
@pytest.mark.also_simulated
@pytest.mark.abridged
def test_in_validation_it_does_not_wait_and_the_resumed_run_validates(tmp_path, mesh, validation):
    def callbacks():
        return [WeightAveraging(), ModelCheckpoint(tmp_path / "best", monitor="val_loss")]

    stopped = run(mesh, tmp_path, ("on_validation_batch_start", 2), None, callbacks(), validation)
    assert [each["validated"] for each in stopped] == [2] * 4 and not checkpoints(tmp_path / "best")
    resumed = run(mesh, tmp_path, None, "last", callbacks(), validation)[0]
    expected = train(None, tmp_path, callbacks=callbacks()[:1], validation=validation)
    tiny.assert_close(resumed, expected | {"batches": 4})


@pytest.mark.parametrize("options", [{}, {"max_steps": 8, "validation": 2}])
def test_on_the_last_batch_it_saves_ends_training_and_stops(tmp_path, options):
    stopped = run(CP2, tmp_path, ("on_train_batch_start", 8), **options)[0]
    tiny.assert_close(stopped, train(None, tmp_path, **options))
    assert torch.load(tmp_path / "hpc_ckpt_1.ckpt")["global_step"] == 8


def as_slurm_job(strategy, job, *args):
    os.environ["SLURM_JOB_ID"] = job
    with mock.patch.object(SLURMEnvironment, "detect", return_value=True):
        return train(strategy, *args, plugins=[LightningEnvironment()])["batches"]


def test_only_the_same_slurm_job_resumes_by_itself(tmp_path):
    def batches(job, *args):
        return ranks.run(2, as_slurm_job, {}, job, tmp_path, *args)[0]

    assert [batches("7", ("on_train_batch_start", 3)), batches("8", ("on_train_batch_start", 1))] == [3, 1]
    assert checkpoints(tmp_path) == ["hpc_ckpt_1.ckpt", "hpc_ckpt_2.ckpt"]
    assert [batches("7"), batches("9", None, "hpc")] == [5, 7]


class Fails(L.Callback):
    def __init__(self, failing):
        self.failing = failing

    def on_after_backward(self, trainer, module):
        if trainer.global_step == 2 and trainer.global_rank in self.failing:
            raise MemoryError("planted")


@pytest.mark.parametrize("sharded", [False, True])
def test_an_exception_on_all_ranks_saves_sharded_weights(tmp_path, sharded):
    strategy, callbacks = {**FSDP[1], "sharded_checkpoints": sharded}, [Fails({0, 1}), OnExceptionCheckpoint(tmp_path)]
    assert ranks.errors(2, train, strategy, tmp_path, callbacks=callbacks) == ["MemoryError: planted"] * 2
    resumed = run(FSDP, tmp_path, path=tmp_path / "on_exception.ckpt")[0]
    tiny.assert_close(resumed, train(None, tmp_path) | {"batches": 6})


def fail_alone(strategy, folder):
    saver = ModelCheckpoint(folder, "{step}", save_on_exception=True, save_last=True)
    with mock.patch("lightning_seqpar.trainer.failures._COMPANY_SECONDS", 0.2):
        train(strategy, folder, callbacks=[Fails({1}), saver])


@pytest.mark.parametrize("fsdp", [False, True])
def test_a_rank_that_fails_alone_saves_if_it_has_the_weights(tmp_path, fsdp):
    with pytest.raises(ranks.RankError, match=r"(?s)rank 1: .*MemoryError: planted"):
        ranks.run(2, fail_alone, {**DP2[1], "fsdp": fsdp}, tmp_path, timeout=30)
    assert checkpoints(tmp_path) == ([] if fsdp else ["last.ckpt", "step=2.ckpt"])
    if not fsdp:
        resumed = run(DP2, tmp_path, path=tmp_path / "last.ckpt")[0]
        tiny.assert_close(resumed, train(None, tmp_path) | {"batches": 6})
