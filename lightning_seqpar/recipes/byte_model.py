"""An ordinary transformer over bytes, and a module that trains it, for the commands that need no download."""

from collections.abc import Iterable

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_seqpar.trainer.mixins import SequenceParallelMixin

_RATE = 0.3


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        # Four times the usual scale, so that attention is far from uniform from the start.
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=4 * q.shape[-1] ** -0.5)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class ByteModel(nn.Module):
    """It knows nothing about sharding."""

    def __init__(self, length: int, width: int, heads: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(_Block(width, heads), _Block(width, heads))
        self.norm = nn.LayerNorm(width)

    def forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        return self.norm(self.blocks(self.tokens(ids) + 0.1 * self.positions(positions)))


class ByteTraining(SequenceParallelMixin, pl.LightningModule):
    def __init__(self, length: int, width: int, heads: int) -> None:
        super().__init__()
        self.model, self.head = ByteModel(length, width, heads), nn.Linear(width, 256)

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        hidden = self.model(batch["input_ids"], batch["position_ids"])
        loss = self.cross_entropy(hidden, self.head, batch["shift_labels"])
        self.latest_loss = loss.detach()
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), _RATE)

    def plain_loss_and_gradient(self, row: list[Tensor]) -> tuple[Tensor, Tensor]:
        """With plain torch, one document at a time."""
        hidden = [self.model(ids[None], torch.arange(len(ids), device=ids.device)[None])[0, :-1] for ids in row]
        loss = F.cross_entropy(self.head(torch.cat(hidden)).float(), torch.cat([ids[1:] for ids in row]))
        return loss.detach(), flattened(torch.autograd.grad(loss, list(self.parameters())))


def flattened(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([x.detach().flatten() for x in tensors])


def packed_batch(row: list[Tensor]) -> dict[str, Tensor]:
    ids, positions = torch.cat(row)[None], torch.cat([torch.arange(len(document)) for document in row])[None]
    return {"input_ids": ids, "labels": ids, "position_ids": positions}
