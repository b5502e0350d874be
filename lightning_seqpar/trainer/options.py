"""Refusing strategy settings that cannot work."""

import inspect
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lightning_seqpar.distributed.mesh import divisors
from lightning_seqpar.kernels.select import check_kernel_name
from lightning_seqpar.layout.planning import PLANNERS
from lightning_seqpar.step.shard import Settings

# DDP's other options apply here too, or only tune its own way of averaging.
_NEED_THE_WRAPPER = {"process_group", "device_mesh", "mixed_precision", "delay_all_reduce_named_params"}


def _check_choice(name: str, value: Any, choices: list[Any]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}={value!r}` is unknown. Choose from {choices}.")


def _check_size(name: str, value: Any, default: Any) -> None:
    if value != default and (isinstance(value, bool) or not isinstance(value, int) or value < 1):
        raise ValueError(f"`{name}={value!r}` must be a positive integer, or {default!r}.")


def check_options(strategy: Any) -> None:
    settings: Settings = strategy.settings
    _check_choice("attention", settings.attention, ["auto", "ring", "ulysses", "hybrid"])
    _check_choice("layout", settings.layout, ["auto", *PLANNERS])
    _check_choice("fsdp", strategy.fsdp, [False, True, "manual"])
    check_kernel_name(settings.kernel)
    _check_size("context_parallel_size", strategy.context_parallel_size, "auto")
    _check_size("ulysses_size", settings.ulysses_size, "auto")
    _check_size("tensor_parallel_size", strategy.tensor_parallel_size, 1)
    _check_size("fsdp_shard_size", strategy.fsdp_shard_size, None)
    _check_choice("activation_checkpointing", settings.activation_checkpointing, [False, "fast", "lean"])
    _check_size("tile_size", settings.tile_size, "auto")
    if settings.activation_offload and not settings.activation_checkpointing:
        raise ValueError(
            "`activation_offload=True` moves what `activation_checkpointing` keeps. Set that to 'lean' too."
        )
    if strategy.optimizer_offload and strategy.fsdp is not True:
        raise ValueError("`optimizer_offload=True` keeps FSDP's shards on the host, so it needs `fsdp=True`.")
    if strategy.tensor_sequence_parallel and strategy.tensor_parallel_size == 1:
        raise ValueError("`tensor_sequence_parallel=True` needs a `tensor_parallel_size` above 1.")
    if strategy.fsdp_shard_size is not None and strategy.fsdp is not True:
        raise ValueError(f"`fsdp_shard_size={strategy.fsdp_shard_size}` needs `fsdp=True`.")
    # DDPStrategy keeps any keyword that it does not know for DDP, and LightningCLI passes all of DDP's defaults.
    of_ddp = inspect.signature(DistributedDataParallel).parameters
    for name, value in strategy.ddp_options.items():
        if name not in of_ddp:
            own = list(inspect.signature(type(strategy)).parameters)[:-1]
            raise TypeError(f"`{name}` is not an option of the strategy or of DDP. The strategy's are {own}.")
        if name in _NEED_THE_WRAPPER and value != of_ddp[name].default:
            raise ValueError(f"DDP's `{name}` cannot apply, since the model is not wrapped in DDP. Remove it.")


def check_ulysses_size(settings: Settings, context_size: int) -> None:
    allowed = {"ring": [1], "ulysses": [context_size]}.get(settings.attention, divisors(context_size))
    if settings.ulysses_size not in ("auto", *allowed):
        raise ValueError(
            f"`ulysses_size={settings.ulysses_size}` does not fit `attention={settings.attention!r}` on a context "
            f"group of {context_size}. Choose from {allowed}; `attention='hybrid'` takes any divisor of the group."
        )
