"""On the simulated device: `plan`'s peak against the allocator's, and offloaded memory against depth."""

import gc

import lightning as L
import torch
import transformers

from lightning_seqpar.kernels import npu
from lightning_seqpar.loss.head import LossOptions
from lightning_seqpar.recipes.advice import GIB, USABLE, ladder
from lightning_seqpar.recipes.meshes import Model
from lightning_seqpar.recipes.peak import PRECISIONS, Anatomy, Job
from lightning_seqpar.trainer.memory import Savings
from tests import fitting, ranks, tiny
from tests.benchmarks.harness import show
from tests.benchmarks.longest import LLAMA, batch_of
from tests.benchmarks.training import quiet

TILE, CHUNK = 128, 128


def sizes(family, hidden, inner, heads, kv_heads, layers, vocabulary, **more):
    names = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "num_hidden_layers"
    own = dict(zip(names, (hidden, inner, heads, kv_heads, layers), strict=True))
    return {**LLAMA, "family": family, "head_dim": hidden // heads, "vocab_size": vocabulary, **own, **more}


class WithAdamW(fitting.LanguageModel):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), foreach=True)


class Peak(L.Callback):
    """Of a batch that adds to gradients, and its optimizer step. The device's constants are left out."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        torch.npu.reset_peak_memory_stats()

    def on_train_batch_end(self, trainer, module, *_):
        self.bytes = torch.npu.max_memory_allocated()


def measured(model, mesh, precision, savings, length):
    quiet()
    npu._triangle(ranks.device())
    gc.collect()
    peak, before, (context, tensor, ulysses) = Peak(), torch.npu.memory_allocated(), mesh
    strategy = {"context_parallel_size": context, "tensor_parallel_size": tensor, "ulysses_size": ulysses}
    strategy |= {"attention": "hybrid", "tile_size": TILE, "verify": False, **vars(savings)}
    options = {"precision": precision, "accumulate_grad_batches": 2, "records": False, "callbacks": [peak]}
    batches = [batch_of([each]) for each in (64, 64, 64, length)]
    fitting.fit(WithAdamW(tiny.model(**model), loss_token_budget=CHUNK), batches, strategy, **options)
    return peak.bytes - before


def measure(model, mesh, *arguments):
    with ranks.simulated():
        return max(ranks.run(mesh[0] * mesh[1], measured, model, mesh, *arguments, timeout=900))


def config_of(model):
    options = {key: x for key, x in model.items() if key not in ("family", "attention")}
    return transformers.AutoConfig.for_model(model["family"], **options)


def planned(model, mesh, precision, savings, length, **options):
    config = config_of(model)
    anatomy = Anatomy.of(config, Model.of(config))
    return Job(anatomy, PRECISIONS[precision], 1, *mesh, savings, **options).peak(length)


def project():
    """Qwen3-8B's published sizes, on 8 devices of 80 GB."""
    config = config_of(sizes("qwen3", 4096, 12288, 32, 8, 36, 151936))
    anatomy, (*_, offload, optimizer) = Anatomy.of(config, Model.of(config)), ladder()
    print("\nProjection, not a run: Qwen3-8B on 8 x 80 GB, ring attention, FSDP, lean and offload")
    for precision in ("bf16-mixed", "bf16-true"):
        for savings in (offload, optimizer):
            job = Job(anatomy, PRECISIONS[precision], 1, 8, 1, 1, savings)
            tokens = job.longest(USABLE * 80 * GIB)
            name = precision + savings.optimizer_offload * ", optimizer offloaded"
            show(
                f"{name}, {8 * job.on_host(tokens) / GIB:,.0f} GiB of host memory: million tokens",
                tokens / 1e6,
                at_least=5 if savings.optimizer_offload else None,
            )


def main():
    project()
    print("\nA device's bytes for each local token under lean with offload, in hidden vectors")
    growth = {}
    for layers in (3, 8):
        job = {**LLAMA, "num_hidden_layers": layers}, (2, 1, 1), "32-true", Savings(False, "lean", True)
        growth[layers] = (measure(*job, 4096) - measure(*job, 3072)) / 512 / (4 * LLAMA["hidden_size"])
        print(f"  {layers} layers: {growth[layers]:.2f}")
    show("8 layers over 3", growth[8] / growth[3], at_most=1.0)

    print("\n`plan`'s peak over the allocator's")
    nothing, fsdp, fast, lean, offload, optimizer = ladder()
    # None of these shapes has gone into the count.
    mistral = sizes("mistral", 192, 576, 6, 3, 3, 2048, sliding_window=None)
    qwen = sizes("qwen3", 80, 320, 8, 2, 6, 4096, head_dim=16)
    tied = sizes("qwen2", 112, 448, 14, 2, 5, 5120, tie_word_embeddings=True)
    multi_head = sizes("llama", 96, 256, 6, 6, 4, 512)
    errors = []
    for model, mesh, precision, savings, length in (
        (mistral, (2, 1, 1), "bf16-true", nothing, 1536),
        (mistral, (3, 1, 1), "bf16-mixed", lean, 3456),
        (mistral, (3, 1, 3), "32-true", offload, 2688),
        (qwen, (2, 1, 1), "bf16-mixed", fsdp, 1280),
        (qwen, (2, 1, 1), "32-true", fast, 2304),
        (qwen, (4, 1, 2), "bf16-true", optimizer, 3072),
        (tied, (2, 1, 1), "bf16-mixed", optimizer, 3072),
        (tied, (2, 2, 1), "bf16-mixed", lean, 2304),
        (multi_head, (4, 1, 1), "bf16-true", fast, 4608),
        (multi_head, (2, 1, 2), "bf16-mixed", nothing, 1280),
    ):
        job = model, mesh, precision, savings, length
        errors.append(planned(*job, tile_size=TILE, loss=LossOptions(token_budget=CHUNK)) / measure(*job) - 1)
        print(f"  {model['family']}, mesh {mesh}, {precision}, {savings.beyond(nothing)}: {1 + errors[-1]:.3f}")
    show("worst error, %", 100 * max(map(abs, errors)), at_most=10)
