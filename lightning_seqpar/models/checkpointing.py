"""The strategy's activation checkpointing of one call of a block.

A block is token-wise up to its attention and after it. So each tile first runs as far as attention, which gives q, k
and v. Attention then runs on the whole shard, and each tile runs again, to its end, with its part of the result. Each
of these runs is one of torch's checkpoints, so backward recomputes one tile at a time. A mixer, such as a gated delta
net, stands between the tiles as attention does.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from lightning_seqpar.attention.groups import Memo
from lightning_seqpar.layout.tree import Path, copy_containers, leaves, rebuild, tensors
from lightning_seqpar.models.tile_plan import collecting_modules
from lightning_seqpar.models.tile_results import JoinedMixing, JoinedRequest, JoinedResult, collecting, report_collected
from lightning_seqpar.rng.ambient import ambient_state, restoring_ambient, set_ambient_state
from lightning_seqpar.step.deferred import autocast_state
from lightning_seqpar.step.offload import Kept, Shelf
from lightning_seqpar.step.region import Region
from lightning_seqpar.step.requests import Mixing, Request, Role
from lightning_seqpar.step.scope import Scope, Step, checkpoint_id, entered, overriding
from lightning_seqpar.step.shard import Shard
from lightning_seqpar.step.tiles import Picked, Tiling, attach, edge
from lightning_seqpar.verify.isolation import copied, in_state, state_of, with_weights
from lightning_seqpar.verify.readings import Reading

# Answers a block's n-th call that spans the shards.
Answer = Callable[[int, Request | Mixing], Any]


class _AtAttention(BaseException):
    """Ends a tile's run. A block's ``except Exception`` must not catch it."""


class _Answered(Region):
    def __init__(self, shard: Shard, reading: Reading, answer: Answer) -> None:
        super().__init__(shard, reading.roles, reading.shared_noise)
        self.answer: Answer | None = answer
        self._numbers = itertools.count()

    def attend_across(self, step: Step, request: Request, role: Role) -> Tensor:
        assert self.answer is not None
        return self.answer(next(self._numbers), request)

    def mix(self, mixing: Mixing) -> Any:
        assert self.answer is not None
        return self.answer(next(self._numbers), mixing)


class _Saving(torch.autograd.Function):
    """Reading what this has saved starts the recomputation around it, which backward then need not repeat."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, *others: Tensor) -> Tensor:
        ctx.save_for_backward(first, *others)
        return first.view_as(first)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


@dataclass
class _KeptTensors:
    """Stands for the tensors in a memo."""

    kept: list[Kept]

    def __iter__(self) -> Iterator[Tensor]:
        return (each.get() for each in self.kept)


@dataclass(eq=False)
class _Attended:
    """What is known of one of the block's calls that span the shards."""

    # None for a mixer.
    role: Role | None
    memo: Memo
    # The ambient generators before and after it, as forward had them.
    streams_before: dict[str, Any] = field(default_factory=dict)
    streams_after: dict[str, Any] = field(default_factory=dict)
    # Its result without the tensors, and the paths to those.
    template: Any = None
    paths: list[Path] = field(default_factory=list)
    # In forward, the tiles of those tensors with their graph. Afterwards the tensors, if they are kept.
    tiles: list[Callable[[int], Tensor]] | None = None
    results: list[Kept] | None = None
    # A mixer's `_Saving` node, which must not be held from here: it leads back to this object.
    saving: weakref.ref | None = None

    def split(self, tiling: Tiling, results: Iterable[Tensor]) -> list[Callable[[int], Tensor]]:
        return [tiling.split(x, 1) if self.role is None else tiling.split(x, 2, self.role.joint) for x in results]


class CheckpointedCall:
    """``sides`` says whether the hidden states come in, and go out, split between the tensor-parallel ranks."""

    def __init__(
        self,
        scope: Scope,
        module: nn.Module,
        reading: Reading,
        tiling: Tiling,
        call: tuple,
        path: Path,
        sides: tuple[bool, bool],
        blocks_left: int,
    ) -> None:
        assert scope.region is not None
        self.scope, self.region, self.module, self.reading = scope, scope.region, module, reading
        self.tiling, self.path, self.sides, self.blocks_left = tiling, path, sides, blocks_left
        self.device, self.is_fast = scope.region.shard.device, scope.step.settings.activation_checkpointing == "fast"
        self.streams, (_, self.autocast) = ambient_state(self.device), autocast_state(self.device)
        self.default_dtype = torch.get_default_dtype()
        self.state = copied(state_of(module)) if reading.changes_state and tiling.count == 1 else None
        self.collecting = collecting_modules(module) if tiling.count > 1 else {}
        self.attended = [_Attended(role, Memo(is_private=tiling.count > 1)) for role in reading.spanning]
        self.shelf = Shelf()
        # For forward only: the arguments as they were given, and the tiles of those that are cut.
        self.call: tuple | None = call
        self.tiles: dict[Path, Callable[[int], Tensor]] = {}
        self.weights: dict[Tensor, Tensor] = {}
        # For backward: the other arguments, and the values of those that are cut.
        self.template = self._filled(call, dict.fromkeys(reading.cuts))
        self.kept: dict[Path, Kept] = {}

    def run(self, forward: Callable) -> Any:
        self.forward, found = forward, dict(leaves(self.call))
        self.scope.step.has_checkpointed |= self.reading.spans_tokens
        if torch.is_grad_enabled():
            self.kept = {path: Kept(self.shelf, self._spare(found[path])) for path in self.reading.cuts}
        try:
            output = _checkpointed(self._run_whole) if self.tiling.count == 1 else self._run_tiles(found)
        finally:
            self.call, self.tiles, self.weights = None, {}, {}
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors(output)):
            self._keep()
        return output

    def _filled(self, call: tuple, cut: dict[Path, Any]) -> tuple:
        return copy_containers(call, cut.get) if self.reading.writes_arguments else rebuild(call, cut)

    def _spare(self, x: Tensor) -> Tensor:
        return x.clone() if self.reading.changes_arguments and self.tiling.count == 1 else x

    def _keep(self) -> None:
        kept = [self.kept[self.path]]
        for attended in self.attended:
            memo, attended.tiles = attended.memo, None
            if self.is_fast:
                own = [Kept(self.shelf, x.detach()) for x in memo.tensors]
                memo.tensors, kept = _KeptTensors(own), [*kept, *own, *(attended.results or ())]
            else:
                memo.tensors, attended.results = (), None
        step = self.scope.step
        if step.settings.activation_offload and self.device.type != "cpu" and self.reading.spans_tokens:
            step.offloader.add(self.shelf, kept, self.blocks_left, step.settings.host_room)

    @contextmanager
    def _as_in_forward(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.call is None:
                stack.enter_context(restoring_ambient(self.device))
                # Under `bf16-true`, Lightning changes it for forward alone.
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(self.default_dtype)
                stack.enter_context(overriding(self.scope.step))
                stack.enter_context(in_state(copied(self.state or {})))
            # The tiles' gradients would add up in 16 bits at a cast that autocast has cached.
            is_on = self.autocast is not None
            stack.enter_context(torch.autocast(self.device.type, self.autocast, is_on, cache_enabled=False))
            yield

    def _call_block(self, call: tuple, shard: Shard, answer: Answer, **changes: Any) -> Any:
        region = _Answered(shard, self.reading, answer)
        set_ambient_state(self.streams, self.device)
        try:
            with entered(replace(self.scope, shard=shard, region=region, own_checkpoint=checkpoint_id(), **changes)):
                return self.forward(*call[0], **call[1])
        finally:
            # The step's log of scopes holds the region, and must not hold this call's tensors through it.
            region.answer = None

    def _attend(self, number: int, request: Request | Mixing) -> Any:
        if isinstance(request, Mixing):
            with entered(replace(self.scope, own_checkpoint=checkpoint_id(), is_tensor_split=request.is_tensor_split)):
                return self.region.mix(request)
        role = self.attended[number].role
        assert role is not None
        options: dict[str, Any] = {"memo": self.attended[number].memo} if self.is_fast else {}
        if self.tiling.count > 1:
            options = {"memo": self.attended[number].memo, "head_groups": self.tiling.count}
        return self.region.attend_across(self.scope.step, replace(request, options=request.options | options), role)

    def _run_whole(self) -> Any:
        with self._as_in_forward():
            call = self.call or self._filled(self.template, {at: self._spare(x.get()) for at, x in self.kept.items()})
            return self._call_block(call, self.region.shard, self._attend)

    def _split(self, path: Path, x: Tensor) -> Callable[[int], Tensor]:
        tiling = self.tiling.own_part() if path == self.path and self.sides[0] else self.tiling
        return tiling.split(x, *self.reading.cuts[path])

    def _run_tiles(self, found: dict[Path, Any]) -> Any:
        self.tiles = {path: self._split(path, found[path]) for path in self.reading.cuts}
        for number, attended in enumerate(self.attended):
            results = _checkpointed(self._attend_on_tiles, number)
            attended.tiles = attended.split(self.tiling, results)
            attended.results = [Kept(self.shelf, x) for x in results] if torch.is_grad_enabled() else None
            if attended.role is None and results[0].requires_grad:
                attended.saving = weakref.ref(results[0].grad_fn)
        output = JoinedResult(
            self.tiling, self.reading, found, self.region.shard.layout.local_rows, gives_split=self.sides[1]
        )
        for tile in range(self.tiling.count):
            output.add(tile, *_checkpointed(self._run_tile, tile, None))
        return report_collected(self.collecting, output.result())

    def _attend_on_tiles(self, number: int) -> list[Tensor]:
        attended = self.attended[number]
        with self._as_in_forward():
            role = attended.role
            joined = JoinedMixing(self.tiling) if role is None else JoinedRequest(self.scope.step, self.tiling, role)
            for tile in range(self.tiling.count):
                joined.add(tile, *_checkpointed(self._run_tile, tile, number))
            attended.streams_before = attended.streams_before or ambient_state(self.device)
            set_ambient_state(attended.streams_before, self.device)
            result = self._attend(number, joined.result())
            attended.streams_after = attended.streams_after or ambient_state(self.device)
        found = {path: x for path, x in leaves(result) if isinstance(x, Tensor)}
        attended.template, attended.paths = rebuild(result, dict.fromkeys(found)), list(found)
        first, *others = found.values()
        return [first if role else _Saving.apply(first, *others), *others]

    def _tile_of_result(self, number: int, tile: int) -> Any:
        attended = self.attended[number]
        tiles = attended.tiles
        if tiles is None:
            attended.results = attended.results or [Kept(self.shelf, x) for x in self._recomputed(number)]
            tiles = attended.split(self.tiling, (kept.get() for kept in attended.results))
        return rebuild(attended.template, {path: take(tile) for path, take in zip(attended.paths, tiles, strict=True)})

    def _recomputed(self, number: int) -> Iterable[Tensor]:
        if (saving := self.attended[number].saving) and (node := saving()) is not None:
            return node.saved_tensors
        # With gradients on, so that a compiled block runs the code that it ran in forward.
        with saved_tensors_hooks(lambda _: None, torch.as_tensor):
            return self._attend_on_tiles(number)

    def _run_tile(self, tile: int, stop: int | None) -> tuple:
        """Run up to the spanning call with the number ``stop``, or to the end."""
        shard, reached = Picked(self.region.shard, self.tiling.picks(tile)), []
        with self._as_in_forward():
            results = [self._tile_of_result(number, tile) for number in range(len(self.attended[:stop]))]

            def answer(number: int, request: Request | Mixing) -> Any:
                if number == stop:
                    reached.append(request)
                    raise _AtAttention
                set_ambient_state(self.attended[number].streams_after, self.device)
                return results[number]

            tiles = self.tiles or {path: self._split(path, kept.get()) for path, kept in self.kept.items()}
            cut = {path: take(tile) for path, take in tiles.items()}
            call = self._filled(self.template, cut)
            changes = {"tile": tile, "tensor_length": self.scope.tensor_length and shard.local_length}
            with with_weights(self.module, self._tile_weights()), collecting(self.collecting) as collected:
                try:
                    return (self._call_block(call, shard, answer, **changes), collected), cut
                except _AtAttention:
                    return reached.pop(), shard

    def _tile_weights(self) -> dict[Tensor, Tensor]:
        """Stand-ins for 16-bit weights, through which the tiles' gradients add up in fp32."""
        weights = self.weights if self.call is not None else {}
        if not weights and torch.is_grad_enabled():
            narrow = (x for x in self.module.parameters() if x.requires_grad and x.element_size() < 4)
            weights.update({x: edge(x, torch.float32) for x in narrow})
        return {x: attach(x, [total], lambda gradient: [gradient]) for x, total in weights.items()}


def _checkpointed(function: Callable, *arguments: Any) -> Any:
    return checkpoint(partial(function, *arguments), use_reentrant=False, preserve_rng_state=False)
