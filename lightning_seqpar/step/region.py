"""A region: one call of a block or a model on this rank's tokens."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_seqpar.layout.reach import Reach
from lightning_seqpar.step.joint import attend_jointly
from lightning_seqpar.step.masks import describe, differs_from, read_mask, telling_queries
from lightning_seqpar.step.noise import Draw
from lightning_seqpar.step.requests import Mixing, Request, Role
from lightning_seqpar.step.scope import Step, in_backward
from lightning_seqpar.step.shard import Shard


class Region:
    """Answers the calls that span tokens, by what the check has found out about each."""

    def __init__(self, shard: Shard, roles: Sequence[Role] = (), shared_noise: frozenset = frozenset()) -> None:
        self.shard, self.roles = shard, roles
        # The shapes of random draws that do not depend on the number of tokens.
        self.shared_noise = shared_noise
        self._calls = 0
        self._roles_by_shape: dict[Any, set[Role]] = {}

    def attend(self, step: Step, request: Request) -> Tensor:
        role = self._role(request)
        if not role.is_sharded:
            self.shard.attention_calls += 1
            return request.run_locally()
        return self.attend_across(step, request, role)

    def attend_across(self, step: Step, request: Request, role: Role) -> Tensor:
        if role.joint is not None:
            return attend_jointly(self.shard, request, role, partial(attend_on_shard, step))
        return attend_on_shard(step, self.shard, request, role.mask)

    def _role(self, request: Request) -> Role:
        if len(set(self.roles)) == 1:
            return self.roles[0]
        known = self._roles_by_shape.setdefault((request.q.shape, request.k.shape, request.mask is None), set())
        if self._calls < len(self.roles):
            known.add(role := self.roles[self._calls])
            self._calls += 1
            return role
        # A checkpoint inside the region repeats some of its calls.
        if request.declared.kv != "auto":
            known = {role for role in known if role.is_sharded == (request.declared.kv == "sharded")}
        if len(known) != 1:
            raise RuntimeError(
                f"It is not clear whether these {request.k.shape[2]} keys are a shard or a context. Say which for each "
                "attention module in `context_parallel_plan()`, with `Attention(kv='sharded')` or `kv='replicated'`."
            )
        return next(iter(known))

    def mix(self, mixing: Mixing) -> Any:
        self.shard.attention_calls += 1
        return mixing.run(self.shard, mixing.tokens)

    def replace_noise(self, draw: Draw) -> Tensor | None:
        return None

    def is_per_token(self, draw: Draw) -> bool:
        if draw.form(self.shard.layout.local_rows) in self.shared_noise:
            return False
        # An expert's rows are tokens too, however many it has been given.
        return len(draw.shape) < 3 or any(size % self.shard.local_length == 0 for size in draw.shape)


def attend_on_shard(step: Step, shard: Shard, request: Request, spans: str = "whole") -> Tensor:
    """Attention on a shard's q, k and v. ``spans`` says what the mask covers; see :class:`Role`."""
    if request.refusal is not None:
        raise NotImplementedError(request.refusal)
    declared, mask, visible = request.declared, request.mask, request.visible
    if mask is not None and spans == "keys":
        mask = shard.gather(mask.expand(len(request.q), -1, -1, -1), 3)
    if declared.reach is not None:
        visible = declared.reach
        if mask is not None and mask.shape[2] > 1:
            compare_later(step, shard, mask, declared.reach, is_local=spans == "local")
            mask = None
    elif mask is not None and spans == "local":
        raise NotImplementedError(
            f"An `attn_mask` of shape {tuple(mask.shape)} is built for this rank's tokens only, so it cannot say what "
            "they see on other ranks. Declare it with an `Attention(is_causal=..., window=...)` in "
            "`context_parallel_plan()`. Padding belongs in the batch's `attention_mask`."
        )
    if mask is not None and (ranges := read_mask(shard, mask, visible)) is not None:
        mask, visible = None, ranges
    k, v = (x if declared.kv_repeats == 1 else x[:, :: declared.kv_repeats] for x in (request.k, request.v))
    options = request.options | ({} if declared.softcap is None else {"softcap": declared.softcap})
    return shard.attend(request.q, k, v, visible, attn_mask=mask, **options)


def compare_later(step: Step, shard: Shard, mask: Tensor, reach: Reach, *, is_local: bool) -> None:
    """The answer stays on the device until the step ends."""
    if not in_backward():
        numbers = shard.host_document_numbers if is_local else shard.documents.numbers
        queries = telling_queries(numbers)
        rows = torch.stack([mask[:, :, query] for query in queries], 2)
        message = (
            f"A module passes a mask to attention that is not the declared `{describe(reach)}`. Correct the entry in "
            "`context_parallel_plan()`. Padding belongs in the batch's `attention_mask`."
        )
        step.mask_faults.append((differs_from(rows, queries, numbers, reach), message))
