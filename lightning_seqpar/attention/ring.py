"""The ring: post transfers ahead, attend to what has arrived, merge by log-sum-exp."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.attention.schedule import Round, Schedule, schedule
from lightning_seqpar.distributed.collectives import Group
from lightning_seqpar.distributed.transfer import Transfer
from lightning_seqpar.kernels.interface import Blocks, Kernel, Scoring
from lightning_seqpar.kernels.select import select_kernel
from lightning_seqpar.kernels.sums import Gradients, RunningSoftmax, Sum
from lightning_seqpar.layout.host import to_device
from lightning_seqpar.layout.layout import Layout, ranges
from lightning_seqpar.layout.ranges import Mask
from lightning_seqpar.rng.seeds import derive_seed


@dataclass(frozen=True)
class Ring:
    """One attention call on one rank."""

    layout: Layout
    reach: Mask
    group: Group
    members: range  # the ranks of `group` that make up this ring
    rank: int  # this rank's index in `members`
    scoring: Scoring
    mask: Tensor | None  # [rows, heads or 1, length, length], over the whole batch
    kernel: str
    kernels_used: set[str]  # gains the names of the kernels that run
    # The kernel that forward has run each round on, and under None the local blocks.
    kernels: dict[int | None, Kernel] = field(default_factory=dict, init=False)

    @property
    def schedule(self) -> Schedule:
        return schedule(self.layout, self.reach, self.rank)

    def transfer(self, send: Sequence[Tensor], to: int, receive: Sequence[Tensor], source: int) -> Transfer:
        assert self.group is not None
        return Transfer(self.group, send, self.members[to], receive, self.members[source])

    def scoring_for(self, index: int | None) -> Scoring:
        """The scoring of a round, or for ``None`` of the local blocks."""
        scoring = self.scoring
        if scoring.dropout_p and index is not None:
            scoring = replace(scoring, seed=derive_seed(scoring.seed, index))
        if self.mask is not None:
            keys = queries = self.layout.tokens(self.rank, self.mask.device).flatten()
            if index is not None:
                pieces = self.layout.pieces
                piece, place, length, _ = np.array(self.schedule.rounds[index].received).T
                keys = to_device(ranges(pieces.token[piece] + place - pieces.place[piece], length), queries.device)
            scoring = replace(scoring, bias=partial(_mask_tile, self.mask, queries, keys))
        return scoring


def _mask_tile(mask: Tensor, query_tokens: Tensor, key_tokens: Tensor, queries: slice, keys: slice) -> Tensor:
    length, tokens = mask.shape[-1], query_tokens[queries, None]
    tile = mask[tokens // length, :, tokens % length, key_tokens[keys] % length].permute(2, 0, 1)
    if tile.dtype == torch.bool:
        return torch.where(tile, 0.0, -torch.inf)
    # transformers writes "hidden" as the lowest finite value, beside which a log-sum-exp would lose its sum.
    return tile.masked_fill(tile <= torch.finfo(tile.dtype).min / 2, -torch.inf)


class _Arrivals:
    """Posts this rank's sends and receives as far ahead as the schedule's budget allows."""

    def __init__(self, ring: Ring, k: Tensor, v: Tensor) -> None:
        self.ring, self.k, self.v = ring, k, v
        self.rounds = ring.schedule.rounds
        self.transfers: list[Transfer] = []
        if sum(step.sent_tokens for step in self.rounds) > len(k):
            # The same tokens go to several ranks, and the messages can be views of one copy.
            self.k, self.v = k.contiguous(), v.contiguous()
        if self.rounds:
            self._post_for(0)

    def __iter__(self) -> Iterator[tuple[int, Round, Sequence[Tensor]]]:
        for index, step in enumerate(self.rounds):
            self._post_for(index)
            yield index, step, self.transfers[index].received()

    def _post_for(self, index: int) -> None:
        due = self.rounds[len(self.transfers) : self.rounds[index].posted]
        if due:
            self.finish(index)
        for step in due:
            sent = [x[step.sent_slots(x.device).index] for x in (self.k, self.v) if step.sent]
            landing = _buffers(step.received_tokens, self.k, self.v)
            self.transfers.append(self.ring.transfer(sent, step.to, landing, step.source))

    def finish(self, count: int | None = None) -> None:
        for transfer in self.transfers[:count]:
            transfer.finish()


def _buffers(tokens: int, k: Tensor, v: Tensor) -> list[Tensor]:
    return [x.new_empty(tokens, *x.shape[1:]) for x in (k, v) if tokens]


def ring_forward(ring: Ring, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, from ``[slots, heads, size]`` tensors."""
    arrivals = _Arrivals(ring, k, v)
    softmax = RunningSoftmax(q, v.shape[-1], sinks)
    kernels = ring.kernels

    def attend(index: int | None, blocks: Blocks, keys: Tensor, values: Tensor) -> None:
        scoring = ring.scoring_for(index)
        kernels[index] = select_kernel(ring.kernel, q, values, blocks, scoring)
        ring.kernels_used.add(kernels[index].name)
        kernels[index].forward(q, keys, values, blocks, scoring, softmax)

    if ring.schedule.local:
        attend(None, ring.schedule.local, k, v)
    for index, step, kv in arrivals:
        if kv:
            attend(index, step.blocks, *kv)
    arrivals.finish()
    return softmax.result(), softmax.lse


def ring_backward(
    ring: Ring, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, own: Gradients
) -> None:
    """Add the gradients of q, k and v to ``own``."""
    arrivals = _Arrivals(ring, k, v)
    returning: deque[tuple[Round, Transfer]] = deque()

    def attend(index: int | None, blocks: Blocks, kv: Sequence[Tensor], into: Sequence[Sum]) -> None:
        if blocks:
            gradients = Gradients(own.q, *into)
            ring.kernels[index].backward(q, kv[0], kv[1], blocks, ring.scoring_for(index), out, lse, dout, gradients)

    def collect() -> None:
        step, transfer = returning.popleft()
        for total, part in zip((own.k, own.v), transfer.received(), strict=False):
            total.add(step.sent_slots(k.device), part)
        transfer.finish()

    # Dropout masks follow the blocks and their order, so those must stay as forward had them.
    early, late = (ring.schedule.local, Blocks([])) if ring.scoring.dropout_p else ring.schedule.local_halves
    attend(None, early, (k, v), own[1:])
    for index, step, kv in arrivals:
        sums = [Sum(x) for x in kv]
        attend(index, step.blocks, kv, sums)
        dkv = [each.result() for each in sums]
        del kv
        while returning and returning[0][0].posted <= index:
            collect()
        returning.append((step, ring.transfer(dkv, step.source, _buffers(step.sent_tokens, k, v), step.to)))
    attend(None, late, (k, v), own[1:])
    while returning:
        collect()
    arrivals.finish()
