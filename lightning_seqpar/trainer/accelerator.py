"""Ascend NPUs as a Lightning accelerator, registered as ``"npu"``."""

import os
from typing import Any, override

import lightning.pytorch as pl
import torch
from lightning.pytorch.accelerators import Accelerator, AcceleratorRegistry
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_seqpar.kernels.npu import require_torch_npu
from lightning_seqpar.trainer import private


class NPUAccelerator(Accelerator):
    """Ascend NPUs through torch_npu, whose import also makes HCCL their process group backend."""

    def __init__(self) -> None:
        require_torch_npu()

    @override
    def setup_device(self, device: torch.device) -> None:
        _require_npu_device(device)
        require_torch_npu().npu.set_device(device)

    @override
    def setup(self, trainer: pl.Trainer) -> None:
        use_npu_precision(trainer.strategy)

    @override
    def teardown(self) -> None:
        require_torch_npu().npu.empty_cache()

    @override
    def get_device_stats(self, device: torch.device | str | int) -> dict[str, Any]:
        return require_torch_npu().npu.memory_stats(device)

    @staticmethod
    @override
    def parse_devices(devices: int | str | list[int]) -> list[int]:
        """Read ``devices`` as Lightning does for GPUs: a count, -1 for all, or indices as a list or as ``"0,2"``."""
        count = NPUAccelerator.auto_device_count()
        wanted: Any = devices
        if isinstance(devices, str):
            try:
                wanted = [int(part) for part in devices.split(",") if part.strip()] if "," in devices else int(devices)
            except ValueError:
                wanted = []
        indices = list(range(count if wanted == -1 else wanted) if isinstance(wanted, int) else wanted)
        if not indices or len(set(indices)) < len(indices) or not set(indices) <= set(range(count)):
            raise MisconfigurationException(
                f"`devices={devices!r}` does not fit this host's {count} NPUs. Pass a count of at most {count}, -1 for"
                f" all of them, or a list of distinct indices below {count}."
            )
        return indices

    @staticmethod
    @override
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device("npu", index) for index in devices]

    @staticmethod
    @override
    def auto_device_count() -> int:
        try:
            return require_torch_npu().npu.device_count()
        except ImportError:
            return 0

    @staticmethod
    @override
    def is_available() -> bool:
        return NPUAccelerator.auto_device_count() > 0

    @staticmethod
    @override
    def name() -> str:
        return "npu"


def use_npu_precision(strategy: Strategy) -> None:
    """Point mixed precision at the NPU: Lightning sets it up for CUDA on any accelerator that it does not know.

    Does nothing on other accelerators, or to a plugin that already autocasts on the NPU.
    """
    plugin = strategy.precision_plugin
    if (
        isinstance(strategy.accelerator, NPUAccelerator)
        and isinstance(plugin, MixedPrecision)
        and plugin.device != "npu"
    ):
        plugin.device = "npu"
        if plugin.scaler is not None:
            plugin.scaler = require_torch_npu().npu.amp.GradScaler()


def refuse_cpu_on_npu_host(trainer: pl.Trainer) -> None:
    """Raise if the run is on the CPU although the host has NPUs, unless that is known to be what the user wants."""
    device = trainer.strategy.root_device
    if isinstance(trainer.accelerator, NPUAccelerator):
        _require_npu_device(device)
    # Lightning overwrites accelerator="auto" with "cpu" and keeps no record, so only an instance shows a choice.
    chosen = private.was_given_an_accelerator_instance(trainer)
    if (
        device.type == "cpu"
        and not chosen
        and os.environ.get("SEQPAR_ALLOW_CPU") != "1"
        and NPUAccelerator.is_available()
    ):
        raise MisconfigurationException(
            "This host has Ascend NPUs, but the run is on the CPU: `accelerator='auto'` never picks an NPU. Pass"
            " `Trainer(accelerator='npu')`. To stay on the CPU, set the environment variable SEQPAR_ALLOW_CPU=1, since"
            " Lightning does not record whether you passed 'cpu' or 'auto'."
        )


def _require_npu_device(device: torch.device) -> None:
    if device.type != "npu":
        raise MisconfigurationException(
            f"`accelerator='npu'` was requested, but the strategy runs on {device}, which is where Lightning's"
            " `strategy='auto'` puts a single device that it does not know. Pass `strategy='seqpar'`, or"
            " `strategy=SingleDeviceStrategy('npu:0')`."
        )


if NPUAccelerator.name() not in AcceleratorRegistry:
    AcceleratorRegistry.register(NPUAccelerator.name(), NPUAccelerator, description="Ascend NPUs")
