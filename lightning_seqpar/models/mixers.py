"""The call of a mixer: a module or function that mixes tokens outside attention."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_seqpar.layout.batch import rows_and_length
from lightning_seqpar.layout.fields import PACKING
from lightning_seqpar.layout.tree import Path, leaves, map_tensors, rebuild
from lightning_seqpar.step.region import Region
from lightning_seqpar.step.requests import Mixing
from lightning_seqpar.step.scope import WHOLE, Scope, active_scope, entered, run_with
from lightning_seqpar.step.shard import Settings, Shard
from lightning_seqpar.step.tensor import gather

# These describe padding and packing, which the layout has taken over.
_DROPPED = ("attention_mask", "conv_mask", *PACKING)

Tokens = dict[Path, Tensor]
Arguments = tuple[tuple, dict[str, Any]]


@dataclass(frozen=True)
class MixerCall:
    """A call that can be made on other tokens. Its per-token tensors, in and out, are ``[rows, tokens, ...]``."""

    mixer: "Mixer"
    forward: Callable
    # The arguments, without the per-token ones.
    template: Arguments

    def __call__(self, tokens: Tokens, others: dict[Path, Any] | None = None) -> Any:
        mixer = self.mixer
        args, kwargs = rebuild(self.template, {path: mixer.as_given(x) for path, x in tokens.items()} | (others or {}))
        output = self.forward(*args, **kwargs)
        results = output if isinstance(output, tuple) else (output,)
        # Other results, such as a recurrence's last state, would belong to one document only.
        kept = [x if at in mixer.results else None for at, x in enumerate(results)]
        kept[0] = mixer.per_token(kept[0], next(iter(tokens.values())).shape[:2])
        return tuple(kept) if isinstance(output, tuple) else kept[0]


class Mixer:
    """Wraps a mixer's ``forward``. A subclass says how it runs on shards."""

    # Which entries of a tuple that it returns have a value for each token.
    results: Collection[int] = (0,)
    # Whether :meth:`alone` applies, or :meth:`spread` runs on any layout.
    is_plain_alone = True

    def __init__(self, name: str, dim: int) -> None:
        self.name, self.dim, self.axes = name, dim, (int(dim == 0), dim)

    def spread(self, call: MixerCall, scope: Scope, shard: Shard, tokens: Tokens) -> Any:
        """What ``call`` would give for this rank's tokens if it ran on each whole document."""
        raise NotImplementedError

    def alone(self, forward: Callable) -> Callable:
        """What runs where one rank has whole rows of one document each."""
        return forward

    def arguments(self, shard: Shard, forward: Callable, args: tuple, kwargs: dict[str, Any]) -> Arguments:
        return args, {key: None if key in _DROPPED else value for key, value in kwargs.items()}

    def tokens_in(self, call: tuple, shape: tuple[int, int]) -> dict[Path, Tensor]:
        shapes = shape, (1, shape[1])
        return {path: x for path, x in leaves(call) if isinstance(x, Tensor) and rows_and_length(x, self.dim) in shapes}

    def as_given(self, x: Tensor) -> Tensor:
        return x.movedim((0, 1), self.axes)

    def per_token(self, result: Any, shape: tuple[int, ...]) -> Tensor:
        if not isinstance(result, Tensor) or rows_and_length(result, self.dim) != shape:
            raise ValueError(
                f"{self.name!r} must return one value for each token along dimension {self.dim}. "
                "In `context_parallel_plan()`, name the module around it instead."
            )
        return result.movedim(self.axes, (0, 1))

    def returned(self, x: Tensor) -> Tensor:
        return self.as_given(x)

    @torch.compiler.disable
    def run(self, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        scope = active_scope()
        if scope is None or scope.is_whole:
            return forward(*args, **kwargs)
        args, kwargs = map_tensors((args, kwargs), gather)
        shard = scope.resolve() if scope.is_local else _whole_rows(scope, self.dim, (args, kwargs))
        if shard is None:
            return forward(*args, **kwargs)
        if shard.layout.is_plain and scope.region is None and self.is_plain_alone:
            shard.attention_calls += 1
            return run_with(WHOLE, self.alone(forward), *args, **kwargs)
        call, (rows, length) = self.arguments(shard, forward, args, kwargs), shard.valid.shape
        found = {path: x.movedim(self.axes, (0, 1)) for path, x in self.tokens_in(call, (rows, length)).items()}
        if not found:
            raise ValueError(f"No input of {self.name!r} is a shard of {shard.layout} along dimension {self.dim}.")
        tokens = {path: x if len(x) == rows else x.expand(rows, *x.shape[1:]) for path, x in found.items()}
        run = partial(self._on_shard, MixerCall(self, forward, rebuild(call, dict.fromkeys(tokens))))
        output = (scope.region or Region(shard)).mix(Mixing(self.name, tokens, run, scope.is_tensor_split))
        return map_tensors(output, self.returned)

    def _on_shard(self, call: MixerCall, shard: Shard, tokens: Tokens) -> Any:
        scope = active_scope()
        assert scope is not None
        if shard.layout.is_plain and self.is_plain_alone:
            return run_with(WHOLE, replace(call, forward=self.alone(call.forward)), tokens)
        with entered(replace(scope, **WHOLE)):
            return self.spread(call, scope, shard, tokens)


def first_result(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def _whole_rows(scope: Scope, dim: int, call: tuple) -> Shard | None:
    """Outside the blocks every rank has the whole rows, and only their documents have to be kept apart."""
    x = next((x for _, x in leaves(call) if isinstance(x, Tensor) and rows_and_length(x, dim) != (0, 0)), None)
    if x is None:
        return None
    step, documents = scope.step, scope.documents_of(rows_and_length(x, dim))
    if step.mesh.context is None and not step.settings.remove_padding:
        return step.inner_shard(documents, x.device, is_row_free=False)
    return Shard(documents, Settings(), step.mesh.without_context(), x.device, step.host)
