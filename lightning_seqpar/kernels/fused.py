"""What the accelerator kernels share: gather a launch's tokens, call an operator, scatter the results."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_seqpar.kernels.interface import Block, Blocks, Scoring
from lightning_seqpar.kernels.launch import Launch, Limits, pack
from lightning_seqpar.kernels.portable import PortableKernel
from lightning_seqpar.kernels.runs import Runs
from lightning_seqpar.kernels.sums import Gradients, RunningSoftmax
from lightning_seqpar.rng.seeds import seeded

_PORTABLE = PortableKernel()


class FusedKernel(ABC):
    name: str
    device_type: str
    dtypes: tuple[torch.dtype, ...]
    limits: Limits
    # Head sizes, strides and storage offsets are made multiples of this.
    alignment = 8
    needs_equal_sizes = True
    has_softcap, has_dropout = False, True

    @abstractmethod
    def device_refusal(self, q: Tensor, size: int, value_size: int, scoring: Scoring) -> str | None:
        """What the hardware or its library cannot do, given the padded head sizes."""

    @abstractmethod
    def attend(self, launch: Launch, scoring: Scoring, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The output and the ``[tokens, heads]`` log-sum-exp of a launch's gathered tokens."""

    @abstractmethod
    def differentiate(
        self, launch: Launch, scoring: Scoring, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor
    ) -> Sequence[Tensor]:
        """The gradients of a launch's gathered q, k and v. ``out`` and ``dout`` are contiguous."""

    def cut(self, block: Block) -> Iterable[Block]:
        """The block in pieces that suit the operator."""
        return (block,)

    def takes(self, piece: Block) -> bool:
        """The portable kernel computes other pieces: a refusal would stop only the ranks that happen to hold one."""
        return True

    def suits(self, blocks: Blocks, device: torch.device) -> bool:
        """Whether ``"auto"`` should choose this kernel over those after it."""
        return not self.plan(blocks, device)[1]

    def refusal(self, q: Tensor, v: Tensor, scoring: Scoring) -> str | None:
        if q.device.type != self.device_type:
            return f"tensors on {q.device.type}"
        if q.dtype not in self.dtypes:
            return f"{q.dtype} tensors"
        if scoring.softcap is not None and not self.has_softcap:
            return "a logit softcap"
        if scoring.bias is not None:
            return "an explicit mask"
        if scoring.dropout_p == 1 or (scoring.dropout_p and not self.has_dropout):
            return "attention dropout"
        return self.device_refusal(q, *self._padded_sizes(q, v), scoring)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scoring: Scoring, into: RunningSoftmax) -> None:
        launches, rest = self.plan(blocks, q.device)
        # The operators draw their dropout masks from the device's default generator.
        with seeded(scoring.seed, q.device) if scoring.dropout_p else nullcontext():
            for launch in launches:
                out, lse = self.attend(launch, scoring, *self._inputs(launch, q, k, v))
                into.merge(launch.queries, out[..., : v.shape[-1]], lse)
        if rest:
            _PORTABLE.forward(q, k, v, rest, scoring, into)

    def backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        blocks: Blocks,
        scoring: Scoring,
        out: Tensor,
        lse: Tensor,
        dout: Tensor,
        into: Gradients,
    ) -> None:
        launches, rest = self.plan(blocks, q.device)
        _, value_size = self._padded_sizes(q, v)
        for launch in launches:
            rows = launch.queries
            output, upstream = (self._gather(x, rows, value_size).contiguous() for x in (out, dout))
            inputs = self._inputs(launch, q, k, v)
            gradients = self.differentiate(launch, scoring, *inputs, output, lse[rows.index], upstream)
            for total, runs, gradient in zip(into, (rows, launch.keys, launch.keys), gradients, strict=True):
                total.add(runs, gradient[..., : total.shape[-1]])
        if rest:
            _PORTABLE.backward(q, k, v, rest, scoring, out, lse, dout, into)

    def plan(self, blocks: Blocks, device: torch.device) -> tuple[list[Launch], Blocks]:
        """The operator's launches, and the pieces that it does not take."""

        def build() -> tuple[list[Launch], Blocks]:
            pieces = [piece for block in blocks for piece in self.cut(block)]
            launches = pack([piece for piece in pieces if self.takes(piece)], self.limits, device)
            return launches, Blocks(piece for piece in pieces if not self.takes(piece))

        return blocks.derived((self.name, device), build)

    def _padded_sizes(self, q: Tensor, v: Tensor) -> tuple[int, int]:
        size, value_size = (x.shape[-1] + -x.shape[-1] % self.alignment for x in (q, v))
        common = max(size, value_size)
        return (common, common) if self.needs_equal_sizes else (size, value_size)

    def _inputs(self, launch: Launch, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        size, value_size = self._padded_sizes(q, v)
        rows, keys = launch.queries, launch.keys
        return self._gather(q, rows, size), self._gather(k, keys, size), self._gather(v, keys, value_size)

    def _gather(self, x: Tensor, runs: Runs, size: int) -> Tensor:
        x = x[runs.index]
        if x.shape[-1] != size:
            # Zeros change neither the scores nor the real columns of the output.
            x = F.pad(x, (0, size - x.shape[-1]))
        if x.stride(-1) != 1 or any(step % self.alignment for step in (x.storage_offset(), *x.stride()[:-1])):
            x = x.clone(memory_format=torch.contiguous_format)
        return x
