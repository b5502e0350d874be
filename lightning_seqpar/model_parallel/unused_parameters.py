"""Finishing DDP's reduction when a step leaves parameters unused, as a pooler, a vision tower or an idle expert."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from lightning_seqpar.distributed.collectives import raw_all_reduce
from lightning_seqpar.layout.host import to_device


class UnusedParameters:
    """DDP averages nothing until every parameter has had a gradient, so those that backward has missed get a zero.

    Unlike ``find_unused_parameters``, this searches no graph and works with reentrant checkpointing.
    """

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.ddp, self.reached = ddp, set[int]()
        is_handled = ddp.find_unused_parameters or ddp.static_graph
        named = () if is_handled else ddp.module.named_parameters()
        self.parameters = [x for name, x in named if x.requires_grad and name not in ddp.parameters_to_ignore]
        # These are the nodes that DDP watches. They also run for a gradient that turns out to be None.
        nodes = (get_gradient_edge(x).node for x in self.parameters)
        self.hooks = [node.register_hook(partial(self._note, index)) for index, node in enumerate(nodes)]

    def _note(self, index: int, *_: Any) -> None:
        self.reached.add(index)

    def remove(self) -> None:
        for hook in self.hooks:
            hook.remove()

    def then(self, post_backward: Callable, *args: Any) -> Any:
        if self.reached and self.ddp.require_backward_grad_sync:
            self._finish()
        self.reached.clear()
        return post_backward(*args)

    def _finish(self) -> None:
        has_gradient = np.array([x.grad is not None for x in self.parameters], dtype=np.int32)
        missed = [x for index, x in enumerate(self.parameters) if index not in self.reached]
        frozen = [x.requires_grad_() for x in missed if not x.requires_grad]
        if missed:
            with torch._C.DisableTorchFunction():
                torch.autograd.backward(missed, [torch.zeros_like(x) for x in missed])
        counts = raw_all_reduce(to_device(has_gradient, self.parameters[0].device), self.ddp.process_group)
        # A rank that has every gradient need not wait for the answer.
        for x, count in zip(self.parameters, has_gradient if has_gradient.all() else counts.tolist(), strict=True):
            # As on one device, the optimizer then leaves it alone.
            x.grad = x.grad if count else None
        for x in frozen:
            x.requires_grad_(False)
