"""One run of a module on chosen tokens, with made-up values and with attention stubbed out."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from lightning_seqpar.layout.documents import Documents
from lightning_seqpar.layout.host import to_device
from lightning_seqpar.layout.tree import Path, copy_containers, leaves, map_tensors
from lightning_seqpar.step.noise import Draw
from lightning_seqpar.step.region import Region
from lightning_seqpar.step.requests import Mixing, Request
from lightning_seqpar.step.scope import Scope, Step, entered, in_checkpoint
from lightning_seqpar.step.shard import Settings, Shard
from lightning_seqpar.step.tensor import ShardedTensor, gather
from lightning_seqpar.step.tiles import Picked
from lightning_seqpar.verify.isolation import (
    copy_of_state,
    isolated,
    kept_tensors,
    stand_in_weights,
    state_marks,
    tensors_in_state,
)


class Cut(NamedTuple):
    """An argument runs along the sequence in this dimension. A longer one has further entries before or after it."""

    dim: int
    rest: Literal["before", "after"] | None = None

    def apply(self, x: Tensor, length: int, take: Callable[[Tensor], Tensor]) -> Tensor:
        """Replace the sequence's entries by what ``take`` makes of them."""
        if self.rest is None:
            return take(x)
        extra = x.shape[self.dim] - length
        first, second = gather(x).split([extra, length] if self.rest == "before" else [length, extra], self.dim)
        return torch.cat([first, take(second)] if self.rest == "before" else [take(first), second], self.dim)


@dataclass(eq=False)
class Subject:
    """A call of a module that is about to run on shards."""

    name: str
    module: nn.Module
    forward: Callable
    call: tuple[tuple, dict[str, Any]]
    scope: Scope
    # The tokens that the call's arguments hold: whole rows for a block, and a shard for a step's own model.
    shard: Shard
    # What to add to the plan so that only the attention calls are sharded.
    way_out: str
    # Trials run on fp32 copies of 16-bit weights, in which a small fault is not lost in the rounding.
    upcasts: bool = False

    @property
    def rows(self) -> int:
        return self.shard.layout.local_rows

    @property
    def length(self) -> int:
        return self.shard.layout.local_length

    @cached_property
    def weights(self) -> dict[Tensor, Tensor]:
        stand_ins = stand_in_weights(self.module)
        narrow = [x for x in self.module.parameters() if self.upcasts and x.element_size() < 4]
        return stand_ins | {x: stand_ins.get(x, x).detach().float() for x in narrow}

    @cached_property
    def has_16_bit_weights(self) -> bool:
        return not self.upcasts and any(
            x.is_floating_point() and x.element_size() < 4 for x in self.module.parameters()
        )

    @cached_property
    def counts(self) -> tuple[int, int]:
        """Two short lengths that nothing else in the call has, so that a tensor's sequence shows in its shape."""
        tensors = [x for _, x in leaves(self.call) if isinstance(x, Tensor)] + list(self.module.parameters())
        sizes = {size for x in tensors for size in x.shape} | {self.shard.global_length}
        few = next((count for count in (7, 11, 13) if count not in sizes), 7)
        return few, next((count for count in (29, 31, 37, 41) if count not in sizes), 29)


def spread(count: int, length: int) -> np.ndarray:
    """Where ``count`` watched tokens stand among ``length``: never first, never last."""
    return np.arange(count) if count == length else (1 + np.arange(count) * (length - 3) // (count - 1)) % length


def pooled(x: Tensor, dim: int, rows: int) -> Tensor:
    """One row with the tokens of all ``rows``."""
    by_row = x.movedim(dim, 1)
    return by_row.expand(rows, *by_row.shape[1:]).flatten(0, 1)[None].movedim(1, dim)


class _TrialShard(Picked):
    """What ``current_shard()`` is in a trial."""

    # The module has asked for something of the batch that its arguments do not show.
    has_read_batch = False

    def __init__(self, parent: Shard, picks: np.ndarray, is_pooled: bool) -> None:
        super().__init__(parent, picks)
        if is_pooled:
            vars(self).update(positions=pooled(self.positions, 1, len(self.valid)), valid=self.valid.view(1, -1))

    def shard(self, x: Tensor, dim: int = 1, **options: Any) -> Tensor:
        self.has_read_batch = True
        return super().shard(x, dim, **options)

    # These two span all ranks, so their results do not depend on which tokens this one has.
    def gather(self, x: Tensor, dim: int = 1, **options: Any) -> Tensor:
        shape, self.has_pooled = list(x.shape), True
        shape[dim], shape[int(dim == 0)] = self.global_length, len(self.documents.real)
        return x.new_ones(()).expand(shape)

    def sum(self, x: Tensor, *, per_document: bool = False) -> Tensor:
        self.has_pooled = True
        count = self.layout.document_count if per_document else self.layout.rows
        return torch.ones(count, *x.shape[2:], dtype=x.dtype if x.is_floating_point() else torch.long, device=x.device)


class Seen(NamedTuple):
    """An attention call of a trial, without its tensors."""

    queries: torch.Size
    keys: torch.Size
    mask: torch.Size | None
    request: Request
    # The innermost module that was running.
    module: str


@dataclass
class Trace:
    """What a trial has computed. Of a long run, only the watched tokens' values are kept."""

    count: int
    is_upcast: bool
    # By kind ("module", "attention", "result", "argument" or "kept"), name, and which part of it.
    values: dict[tuple, Tensor] = field(default_factory=dict)
    shapes: dict[tuple, torch.Size] = field(default_factory=dict)
    calls: list[Seen] = field(default_factory=list)
    # For each call of a mixer, how many calls of attention came before it.
    mixers: list[int] = field(default_factory=list)
    noise: set[tuple] = field(default_factory=set)
    # Results that are arguments, handed on as they are.
    handed_on: set[tuple] = field(default_factory=set)
    # It has asked for a value over whole sequences; it has changed its buffers or attributes; or an argument.
    pools: bool = False
    changes_state: bool = False
    changes_arguments: bool = False
    reads_batch: bool = False
    # With gradients on: attention, or a mixer, has run inside a checkpoint.
    is_checkpointed: bool = False


class Recorder(Region):
    """Stands in for everything that spans tokens with something that does not."""

    def __init__(self, shard: Shard, trace: Trace, keep: Callable, on_attention: Callable[[Seen], None]) -> None:
        super().__init__(shard)
        self.trace, self.keep, self.on_attention = trace, keep, on_attention
        self.running = [""]

    def note(self, key: tuple, value: Any) -> None:
        for path, x in leaves(value):
            if type(x) is Tensor and x.layout == torch.strided:
                self.trace.shapes[(*key, *path)] = x.shape
                if (kept := self.keep((*key, *path), x)) is not None:
                    self.trace.values[(*key, *path)] = kept.clone()

    def attend(self, step: Step, request: Request) -> Tensor:
        q, k, v, mask = request.q, request.k, request.v, request.mask
        seen = Seen(q.shape, k.shape, None if mask is None else mask.shape, request, self.running[-1])
        self.on_attention(seen)
        self.trace.is_checkpointed |= in_checkpoint() or not torch.is_grad_enabled()
        key_mask = mask if mask is not None and mask.shape[2] == 1 else None
        self.note(("attention", len(self.trace.calls)), {"queries": q, "keys": k, "values": v, "mask": key_mask})
        empty = q.new_empty(0)
        bare = replace(request, q=empty, k=empty, v=empty, mask=None, run_locally=empty.clone, reference=None)
        self.trace.calls.append(seen._replace(request=bare))
        return (q[..., :1] + q.mean(3, keepdim=True) * torch.arange(v.shape[3], device=q.device).cos()).to(v.dtype)

    def mix(self, mixing: Mixing) -> Any:
        self.trace.mixers.append(len(self.trace.calls))
        self.trace.is_checkpointed |= in_checkpoint() or not torch.is_grad_enabled()
        self.note(("module", f"{self.running[-1]} input", len(self.trace.mixers)), mixing.tokens)
        first, shard = next(iter(mixing.tokens.values())), self.shard
        # Only the form of its result is taken from the mixer itself.
        count, running, self.running = min(first.shape[1], 64), self.running, []
        alone = Shard(Documents.read((1, count)), Settings(), shard.mesh.without_context(), shard.device, shard.host)
        output = mixing.run(alone, {path: x[:1, :count] for path, x in mixing.tokens.items()})
        self.running = running
        feature = first.reshape(*first.shape[:2], -1)[:, :, 0]

        def stub(like: Tensor) -> Tensor:
            pattern = torch.arange(like.shape[2:].numel(), device=like.device).cos()
            return (feature[..., None] * pattern).to(like.dtype).reshape(*first.shape[:2], *like.shape[2:])

        return map_tensors(output, stub)

    def replace_noise(self, draw: Draw) -> Tensor:
        self.trace.noise.add(draw.form(self.shard.layout.local_rows))
        if draw.is_dropout and draw.source is not None:
            return draw.source
        noise, name = draw.run(), draw.function.__name__
        return noise.fill_(1 if "bernoulli" in name else 0.5 if noise.is_floating_point() else 0)

    @contextmanager
    def watching(self, root: nn.Module) -> Iterator[None]:
        counts: Counter[str] = Counter()

        def before(name: str, *_: Any) -> None:
            self.running += [name] * bool(self.running)

        def after(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
            if self.running:
                self.running.pop()
                counts[name] += 1
                self.note(("module", name, counts[name]), output)

        with ExitStack() as stack:
            # An expert's rows depend on the routing, and say nothing of where their tokens are.
            for name, module in root.named_modules():
                if name and "experts." not in name and not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_pre_hook(partial(before, name)))
                    stack.enter_context(module.register_forward_hook(partial(after, name)))
            yield


def noise_like(shape: Any, like: Tensor, seed: int) -> Tensor:
    generator = torch.Generator(like.device).manual_seed(seed)
    dtype = like.dtype if like.is_complex() else torch.float32
    return torch.randn(tuple(shape), generator=generator, device=like.device, dtype=dtype).to(like.dtype)


def _made_up(x: Tensor, dim: int, picks: np.ndarray, at: np.ndarray, seed: int, number: int) -> Tensor:
    """Entries for the trial's tokens. Those of the watched ones are the same in every trial."""
    if not x.is_floating_point() and not x.is_complex():
        return gather(x.index_select(dim, to_device(picks, x.device)))
    shape = list(x.shape)
    shape[dim] = len(picks)
    values = noise_like(shape, x, 1000 * (seed + 1) + number)
    shape[dim] = len(at)
    values.index_copy_(dim, to_device(at, x.device), noise_like(shape, x, number))
    if isinstance(x, ShardedTensor):
        return values
    # Zeros and the lowest values are what a mask is made of. A table of zeros would hide how it is read, though.
    real = x.detach().index_select(dim, to_device(picks, x.device))
    is_mask = not x.is_complex() and x.numel() > 0 and bool(x.detach().amin() <= torch.finfo(x.dtype).min / 2)
    return real if is_mask else real + values


def _versions(values: Iterable[Any]) -> list[int]:
    return [x._version for x in values if isinstance(x, Tensor) and not x.is_inference()]


def run_trial(
    subject: Subject,
    cuts: dict[Path, Cut],
    count: int,
    keep: Callable[[tuple, Tensor], Tensor | None] = lambda key, x: x,
    *,
    at: np.ndarray | None = None,
    seed: int = 0,
    on_attention: Callable[[np.ndarray, Seen], None] = lambda picks, seen: None,
    made_up: Callable[..., Tensor] = _made_up,
    mode: Any = None,
    with_grad: bool = False,
    is_pooled: bool = False,
) -> Trace:
    """Run on ``count`` tokens, with the watched ones ``at`` these places. ``seed`` chooses the others."""
    few, length, device = subject.counts[0], subject.length, subject.shard.device
    at = spread(few, count) if at is None else at
    picks = (np.arange(count) * length // count + seed) % length
    picks[at] = spread(few, max(length, few + 3)) % length
    weights = (x.dtype for x in subject.module.parameters() if x.is_floating_point())
    dtype = None if subject.has_16_bit_weights else torch.promote_types(next(weights, torch.float32), torch.float32)
    numbers = {path: number for number, path in enumerate(cuts)}

    def argument(path: Path, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return copy_of_state(x)
        if path in cuts:
            x = cuts[path].apply(x, length, lambda part: made_up(part, cuts[path].dim, picks, at, seed, numbers[path]))
            x = pooled(x, cuts[path].dim, subject.rows) if is_pooled else x
        elif isinstance(x, ShardedTensor):
            x = noise_like(x.shape, x, 0)
        # The module may change an argument in place.
        x = x.detach().clone() if x.numel() <= 2**22 and mode is None else x.detach()
        return x.to(dtype) if dtype is not None and x.is_floating_point() and x.element_size() < 4 else x

    trace, shard = Trace(count, subject.upcasts), _TrialShard(subject.shard, picks, is_pooled)
    recorder = Recorder(shard, trace, keep, partial(on_attention, picks))
    outer = subject.scope
    step = Step(outer.step.mesh, outer.step.settings, outer.step.host, outer.step.overrides, is_grad_enabled=False)
    with (
        _disable_current_modes(),
        torch.set_grad_enabled(with_grad),
        torch.compiler.set_stance("force_eager"),
        # With 16-bit weights, the module may need autocast to run at all.
        torch.autocast(device.type, enabled=False) if dtype is not None else ExitStack(),
        isolated(subject.module, device, subject.weights, upcasts=subject.upcasts),
        entered(replace(outer, step=step, shard=shard, region=recorder, loss=None)),
    ):
        call = copy_containers(subject.call, argument)
        given = {id(x): x for _, x in leaves(call)}
        held = {id(each): each for x in given.values() for each in tensors_in_state(x)}
        untouched = {id(x): x for _, x in kept_tensors(subject.module) if x.numel() > 2**22}
        marks, versions = state_marks(subject.module), _versions(given.values())
        with recorder.watching(subject.module), mode or ExitStack():
            result = subject.forward(*call[0], **call[1])
        # A tensor that was not there before may be a constant that is made at its first use.
        trace.changes_state = not marks.items() <= state_marks(subject.module).items()
        trace.pools, trace.reads_batch = shard.has_pooled, shard.has_read_batch
        trace.changes_arguments = _versions(given.values()) != versions
        for x in given.values():
            if any(id(each) not in held for each in tensors_in_state(x)):
                raise ValueError(f"It keeps tensors in its {type(x).__name__}, which would hold one shard's only.")
        recorder.note(("result",), result)
        trace.handed_on = {("result", *path) for path, x in leaves(result) if id(x) in given}
        for path, x in leaves(call):
            if id(x) not in given:
                recorder.note(("argument", *path), x)
        for path, x in kept_tensors(subject.module):
            if id(x) not in untouched:
                recorder.note(("kept", *path), x)
    return trace
