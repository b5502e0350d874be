"""A mixer that runs on the shard, because the few calls in it that span tokens are known."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from lightning_seqpar.layout.tree import Path
from lightning_seqpar.models.gathered import Gathered
from lightning_seqpar.models.mixers import MixerCall, Tokens
from lightning_seqpar.step.region import Region
from lightning_seqpar.step.scope import Scope, entered
from lightning_seqpar.step.shard import Shard
from lightning_seqpar.verify.readings import Choice, Reading, Unshardable, require_token_wise, settle
from lightning_seqpar.verify.tokenwise import Form
from lightning_seqpar.verify.trial import Cut, Subject


class Opened(Gathered):
    """The check of blocks shows whether all else in it is token-wise. If not, it runs on whole documents.

    ``opener(module, forward, ...)`` runs the module so that its spanning calls are themselves mixers.
    """

    way_out = "To run it on whole documents, give it a `Gather()` in `context_parallel_plan()`."

    def __init__(self, name: str, module: nn.Module, opener: Callable) -> None:
        super().__init__(name, 1)
        self.module, self.opener = module, opener
        self._readings: dict[tuple, Reading | Unshardable] = {}

    def alone(self, forward: Callable) -> Callable:
        return partial(self.opener, self.module, forward)

    def spread(self, call: MixerCall, scope: Scope, shard: Shard, tokens: Tokens) -> Any:
        opened = replace(call, forward=self.alone(call.forward))
        region = Region(shard)
        if not shard.layout.is_plain:
            reading = self._reading(opened, scope, shard, tokens)
            if isinstance(reading, Unshardable):
                return self.fall_back(reading, call, scope, shard, tokens)
            region = Region(shard, reading.roles, reading.shared_noise)
        with entered(replace(scope, shard=shard, region=region)):
            return opened(tokens)

    def fall_back(self, cause: Unshardable, call: MixerCall, scope: Scope, shard: Shard, tokens: Tokens) -> Any:
        return self.gather(call, scope, shard, tokens, f"It cannot run on shards: {cause}.")

    def _reading(self, call: MixerCall, scope: Scope, shard: Shard, tokens: Tokens) -> Reading | Unshardable:
        def forward(*given: Any) -> Any:
            return call(dict(zip(tokens, given, strict=True)))

        subject = Subject(self.name, self.module, forward, (tuple(tokens.values()), {}), scope, shard, self.way_out)
        key = self.module.training, subject.rows == 1, *tokens
        if key not in self._readings:
            paths: tuple[Path, ...] = tuple((0, at) for at in range(len(tokens)))
            try:
                found = settle(subject, [Choice(paths, (Cut(1),))], [Form()])
                if found.difference is not None:
                    raise Unshardable("it mixes tokens outside the kernels that are known")
                self._readings[key] = found
            except Unshardable as error:
                # Its traceback would hold the call's tensors.
                self._readings[key] = Unshardable(str(error))
        reading = self._readings[key]
        if (
            isinstance(reading, Reading)
            and scope.step.settings.verify
            and not reading.is_checked_for(shard.global_length)
        ):
            require_token_wise(subject, reading, subject.length)
        return reading
