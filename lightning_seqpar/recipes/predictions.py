"""Writing the ready module's predictions to a file."""

import json
from pathlib import Path
from typing import Any, override

import lightning.pytorch as pl

from lightning_seqpar.distributed.collectives import gather_objects, group_rank
from lightning_seqpar.layout.fields import IGNORE_INDEX
from lightning_seqpar.trainer.strategy import mesh_of


class PredictionFile(pl.Callback):
    """Writes one JSON line for each record, in order: its tokens, and the log-probability of each after the first.

    Their sum is given whole, and for the prompt and the completion apart.

    Args:
        path: The file. It must not exist yet.
    """

    def __init__(self, path: str = "predictions.jsonl") -> None:
        self.path = path
        self._lines: dict[int, str] = {}

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._lines = {}
        if stage == "predict" and Path(self.path).exists():
            raise FileExistsError(f"{self.path} exists already. Move it, or choose another `--predictions.path`.")

    @override
    def on_predict_batch_end(
        self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        loader: Any = trainer.predict_dataloaders
        for row, record in enumerate(loader.record_indices(batch_idx)):
            real = outputs["attention_mask"][row].bool()
            scores = outputs["log_probs"][row][real][:-1].cpu().double()
            is_completion = outputs["labels"][row][real][1:].cpu() != IGNORE_INDEX
            self._lines[record] = json.dumps(
                {
                    "record": record,
                    "log_prob": scores.sum().item(),
                    "prompt_log_prob": scores[~is_completion].sum().item(),
                    "completion_log_prob": scores[is_completion].sum().item(),
                    "completion_tokens": int(is_completion.sum()),
                    "input_ids": outputs["input_ids"][row][real].tolist(),
                    "token_log_probs": scores.tolist(),
                }
            )

    @override
    def on_predict_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        mesh = mesh_of(trainer)
        parts = gather_objects(self._lines, mesh.data) if group_rank(mesh.peers) == 0 else []
        if trainer.is_global_zero:
            lines = sorted(line for part in parts for line in part.items())
            Path(self.path).parent.mkdir(parents=True, exist_ok=True)
            Path(self.path).write_text("".join(f"{line}\n" for _, line in lines))
            print(f"Wrote {len(lines)} predictions to {self.path}.")
