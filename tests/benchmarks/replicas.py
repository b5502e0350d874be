"""What it costs to keep replicas equal and to resume, beside Lightning's DDP."""

import statistics
import tempfile
import time
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader

from lightning_seqpar.model_parallel.gradient_sync import GradientSync
from lightning_seqpar.trainer.drift import weights_checksums
from tests import fitting, ranks, tiny
from tests.benchmarks.harness import medians, show, show_times
from tests.benchmarks.training import SMALL, Stock, quiet, step_seconds
from tests.trainer import twins

MODELS = {
    "3M parameters in 39 tensors": SMALL,
    "2M parameters in 435 tensors": SMALL | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 48},
    "50M parameters in 39 tensors": SMALL | {"hidden_size": 1024, "intermediate_size": 3072},
}


def averaging(sizes):
    batches = [tiny.collate(tiny.rows([128]))] * 14
    setups = {"DDP": (Stock, "ddp"), "ours": (fitting.LanguageModel, {"context_parallel_size": 1})}
    times = {name: [] for name in setups}
    for _ in range(3):
        for name, (kind, strategy) in setups.items():
            module = kind(tiny.model(**sizes))
            times[name] += step_seconds(module, batches, strategy)[2:]
    sync = GradientSync(module, module.trainer.strategy.mesh, {})
    checksum = medians({"checksum": lambda: weights_checksums(sync, module.device)}, 9)
    return {name: statistics.median(each) for name, each in times.items()} | checksum


class Numbers(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count, self.sample = count, twins.samples(1)[0]

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.sample


class Jumps(L.Callback):
    """Makes the first batch count as the middle of the epoch."""

    def on_train_batch_end(self, trainer, *_):
        trainer.fit_loop.epoch_loop.batch_progress.increment_by(trainer.num_training_batches // 2)


def resuming(folder, count):
    quiet()
    module, trainer = twins.make(twins.Plain, {}, max_steps=1, callbacks=[Jumps()])
    trainer.fit(module, DataLoader(Numbers(count), 2, shuffle=True))
    trainer.save_checkpoint(path := Path(folder, "half.ckpt"))
    module, trainer = twins.make(twins.Plain, {}, max_steps=2)
    start = time.perf_counter()
    trainer.fit(module, DataLoader(Numbers(count), 2, shuffle=True), ckpt_path=path)
    assert trainer.fit_loop.batch_idx == count // 4 + 1
    return time.perf_counter() - start


def main():
    for name, sizes in MODELS.items():
        seconds = ranks.run(2, averaging, sizes, timeout=600)[0]
        show_times(f"2 data ranks, 128 tokens each, {name}", seconds)
        show("a step over DDP's", seconds["ours"] / seconds["DDP"])
    with tempfile.TemporaryDirectory() as folder:
        seconds = {f"{count:,} samples": ranks.run(2, resuming, folder, count)[0] for count in (10**3, 10**7)}
    show_times("Resuming in the middle of a shuffled epoch, with one step", seconds)
