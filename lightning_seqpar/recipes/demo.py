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
from lightning.pytorch.accelerators import CPUAccelerator
from torch import Tensor, nn

from lightning_seqpar.recipes.byte_model import ByteTraining, flattened, packed_batch
from lightning_seqpar.trainer.strategy import SequenceParallelStrategy

_LENGTH, _TOLERANCE = 1024, 1e-5


class _Demo(ByteTraining):
    def __init__(self, record: Path) -> None:
        super().__init__(_LENGTH, width=64, heads=4)
        self.record = record
        self.steps: list[tuple[Tensor, Tensor, Tensor]] = []

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        gradient = flattened(p.grad for p in self.parameters() if p.grad is not None)
        self.steps.append((flattened(self.parameters()), self.latest_loss, gradient))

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
        trainer.fit(module, torch.utils.data.DataLoader([packed_batch(row) for row in rows], batch_size=None))  # type: ignore[arg-type]
        recorded = torch.load(module.record)

    print("\nThe same weights and rows on one process, in plain torch, one document at a time:\n")
    print("step   loss on 2   loss on 1   gradient difference")
    worst = 0.0
    for step, (row, (weights, loss, gradient)) in enumerate(zip(rows, recorded, strict=True), 1):
        nn.utils.vector_to_parameters(weights, module.parameters())
        expected_loss, expected_gradient = module.plain_loss_and_gradient(row)
        difference = float((gradient - expected_gradient).norm() / expected_gradient.norm())
        worst = max(worst, difference, float((loss - expected_loss).abs() / expected_loss))
        if step == 1 or step % 20 == 0 or step == len(rows):
            print(f"{step:4}   {loss:9.6f}   {expected_loss:9.6f}   {difference:.1e}")
    if not worst <= _TOLERANCE:
        sys.exit(f"\nThe runs differ by {worst:.1e}, which is more than {_TOLERANCE:.0e}.")
    print(f"\nLoss and gradients are equal at every step, to a relative {worst:.1e}.")


def _is_ours(record: logging.LogRecord) -> bool:
    return record.levelno > logging.INFO or record.getMessage().startswith("seqpar:")
