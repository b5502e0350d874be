"""Letting FSDP reduce gradients of parameters that only some ranks have used, or that were frozen at first."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from lightning_seqpar.distributed.collectives import Group
from lightning_seqpar.distributed.gradients import used_on_any_rank
from lightning_seqpar.step.swaps import Swaps


@contextmanager
def reducing_alike(modules: list[FSDPModule], group: Group) -> Iterator[None]:
    """Run a backward inside. FSDP reduces a rank's own gradients, so an idle expert would change a message's size."""
    units = list(dict.fromkeys(unit for module in modules for unit in _units(module)))
    members = [member.sharded_param for unit in units for member in unit.fsdp_params]
    is_used = {x: x.grad is not None for x in members if x.requires_grad}
    filled: set[Tensor] = set()
    with Swaps() as swaps:
        for unit in units:
            swaps.wrap(unit, _fill_and_reduce, unit, is_used, filled, method="post_backward")
        yield
    # Only a gradient that was filled in can be one that no rank has.
    flags = {x: is_used[x] or x not in filled for x in is_used}
    for parameter, is_real in used_on_any_rank(flags, group).items():
        parameter.grad = parameter.grad if is_real else None


def sharded_parameters(modules: list[FSDPModule]) -> dict[Tensor, Tensor]:
    """For each gathered parameter, which a module holds between forward and backward, the sharded one."""
    members = (member for module in modules for unit in _units(module) for member in unit.fsdp_params)
    return {each.unsharded_param: each.sharded_param for each in members if hasattr(each, "_unsharded_param")}


def _units(module: FSDPModule) -> list[Any]:
    state: Any = module._get_fsdp_state()
    # torch 2.11 has at most one for each module.
    return getattr(state, "_fsdp_param_groups", None) or list(filter(None, [state._fsdp_param_group]))


def _fill_and_reduce(unit: Any, is_used: dict[Tensor, bool], filled: set[Tensor], reduce: Callable, *args: Any) -> None:
    members = [each for each in unit.fsdp_params if each.sharded_param in is_used and hasattr(each, "_unsharded_param")]
    missed = [each for each in members if each.unsharded_param.grad is None and each.unsharded_accumulated_grad is None]
    if len(missed) < len(members):
        is_used |= dict.fromkeys(
            {each.sharded_param for each in members} - {each.sharded_param for each in missed}, True
        )
        for each in missed:
            each.unsharded_param.grad = torch.zeros_like(each.unsharded_param, dtype=each.unsharded_param.grad_dtype)
            filled.add(each.sharded_param)
        # FSDP reads its dtypes once, from the parameters that are trainable at the first forward.
        if unit._reduce_dtype is None:
            unit._init_mp_dtypes()
    reduce(*args)
