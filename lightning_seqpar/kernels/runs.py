"""Runs of tokens, and how to gather and scatter them."""

import functools
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from lightning_seqpar.layout.host import to_device
from lightning_seqpar.layout.layout import ranges


class Runs:
    """Runs of tokens, laid end to end."""

    def __init__(self, runs: Sequence[slice], device: torch.device) -> None:
        self.device = device
        self.lengths = [run.stop - run.start for run in runs]
        self.ends = list(accumulate(self.lengths))
        self.longest = max(self.lengths)
        # The same tokens, with neighbouring runs joined.
        self.spans = [runs[0]]
        for run in runs[1:]:
            if run.start == self.spans[-1].stop:
                self.spans[-1] = slice(self.spans[-1].start, run.stop)
            else:
                self.spans.append(run)

    @functools.cached_property
    def index(self) -> slice | Tensor:
        if len(self.spans) == 1:
            return self.spans[0]
        starts, stops = np.array([(span.start, span.stop) for span in self.spans]).T
        return self.upload(ranges(starts, stops - starts))

    @functools.cached_property
    def offsets(self) -> Tensor:
        """Where each run starts, then the total: int32, on the device."""
        return self.upload(np.array([0, *self.ends], dtype=np.int32))

    @functools.cached_property
    def cells(self) -> tuple[Tensor, Tensor]:
        """Each token's run, and its place in that run."""
        lengths = np.array(self.lengths)
        run, place = np.repeat(np.arange(len(lengths)), lengths), ranges(np.zeros_like(lengths), lengths)
        return self.upload(run), self.upload(place)

    def add(self, total: Tensor, values: Tensor, weights: Tensor | None = None) -> None:
        """The adjoint of ``total[self.index]``, on ``values`` times ``weights``."""
        if isinstance(self.index, Tensor):
            total.index_add_(0, self.index, values.to(total.dtype) if weights is None else values * weights)
        elif weights is None:
            total[self.index].add_(values)
        else:
            total[self.index].addcmul_(values, weights)

    def upload(self, array: np.ndarray) -> Tensor:
        # The result outlives this call, so selective checkpointing must not expect these operators to run again.
        with _disable_current_modes(), torch.inference_mode(False):
            return to_device(array, self.device)
