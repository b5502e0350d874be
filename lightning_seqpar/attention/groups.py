"""One attention call in autograd: for each group of heads in turn, Ulysses' all-to-all around the ring."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightning_seqpar.attention.head_exchange import Shares, head_shares, kv_head_order
from lightning_seqpar.attention.ring import Ring, ring_backward, ring_forward
from lightning_seqpar.attention.ulysses import Exchange
from lightning_seqpar.distributed.mesh import divisors
from lightning_seqpar.kernels.sums import Gradients, Sum
from lightning_seqpar.rng.seeds import derive_seed

# By default, a group has this many bytes of queries. Smaller ones would leave a GPU's kernels short of work.
GROUP_BYTES = 2**28


@dataclass(eq=False)
class Memo:
    """A call's result. While it holds one, running the call again costs neither a kernel nor a transfer."""

    # The model never sees this call's tensors, so backward may write the gradients over q, k and v.
    is_private: bool = False
    # The output, and then each group's log-sum-exp.
    tensors: Iterable[Tensor] = ()
    rings: list[Ring] = field(default_factory=list)


class HeadGroup(NamedTuple):
    queries: Shares
    keys: Shares
    # Groups in a row may read the same K/V heads, which then travel with the first and return with the last.
    is_first: bool
    is_last: bool


def head_groups(heads: int, kv_heads: int, ulysses_size: int, wanted: int, *, has_ring: bool) -> list[HeadGroup]:
    """The fewest equal groups that are at least ``wanted``, or else the most. None sends a K/V head twice."""
    per_kv_head, is_even = heads // kv_heads, not (kv_heads % ulysses_size and ulysses_size % kv_heads)
    own = heads // ulysses_size if is_even and heads % ulysses_size == 0 else 1
    sizes = [size for size in divisors(own) if size % per_kv_head == 0 or (per_kv_head % size == 0 and not has_ring)]
    count = own // max((size for size in sizes if own // size >= wanted), default=min(sizes, default=own))
    shares = head_shares(heads, kv_heads, ulysses_size * count)
    queries, keys = ([tuple(each[side] for each in shares[at::count]) for at in range(count)] for side in (0, 1))
    around = [None, *keys, None]
    return [HeadGroup(queries[at], keys[at], around[at] != keys[at], around[at + 2] != keys[at]) for at in range(count)]


class _Groups(NamedTuple):
    exchange: Exchange
    groups: list[HeadGroup]
    per_kv_head: int

    def operands(self, keyed: Sequence[Tensor], by_query: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """For each group: this rank's heads of k and v, and then of the tensors that have the queries' heads."""
        kv: list[Tensor] = []
        for group in self.groups:
            if group.is_first and not group.is_last:
                # In a message of their own, since they outlive the rest.
                kv = self._arrived(group, keyed, ())
            # Nothing of a group stays in this frame once the caller has it.
            if group.is_first and group.is_last:
                yield self._arrived(group, keyed, by_query)
            else:
                yield [kv.pop(0) if group.is_last else x for x in kv.copy()] + self._arrived(group, (), by_query)

    def _arrived(self, group: HeadGroup, keyed: Sequence[Tensor], by_query: Sequence[Tensor]) -> list[Tensor]:
        shares = [group.keys] * len(keyed) + [group.queries] * len(by_query)
        parts = self.exchange.to_heads([*keyed, *by_query], shares) if shares else []
        return [self._repeated(x, group) for x in parts[: len(keyed)]] + parts[len(keyed) :]

    def kv_order(self, group: HeadGroup) -> list[int]:
        return kv_head_order(group.queries[self.exchange.index], self.per_kv_head)

    def _repeated(self, x: Tensor, group: HeadGroup) -> Tensor:
        order = self.kv_order(group)
        return x if len(order) == x.shape[1] else torch.stack([x[:, head] for head in order], 1)

    def folded(self, gradient: Tensor, group: HeadGroup) -> Tensor:
        """The adjoint of the repetition."""
        order = self.kv_order(group)
        if len(set(order)) == len(order):
            return gradient
        parts = gradient.split([order.count(head) for head in range(order[-1] + 1)], 1)
        return torch.stack([part.sum(1) for part in parts], 1)

    @property
    def is_one_piece(self) -> bool:
        return self.exchange.size == len(self.groups) == 1


def _forward(call: _Groups, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, exchanged: list | None) -> Memo:
    """``exchanged`` gains each group's k, v, q and output, as they are after the all-to-all."""
    exchange, scoring, rings, lses = call.exchange, call.exchange.outer.scoring, [], []
    out = q if call.is_one_piece else q.new_empty(*q.shape[:2], v.shape[2])
    operands = call.operands((k, v), [q])
    for number, group in enumerate(call.groups):
        heads, (own_k, own_v, own_q) = group.queries[exchange.index], next(operands)
        seed = derive_seed(scoring.seed, "heads", number) if number else scoring.seed
        rings.append(exchange.ring_for(heads, replace(scoring, seed=seed, rng_states={})))
        if own_q.shape[1]:
            part, lse = ring_forward(rings[-1], own_q, own_k, own_v, None if sinks is None else sinks[heads])
        else:
            part, lse = own_v, own_q.new_empty(own_q.shape[:2])
        lses.append(lse)
        if exchanged is not None:
            exchanged += [own_k, own_v, own_q, part]
        del own_k, own_v, own_q
        if call.is_one_piece:
            out = part
        else:
            exchange.to_tokens([part], [group.queries], [out])
        del part
    return Memo(tensors=[out, *lses], rings=rings)


def _backward(
    call: _Groups,
    rings: list[Ring],
    lses: Sequence[Tensor],
    operands: Iterator[list[Tensor]],
    sinks: Tensor | None,
    into: Sequence[Tensor],
) -> tuple[Tensor | None, ...]:
    """``operands`` are each group's k, v, q, output and its gradient. ``into`` takes the gradients of q, k and v."""
    dsinks = None if sinks is None else torch.zeros_like(sinks)
    for group, ring, lse in zip(call.groups, rings, lses, strict=True):
        heads, (k, v, q, out, dout) = group.queries[call.exchange.index], next(operands)
        if group.is_first:
            dk, dv = Sum(k), Sum(v)
        dq = Sum(q)
        if q.shape[1]:
            ring_backward(ring, q, k, v, out, lse, dout, Gradients(dq, dk, dv))
            if sinks is not None and dsinks is not None:
                dsinks[heads] = -((sinks[heads] - lse).exp() * (dout.to(lse.dtype) * out).sum(-1)).sum(0)
        del k, v, q, out, dout
        parts = [dq.result(), *(call.folded(each.result(), group) for each in (dk, dv) if group.is_last)]
        if call.is_one_piece:
            return *parts, dsinks
        call.exchange.to_tokens(parts, (group.queries, group.keys, group.keys)[: len(parts)], into[: len(parts)])
        del parts
    return *into, dsinks


@contextmanager
def plain_torch(device: torch.device) -> Iterator[None]:
    """Kernels choose their own dtypes, and a torch function mode would only slow their many small calls down."""
    with torch.autocast(device.type, enabled=False), torch._C.DisableTorchFunction():
        yield


class _ByGroups(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Groups, memo: Memo | None, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
        # Saving what has arrived spares backward an all-to-all.
        exchanged: list[Tensor] | None = [] if memo is None and call.exchange.size > 1 else None
        with plain_torch(q.device):
            result = memo if memo is not None and memo.tensors else _forward(call, q, k, v, sinks, exchanged)
        out, *lses = result.tensors
        ctx.call, ctx.memo, ctx.rings, ctx.shapes = call, memo, result.rings, [x.shape for x in (q, k, v)]
        if memo is None:
            ctx.save_for_backward(sinks, *lses, *(exchanged or (k, v, q, out)))
            return out
        memo.tensors, memo.rings = result.tensors, result.rings
        ctx.save_for_backward(sinks, k, v, q)
        return out.detach() if memo.is_private else out.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        call, memo, rings, (sinks, *saved) = ctx.call, ctx.memo, ctx.rings, ctx.saved_tensors
        with plain_torch(dout.device):
            dout = _dense_heads(dout)
            if memo is None:
                lses, saved = saved[: len(rings)], saved[len(rings) :]
            else:
                # Reading the saved tensors has run the call again, and so has filled an empty memo.
                (out, *lses), rings, memo.tensors = memo.tensors, memo.rings, ()
                saved.append(out)
            if memo is not None and memo.is_private:
                into = [saved[2], *saved[:2]]
            else:
                into = [] if call.is_one_piece else [dout.new_empty(shape) for shape in ctx.shapes]
            if memo is None and call.exchange.size > 1:
                operands = (saved[4 * at : 4 * at + 4] + own for at, own in enumerate(call.operands((), [dout])))
            else:
                operands = call.operands(saved[:2], [*saved[2:], dout])
            return None, None, *_backward(call, rings, lses, operands, sinks, into)


def _dense_heads(x: Tensor) -> Tensor:
    # Fused kernels read past any other stride without complaint.
    return x if x.stride(-1) == 1 and 0 not in x.stride() else x.clone(memory_format=torch.contiguous_format)


def attend_by_groups(
    ring: Ring,
    ulysses_size: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    *,
    wanted: int | None,
    memo: Memo | None,
) -> Tensor:
    """Attention on ``[slots, heads, size]`` tensors. ``ring`` spans all ranks."""
    wanted = wanted or -(-q.nbytes // GROUP_BYTES)
    groups = head_groups(q.shape[1], k.shape[1], ulysses_size, wanted, has_ring=ring.layout.size > ulysses_size)
    call = _Groups(Exchange(ring, ulysses_size, q.device), groups, q.shape[1] // k.shape[1])
    return _ByGroups.apply(call, memo, *map(_dense_heads, (q, k, v)), sinks)
