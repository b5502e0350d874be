"""A small run on two processes, checked against one process that uses none of the library."""

import argparse
import logging
import sys
import tempfile
import warnings
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from lightning.pytorch.accelerators import CPUAccelerator
from torch import Tensor, nn

from lightning_seqpar.mixins import SequenceParallelMixin
from lightning_seqpar.strategy.strategy import SequenceParallelStrategy

_LENGTH, _WIDTH, _HEADS, _RATE, _TOLERANCE = 1024, 64, 4, 0.3, 1e-5


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.out = nn.Linear(_WIDTH, _WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 256), nn.GELU(), nn.Linear(256, _WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1.0).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class _ByteModel(nn.Module):
    """An ordinary transformer over bytes. It knows nothing about sharding."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, _WIDTH), nn.Embedding(_LENGTH, _WIDTH)
        self.blocks = nn.Sequential(_Block(), _Block())
        self.norm, self.head = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 256)

    def forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        return self.norm(self.blocks(self.tokens(ids) + 0.1 * self.positions(positions)))


def _flat(tensors: Any) -> Tensor:
    return torch.cat([x.detach().flatten() for x in tensors])


class _Demo(SequenceParallelMixin, pl.LightningModule):
    def __init__(self, record: Path) -> None:
        super().__init__()
        self.model, self.record = _ByteModel(), record
        self.steps: list[tuple[Tensor, Tensor, Tensor]] = []

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        hidden = self.model(batch["input_ids"], batch["position_ids"])
        loss = self.cross_entropy(hidden, self.model.head, batch["shift_labels"])
        self.latest_loss = loss.detach()
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), _RATE)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.steps.append((_flat(self.parameters()), self.latest_loss, _flat(p.grad for p in self.parameters())))

    def on_train_end(self) -> None:
        if self.global_rank == 0:
            torch.save(self.steps, self.record)


def _packed_rows(count: int) -> list[list[Tensor]]:
    """Rows of paragraphs from the Python language reference, which comes with Python."""
    rows: list[list[Tensor]] = [[]]
    room = _LENGTH
    for paragraph in dict.fromkeys("\n\n".join(topics.values()).split("\n\n")):
        text = list(" ".join(paragraph.split()).encode())
        while len(text) > 1 and len(rows) <= count:
            rows[-1].append(torch.tensor(text[:room]))
            text, room = text[room:], room - len(rows[-1][-1])
            if not room:
                rows.append([])
                room = _LENGTH
    return rows[:-1]


def _batch(row: list[Tensor]) -> dict[str, Tensor]:
    ids, positions = torch.cat(row)[None], torch.cat([torch.arange(len(document)) for document in row])[None]
    return {"input_ids": ids, "labels": ids, "position_ids": positions}


def _on_one_process(model: _ByteModel, weights: Tensor, row: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The loss and gradient with plain torch, one document at a time."""
    nn.utils.vector_to_parameters(weights, model.parameters())
    logits = torch.cat([model.head(model(ids[None], torch.arange(len(ids))[None]))[0, :-1] for ids in row])
    loss = F.cross_entropy(logits, torch.cat([ids[1:] for ids in row]))
    return loss.detach(), _flat(torch.autograd.grad(loss, list(model.parameters())))


def main(args: list[str]) -> None:
    parser = argparse.ArgumentParser("lightning-seqpar demo", description=__doc__)
    parser.add_argument("--steps", type=int, default=80, choices=range(1, 201), metavar="1..200")
    steps = parser.parse_args(args).steps
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "lightning.fabric"):
        for handler in logging.getLogger(name).handlers:
            handler.addFilter(_is_ours)
    # Threads that have started do not survive a fork, and each process has one core's work anyway.
    torch.set_num_threads(1)
    torch.manual_seed(0)

    rows = _packed_rows(steps)
    print(f"Training on {len(rows)} rows of {_LENGTH} bytes of the Python reference, each split over 2 processes.")
    with tempfile.TemporaryDirectory() as folder:
        module = _Demo(Path(folder) / "steps.pt")
        strategy = SequenceParallelStrategy(
            attention="ring", start_method="fork" if sys.platform == "linux" else "spawn"
        )
        quiet: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
        trainer = pl.Trainer(accelerator=CPUAccelerator(), devices=2, strategy=strategy, max_epochs=1, **quiet)
        trainer.fit(module, torch.utils.data.DataLoader([_batch(row) for row in rows], batch_size=None))  # type: ignore[arg-type]
        recorded = torch.load(module.record)

    print("\nThe same weights and rows on one process, in plain torch, one document at a time:\n")
    print("step   loss on 2   loss on 1   gradient difference")
    worst = 0.0
    for step, (row, (weights, loss, gradient)) in enumerate(zip(rows, recorded, strict=True), 1):
        expected_loss, expected_gradient = _on_one_process(module.model, weights, row)
        difference = float((gradient - expected_gradient).norm() / expected_gradient.norm())
        worst = max(worst, difference, float((loss - expected_loss).abs() / expected_loss))
        if step == 1 or step % 20 == 0 or step == len(rows):
            print(f"{step:4}   {loss:9.6f}   {expected_loss:9.6f}   {difference:.1e}")
    if not worst <= _TOLERANCE:
        sys.exit(f"\nThe runs differ by {worst:.1e}, which is more than {_TOLERANCE:.0e}.")
    print(f"\nLoss and gradients are equal at every step, to a relative {worst:.1e}.")


def _is_ours(record: logging.LogRecord) -> bool:
    return record.levelno > logging.INFO or record.getMessage().startswith("seqpar:")
