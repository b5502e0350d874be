"""Comparing what the sharded side computes with what the unsharded side did."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_seqpar.layout.host import to_device
from lightning_seqpar.layout.tree import Path, leaves, rebuild
from lightning_seqpar.models.plan import plain_name
from lightning_seqpar.step.scope import Override, active_scope, in_backward
from lightning_seqpar.step.shard import Shard

_RANDOM: list[Callable] = [
    *(torch.rand, torch.randn, torch.randint, torch.rand_like, torch.randn_like, torch.randint_like),
    *(torch.normal, torch.bernoulli, torch.multinomial, torch.poisson, Tensor.bernoulli, Tensor.multinomial),
    *(Tensor.normal_, Tensor.uniform_, Tensor.bernoulli_, Tensor.random_, Tensor.exponential_),
]


@dataclass(frozen=True)
class Difference:
    # How many module calls had finished before; ranks use it to agree on the first difference.
    order: int
    name: str
    module_type: type
    error: float
    is_per_token: bool
    after: str | None


def relative_error(ours: Tensor, theirs: Tensor) -> float:
    same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    ours, theirs = ours.float(), theirs.float()
    gap = (ours - theirs).masked_fill(same, 0).norm()
    return float((gap / theirs.nan_to_num(0, 0, 0).norm().clamp(min=1e-12)).nan_to_num(nan=float("inf")))


def _counterparts(ours: Tensor, whole: Tensor, shards: list[Shard]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each way in which ``ours`` could be a shard of ``whole``: that shard, and where its real tokens are."""
    # The stock loss is NaN without targets, where ours is zero.
    if ours.shape == whole.shape and not (whole.ndim == 0 and whole.isnan()):
        yield whole, _real_tokens(whole, shards)
    for shard in shards if ours.ndim == whole.ndim else ():
        layout, valid = shard.layout, shard.valid.to(ours.device)
        # Rows first; rows second; one table for all rows; and both orders of flattening.
        views: list[tuple[Tensor, int, int, Callable[[Tensor], Tensor]]] = [
            (whole, dim, row_dim, lambda x: x)
            for dim in range(whole.ndim)
            for row_dim in range(min(whole.ndim, 2))
            if dim != row_dim and whole.shape[dim] == layout.length and whole.shape[row_dim] in (1, layout.rows)
        ]
        if whole.ndim and len(whole) == layout.length:
            views.append((whole[None], 1, 0, lambda x: x))
        if whole.ndim and len(whole) == layout.rows * layout.length:
            views.append((whole.unflatten(0, (layout.rows, -1)), 1, 0, lambda x: x.flatten(0, 1)))
            views.append((whole.unflatten(0, (-1, layout.rows)), 0, 1, lambda x: x.flatten(0, 1)))
        for view, dim, row_dim, reshape in views:
            part = shard.shard(view, dim, row_dim=row_dim)
            real = valid.view(*valid.shape, *[1] * (view.ndim - 2)).movedim((0, 1), (row_dim, dim))
            part, real = reshape(part), reshape(real)
            # A table from `arange` has one row for all rows, or no row dimension at all.
            is_table = row_dim == 0 and ours.shape != whole.shape and part.shape[1:] in (ours.shape, ours.shape[1:])
            if part.shape == ours.shape or (is_table and ours.numel() == part[0].numel()):
                yield part, real


def _real_tokens(whole: Tensor, shards: list[Shard]) -> Tensor:
    """Where a gathered tensor is not padding, whose values are of no concern."""
    for shard in shards:
        real = to_device(shard.documents.real, whole.device)
        for shape in (real.shape, (real.numel(),)):
            if whole.shape[: len(shape)] == shape:
                return real.view(*shape, *[1] * (whole.ndim - len(shape)))
    return torch.ones((), dtype=torch.bool, device=whole.device)


def _is_plain(x: Any) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and not x.is_nested


class Comparison:
    """Records module outputs and noise on the unsharded side, then checks the sharded side against them.

    Each sharded output that agrees takes the recorded value before it goes on. So rounding does not add up from layer
    to layer, a router cannot pick another expert, and the first module to differ is the one at fault.
    """

    def __init__(self, root: nn.Module, tolerance: float) -> None:
        self.tolerance = tolerance
        self.modules = {
            module: plain_name(name)
            for name, module in root.named_modules()
            # An expert's rows depend on the routing, and say nothing of where their tokens are.
            if name and "experts." not in name and not isinstance(module, Metric | MetricCollection)
        }
        self.recorded: defaultdict[Any, list[dict[Path, Tensor]]] = defaultdict(list)
        self.calls: defaultdict[Any, int] = defaultdict(int)
        self.difference: Difference | None = None
        self.last_agreed: str | None = None
        self.drew_shared_noise = self.reduced_raw = False
        self._order = 0
        self._whole_noise: list[Tensor] = []
        self._replayed: list[tuple[Tensor, Tensor]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self.modules:
                stack.enter_context(module.register_forward_hook(self._on_output))
            yield

    @property
    def overrides(self) -> dict[Callable, Override]:
        return {**dict.fromkeys(_RANDOM, self._on_random), dist.all_reduce: self._on_all_reduce}

    def _on_output(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        scope = active_scope()
        if scope is None or scope.is_per_document:
            return None
        found = {path: x for path, x in leaves(output) if _is_plain(x)}
        if scope.step.is_reference:
            if not in_backward():
                self.recorded[module].append({path: x.detach().clone() for path, x in found.items()})
            return None
        self._order += 1
        changes = {}
        for path, (error, value, is_per_token) in self._match(module, found, scope.step.shards).items():
            if error <= self.tolerance or not found[path].is_floating_point():
                changes[path] = value
            elif self.difference is None and not in_backward():
                name = self.modules[module]
                self.difference = Difference(self._order, name, type(module), error, is_per_token, self.last_agreed)
        if changes and self.difference is None:
            self.last_agreed = self.modules[module]
        return rebuild(output, changes)

    def _match(
        self, key: Any, found: dict[Path, Tensor], shards: list[Shard]
    ) -> dict[Path, tuple[float, Tensor, bool]]:
        """For each tensor: its error, itself with the recorded values, and whether it has one for each token."""
        records = self.recorded[key]
        if not in_backward():
            records = records[self.calls[key] : self.calls[key] + 1]
            self.calls[key] += 1
        matched = {}
        for path, ours in found.items():
            ways = [way for each in records if path in each for way in _counterparts(ours, each[path], shards)]
            errors = [
                relative_error(ours.detach().masked_fill(~real, 0), part.masked_fill(~real, 0)) for part, real in ways
            ]
            if ways:
                part, real = ways[errors.index(min(errors))]
                matched[path] = min(errors), _with_values(ours, part, real), real.ndim > 0
        return matched

    def _on_random(self, function: Callable, *args: Any, **kwargs: Any) -> Any:
        """Noise from a shard's own stream is replayed from the unsharded side. Any other must agree as it is."""
        noise, scope = function(*args, **kwargs), active_scope()
        if scope is None or not _is_plain(noise):
            return noise
        if not scope.in_shard_rng:
            lengths = {shard.layout.local_length for shard in scope.candidates}
            self.drew_shared_noise |= not scope.step.is_reference and bool(lengths & set(noise.shape))
        elif scope.step.is_reference:
            self._whole_noise += [] if in_backward() else [noise.clone()]
        else:
            if not in_backward() and self._whole_noise:
                part, real = next(_counterparts(noise, self._whole_noise.pop(0), scope.candidates), (noise, True))
                self._replayed.append((noise.clone(), _with_values(noise, part, torch.as_tensor(real))))
            # A recomputation draws what forward drew, and so finds the same replacement.
            noise.copy_(next((new for old, new in self._replayed if torch.equal(old, noise)), noise))
        return noise

    def _on_all_reduce(
        self, function: Callable, x: Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, **kwargs: Any
    ) -> Any:
        """torch's all-reduce has no gradient. The unsharded side gives it the true one, so that the loss shows."""
        if not x.requires_grad or not torch.is_grad_enabled() or op != dist.ReduceOp.SUM:
            return function(x, op, group, **kwargs)
        self.reduced_raw = True
        scope = active_scope()
        if scope is None or not scope.step.is_reference:
            return function(x, op, group, **kwargs)
        own = x.detach().clone()
        x.mul_(dist.get_world_size(group))
        return function(x.detach().copy_(own), op, group, **kwargs)


def _with_values(ours: Tensor, theirs: Tensor, real: Tensor) -> Tensor:
    """``ours`` with their values on real tokens, and its own gradient."""
    if ours.shape != theirs.shape:
        return ours
    wanted = theirs.to(ours.dtype).where(real, ours.detach())
    if ours.requires_grad:
        # A copy keeps the memory layout, and saves nothing that a recomputation would have to match.
        ours = ours.clone()
        ours.data.copy_(wanted)
        return ours
    return torch.empty_like(ours).copy_(wanted)
