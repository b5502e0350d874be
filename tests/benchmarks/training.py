"""Whole steps through `Trainer.fit`."""

import logging
import statistics
import time
import warnings
from contextlib import suppress

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers

from lightning_seqpar.trainer.agreement import Status
from lightning_seqpar.trainer.agreement import agree as compare_batches
from tests import fitting, ranks, tiny
from tests.benchmarks import peers
from tests.benchmarks.attention import PACKED
from tests.benchmarks.harness import agree, medians, show, show_times

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Small enough that the library's own work would show beside it.
SMALL = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "num_attention_heads": 4}
SMALL |= {"vocab_size": 1024, "attention": "sdpa", "initializer_range": 0.02, "max_position_embeddings": 2**17}


def quiet():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()


def download():
    quiet()
    transformers.AutoModelForCausalLM.from_pretrained(MODEL)


class Clock(L.Callback):
    """Seconds from the end of each micro-batch to the end of the next, on the slowest rank."""

    def __init__(self, stop_after=None):
        self.seconds, self.stop_after = [], stop_after

    def on_train_start(self, trainer, module):
        self.start = time.perf_counter()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        seconds = torch.tensor(time.perf_counter() - self.start)
        if trainer.world_size > 1:
            dist.all_reduce(seconds, dist.ReduceOp.MAX)
        self.seconds.append(float(seconds))
        self.loss, self.start = outputs["loss"], time.perf_counter()
        if batch_idx == self.stop_after:
            raise TimeoutError


def step_seconds(module, batches, strategy=None, **options):
    quiet()
    clock = Clock()
    trainer = fitting.trainer(strategy, callbacks=[clock], **options)
    trainer.fit(module, fitting.SizedBatches(batches, trainer))
    return clock.seconds


class WithDeepSpeed(L.LightningModule):
    """Contiguous shards, DeepSpeed's Ulysses around one SDPA call for each document, and torch's loss."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        transformers.AttentionInterface.register("ulysses", self.attention)
        model.set_attn_implementation("ulysses")

    def attention(self, module, q, k, v, attention_mask, **_):
        return self.attend(q, k, v).transpose(1, 2), None

    def training_step(self, batch, batch_idx):
        starts = (batch["position_ids"][0] == 0).nonzero()[:, 0]
        self.attend = peers.deepspeed_ulysses(starts.diff(append=torch.tensor([batch["input_ids"].shape[1]])).tolist())
        targets = F.pad(batch["labels"].masked_fill(batch["position_ids"] == 0, -100)[:, 1:], (0, 1), value=-100)
        size, whole = self.trainer.world_size, (batch["input_ids"], batch["position_ids"], targets)
        ids, positions, own = (x.chunk(size, 1)[self.global_rank] for x in whole)
        hidden = self.model.model(ids, position_ids=positions, use_cache=False).last_hidden_state
        return self.scaled_loss(hidden, own, size / (targets >= 0).sum())

    def scaled_loss(self, hidden, targets, scale):
        return F.cross_entropy(self.model.lm_head(hidden[0]), targets[0], reduction="sum") * scale

    configure_optimizers = fitting.Base.configure_optimizers


def micro_batch(name):
    quiet()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    # The check at length runs once for a run, and would fall into the one timed step.
    module, strategy = (
        (WithDeepSpeed(model), "ddp")
        if name == "DeepSpeed"
        else (fitting.LanguageModel(model, loss_reduction="batch"), {"verify": False})
    )
    warm_up, full = (tiny.collate(tiny.rows([(n, int(0.4 * n)) for n in lengths])) for lengths in ([40, 24], PACKED))
    clock = Clock(stop_after=1)
    with suppress(TimeoutError):
        trainer = fitting.trainer(strategy, callbacks=[clock], accumulate_grad_batches=3)
        trainer.fit(module, iter([warm_up, full, warm_up]))
    results = [clock.loss, model.model.norm.weight.grad, model.model.layers[0].self_attn.k_proj.weight.grad]
    for result in results:
        dist.all_reduce(result)
    return clock.seconds[1], results


def against_deepspeed():
    seconds, results = {}, []
    for name in ("ours", "DeepSpeed"):
        seconds[name], result = ranks.run(2, micro_batch, name, timeout=900)[0]
        results.append(result)
        ranks.stop_all()
    agree("SmolLM2", *results, 1e-3)
    show_times("SmolLM2-135M, fp32, 8,192 packed tokens, 60% prompt, one micro-batch, emulated 400 Mbit/s", seconds)
    show("times DeepSpeed's attention with torch's loss", seconds["DeepSpeed"] / seconds["ours"], at_least=2)


class Stock(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch, batch_idx):
        return self.model(**batch, use_cache=False).loss

    configure_optimizers = fitting.Base.configure_optimizers


def alone(length):
    batches = [tiny.collate(tiny.rows([length]))] * 6
    setups = {
        "plain Lightning": (Stock, "auto"),
        "mixin": (fitting.LanguageModel, "auto"),
        "mixin and strategy": (fitting.LanguageModel, {}),
    }
    times = {name: [] for name in setups}
    for _ in range(4):
        for name, (module, strategy) in setups.items():
            times[name] += step_seconds(module(tiny.model(**SMALL)), batches, strategy)[1:]
    return {name: statistics.median(each) for name, each in times.items()}


def safeguards():
    batch = tiny.collate(tiny.rows(PACKED))
    step_seconds(fitting.LanguageModel(tiny.model(**SMALL)), [tiny.collate(tiny.rows([64]))])
    module = fitting.LanguageModel(tiny.model(**SMALL))
    first, *others = step_seconds(module, [batch] * 4)
    step = statistics.median(others)
    mesh = module.trainer.strategy.mesh
    fingerprint = medians({"": lambda: compare_batches(batch, Status(), mesh, mesh.peers, module.device)}, 50)[""]
    return {"step": step, "check": first - step, "fingerprint": fingerprint}


def overhead():
    for length in (256, 2048):
        seconds = ranks.run(1, alone, length, timeout=600)[0]
        show_times(f"A group of one, a 3M-parameter Llama, {length:,} tokens", seconds)
        worst = max(seconds["mixin"], seconds["mixin and strategy"])
        show("overhead, %", 100 * (worst / seconds["plain Lightning"] - 1), at_most=2)
    seconds = ranks.run(2, safeguards, timeout=600)[0]
    show_times("The safeguards, the same model, 8,192 tokens on 2 ranks", seconds)
    show("the check, in steps", seconds["check"] / seconds["step"], at_most=3)
    show("the fingerprint, % of a step", 100 * seconds["fingerprint"] / seconds["step"], at_most=1)
