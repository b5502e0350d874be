"""Under activation checkpointing, a norm after the blocks runs in tiles too. Whole, its backward would be the peak."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from lightning_seqpar.models.around import Around, call_inside
from lightning_seqpar.models.block_call import run_on_shard
from lightning_seqpar.step.boundary import row_dim_of
from lightning_seqpar.step.scope import Scope, active_scope
from lightning_seqpar.step.shard import Settings, Shard
from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.step.tensor import ShardedTensor
from lightning_seqpar.verify.readings import Reading, Unshardable, try_reading
from lightning_seqpar.verify.tokenwise import Form
from lightning_seqpar.verify.trial import Cut, Subject

_INPUT = (0, 0)


def install_norms(modules: Iterable[nn.Module], swaps: Swaps) -> None:
    for module in modules:
        if type(module).__name__.endswith("Norm") and not any(True for _ in module.children()):
            swaps.wrap(module, call_inside, _Norm(module).around_call)


@dataclass(eq=False)
class _Norm:
    """The name only makes a module a candidate. The token-wise test decides."""

    module: nn.Module
    readings: dict[bool, Reading | None] = field(default_factory=dict)

    def around_call(self, forward: Callable, args: tuple, kwargs: dict[str, Any]) -> Around:
        scope, x = active_scope(), args[0] if len(args) == 1 and not kwargs else None
        if scope is None or not scope.may_start_sharding or not isinstance(x, ShardedTensor) or x.ndim != 3:
            return (yield args, kwargs)
        shard = x.parts.placement.shard
        # Before the blocks, padding has values, which a run on the shard would take away.
        if shard is None or row_dim_of(x, shard, 1) != 0 or not scope.step.has_checkpointed:
            return (yield args, kwargs)
        is_long = shard.valid.numel() > scope.step.settings.tile_size_on(x.device.type)
        if not is_long or (reading := self._reading(scope, forward, x, shard)) is None:
            return (yield args, kwargs)
        name = type(self.module).__name__
        return (yield from run_on_shard(scope, name, self.module, (args, kwargs), reading, shard, _INPUT, 0, 1))

    def _reading(self, scope: Scope, forward: Callable, x: ShardedTensor, shard: Shard) -> Reading | None:
        if self.module.training not in self.readings:
            whole = Shard(shard.documents, Settings(), scope.step.mesh.without_context(), x.device, shard.host)
            subject = Subject("", self.module, forward, ((x,), {}), scope, whole, "", upcasts=True)
            try:
                reading = try_reading(subject, {_INPUT: Cut(1)}, [Form()])
            except Unshardable:
                reading = None
            is_token_wise = reading is not None and reading.difference is None and not reading.changes_state
            self.readings[self.module.training] = reading if is_token_wise else None
        return self.readings[self.module.training]
