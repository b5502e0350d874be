"""Whole steps on one GPU: each way to save memory, beside DeepSpeed's recipe and `plan`'s count."""

import gc
import statistics
import time

import lightning as L
import torch

from lightning_seqpar.trainer.memory import Savings
from tests import fitting, ranks, tiny
from tests.benchmarks.harness import agree, log_normal_documents, show
from tests.benchmarks.longest import batch_of, contender
from tests.benchmarks.peaks import WithAdamW, planned, sizes
from tests.benchmarks.training import quiet

# Qwen3-8B's widths, with fewer layers and a smaller vocabulary.
QWEN = sizes("qwen3", 4096, 12288, 32, 8, 4, 32768)
PEER_FORMS = ["DeepSpeed, tiles of 4096, reentrant", "DeepSpeed, tiles of 16384"]
NAMES = ["fast", "fast, no tiles", "lean", "lean, no tiles", "lean, offload", "the model's own", *PEER_FORMS]


class Meter(L.Callback):
    """Each batch's seconds, its peak bytes and what it adds to those that it starts with, and the first results."""

    def __init__(self):
        self.seconds, self.results = [], None

    def on_train_batch_start(self, *_):
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        self.start, self.before = time.perf_counter(), torch.cuda.memory_allocated()

    def on_train_batch_end(self, trainer, module, outputs, *_):
        torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.start)
        self.peak = torch.cuda.max_memory_allocated()
        self.added = self.peak - self.before
        if self.results is None:
            gradient = module.model.model.layers[0].self_attn.k_proj.weight.grad
            self.results = [x.detach().cpu() for x in (outputs["loss"], gradient)]


def on_gpu(build, *arguments, **options):
    quiet()
    gc.collect()
    with torch.device("cuda"):
        return build(*arguments, **options)


def metered(name, documents, repeats=3):
    (module, strategy), meter = on_gpu(contender, name, QWEN, loss_token_budget=None), Meter()
    # One optimizer step, so that the gradients exist before each batch that counts.
    options = {"precision": "bf16-true", "accumulate_grad_batches": 1 + repeats, "callbacks": [meter], "records": False}
    fitting.fit(module, [batch_of(documents)] * (1 + repeats), "auto" if strategy == "ddp" else strategy, **options)
    return meter


def compare(title, documents):
    meters = {name: ranks.run(1, metered, name, documents, timeout=600)[0] for name in NAMES}
    seconds = {name: statistics.median(meter.seconds[1:]) for name, meter in meters.items()}
    print(f"\nQwen3-8B's widths, 4 layers, bf16-true, {sum(documents):,} tokens, {title}")
    for name, meter in meters.items():
        print(
            f"  {name}: {1000 * seconds[name]:,.0f} ms, {meter.added / 2**30:.2f} GiB above weights and gradients; "
            f"the first batch {meter.seconds[0]:.1f} s"
        )
    for kind in ("fast", "lean"):
        show(f"{kind}: times DeepSpeed", min(seconds[name] for name in PEER_FORMS) / seconds[kind])
        show(f"{kind}: time lost to tiles, %", 100 * (seconds[kind] / seconds[f"{kind}, no tiles"] - 1), at_most=5)
    show("lean: time lost to offload, %", 100 * (seconds["lean, offload"] / seconds["lean"] - 1))
    show("lean: tokens a byte over DeepSpeed's", min(meters[x].added for x in PEER_FORMS) / meters["lean"].added)
    for name, meter in meters.items():
        agree(name, meter.results, meters[PEER_FORMS[-1]].results, 0.1)


def measured(model, precision, savings, length):
    module, meter = WithAdamW(on_gpu(tiny.model, **model)), Meter()
    options = {"precision": precision, "accumulate_grad_batches": 2, "records": False, "callbacks": [meter]}
    fitting.fit(module, [batch_of([each]) for each in (64, 64, 64, length)], vars(savings), **options)
    return meter.peak


def check_plan():
    print("\n`plan`'s peak over the GPU allocator's")
    llama, qwen = sizes("llama", 2048, 8192, 32, 8, 6, 128256), sizes("qwen2", 1536, 8960, 12, 2, 8, 151936)
    errors = []
    for model, precision, savings, length in (
        (llama, "bf16-mixed", Savings(), 16384),
        (llama, "bf16-true", Savings(False, "lean", True), 98304),
        (qwen, "bf16-mixed", Savings(False, "fast"), 49152),
        (qwen, "bf16-true", Savings(False, "lean"), 98304),
    ):
        count = planned(model, (1, 1, 1), precision, savings, length)
        errors.append(count / ranks.run(1, measured, model, precision, savings, length, timeout=600)[0] - 1)
        print(f"  {model['family']}, {length:,} tokens, {precision}, {savings.beyond(Savings())}: {1 + errors[-1]:.3f}")
    show("worst error, %", 100 * max(map(abs, errors)), at_most=10)


def main():
    if not torch.cuda.is_available():
        print("\nThe GPU benchmark did not run: there is no CUDA device.")
        return
    compare("one document", [65536])
    compare("packed", log_normal_documents(65536, 7, 1.4, 0))
    check_plan()
