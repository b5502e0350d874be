"""Adding up what several kernel calls return for the same tokens.

A running fp32 total is read and written for every part, which on a GPU takes a third as long as attention itself. So
an operator's results are held as they are, and added up once at the end, only where they overlap.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from lightning_seqpar.distributed.dtypes import accumulation_dtype
from lightning_seqpar.kernels.runs import Runs

# Beyond these, parts go into a running total after all. The shard is then so long that its cost does not show, or so
# ragged that each span's own launches would cost more.
HELD_BYTES, _HELD_SPANS = 2**29, 32


class _Part(NamedTuple):
    rows: Runs
    values: Tensor
    lse: Tensor | None = None


class _Term(NamedTuple):
    """Values for consecutive tokens."""

    start: int
    values: Tensor
    weights: Tensor | None

    @property
    def stop(self) -> int:
        return self.start + len(self.values)

    def cut(self, start: int, stop: int) -> "_Term":
        rows = slice(start - self.start, stop - self.start)
        return _Term(start, self.values[rows], None if self.weights is None else self.weights[rows])


class Sum:
    """A ``[tokens, heads, size]`` sum of parts that each cover some of the tokens."""

    # Whether a token with a single part takes that part as it is.
    _keeps_lone_parts = True

    def __init__(self, like: Tensor, size: int | None = None) -> None:
        self.shape = (*like.shape[:2], size or like.shape[2])
        self.dtype, self.device = like.dtype, like.device
        self._held: list[_Part] = []
        self._total: Tensor | None = None

    def add(self, rows: Runs, values: Tensor) -> None:
        """Add a part in the result's dtype. It may be overwritten."""
        if self._total is None:
            self._hold(_Part(rows, values))
        else:
            rows.add(self._total, values)

    def total(self) -> Tensor:
        """The running total, for kernels that add many small tiles to it themselves."""
        if self._total is None:
            self._total = torch.zeros(self.shape, dtype=accumulation_dtype(self.dtype), device=self.device)
        for part in self._held:
            part.rows.add(self._total, part.values, self._weights(part))
        self._held.clear()
        return self._total

    def result(self) -> Tensor:
        """The sum, in the dtype of its parts and zero where there were none. Call it once."""
        if self._total is not None:
            total, self._total = self.total(), None
            return total.to(self.dtype)
        terms, tokens = sorted(self._terms(), key=lambda term: -len(term.values)), self.shape[0]
        self._held.clear()
        in_place = bool(terms) and len(terms[0].values) == tokens
        if in_place and len(terms) == 1 and self._keeps_lone_parts:
            return terms[0].values
        in_place = in_place and not _outputs_may_be_cached()
        result = terms[0].values if in_place else torch.empty(self.shape, dtype=self.dtype, device=self.device)
        for start, stop in pairwise(sorted({0, tokens, *(edge for term in terms for edge in (term.start, term.stop))})):
            here = [term.cut(start, stop) for term in terms if term.start <= start < term.stop]
            if len(here) != 1 or not self._keeps_lone_parts:
                _add_up(here, result[start:stop])
            elif not in_place:
                result[start:stop] = here[0].values
        return result

    def _hold(self, part: _Part) -> None:
        self._held.append(part)
        # The first part costs no memory, since it will hold the result.
        size, spans = sum(x.values.nbytes for x in self._held[1:]), sum(len(x.rows.spans) for x in self._held)
        if size > HELD_BYTES or spans > _HELD_SPANS:
            self.total()

    def _weights(self, part: _Part) -> Tensor | None:
        return None

    def _terms(self) -> Iterator[_Term]:
        for part in self._held:
            gathered, offset = _Term(0, part.values, self._weights(part)), 0
            for span in part.rows.spans:
                yield gathered.cut(offset, offset := offset + span.stop - span.start)._replace(start=span.start)


def _add_up(terms: list[_Term], out: Tensor) -> None:
    """Twos or threes first, then one reduction. That accumulates in fp32, so more terms bring no more rounding."""
    if not terms:
        out.zero_()
    elif len(terms) <= 3:
        _add_few(terms, out)
    else:
        stack = out.new_empty(len(terms) // 2, *out.shape)
        for index, layer in enumerate(stack):
            _add_few(terms[index :: len(stack)], layer)
        torch.sum(stack, 0, out=out)


def _add_few(terms: list[_Term], out: Tensor) -> None:
    """``out`` may be the first term's own memory."""
    first, *rest = terms
    if first.weights is None:
        torch.add(first.values, rest.pop().values, out=out)
    else:
        torch.mul(first.values, first.weights, out=out)
    for _, values, weights in rest:
        out.add_(values) if weights is None else out.addcmul_(values, weights)


def _outputs_may_be_cached() -> bool:
    """Selective activation checkpointing keeps operators' outputs for its recomputation."""
    return any(type(mode).__module__ == "torch.utils.checkpoint" for mode in _get_current_dispatch_mode_stack())


class RunningSoftmax(Sum):
    """The attention output over the keys seen so far: each part counts by its share of the softmax's denominator."""

    def __init__(self, q: Tensor, value_size: int, sinks: Tensor | None = None) -> None:
        super().__init__(q, value_size)
        dtype = accumulation_dtype(q.dtype)
        # The lowest finite value stands for "no key yet": -inf would give NaN when subtracted from itself.
        self.lse = q.new_full(q.shape[:2], torch.finfo(dtype).min, dtype=dtype)  # [tokens, heads]
        if sinks is not None:
            # A sink is one more key, whose value is zero.
            self.lse.copy_(sinks)
            self._keeps_lone_parts = False
        # The log-sum-exp that the running total is normalised by, while parts are held beside it.
        self._total_lse: Tensor | None = None

    def merge(self, rows: Runs, out: Tensor, lse: Tensor) -> None:
        """Add an operator's result for distinct tokens. It may be overwritten."""
        if self._total is not None and not self._held:
            self._total_lse = self.lse.clone()
        self.lse[rows.index] = torch.logaddexp(self.lse[rows.index], lse)
        self._hold(_Part(rows, out, lse))

    def merge_tile(self, rows: slice, out: Tensor, lse: Tensor) -> None:
        """Add a small result to the running total at once. A row that saw no key has ``lse == -inf``."""
        total, seen = self.total(), self.lse[rows]
        total[rows].lerp_(out.to(total.dtype), torch.sigmoid(lse - seen).unsqueeze(-1))
        self.lse[rows] = torch.logaddexp(seen, lse)

    def total(self) -> Tensor:
        if self._total is not None and self._total_lse is not None:
            self._total *= (self._total_lse - self.lse).exp_().unsqueeze(-1)
            self._total_lse = None
        return super().total()

    def _weights(self, part: _Part) -> Tensor | None:
        assert part.lse is not None
        return (part.lse - self.lse[part.rows.index]).exp_().unsqueeze(-1)


class Gradients(NamedTuple):
    """The sums that a kernel's backward adds to."""

    q: Sum
    k: Sum
    v: Sum

    @classmethod
    def like(cls, q: Tensor, k: Tensor, v: Tensor) -> "Gradients":
        return cls(Sum(q), Sum(k), Sum(v))
