"""Shared prompts, padding and an even head: whole steps through `Trainer.fit`, with default settings."""

import statistics

import lightning as L
import torch.distributed as dist
import torch.nn.functional as F

from lightning_seqpar.layout.batch import read_documents
from lightning_seqpar.layout.host import HostCopies
from lightning_seqpar.models.shard_choice import prefixes_in
from tests import fitting, forests, ranks, tiny
from tests.benchmarks.attention import PACKED
from tests.benchmarks.harness import agree, medians, show, show_times
from tests.benchmarks.longest import Flops, on_worst_rank
from tests.benchmarks.training import SMALL, Clock, WithDeepSpeed, quiet


class SkippingIgnored(WithDeepSpeed):
    """Its few logits fit in one chunk, so nothing is computed twice."""

    def scaled_loss(self, hidden, targets, scale):
        has_target = targets >= 0
        return F.cross_entropy(self.model.lm_head(hidden[has_target]), targets[has_target], reduction="sum") * scale


def compare(rows, steps, rounds=3):
    """The peer gets the same documents in one packed row."""
    quiet()
    ours, packed = tiny.collate(rows), tiny.collate([[document for row in rows for document in row]])
    setups = {
        "ours": (fitting.LanguageModel, ours, {}),
        "share_prefixes=False": (fitting.LanguageModel, ours, {"share_prefixes": False}),
        "DeepSpeed": (SkippingIgnored, packed, "ddp"),
    }
    times, losses = {name: [] for name in setups}, {}
    for _ in range(rounds):
        for name, (module, batch, strategy) in setups.items():
            trainer = fitting.trainer(strategy, callbacks=[clock := Clock()])
            trainer.fit(module(tiny.model(**SMALL)), iter([batch] * (1 + steps)))
            times[name] += clock.seconds[1:]
            losses[name] = clock.loss.clone()
            dist.all_reduce(losses[name])
    for name, loss in losses.items():
        agree(name, [loss], [losses["DeepSpeed"]], 1e-4)
    documents = read_documents(ours["input_ids"].shape, ours, HostCopies())
    search = medians({"the search for prefixes": lambda: prefixes_in(ours, documents, HostCopies())}, 20)
    return {name: statistics.median(each) for name, each in times.items()} | search


class Counting(L.Callback):
    def on_train_batch_start(self, *_):
        self.counter = Flops().__enter__()

    def on_before_optimizer_step(self, *_):
        self.counter.__exit__(None, None, None)


def busiest_flops(rows):
    quiet()
    options = {"model": SMALL | {"vocab_size": 32000}, "callbacks": [counting := Counting()], "records": False}
    fitting.fit_tiny([tiny.collate(rows)] * 2, **options)
    return on_worst_rank(counting.counter.total)


def main():
    answers = [176, 231, 205, 189, 222, 160, 243, 198]
    for title, rows, steps, target in (
        ("8 answers to a prompt of 1,536", forests.answers(1536, answers), 1, 3.3),
        ("a pair with a prompt of 3,072", forests.answers(3072, [330, 270]), 2, 1.6),
        ("padded rows of 3,000 to 40 tokens", tiny.rows(*([n] for n in (3000, 900, 400, 250, 130, 90, 60, 40))), 3, 1),
        ("16 answers to a prompt of 256", forests.answers(256, [2 * (n // 8) for n in answers] * 2), 3, None),
        ("nothing to share", tiny.rows(PACKED), 2, None),
    ):
        seconds = ranks.run(2, compare, rows, steps, timeout=900)[0]
        show_times(f"A step on 2 ranks, {title}", seconds)
        show("times DeepSpeed", seconds["DeepSpeed"] / seconds["ours"], at_least=target)
    show("the search, % of the step", 100 * seconds["the search for prefixes"] / seconds["ours"], at_most=1)
    one, four = (ranks.run(size, busiest_flops, forests.answers(3584, [512]), timeout=600)[0] for size in (1, 4))
    print("\nAn answer of 512 after 3,584 tokens, vocabulary 32,000")
    show("one rank's FLOPs over those of the busiest of 4", one / four, at_least=3.5)
