"""What it costs that steps see whole batches, beside the release in which they saw shards.

Each measurement is a job of its own, so that it can import another version of the library.
"""

import io
import json
import logging
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
import warnings
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist

from tests import tiny
from tests.benchmarks.harness import log_normal_documents, show, show_times

RELEASE, ROOT = "19fb927", Path(__file__).parents[2]
LLAMA = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "num_attention_heads": 4}
LLAMA |= {"vocab_size": 8192, "attention": "sdpa", "initializer_range": 0.02, "max_position_embeddings": 2**17}
LENGTH, STEPS, ROUNDS = 4096, 5, 3


def workload(name):
    """A model, a batch and a step."""
    if name == "litgpt":
        import litgpt
        from litgpt.utils import chunked_cross_entropy

        sizes = {"n_layer": 4, "n_embd": 256, "n_head": 4, "n_query_groups": 2, "intermediate_size": 688}
        config = litgpt.Config.from_name("Llama-3-8B", **sizes, block_size=LENGTH, padded_vocab_size=8192)

        def step(model, batch):
            return chunked_cross_entropy(model(batch["input_ids"])[..., :-1, :], batch["labels"][..., 1:])

        torch.manual_seed(0)
        return litgpt.GPT(config), tiny.collate(tiny.rows([LENGTH])), step
    model = tiny.model(**LLAMA)
    if name == "packed, checkpointed":
        model.gradient_checkpointing_enable()
    documents = [LENGTH] if name == "one document" else log_normal_documents(LENGTH, 6, 1, 0)
    return model, tiny.collate(tiny.rows(documents)), lambda model, batch: model(**batch).loss


def job(name, size):
    from lightning_seqpar import SequenceParallelMixin
    from tests.benchmarks.loss import peak_bytes

    class Measured(SequenceParallelMixin, L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.times = model, []

        def training_step(self, batch, batch_idx):
            return step(self.model, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            dist.barrier()
            self.times.append(time.perf_counter())
            if batch_idx == STEPS:
                self.zero_grad()
                peak = peak_bytes(lambda: self.trainer.strategy.training_step(batch, batch_idx).backward())
                dist.all_reduce(peak := torch.tensor(peak), dist.ReduceOp.MAX)
                seconds = [end - start for start, end in zip(self.times, self.times[1:], strict=False)]
                self.print(json.dumps({"seconds": seconds, "peak": int(peak), "loss": float(outputs["loss"])}))

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    model, batch, step = workload(name)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = L.Trainer(accelerator="cpu", devices=size, strategy="seqpar_ring_notebook", max_epochs=1, **quiet)
    trainer.fit(Measured(), torch.utils.data.DataLoader([batch] * (STEPS + 1), None))


def measure(library, name, size):
    code = f"from tests.benchmarks.boundary import job; job({name!r}, {size})"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(library), str(ROOT)])}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=library, env=environment, timeout=900)
    return json.loads(printed.splitlines()[-1])


def main():
    with tempfile.TemporaryDirectory() as released:
        archive = subprocess.check_output(["git", "archive", RELEASE, "lightning_seqpar"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(released, filter="data")
        for name in ("one document", "packed, checkpointed"):
            rounds = [[measure(library, name, 4) for library in (ROOT, released)] for _ in range(ROUNDS)]
            ours, theirs = rounds[0]
            assert abs(ours["loss"] - theirs["loss"]) < 1e-4 * theirs["loss"]
            seconds = [
                statistics.median(x for each in side for x in each["seconds"]) for side in zip(*rounds, strict=True)
            ]
            show_times(f"A Llama on 4 ranks, {LENGTH:,} tokens, {name}", {"now": seconds[0], RELEASE: seconds[1]})
            show("time over the release's", seconds[0] / seconds[1], at_most=1.03)
            show("peak memory over the release's", ours["peak"] / theirs["peak"], at_most=1.03)
    alone, sharded = (measure(ROOT, "litgpt", size) for size in (1, 4))
    assert abs(alone["loss"] - sharded["loss"]) < 1e-4 * alone["loss"]
    print(f"\nlitgpt with its own loss, {LENGTH:,} tokens: {alone['peak'] / 2**20:.0f} MiB on one rank")
    show("peak memory on 4 ranks over a quarter of that", 4 * sharded["peak"] / alone["peak"], at_most=1.5)
