"""What the library relies on in Lightning's private names."""

import ast
import inspect
import re
import signal
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.fabric.strategies import DDPStrategy as FabricDDP
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import ModelCheckpoint, ThroughputMonitor
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, DistributedSampler

from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.trainer import private

QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


def trainer(**options):
    return L.Trainer(**{"accelerator": "cpu", "max_epochs": 1, "limit_train_batches": 3, **QUIET, **options})


@pytest.mark.parametrize(
    ("ours", "name"),
    [
        (kind, name)
        for kind in (
            private.DDPBase,
            private.ScriptLauncherBase,
            private.ProcessLauncherBase,
            private.ChoosingConnector,
        )
        for name, value in vars(kind).items()
        if name.startswith("_") and inspect.isfunction(value) and name != "__annotate_func__"
    ],
)
def test_each_overridden_hook_exists_with_these_arguments(ours, name):
    assert list(inspect.signature(getattr(ours.__base__, name)).parameters) == list(
        inspect.signature(getattr(ours, name)).parameters
    )


def test_the_strategies_settings():
    for kind, stock in ((private.DDPBase, DDPStrategy), (private.FabricDDPBase, FabricDDP)):
        strategy = kind(timeout=timedelta(seconds=7), start_method="spawn", bucket_cap_mb=3)
        assert isinstance(strategy, stock) and (strategy.timeout.seconds, strategy.ddp_options) == (
            7,
            {"bucket_cap_mb": 3},
        )
    assert isinstance(strategy._backward_sync_control, private.BackwardSyncControl)
    strategy = private.DDPBase(start_method="spawn")
    strategy.optimizers = [torch.optim.SGD([torch.zeros(1)], 1)]
    strategy.hide_optimizers(Swaps())
    assert strategy.start_method == "spawn" and strategy.optimizers == []


def test_the_trainers_settings():
    assert private.was_given_an_accelerator_instance(trainer(accelerator=CPUAccelerator()))
    own = trainer()
    assert not private.was_given_an_accelerator_instance(own)
    assert private.injects_samplers(own) and not private.injects_samplers(trainer(use_distributed_sampler=False))
    private.stop_injecting_samplers(own, Swaps())
    assert not private.injects_samplers(own)


def test_a_modules_trainer_and_mesh():
    module = BoringModel()
    assert private.attached_trainer(module) is None
    module.trainer = own = trainer()
    setattr(module, private.DEVICE_MESH, "a mesh")
    assert private.attached_trainer(module) is own and module.device_mesh == "a mesh"


def test_the_training_loop():
    events, loader = [], DataLoader(torch.zeros(8, 32))

    class Watching(BoringModel):
        def on_train_start(self):
            private.wrap_before_fetch(self.trainer, Swaps(), lambda original: events.append("fetch"))

        def on_train_batch_end(self, *_):
            fetcher = private.fetcher_of(self.trainer.fit_loop)
            assert (
                isinstance(fetcher, private.PrefetchingFetcher)
                and fetcher.batches == []
                and fetcher.done in (True, False)
            )
            assert private.training_loaders(self.trainer) == [loader]
            events.append((fetcher.fetched, private.logged_step(self.trainer)))

    trainer().fit(Watching(), loader)
    assert events == ["fetch", (1, 0), "fetch", (2, 1), "fetch", (3, 2)]


def test_signals(tmp_path):
    own, received = trainer(default_root_dir=tmp_path), []
    assert hasattr(own.fit_loop.epoch_loop, "_broadcast_sigterm_tensor")
    requeue = private.take_over_signals(own, Swaps(), lambda number, frame: received.append(number), print)
    assert len(inspect.signature(requeue).parameters) == 2

    class Signalled(BoringModel):
        def on_train_start(self):
            signal.raise_signal(signal.SIGTERM)

    own.fit(Signalled())
    assert received == [signal.SIGTERM] and not own.received_sigterm
    private.note_sigterm(own)
    assert own.received_sigterm


def test_what_the_strategy_does_in_ddps_place():
    strategy = private.DDPBase(ddp_comm_state=1, ddp_comm_hook=divmod, ddp_comm_wrapper=lambda hook: max)
    assert strategy.communication_hook(5) == 5 and private.DDPBase().communication_hook is None
    assert private.DDPBase(model_averaging_period=2).averages_models and not strategy.averages_models
    stock = trainer(strategy="ddp", devices=2, sync_batchnorm=True).strategy
    assert private.DDPBase.syncs_batch_norm.fget(stock)
    private.DDPBase.leave_batch_norm(stock, Swaps())
    assert not private.DDPBase.syncs_batch_norm.fget(stock)


class Plateaus(BoringModel):
    def validation_step(self, batch, batch_idx):
        self.log("value", 2.0)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "value"}}


def test_evaluation_and_the_metrics_that_decide(tmp_path):
    saver, seen = ModelCheckpoint(tmp_path, "{value}"), []
    monitor = ThroughputMonitor(len)
    own = trainer(callbacks=[saver, monitor], enable_checkpointing=True, num_sanity_val_steps=0)

    def first_batch_only(evaluate, *args):
        seen.append(evaluate(*args))
        raise StopIteration

    private.wrap_evaluation_batches(own, Swaps(), first_batch_only)
    private.wrap_scheduler_metric(own, Swaps(), lambda read, key: read(key) + 1)
    private.wrap_checkpoint_metrics(saver, Swaps(), lambda read, *args: read(*args) | {"value": 7})
    own.fit(Plateaus())
    assert own.lr_scheduler_configs[0].scheduler.best == 3 and saver.best_model_path.endswith("value=7.ckpt")
    assert [each.world_size for each in private.throughputs(monitor)] == [1, 1]
    own.test(Plateaus(), verbose=False), own.predict(Plateaus())
    assert len(seen) == 3 and len(private.loaders_of(own.predict_loop)) == 1
    loop = torch.load(saver.best_model_path)["loops"]["fit_loop"]
    private.set_saved_logged_step(loop, private.saved_logged_step(loop) + 5)
    own.fit_loop.load_state_dict(loop)
    assert private.logged_step(own) == 8


def test_validation_by_the_clock():
    own, start = trainer(val_check_interval=timedelta(hours=1), num_sanity_val_steps=0), time.monotonic()
    assert private.validation_seconds(own) == 3600 and private.validation_seconds(trainer()) is None
    setattr(own, private.VALIDATION_SECONDS, 0)
    own.fit(Plateaus())
    assert own.callback_metrics["value"] == 2 and start < private.last_validation(own) < time.monotonic()


def test_choosing_a_checkpoint(tmp_path):
    own, asked = trainer(default_root_dir=tmp_path), []
    (tmp_path / "hpc_ckpt_1.ckpt").touch()
    private.choose_checkpoints_with(own, lambda _, wanted, stock: asked.append((wanted, stock())))
    with mock.patch.object(SLURMEnvironment, "detect", return_value=True):
        own.fit(BoringModel())
    assert asked == [(None, None)]


def test_loaders_and_meta_tensors():
    sampler = DistributedSampler(range(8), 2, 1, shuffle=False)
    loader = private.with_sampler(DataLoader(range(8), 2), sampler)
    private.set_sampler_epoch(loader, 5)
    assert [batch.tolist() for batch in loader] == [[1, 3], [5, 7]] and sampler.epoch == 5
    norm = torch.nn.LayerNorm(3, device="meta")
    private.materialize_meta_tensors(norm, torch.device("cpu"))
    assert norm.weight.tolist() == [1, 1, 1]


def private_names(file):
    """Those that a file imports from Lightning, or reads from anything but itself."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("lightning."):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "self":
            yield node.attr


def test_no_other_file_uses_one():
    source = "".join(
        file.read_text() for part in ("pytorch", "fabric") for file in (Path(L.__file__).parent / part).rglob("*.py")
    )
    defined = set(re.findall(r"(?:self\.|def |class )(_[A-Za-z]\w*)", source))
    # These are torch's.
    defined -= {"_parameters", "_buffers", "_modules", "_version", "_replace", "_flatten"}
    package = Path(private.__file__).parents[1]
    used = {(file.name, name) for file in package.rglob("*.py") for name in private_names(file) if name in defined}
    assert {each for each in used if each[0] != "private.py"} == set()
