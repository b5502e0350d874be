"""Joining what a block gives for each tile: its calls that span tokens, its result, and what hooks collect."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_seqpar.layout.tree import Path, copy_containers, first_float, leaves
from lightning_seqpar.step.deferred import autocast_state
from lightning_seqpar.step.region import compare_later
from lightning_seqpar.step.requests import Mixing, Request, Role
from lightning_seqpar.step.scope import Step
from lightning_seqpar.step.shard import Shard
from lightning_seqpar.step.tiles import Join, Tiling
from lightning_seqpar.verify.isolation import observers
from lightning_seqpar.verify.readings import Reading


class JoinedRequest:
    def __init__(self, step: Step, tiling: Tiling, role: Role) -> None:
        self.step, self.role = step, role
        # Tokens before heads, as the kernels want them.
        self.joins = [Join(tiling, 1, role.joint) for _ in "qkv"]
        self.mask = Join(tiling, 3, role.joint)

    def add(self, tile: int, request: Request, shard: Shard) -> None:
        _, dtype = autocast_state(request.q.device)
        for join, x in zip(self.joins, (request.q, request.k, request.v), strict=True):
            join.add(tile, x.transpose(1, 2).to(x.dtype if x.dtype == torch.float64 else dtype or x.dtype))
        mask, reach = request.mask, request.declared.reach
        if mask is not None and self.role.mask == "keys":
            self.mask.add(tile, mask)
        elif mask is not None and self.role.mask == "local" and reach is not None:
            compare_later(self.step, shard, mask, reach, is_local=True)
            mask = None
        if not tile:
            empty = request.q.new_empty(0)
            self.first = replace(request, q=empty, k=empty, v=empty, mask=mask, run_locally=empty.clone)

    def result(self) -> Request:
        q, k, v = (join.result().transpose(1, 2) for join in self.joins)
        has_key_mask = self.first.mask is not None and self.role.mask == "keys"
        return replace(self.first, q=q, k=k, v=v, mask=self.mask.result() if has_key_mask else self.first.mask)


class JoinedMixing:
    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling

    def add(self, tile: int, mixing: Mixing, shard: Shard) -> None:
        if not tile:
            self.first, self.joins = replace(mixing, tokens={}), {path: Join(self.tiling, 1) for path in mixing.tokens}
        # An argument that the block leaves whole, and so does not read, may be as long as some tiles.
        self.joins = {path: join for path, join in self.joins.items() if path in mixing.tokens}
        for path, join in self.joins.items():
            join.add(tile, mixing.tokens[path])

    def result(self) -> Mixing:
        return replace(self.first, tokens={path: join.result() for path, join in self.joins.items()})


class JoinedResult:
    """Joins pairs of a block's result and of what has been collected. What is not per token is the first tile's."""

    def __init__(
        self, tiling: Tiling, reading: Reading, arguments: dict[Path, Any], rows: int, *, gives_split: bool
    ) -> None:
        self.rows = rows
        self.tiling, self.reading, self.arguments, self.gives_split = tiling, reading, arguments, gives_split
        # With each join, whether rows and tokens are flattened into its dimension.
        self.joins: dict[Path, tuple[Join, int]] = {}

    def add(self, tile: int, value: tuple, cut: dict[Path, Tensor]) -> None:
        found = {path: x for path, x in leaves(value) if isinstance(x, Tensor)}
        if not tile:
            self._start(value, found, cut)
        for path, (join, rows) in self.joins.items():
            x, is_first = found[path], self.reading.form.is_sequence_major
            join.add(
                tile, x if rows == 1 else x.unflatten(join.dim - (not is_first), (-1, rows) if is_first else (rows, -1))
            )

    def _start(self, value: tuple, found: dict[Path, Tensor], cut: dict[Path, Tensor]) -> None:
        given = {id(x): self.arguments[path] for path, x in cut.items() if not self.reading.changes_arguments}
        split = (0, *first_float(value[0])[0]) if self.gives_split else None
        for path, x in found.items():
            axis = self.reading.axes.get(
                ("module", path[1], path[2] + 1, *path[3:]) if path[0] else ("result", *path[1:])
            )
            if axis is not None and id(x) not in given:
                # The check has seen another batch's rows, or these before they were pooled.
                repeats = self.rows if axis.repeats == self.reading.rows > 1 else axis.repeats
                dim = axis.dim + (repeats > 1 and not self.reading.form.is_sequence_major)
                rest = None if not axis.extra else "before" if self.reading.form.is_extra_first else "after"
                tiling = self.tiling.own_part() if path == split else self.tiling
                self.joins[path] = Join(tiling, dim, rest), repeats  # type: ignore[arg-type]
        self.first = copy_containers(value, lambda path, x: None if path in self.joins else given.get(id(x), x))

    def result(self) -> tuple:
        joined = {}
        for path, (join, rows) in self.joins.items():
            dim = join.dim - (not self.reading.form.is_sequence_major)
            joined[path] = join.result() if rows == 1 else join.result().flatten(dim, dim + 1)
        return copy_containers(self.first, joined.get)


@contextmanager
def collecting(modules: dict[str, nn.Module]) -> Iterator[dict[str, list]]:
    """The results of these modules' calls, which their observing hooks do not see."""
    collected: dict[str, list] = {name: [] for name in modules}
    before = {module: dict(module._forward_hooks) for module in modules.values()}
    for name, module in modules.items():
        keys = [key for key, hook in before[module].items() if hook in observers(module)]
        module._forward_hooks.update(dict.fromkeys(keys, _ignore) | {keys[0]: partial(_note, collected[name])})
    try:
        yield collected
    finally:
        for module, hooks in before.items():
            module._forward_hooks.update(hooks)


def _ignore(*_: Any) -> None:
    pass


@torch.compiler.disable
def _note(results: list, module: nn.Module, args: Any, output: Any) -> None:
    results.append(output)


def report_collected(modules: dict[str, nn.Module], value: tuple) -> Any:
    """Show the hooks their modules' joined results, and return the block's."""
    output, collected = value
    for name, results in collected.items():
        for result in results:
            for hook in observers(modules[name]):
                hook(modules[name], (), result)
    return output
