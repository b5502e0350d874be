"""What it costs that steps see whole batches, beside the release in which they saw shards.

Two jobs differ by more than the target even with the same code. So the release is imported under another name, and the
two Trainers take turns step by step, in two threads of each rank.
"""

import importlib
import io
import statistics
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist

from tests import fitting, ranks, tiny
from tests.benchmarks.harness import log_normal_documents, show, show_times
from tests.benchmarks.loss import peak_bytes
from tests.benchmarks.training import quiet

RELEASE, ROOT = "19fb927", Path(__file__).parents[2]
LLAMA = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "num_attention_heads": 4}
LLAMA |= {"vocab_size": 8192, "attention": "sdpa", "initializer_range": 0.02, "max_position_embeddings": 2**17}
LENGTH, STEPS = 4096, 20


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


def fit(package, name, steps, wait=lambda: None, hand_over=lambda: None):
    """Each step's seconds after the first, and one more step's peak and loss."""
    library, result = importlib.import_module(package), {"seconds": []}

    class Measured(library.SequenceParallelMixin, L.LightningModule):
        def training_step(self, batch, batch_idx):
            return step(self.model, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            dist.barrier()
            if batch_idx:
                result["seconds"].append(time.perf_counter() - self.start)
            if batch_idx == steps:
                self.zero_grad()
                peak = peak_bytes(lambda: self.trainer.strategy.training_step(batch, batch_idx).backward())
                dist.all_reduce(peak := torch.tensor(peak), dist.ReduceOp.MAX)
                result.update(peak=int(peak), loss=float(outputs["loss"]))
                return
            hand_over()
            wait()
            self.start = time.perf_counter()

    wait()
    quiet()
    module = Measured()
    module.model, batch, step = workload(name)
    trainer = fitting.trainer(library.SequenceParallelStrategy(attention="ring"))
    trainer.fit(module, torch.utils.data.DataLoader([batch] * (steps + 1), None))
    hand_over()
    return result


def fit_both(folder, name):
    sys.path.append(folder)
    turns = threading.Semaphore(1), threading.Semaphore(0)
    with ThreadPoolExecutor(initializer=torch.set_num_threads, initargs=(1,)) as pool:
        sides = zip(("lightning_seqpar", "lightning_released"), turns, reversed(turns), strict=True)
        runs = [pool.submit(fit, package, name, STEPS, own.acquire, other.release) for package, own, other in sides]
        return [run.result() for run in runs]


def extract_release(folder):
    archive = subprocess.check_output(["git", "archive", f"{RELEASE}:lightning_seqpar"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(Path(folder, "lightning_released"), filter="data")
    for file in Path(folder).rglob("*.py"):
        file.write_text(file.read_text().replace("seqpar", "released"))


def main():
    with tempfile.TemporaryDirectory() as folder:
        extract_release(folder)
        for name in ("one document", "packed, checkpointed"):
            ours, theirs = ranks.run(4, fit_both, folder, name, timeout=900)[0]
            assert abs(ours["loss"] - theirs["loss"]) < 1e-4 * theirs["loss"]
            seconds = {"now": statistics.median(ours["seconds"]), RELEASE: statistics.median(theirs["seconds"])}
            show_times(f"A Llama on 4 ranks, {LENGTH:,} tokens, {name}", seconds)
            ratios = [a / b for a, b in zip(ours["seconds"], theirs["seconds"], strict=True)]
            show("time over the release's", statistics.median(ratios), at_most=1.03)
            print("  its quartiles: {0:.3f} and {2:.3f}".format(*statistics.quantiles(ratios)))
            show("peak memory over the release's", ours["peak"] / theirs["peak"], at_most=1.03)
    alone, sharded = (ranks.run(size, fit, "lightning_seqpar", "litgpt", 1, timeout=900)[0] for size in (1, 4))
    assert abs(alone["loss"] - sharded["loss"]) < 1e-4 * alone["loss"]
    print(f"\nlitgpt with its own loss, {LENGTH:,} tokens: {alone['peak'] / 2**20:.0f} MiB on one rank")
    show("peak memory on 4 ranks over a quarter of that", 4 * sharded["peak"] / alone["peak"], at_most=1.5)
