"""A training script for the tests that start real jobs: python -m tests.trainer.job FOLDER MODE [START_METHOD]"""

import os
import signal
import sys
import time
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F

if "without-extras" in sys.argv:
    # After Lightning, which imports whichever of these it finds installed.
    extras = ("transformers", "datasets", "jsonargparse", "matplotlib", "torch_npu")
    sys.modules.update(dict.fromkeys([*extras, *(name for name in sys.modules if name.startswith(extras))]))

from lightning_seqpar import SequenceParallelMixin, SequenceParallelStrategy

BATCH = torch.randn(2, 21, 8, generator=torch.Generator().manual_seed(0))


def model():
    torch.manual_seed(0)
    return torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)


def expected_weights():
    alone = model()
    optimizer = torch.optim.SGD(alone.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        F.mse_loss(alone(BATCH), BATCH.flip(-1)).backward()
        optimizer.step()
    return dict(alone.named_parameters())


class Job(SequenceParallelMixin, L.LightningModule):
    def __init__(self, folder, mode):
        super().__init__()
        self.folder, self.mode, self.model = folder, mode, None

    def configure_model(self):
        self.model = self.model or torch.nn.Sequential(torch.nn.Sequential(model()))

    def training_step(self, batch, batch_idx):
        if batch_idx == 1:
            (self.folder / f"{os.getpid()}.pid").touch()
            self.trainer.strategy.barrier()
            if self.mode[-1].isdigit():
                self.fail()
        return self.token_mean(F.mse_loss(self.model(batch), batch.flip(-1), reduction="none"))

    def fail(self):
        if self.mode == f"raise-{self.global_rank}":
            raise KeyError("planted")
        if self.mode == f"kill-{self.global_rank}":
            os.kill(os.getpid(), signal.SIGKILL)
        # As in a collective on an accelerator, which does not return when its peer has gone.
        time.sleep(600)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


if __name__ == "__main__":
    folder, mode, start_method = Path(sys.argv[1]), sys.argv[2], [*sys.argv, "popen"][3]
    job = Job(folder, mode)
    strategy = SequenceParallelStrategy(start_method=start_method, fsdp=mode == "fsdp")
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    epochs = -1 if mode == "forever" else 1
    if mode.startswith("raise"):
        quiet |= {"callbacks": [L.pytorch.callbacks.OnExceptionCheckpoint(folder)], "enable_checkpointing": True}
    trainer = L.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=epochs, default_root_dir=folder, **quiet
    )
    trainer.fit(
        job,
        torch.utils.data.DataLoader(
            [BATCH] * 3, batch_size=None, num_workers=int(mode == "forever"), persistent_workers=mode == "forever"
        ),
    )
    if trainer.is_global_zero:
        torch.save(job.model[0][0].state_dict(), folder / "weights.pt")
