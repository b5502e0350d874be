"""Checking that a module is the convolution or the recurrence that the plan says it is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_seqpar.mixing.batching import DocumentBatches
from lightning_seqpar.mixing.recurrence import Scan
from lightning_seqpar.step.running import ShardingMismatchError
from lightning_seqpar.step.scope import WHOLE, Scope, entered
from lightning_seqpar.step.shard import Shard
from lightning_seqpar.verify.isolation import isolated, stand_in_weights
from lightning_seqpar.verify.tokenwise import multiplies_coarsely
from lightning_seqpar.verify.trial import Recorder, Trace, noise_like

# Long enough that a module which reads further than it says does so here.
_CONVOLVED_TOKENS = 1024
_DOCUMENTS = 11, 23


@dataclass
class Probe:
    name: str
    module: nn.Module
    entry: Any
    scope: Scope
    shard: Shard

    @contextmanager
    def running(self) -> Iterator[None]:
        """With no noise and no trace, and with weights that hide no fault."""
        quiet = Recorder(self.shard, Trace(0, False), lambda *_: None, lambda _: None)
        with (
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
            isolated(self.module, self.shard.device, stand_in_weights(self.module)),
            entered(replace(replace(self.scope, **WHOLE), region=quiet)),
        ):
            yield

    def require(self, run: Callable[[], Tensor], expected: Tensor, fault: str) -> None:
        message = (
            f"{self.name!r} is not the `{self.entry}` that `context_parallel_plan()` says: {fault}. "
            "Correct the entry, or use `Gather()`."
        )
        try:
            result = run()
        except (RuntimeError, ValueError, IndexError) as error:
            raise ShardingMismatchError(message) from error
        is_coarse = expected.element_size() < 4 or torch.is_autocast_enabled(expected.device.type)
        tolerance = 4e-2 if is_coarse or multiplies_coarsely(convolutions=True) else 1e-3
        if result.shape != expected.shape or _worst_error(result.float(), expected.float()) > tolerance:
            raise ShardingMismatchError(message)


def _worst_error(result: Tensor, expected: Tensor) -> float:
    """Among the tokens."""
    errors, sizes = (
        x.flatten(0, 1).reshape(x.shape[:2].numel(), -1).norm(dim=1) for x in (result - expected, expected)
    )
    return float((errors / torch.maximum(sizes, sizes.mean()).clamp(min=1e-12)).nan_to_num(0).max())


def _rows_like(x: Tensor, length: int) -> Tensor:
    """Two rows of a shard's real tokens, in an order of their own. Made-up ones could be outside a kernel's domain."""
    order = torch.randint(x.shape[1], (2, length), generator=torch.Generator().manual_seed(0), device="cpu")
    rows = x.detach()[0][order.to(x.device)]
    # What a projection gives while its weights are still zero would hide any fault.
    return noise_like(rows.shape, rows, 0) if rows.is_floating_point() and not rows.any() else rows


def check_convolution(function: Callable[[Tensor], Tensor], x: Tensor, reach: int, probe: Probe) -> None:
    length = _CONVOLVED_TOKENS + 4 * reach
    x = noise_like((2, length, *x.shape[2:]), x, 0) if x.is_floating_point() else _rows_like(x, length)
    with probe.running():
        whole, some = function(x), 2 * reach + 1
        probe.require(lambda: function(x[:1, :some]), whole[:1, :some], "a token reads later ones, or other rows")
        fault = f"a token reads further back than {reach} tokens, or its own position"
        probe.require(lambda: function(x[:, -some:])[:, reach:], whole[:, reach - some :], fault)


def check_recurrence(scan: Scan, probe: Probe) -> None:
    (short, long), size = _DOCUMENTS, probe.shard.layout.size
    if uneven := [x.shape[2] for x in scan.per_token.values() if scan.heads % x.shape[2]]:
        raise ShardingMismatchError(
            f"{probe.name!r} is given {scan.heads} heads and {uneven[0]}. Name arguments without heads in `shared`."
        )
    scan = scan._replace(per_token={key: _rows_like(x, long) for key, x in scan.per_token.items()})

    def run(each: Scan, take: Callable[[Tensor], Tensor] = lambda x: x, batches: Any = None) -> Tensor:
        return each.kernel({key: take(x) for key, x in each.per_token.items()}, dict(each.per_head), batches)

    with probe.running():
        whole = run(scan)
        probe.require(
            lambda: run(scan, lambda x: x[:1, :short]), whole[:1, :short], "a token reads later ones, or other rows"
        )
        if scan.takes_offsets:
            batches = DocumentBatches(np.array([long, long]), whole.device)
            fault = "its offsets do not keep documents apart"
            probe.require(lambda: run(scan, lambda x: x.flatten(0, 1)[None], batches), whole.flatten(0, 1)[None], fault)

        def share(rank: int) -> Scan:
            return scan.for_heads(rank, size, lambda x, shares: x[:, :, shares[rank]])

        def by_heads() -> Tensor:
            return torch.cat([run(each) for each in map(share, range(size)) if each.heads], 2)

        probe.require(
            by_heads, whole, "some heads alone give other results than among all, as if `per_head` lacks a name"
        )
