"""Whole steps of models with recurrences, convolutions and indexers, on one long document."""

import statistics
from contextlib import ExitStack

import lightning as L

from tests import fitting, ranks, tiny
from tests.benchmarks.harness import show, show_times
from tests.benchmarks.longest import Flops, batch_of, on_worst_rank
from tests.benchmarks.training import quiet, step_seconds
from tests.memory import LiveBytes

SIZES = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4, "vocab_size": 1024}
SIZES |= {"attention": "sdpa", "initializer_range": 0.02, "max_position_embeddings": 2**17}
THREE_TO_ONE = {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
DELTA = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
MAMBA = {"mamba_n_heads": 16, "mamba_d_head": 64, "mamba_n_groups": 1, "mamba_d_state": 64, "mamba_chunk_size": 64}
HYBRIDS = {
    "Qwen3.5": {"family": "qwen3_5_text", **SIZES, **THREE_TO_ONE, **DELTA, "head_dim": 64},
    "Granite 4": {"family": "granitemoehybrid", **SIZES, **THREE_TO_ONE, **MAMBA}
    | {"num_local_experts": 0, "shared_intermediate_size": 1536},
    "LFM2": {"family": "lfm2", **SIZES, "layer_types": ["conv"] * 3 + ["full_attention"]},
}
NARROW = SIZES | {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 2}
INDEXED = {
    "Qwen4": {"family": "qwen4_text", **NARROW, **DELTA, "layer_types": ["linear_attention", "indexed_attention"]}
    | {"head_dim": 64, "num_attention_heads": 12, "num_key_value_heads": 1, "hc_count": 2, "hc_lowrank": 32}
    | {"indexer_budget": 128, "indexer_compress_ratio": 4, "indexer_n_heads": 4, "indexer_kv_heads": 1}
    | {"indexer_head_dim": 64},
    "DeepSeek-V3.2": {"family": "deepseek_v32", **NARROW, "num_attention_heads": 16, "num_key_value_heads": 16}
    | {"q_lora_rank": 96, "kv_lora_rank": 64, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
    | {"index_topk": 128, "index_n_heads": 8, "index_head_dim": 16, "mlp_layer_types": ["dense"] * 2},
}
# Two busy cores are each slower than one, which no sharding can make up for.
REPLICAS = {"verify": False, "context_parallel_size": 1}


class SecondBatch(L.Callback):
    """Counts its FLOPs and its peak bytes. The first has made the gradients."""

    def __init__(self):
        self.flops, self.memory, self.stack = Flops(), LiveBytes(), ExitStack()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 1:
            self.stack.enter_context(self.flops)
            self.stack.enter_context(self.memory)

    def on_after_backward(self, trainer, module):
        self.stack.close()


def flops_and_peak(model, length, strategy=None):
    quiet()
    options = {"model": model, "callbacks": [counts := SecondBatch()], "records": False, "accumulate_grad_batches": 3}
    fitting.fit_tiny([batch_of([each]) for each in (64, length, 64)], {"verify": False, **(strategy or {})}, **options)
    return on_worst_rank(counts.flops.total), on_worst_rank(counts.memory.peak)


def seconds(model, length, strategy=None):
    """The check at length runs once in a run, and would fall into the one timed step."""
    batches = [batch_of([each]) for each in (1024, length) for _ in range(2 if strategy == REPLICAS else 1)]
    return step_seconds(fitting.LanguageModel(tiny.model(**model)), batches, strategy or {"verify": False})[1:]


def timed(setups, rounds=3):
    times = {name: [] for name in setups}
    for _ in range(rounds):
        for name, (size, *arguments) in setups.items():
            times[name] += ranks.run(size, seconds, *arguments, timeout=900)[0]
    return {name: statistics.median(each) for name, each in times.items()}


def main(length=8192):
    for name, model in HYBRIDS.items():
        own = model, length
        times = timed({"1 rank": (1, *own), "2 ranks": (2, *own), "2 replicas, a document each": (2, *own, REPLICAS)})
        show_times(f"{name}, one document of {length:,} tokens", times)
        show("2 ranks, times 1", times["1 rank"] / times["2 ranks"], at_least=1.7)
        show("2 replicas' tokens a second, times 1 rank's", 2 * times["1 rank"] / times["2 replicas, a document each"])


def counts(length=8192):
    for name, model in HYBRIDS.items():
        one, four = (ranks.run(size, flops_and_peak, model, length, timeout=900)[0] for size in (1, 4))
        print(f"\n{name}, one document of {length:,} tokens")
        for at, what in enumerate(("FLOPs", "peak activations")):
            show(f"one rank's {what} over those of the busiest of 4", one[at] / four[at], at_least=3)


def sparse(length=4096):
    for name, model in INDEXED.items():
        own = model, length
        times = timed({"transformers": (1, *own, "auto"), "1 rank": (1, *own), "2 ranks": (2, *own)}, rounds=2)
        show_times(f"{name}, one document of {length:,} tokens, 128 picked", times)
        show("1 rank, times transformers", times["transformers"] / times["1 rank"])
        show("2 ranks, times 1", times["1 rank"] / times["2 ranks"])
        short, long = (ranks.run(2, flops_and_peak, model, each * length, timeout=900)[0][1] for each in (2, 4))
        show(f"peak on 2 ranks, {4 * length:,} tokens over {2 * length:,}", long / short, at_most=2.2)
