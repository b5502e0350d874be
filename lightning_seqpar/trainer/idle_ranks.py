"""Under FSDP, a data rank that is out of evaluation batches must still send its shards to the others."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from lightning_seqpar.step.scope import active_scope
from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.verify.isolation import without_observers
from lightning_seqpar.verify.trial import Recorder

# A module that was called, and the calls inside it.
_Calls = list[tuple[nn.Module, "_Calls"]]


class FSDPCalls:
    """Notes in which order a step calls FSDP's modules, and can call them again with nothing to compute."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self._open: list[_Calls] = [[]]

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._open = [[]]
        with Swaps() as swaps:
            for module in self.root.modules():
                if isinstance(module, FSDPModule):
                    swaps.wrap(module, self._note, module)
            yield

    def _note(self, module: nn.Module, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        scope, inner = active_scope(), list[Any]()
        # The check gathers nothing.
        if scope is None or not isinstance(scope.region, Recorder):
            self._open[-1].append((module, inner))
        self._open.append(inner)
        try:
            return forward(*args, **kwargs)
        finally:
            self._open.pop()

    def repeat(self) -> None:
        def call_all(calls: _Calls) -> None:
            for module, inner in calls:
                with Swaps() as swaps:
                    swaps.set(module, "forward", lambda inner=inner: call_all(inner))
                    module()

        with without_observers(self.root, keeps_fsdp=True):
            call_all(self._open[0])
