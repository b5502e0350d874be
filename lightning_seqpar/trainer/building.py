"""Building a model in host memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from lightning.pytorch.strategies import Strategy
from torch import Tensor, nn

from lightning_seqpar.step.swaps import Swaps


def build_on_host(strategy: Strategy, module: nn.Module, swaps: Swaps) -> None:
    """Make ``configure_model`` create its tensors on the CPU, unless the strategy has a way of its own.

    Lightning makes the accelerator the default device there. That puts the whole model on every device before it can
    be sharded, and `from_pretrained` refuses it without the accelerate package. One device builds on the host too, so
    that a seed gives the same weights on any number of them.
    """
    if strategy.root_device.type != "cpu" and type(strategy).tensor_init_context is Strategy.tensor_init_context:
        # Lightning enters this context inside its own, and for no other hook.
        swaps.set(strategy, "model_sharded_context", partial(_on_host, module, strategy.root_device))


@contextmanager
def _on_host(root: nn.Module, device: torch.device) -> Iterator[None]:
    before = _plain_tensors(root)
    with torch.device("cpu"):
        yield
    # Parameters and buffers are moved later. Nothing else would move these.
    for (owner, name), x in _plain_tensors(root).items():
        if x.is_cpu and before.get((owner, name)) is not x and not x.requires_grad:
            setattr(owner, name, x.to(device))


def _plain_tensors(root: nn.Module) -> dict[tuple[nn.Module, str], Tensor]:
    return {(owner, name): x for owner in root.modules() for name, x in vars(owner).items() if isinstance(x, Tensor)}
