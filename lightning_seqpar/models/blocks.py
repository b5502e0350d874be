"""The boundary: running each block of a stack on this rank's tokens, between whole-shaped tensors."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torchmetrics import Metric, MetricCollection

from lightning_seqpar.layout.documents import Documents
from lightning_seqpar.layout.tree import Path, leaves, map_tensors
from lightning_seqpar.models.arguments import argument_name, choices_for, signature
from lightning_seqpar.models.around import Around, call_inside
from lightning_seqpar.models.block_call import SequenceSplit, run_on_shard
from lightning_seqpar.models.names import CONTAINERS
from lightning_seqpar.models.plan import PlanEntry, Stack, Whole
from lightning_seqpar.models.shard_choice import has_rows, may_share
from lightning_seqpar.step.boundary import row_dim_of
from lightning_seqpar.step.running import ShardingMismatchError
from lightning_seqpar.step.scope import Scope, Step, active_scope
from lightning_seqpar.step.shard import Settings, Shard
from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.step.tensor import ShardedTensor, gather
from lightning_seqpar.step.wrappers import plain_name, unwrapped
from lightning_seqpar.verify.readings import (
    Reading,
    Unshardable,
    checkpoints_itself,
    ignores_rows,
    require_token_wise,
    settle,
    try_reading,
)
from lightning_seqpar.verify.tokenwise import Form
from lightning_seqpar.verify.trial import Cut, Subject

# On fewer tokens, the sequence cannot be told from a batch or the heads, and there is nothing to gain.
_SHORTEST = 8
# The test at length takes this many tokens, or twice a shard's if that is more.
_TESTED_TOKENS = 8192
# Hidden vectors for each token: what a tiled block's backward holds at least, and an untiled forward at most.
_VECTORS_IN_BACKWARD, _VECTORS_IN_TEST = 5, 20


def possible_blocks(
    parent: nn.Module, plan: Mapping[nn.Module, PlanEntry], name: str = ""
) -> Iterator[tuple[str, nn.Module, Stack | None]]:
    """The outermost modules that a container holds or the plan names. Running one shows whether it attends."""
    around = plan.get(unwrapped(parent))
    around = around if isinstance(parent, CONTAINERS) and isinstance(around, Stack) else None
    for key, child in parent.named_children():
        inner, entry, path = unwrapped(child), plan.get(unwrapped(child)), f"{name}.{key}".lstrip(".")
        is_excluded = isinstance(entry, Whole) or (isinstance(entry, Stack) and entry.at == "attention")
        if is_excluded or isinstance(child, Metric | MetricCollection):
            continue
        is_leaf = type(inner).__module__.startswith("torch.") and not any(True for _ in inner.children())
        is_held = isinstance(parent, CONTAINERS) and not is_leaf and not hasattr(inner, "base_model_prefix")
        if not isinstance(inner, CONTAINERS) and (is_held or isinstance(entry, Stack)):
            # Inside FSDP's hooks the weights are whole.
            block = next((each for each in (child, inner) if isinstance(each, FSDPModule)), child)
            yield plain_name(path), block, entry if isinstance(entry, Stack) else around
        else:
            yield from possible_blocks(child, plan, path)


def install_blocks(
    parent: nn.Module, plan: Mapping[nn.Module, PlanEntry], swaps: Swaps, name: str = ""
) -> list[nn.Module]:
    blocks = [StackBlock(*found, plan, swaps) for found in possible_blocks(parent, plan, name)]
    stacks = [block.name.rpartition(".")[0] for block in blocks]
    for at, block in enumerate(blocks):
        block.blocks_left = stacks[at:].count(stacks[at])
        swaps.wrap(block.module, call_inside, block.around_call)
    return [block.module for block in blocks]


def _must_shard(scope: Scope) -> bool:
    """Otherwise a block runs on a shard only to save tokens, and as it is if it cannot."""
    return scope.step.mesh.context is not None or bool(scope.step.settings.activation_checkpointing)


class _Guess(NamedTuple):
    """Where a block's first tensor may have its rows and its sequence."""

    row_dim: int
    dim: int
    documents: Documents


@dataclass(eq=False)
class StackBlock:
    name: str
    module: nn.Module
    entry: Stack | None
    plan: Mapping[nn.Module, PlanEntry]
    swaps: Swaps
    # In its stack, from this one on.
    blocks_left: int = 1

    def __post_init__(self) -> None:
        # For each signature, how the block reads its arguments, or why it does not run on shards.
        self._readings: dict[tuple, Reading | str] = {}
        self._inner_blocks: list[nn.Module] | None = None

    def around_call(self, forward: Callable, args: tuple, kwargs: dict[str, Any]) -> Around:
        scope = active_scope()
        if scope is None or not scope.may_start_sharding:
            return (yield args, kwargs)
        if not _must_shard(scope) and not scope.cuts_text:
            return (yield args, kwargs)
        call = args, kwargs
        found = dict(leaves(call))
        first = next((path for path, x in found.items() if isinstance(x, Tensor)), ())
        path = (1, "hidden_states") if (1, "hidden_states") in found else first
        obstacles = []
        for guess in self._guesses(scope, found.get(path)):
            reading = self._reading(scope, forward, call, found, path, guess)
            if isinstance(reading, Reading):
                shard = self._shard(scope, found, path, guess, reading)
                arguments = call, reading, shard, path, guess.row_dim, self.blocks_left
                return (yield from run_on_shard(scope, self.name, self.module, *arguments))
            obstacles.append(reading)
        return (yield self._whole_call(scope, call, found.get(path), next(filter(None, obstacles), "")))

    def _guesses(self, scope: Scope, hidden: Any) -> list[_Guess]:
        if not isinstance(hidden, Tensor) or not hidden.is_floating_point() or hidden.ndim < 3 or hidden.is_nested:
            return []
        split: SequenceSplit | None = getattr(unwrapped(self.module), "sequence_split", None)
        if split is not None and split.takes_split and not isinstance(hidden, ShardedTensor):
            return []
        source = hidden.parts.placement.shard if isinstance(hidden, ShardedTensor) else None
        for dim in (1, 0, *range(2, hidden.ndim)) if source is not None else ():
            row_dim = row_dim_of(hidden, source, dim)  # type: ignore[arg-type]
            if (
                source is not None
                and row_dim is not None
                and (self.entry is None or dim == self.entry.dim % hidden.ndim)
            ):
                return [_Guess(row_dim, dim, source.documents)]
        if self.entry is not None:
            dims = [(int(self.entry.dim == 0), self.entry.dim % hidden.ndim)]
        elif scope.text is not None:
            pairs = [(dim, dim + 1) for dim in range(hidden.ndim - 2)] + [(1, 0)]
            dims = [pair for pair in pairs if (hidden.shape[pair[0]], hidden.shape[pair[1]]) == scope.text.shape]
        else:
            pairs = sorted([(0, 1), (1, 0)], key=lambda pair: -hidden.shape[pair[1]])
            dims = [pair for pair in pairs if hidden.ndim == 3 and hidden.shape[pair[1]] >= _SHORTEST]
        return [_Guess(*pair, scope.documents_of((hidden.shape[pair[0]], hidden.shape[pair[1]]))) for pair in dims]

    def _reading(
        self, scope: Scope, forward: Callable, call: tuple, found: dict[Path, Any], path: Path, guess: _Guess
    ) -> Reading | str:
        (rows, length), step = guess.documents.shape, scope.step
        setting = guess.dim, rows == 1, guess.documents.is_plain, self.module.training, scope.text is None
        reading = self._readings.get(key := (setting, repr(scope.declared), signature(found, length)))
        if isinstance(reading, str) or (reading and (reading.is_checked_for(length) or not step.settings.verify)):
            return reading
        split: SequenceSplit | None = getattr(unwrapped(self.module), "sequence_split", None)
        whole = Shard(guess.documents, Settings(), step.mesh.without_context(), found[path].device, step.host)
        stack = self.name if self.entry and unwrapped(self.module) in self.plan else self.name.rpartition(".")[0]
        entry = f"{{{stack!r}: Stack(at='attention')}}"
        way_out = f"To shard only its attention calls, add `{entry}` to `context_parallel_plan()`."
        run = forward if split is None else partial(split.run_on_joined, forward)
        subject = Subject(self.name, self.module, run, call, scope, whole, way_out)
        try:
            reading = reading or self._settle(subject, found, path, guess)
            if isinstance(reading, Reading) and step.settings.verify:
                require_token_wise(subject, reading, min(length, self._tested_length(step, rows, length)))
        except (NotImplementedError, ShardingMismatchError) as error:
            if _must_shard(scope):
                raise
            reading = str(error)
        if isinstance(reading, Reading) and step.settings.pools_rows and scope.text is not None:
            is_poolable = guess.row_dim == 0 and reading.difference is None and has_rows(found, reading, rows)
            reading.ignores_rows = is_poolable and (rows == 1 or ignores_rows(subject, reading))
        if isinstance(reading, Reading) and step.settings.activation_checkpointing:
            reading.checkpoints_itself = checkpoints_itself(subject, reading)
        self._readings[key] = reading
        return reading

    def _tested_length(self, step: Step, rows: int, length: int) -> int:
        """The test runs without tiles, so under activation checkpointing it gets the memory that backward will need."""
        settings, shards = step.settings, 2.0
        if settings.activation_checkpointing:
            unfilled = _VECTORS_IN_BACKWARD + (0 if settings.activation_offload else self.blocks_left)
            shards = min(shards, unfilled / _VECTORS_IN_TEST)
        return max(int(shards * -(-length // step.mesh.context_size)), _TESTED_TOKENS // rows)

    def _settle(self, subject: Subject, found: dict[Path, Any], path: Path, guess: _Guess) -> Reading | str:
        is_text, declared = subject.scope.text is not None, {} if self.entry is None else self.entry.arguments
        fixed: dict[Path, Cut | None] = {path: Cut(guess.dim)}
        for each, x in found.items():
            if declared and isinstance(x, Tensor) and (name := argument_name(self.module, each)) in declared:
                dim = declared[name]
                is_longer = dim is not None and x.shape[dim] > subject.length
                fixed[each] = None if dim is None else Cut(dim % x.ndim, "after" if is_longer else None)
        choices = choices_for(found, subject.length, fixed, cuts_integers=not is_text)
        forms = [Form(guess.dim < guess.row_dim, is_extra_first) for is_extra_first in (True, False)]
        try:
            reading = settle(subject, choices, forms)
        except Unshardable as error:
            if isinstance(error.__cause__, NotImplementedError) and is_text:
                raise error.__cause__ from None
            if is_text:
                raise NotImplementedError(f"{self.name!r} is not supported on shards: {error}") from error.__cause__
            if self.entry is not None:
                message = f"{self.name!r} cannot run on shards: {error}. {subject.way_out}"
                raise ShardingMismatchError(message) from error.__cause__
            return f"{self.name!r} cannot run on a part of its tokens: {error}."
        is_sharded = isinstance(found[path], ShardedTensor) and reading.difference is None
        if not reading.spans_tokens and not is_sharded and not is_text and self.entry is None:
            return ""
        if (
            reading.difference is not None
            and not is_text
            and self.entry is None
            and self._attends_in_inner_blocks(reading)
        ):
            return ""
        return reading if is_text else self._without_contexts(subject, found, choices, forms, reading)

    def _attends_in_inner_blocks(self, reading: Reading) -> bool:
        assert reading.difference is not None
        inner = [f"{name}." for name, _, _ in possible_blocks(self.module, self.plan)]
        calls = reading.difference[1].calls
        return bool(calls) and all(f"{plain_name(call.module)}.".startswith(tuple(inner)) for call in calls)

    def _without_contexts(
        self, subject: Subject, found: dict[Path, Any], choices: list, forms: list, reading: Reading
    ) -> Reading:
        """A context that is as long as the sequence can be cut too, and then looks like more of the sequence."""
        for choice in choices if reading.difference is None else ():
            x = found[choice.paths[0]]
            is_known = isinstance(x, ShardedTensor) and subject.scope.declared is None
            if None not in choice.cuts or choice.paths[0] not in reading.cuts or is_known or not x.is_floating_point():
                continue
            cuts = {path: cut for path, cut in reading.cuts.items() if path not in choice.paths}
            # Its padding mask, if it has one, is as long too.
            masks = {path for path in cuts if found[path].ndim != 3 and found[path].shape[-1] == subject.length}
            for kept in (cuts, {path: cut for path, cut in cuts.items() if path not in masks})[: 1 + bool(masks)]:
                try:
                    other = try_reading(subject, kept, forms)
                except Unshardable:
                    continue
                if other.difference is not None or other.roles == reading.roles:
                    continue
                if not subject.shard.documents.is_plain:
                    name = argument_name(self.module, choice.paths[0])
                    raise ShardingMismatchError(
                        f"The argument `{name}` of {self.name!r} is as long as the sequence, so it may have the "
                        "sequence's padding and documents, or be a context. Say which in `context_parallel_plan()`: "
                        f"`Stack(arguments={{{name!r}: {reading.cuts[choice.paths[0]].dim}}})` cuts it, and `None` "
                        "there keeps it whole."
                    )
                reading = other
                break
        return reading

    def _shard(self, scope: Scope, found: dict[Path, Any], path: Path, guess: _Guess, reading: Reading) -> Shard:
        device, is_text = found[path].device, scope.text is guess.documents and guess.row_dim == 0
        if not is_text or not has_rows(found, reading, guess.documents.shape[0]):
            return scope.step.inner_shard(guess.documents, device, is_row_free=False)
        shard = scope.text_shard(device, pools=reading.ignores_rows)
        is_shared = may_share(shard, found, reading)
        return shard if is_shared else scope.text_shard(device, pools=reading.ignores_rows, shares=False)

    def _whole_call(self, scope: Scope, call: tuple, hidden: Any, obstacle: str) -> tuple:
        if isinstance(hidden, ShardedTensor) and hidden.parts.join is not None:
            raise ShardingMismatchError(
                f"With `tensor_sequence_parallel=True`, all blocks must run on shards. {obstacle}"
            )
        scope.step.obstacles += [obstacle] * bool(obstacle)
        if self._inner_blocks is None:
            self._inner_blocks = install_blocks(self.module, self.plan, self.swaps, self.name)
        return map_tensors(call, gather) if obstacle and not self._inner_blocks else call
