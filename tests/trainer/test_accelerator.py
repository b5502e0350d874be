import functools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import lightning as L
import pytest
import torch
from lightning.pytorch.accelerators import AcceleratorRegistry, CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_seqpar.trainer.accelerator import NPUAccelerator, refuse_cpu_on_npu_host, use_npu_precision
from tests import npu_double, ranks

Trainer = functools.partial(L.Trainer, logger=False, enable_checkpointing=False, enable_progress_bar=False)


def on_npu_host(function, *args):
    """Call in a child process: giving torch a device type named "npu" cannot be undone."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_with_four_npus, function, *args).result()


def _with_four_npus(function, *args):
    if ranks.DEVICE_TYPE != "npu":
        torch.utils.rename_privateuse1_backend("npu")
    with npu_double.installed(devices=4) as torch_npu:
        return function(torch_npu, *args)


def test_without_torch_npu_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    assert AcceleratorRegistry["npu"]["accelerator"] is NPUAccelerator
    assert not NPUAccelerator.is_available()
    with pytest.raises(ImportError, match=r"CANN.*pip install torch-npu==2\.\d+\.\d+`"):
        Trainer(accelerator="npu")


def test_without_npus_the_accelerator_is_unavailable():
    with npu_double.installed(), pytest.raises(MisconfigurationException, match="`NPUAccelerator` can not run"):
        Trainer(accelerator="npu")


@pytest.mark.parametrize(
    ("devices", "indices"),
    [
        (2, [0, 1]),
        ("3", [0, 1, 2]),
        (-1, [0, 1, 2, 3]),
        ("-1", [0, 1, 2, 3]),
        ([3, 1], [3, 1]),
        ("1, 2", [1, 2]),
        ("3,", [3]),
    ],
)
def test_devices(devices, indices):
    with npu_double.installed(devices=4):
        assert NPUAccelerator.parse_devices(devices) == indices


@pytest.mark.parametrize("devices", [0, 5, -2, [], [4], [1, 1], [-1], "first", "0,x"])
def test_devices_that_the_host_lacks_are_refused(devices):
    with npu_double.installed(devices=4), pytest.raises(MisconfigurationException, match="this host's 4 NPUs"):
        NPUAccelerator.parse_devices(devices)


def _every_device(torch_npu):
    trainer = Trainer(accelerator="npu")
    refuse_cpu_on_npu_host(trainer)
    trainer.accelerator.setup_device(trainer.strategy.parallel_devices[2])
    stats = trainer.accelerator.get_device_stats(torch_npu.npu.current)
    trainer.accelerator.teardown()
    return [str(device) for device in trainer.strategy.parallel_devices], str(torch_npu.npu.current), list(stats)


def test_trainer_finds_every_npu():
    devices = ["npu:0", "npu:1", "npu:2", "npu:3"]
    assert on_npu_host(_every_device) == (devices, "npu:2", ["allocated_bytes.all.current"])


def _precision(torch_npu, precision):
    trainer = Trainer(accelerator="npu", devices=1, strategy=SingleDeviceStrategy("npu:0"), precision=precision)
    trainer.accelerator.setup(trainer)
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    use_npu_precision(trainer.strategy)
    assert getattr(trainer.precision_plugin, "scaler", None) is scaler, "a second call must keep the scaler's state"
    return getattr(trainer.precision_plugin, "device", None), type(scaler)


@pytest.mark.parametrize(
    ("precision", "device", "scaler"),
    [("16-mixed", "npu", npu_double.GradScaler), ("bf16-mixed", "npu", type(None)), ("32-true", None, type(None))],
)
def test_mixed_precision_moves_to_the_npu(precision, device, scaler):
    assert on_npu_host(_precision, precision) == (device, scaler)


def test_precision_on_other_accelerators_is_left_alone():
    trainer = Trainer(accelerator="cpu", plugins=MixedPrecision("bf16-mixed", "cpu"))
    with npu_double.installed(devices=4):
        use_npu_precision(trainer.strategy)
    assert trainer.precision_plugin.device == "cpu"


def _one_device(torch_npu, guard):
    trainer = Trainer(accelerator="npu", devices=1)
    refuse_cpu_on_npu_host(trainer) if guard == "mixin" else trainer.strategy.setup_environment()


@pytest.mark.parametrize("guard", ["mixin", "accelerator"])
def test_one_npu_under_the_auto_strategy_is_refused(monkeypatch, guard):
    monkeypatch.setenv("SEQPAR_ALLOW_CPU", "1")
    with pytest.raises(MisconfigurationException, match=r"strategy runs on cpu.*strategy='seqpar'"):
        on_npu_host(_one_device, guard)


@pytest.mark.parametrize("way_out", ["no NPUs", "variable", "instance"])
def test_the_cpu_is_refused_on_an_npu_host_unless_chosen(monkeypatch, way_out):
    monkeypatch.delenv("SEQPAR_ALLOW_CPU", raising=False)
    monkeypatch.setattr(
        "lightning.pytorch.trainer.connectors.accelerator_connector._select_auto_accelerator", lambda: "cpu"
    )
    trainer = Trainer()
    with (
        npu_double.installed(devices=4),
        pytest.raises(MisconfigurationException, match=r"accelerator='npu'.*ALLOW_CPU"),
    ):
        refuse_cpu_on_npu_host(trainer)
    if way_out == "variable":
        monkeypatch.setenv("SEQPAR_ALLOW_CPU", "1")
    with npu_double.installed(devices=0 if way_out == "no NPUs" else 4):
        refuse_cpu_on_npu_host(Trainer(accelerator=CPUAccelerator()) if way_out == "instance" else trainer)
