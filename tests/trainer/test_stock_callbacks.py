"""Every callback that Lightning ships, and the other stock features, beside one plain process."""

import inspect
import os
from pathlib import Path

import pytest
import torch
import transformers
from lightning.pytorch import callbacks as C
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import grad_norm

from tests import fitting, ranks, tiny
from tests.trainer import twins
from tests.trainer.twins import CP2, DP2_CP2_FSDP, FSDP, TP2, Plain, assert_alike, assert_refused


class Keeps(DummyLogger):
    def __init__(self):
        super().__init__()
        self.latest = {}

    def log_metrics(self, metrics, step=None):
        self.latest |= metrics


class WithBackbone(Plain):
    batch_size = twins.BATCH

    @property
    def backbone(self):
        return self.model.blocks


class Unfreezes(C.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.model.blocks[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.model.blocks[0], optimizer, initial_denom_lr=1)


class Writes(C.BasePredictionWriter):
    count = 0

    def write_on_batch_end(self, trainer, module, prediction, indices, *_):
        self.count += len(indices)


class Saves(C.Checkpoint):
    def on_train_epoch_end(self, trainer, module):
        trainer.save_checkpoint(Path(trainer.default_root_dir, "own.ckpt"))


def halve_rate(trainer, module):
    trainer.optimizers[0].param_groups[0]["lr"] /= 2


# Callbacks that only watch share a run, which must end with the weights of plain Lightning's.
RUNS = {
    "watching": lambda folder: [
        C.Callback(),
        C.DeviceStatsMonitor(cpu_stats=False),
        C.LearningRateMonitor(),
        C.ModelSummary(),
        C.TQDMProgressBar(),
        C.Timer("00:01:00:00"),
        C.SpikeDetection(exclude_batches_path=folder),
        C.ThroughputMonitor(lambda batch: len(batch["input_ids"]), window_size=2),
        C.ModelCheckpoint(folder, monitor="val_loss", save_last=True),
        C.OnExceptionCheckpoint(folder),
        Saves(),
        Writes(),
    ],
    "steering": lambda _: [
        C.RichModelSummary(),
        C.RichProgressBar(),
        C.EarlyStopping("val_loss", min_delta=9, patience=2),
        C.GradientAccumulationScheduler({1: 2}),
        C.LambdaCallback(on_train_epoch_end=halve_rate),
        Unfreezes(),
    ],
    "backbone": lambda _: [
        C.ProgressBar(),
        C.BackboneFinetuning(1, backbone_initial_ratio_lr=0.5),
        C.WeightAveraging(),
    ],
    "ema": lambda folder: [C.EMAWeightAveraging(decay=0.7), C.ModelCheckpoint(folder, monitor="val_loss")],
    "swa": lambda _: [C.StochasticWeightAveraging(0.05, swa_epoch_start=1, annealing_epochs=1)],
    "rate finder": lambda _: [C.LearningRateFinder(1e-3, 0.5, num_training_steps=14)],
    "pruning": lambda _: [C.ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.2)],
    "batch finder": lambda _: [C.BatchSizeFinder()],
}
REFUSALS = {("pruning", 4): "ModelPruning needs whole parameters"}
REFUSALS |= dict.fromkeys([("batch finder", 2), ("batch finder", 4)], "Batch size finder is not supported")


def test_no_callback_is_left_out(tmp_path):
    used = {kind for make in RUNS.values() for each in make(tmp_path) for kind in (type(each), type(each).__base__)}
    assert {kind for kind in vars(C).values() if inspect.isclass(kind)} <= used


def run(strategy, name, folder):
    folder = folder / ("plain" if strategy is None else "ours")
    callbacks, logger = RUNS[name](folder), Keeps()
    bars, savers = (any(isinstance(each, kind) for each in callbacks) for kind in (C.ProgressBar, C.Checkpoint))
    options = {"enable_progress_bar": bars, "enable_checkpointing": savers, "logger": logger, "log_every_n_steps": 1}
    epochs = 9 if name == "steering" else 2
    module, trainer = twins.make(
        WithBackbone, strategy, callbacks=callbacks, max_epochs=epochs, default_root_dir=folder, **options
    )
    if name == "backbone":
        callbacks[0].disable = callbacks[0].enable = lambda: None
    trainer.fit(module, twins.loader(trainer), twins.loader(trainer, 4))
    result = {"weights": twins.weights(module), "steps": trainer.global_step, "rate": module.lr}
    result["logged"] = {key: x for key, x in logger.latest.items() if key in ("val_loss", "lr-SGD", "train/batches")}
    if savers:
        saved = torch.load(trainer.checkpoint_callback.best_model_path)
        result["saved"] = saved["state_dict"], saved.get("current_model_state", {})
    if name == "watching":
        own, batches = (
            logger.latest.get("train/device/samples_per_sec"),
            logger.latest.get("train/device/batches_per_sec"),
        )
        rate = logger.latest.get("train/samples_per_sec", own) / batches if trainer.is_global_zero else None
        result["samples a batch"], result["logged"] = trainer.strategy.broadcast((rate, result["logged"]))
        trainer.predict(module, twins.loader(trainer))
        result["written"] = trainer.strategy.reduce(
            torch.tensor(callbacks[-1].count, device=trainer.strategy.root_device), reduce_op="sum"
        )
    return result


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mesh", [CP2, DP2_CP2_FSDP], ids=["cp2", "dp2 x cp2, FSDP"])
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.abridged
def test_a_callback_does_what_it_does_in_one_process_or_is_refused_by_name(tmp_path, name, mesh):
    if (name, mesh[0]) in REFUSALS:
        assert_refused(mesh, REFUSALS[name, mesh[0]], run, name, tmp_path)
    else:
        assert_alike(mesh, run, name, tmp_path)


def average_and_resume(strategy, folder, kind, path=None):
    averager = C.EMAWeightAveraging(decay=0.7) if kind == "ema" else C.StochasticWeightAveraging(0.05, 1, 1)
    callbacks = [averager, C.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)] if path is None else [averager]
    module, trainer = twins.make(Plain, strategy, callbacks=callbacks, max_epochs=3, enable_checkpointing=path is None)
    trainer.fit(module, twins.loader(trainer, 4), ckpt_path=path)
    return twins.weights(module)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "saved_on", "resumed_on"),
    [
        ("ema", {**TP2[1], "sharded_checkpoints": True}, FSDP[1]),
        ("swa", FSDP[1], TP2[1]),
        ("swa", {**FSDP[1], "sharded_checkpoints": True}, {}),
    ],
)
@pytest.mark.also_simulated
def test_averaged_weights_resume_on_another_mesh(tmp_path, kind, saved_on, resumed_on):
    expected = [average_and_resume(None, tmp_path / "plain", kind)] * 2
    tiny.assert_close(ranks.run(2, average_and_resume, saved_on, tmp_path, kind), expected)
    tiny.assert_close(ranks.run(2, average_and_resume, resumed_on, None, kind, tmp_path / "epoch=1.ckpt"), expected)


def find_rate(strategy, folder):
    module, trainer = twins.make(Plain, strategy, accumulate_grad_batches=2, max_epochs=3, default_root_dir=folder)
    found = Tuner(trainer).lr_find(
        module, twins.loader(trainer), min_lr=1e-3, max_lr=0.1, num_training=5, early_stop_threshold=None
    )
    trainer.fit(module, twins.loader(trainer))
    return found.results["loss"], twins.weights(module)


def test_the_tuner(tmp_path):
    assert len(assert_alike(FSDP, find_rate, tmp_path)[0]) == 5 and not os.listdir(tmp_path)


class Optimizes(Plain):
    def configure_optimizers(self):
        return self.kind(self.parameters())


def optimize_with(strategy, kind):
    return twins.fit(strategy, type("Module", (Optimizes,), {"kind": kind}))


@pytest.mark.parametrize("kind", [torch.optim.Adafactor, transformers.Adafactor, torch.optim.LBFGS])
@pytest.mark.parametrize("mesh", [FSDP, TP2])
def test_optimizers_that_need_whole_parameters(mesh, kind):
    assert_refused(mesh, f"{kind.__name__} needs whole parameters", optimize_with, kind)


class LogsNorms(Plain):
    def on_before_optimizer_step(self, optimizer):
        self.log_dict(grad_norm(self, 2))


@pytest.mark.parametrize("mesh", [FSDP, TP2])
def test_lightnings_grad_norm_on_shards_names_ours(mesh):
    assert_refused(mesh, "`lightning_seqpar.gradient_norm(self.parameters())`", twins.fit, LogsNorms)


class Pretrained(fitting.LanguageModel):
    def configure_model(self):
        self.model = self.load_pretrained(transformers.AutoModelForCausalLM, self.folder / "in").train()


def fit_and_export(strategy, folder):
    module = Pretrained(folder=folder)
    result = fitting.fit(module, [tiny.collate(tiny.rows([12]))], strategy)
    with pytest.raises(RuntimeError, match="`export_pretrained"):
        module.model.save_pretrained(folder / "out")
    module.export_pretrained(module.model, folder / "out")
    return result["weights"], module.model.generation_config.top_k


@pytest.mark.parametrize("strategy", [FSDP[1], TP2[1]])
def test_save_pretrained_on_shards_and_the_generation_config(tmp_path, strategy):
    model = tiny.model()
    model.generation_config.update(do_sample=True, top_k=7)
    model.save_pretrained(tmp_path / "in")
    results = ranks.run(2, fit_and_export, strategy, tmp_path)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    tiny.assert_close(dict(exported.named_parameters()), results[0][0], 0)
    assert [result[1] for result in results] == [7, 7] and exported.generation_config.top_k == 7
