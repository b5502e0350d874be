"""What a loss is told: the head that makes the logits, and how to score them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from lightning_seqpar.distributed.collectives import Group
from lightning_seqpar.distributed.gradients import local
from lightning_seqpar.distributed.tensor_ops import part_range


@dataclass(frozen=True)
class Head:
    """Logits are ``softcap * tanh(scale * linear(hidden) / softcap)``."""

    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None
    # The ranks that each hold a consecutive part of the vocabulary.
    vocab_group: Group = None
    # From this rank's first class to the end of the whole vocabulary, where that is known without asking them.
    vocabulary: slice | None = None

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None) -> "Head":
        """A linear layer's, whose vocabulary tensor parallelism may have split."""
        if not isinstance(weight, DTensor):
            return cls(weight, bias)
        if weight.device_mesh.mesh_dim_names != ("tensor",) or weight.placements != (Shard(0),):
            raise NotImplementedError(
                "The head is sharded on its own, so the chunked loss cannot read its weight. Leave it out of "
                "`fully_shard`, or shard it with the model that calls it."
            )
        group = weight.device_mesh.get_group()
        vocabulary = slice(part_range(len(weight), group.size(), group.rank())[0], len(weight))
        return cls(weight.to_local(), None if bias is None else local(bias), vocab_group=group, vocabulary=vocabulary)


@dataclass(frozen=True)
class LossOptions:
    chunk_size: int | None = None
    token_budget: int | None = None
    label_smoothing: float = 0.0
    z_loss: float = 0.0

    def __post_init__(self) -> None:
        for name, value in (("chunk_size", self.chunk_size), ("token_budget", self.token_budget)):
            if value is not None and (not isinstance(value, int) or value < 1):
                raise ValueError(f"The loss's `{name}={value!r}` must be a positive integer, or None.")
        if not 0 <= self.label_smoothing <= 1:
            raise ValueError(f"`label_smoothing={self.label_smoothing}` must lie between 0 and 1.")

    def loss(self, lse: Tensor, chosen: Tensor, mean: Tensor) -> Tensor:
        """From a token's log-sum-exp, its target's logit and, if there is label smoothing, its mean logit."""
        loss = lse - (chosen.lerp(mean, self.label_smoothing) if self.label_smoothing else chosen)
        return loss + self.z_loss * lse.square() if self.z_loss else loss

    def chunk_for(self, tokens: int, vocabulary: int, device: torch.device) -> int:
        """The chunk size: as given, or that of the fewest equal chunks within the token budget."""
        if self.chunk_size is not None:
            return self.chunk_size
        budget = self.token_budget or max(16, (2**24 if device.type == "cpu" else 2**28) // vocabulary)
        return -(-tokens // -(-tokens // budget)) if tokens else 1


class TokenScores(NamedTuple):
    """One entry for each token."""

    # With weights, their scalar sum; otherwise one for each token. Differentiable.
    loss: Tensor
    negative_log_prob: Tensor
    correct: Tensor
