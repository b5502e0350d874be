"""The models that a step calls. If the step has asked for shards, each of them is checked as a whole."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from lightning_seqpar.layout.tree import leaves, map_tensors
from lightning_seqpar.models.arguments import choices_for, signature
from lightning_seqpar.models.around import Around
from lightning_seqpar.step.region import Region
from lightning_seqpar.step.running import ShardingMismatchError
from lightning_seqpar.step.scope import WHOLE, Scope, active_scope, entered
from lightning_seqpar.step.shard import Shard
from lightning_seqpar.step.tensor import gather
from lightning_seqpar.verify.readings import Reading, Unshardable, require_token_wise, settle
from lightning_seqpar.verify.tokenwise import Form
from lightning_seqpar.verify.trial import Subject

_WAY_OUT = "Or remove `batch_spec`, so that the step and the code around the blocks see whole sequences."
_TOKEN_WISE = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm)


@dataclass(eq=False)
class StepModel:
    name: str
    module: nn.Module
    # It holds a transformers text model, which is given whole-shaped tensors and checked block by block.
    holds_text_model: bool
    readings: dict[tuple, Reading] = field(default_factory=dict)

    def around_call(self, forward: Callable, args: tuple, kwargs: dict[str, Any]) -> Around:
        scope, args, kwargs = self._prepare(forward, args, kwargs)
        with entered(scope):
            return (yield args, kwargs)

    def _prepare(self, forward: Callable, args: tuple, kwargs: dict[str, Any]) -> tuple[Scope | None, tuple, dict]:
        scope = active_scope()
        if scope is None or scope.is_whole or scope.region is not None:
            return scope, args, kwargs
        scope.step.ran_model = True
        found = dict(leaves((args, kwargs)))
        scope = scope.for_inputs([x for x in found.values() if isinstance(x, Tensor)])
        is_token_wise = any(type(self.module).forward is kind.forward for kind in _TOKEN_WISE)
        if not scope.is_local or scope.step.mesh.context is None or self.holds_text_model or is_token_wise:
            return scope, args, kwargs
        lengths = {shard.layout.local_length for shard in scope.candidates}
        whole = {path for path, x in found.items() if any(x is each for each in scope.step.whole_inputs)}
        if not any(isinstance(x, Tensor) and path not in whole and lengths & set(x.shape) for path, x in found.items()):
            return replace(scope, **WHOLE), args, kwargs
        shard: Any = scope.resolve()
        # Logits are deferred on a shard too, and the check needs their values.
        args, kwargs = map_tensors((args, kwargs), gather)
        reading = self._reading(scope, shard, forward, (args, kwargs), whole)
        if reading is None:
            return scope, args, kwargs
        return replace(scope, shard=shard, region=Region(shard, reading.roles, reading.shared_noise)), args, kwargs

    def _reading(self, scope: Scope, shard: Shard, forward: Callable, call: tuple, whole: set) -> Reading | None:
        found, length, verify = dict(leaves(call)), shard.layout.local_length, scope.step.settings.verify
        key = self.module.training, frozenset(whole), signature(found, length)
        subject = Subject(self.name, self.module, forward, call, scope, shard, _WAY_OUT)
        if key not in self.readings:
            fixed = dict.fromkeys(whole)
            choices = choices_for(found, length, fixed, cuts_integers=True)
            # Whatever is cut has been cut already.
            choices = [
                each._replace(
                    cuts=tuple(
                        cut
                        for cut in each.cuts
                        if (cut and not cut.rest) or not (cut or shard.holds(found[each.paths[0]]))
                    )
                )
                for each in choices
            ]
            try:
                self.readings[key] = settle(subject, choices, [Form(), Form(is_sequence_major=True)])
            except Unshardable as error:
                if isinstance(error.__cause__, NotImplementedError):
                    raise error.__cause__ from None
                if not verify:
                    return None
                raise ShardingMismatchError(
                    f"The check of {self.name!r} cannot run: {error}. If its inputs are not shards, give it a "
                    f"`Whole()` in `context_parallel_plan()`. {_WAY_OUT}"
                ) from error.__cause__
        reading = self.readings[key]
        if verify and not reading.is_checked_for(shard.global_length):
            require_token_wise(subject, reading, length)
        return reading
