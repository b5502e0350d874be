"""Every feature, through the interface that users call, on small and large inputs."""

import json
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F

from lightning_seqpar.recipes.data import packed_document_lengths
from tests import fitting, ranks, tiny
from tests.benchmarks import attention
from tests.benchmarks.harness import log_normal_documents, medians, show, show_times
from tests.benchmarks.training import MODEL, SMALL, quiet, step_seconds

CASES = {
    "GQA 8/2": {"heads": (8, 2)},
    "4 rows": {"rows": lambda n: [[n // 4]] * 4},
    "tiny documents": {"rows": lambda n: [log_normal_documents(n, 1, 0.7, 0)]},
    "padded rows": {"rows": lambda n: [[n // 2], [n // 5], [n // 16], [n // 3]]},
    "bidirectional": {"is_causal": False},
    "softcap": {"softcap": 30.0},
    "dropout": {"dropout_p": 0.1},
}


def attention_case(name, length):
    """Against torch's SDPA on half of the heads with no communication, one call for each document."""
    options = dict(CASES[name])
    rows, heads = options.pop("rows", lambda n: [[n]])(length), options.pop("heads", (8, 8))
    inputs = attention.whole_inputs(len(rows), max(map(sum, rows)), heads, torch.float32)

    def plain(*qkv):
        kept = {"is_causal": options.get("is_causal", True), "dropout_p": options.get("dropout_p", 0.0)}
        outs = []
        for documents, *row in zip(rows, *(x.split(1) for x in qkv), strict=True):
            parts = zip(*(x[:, :, : sum(documents)].split(documents, 2) for x in row), strict=True)
            out = torch.cat([F.scaled_dot_product_attention(*part, enable_gqa=True, **kept) for part in parts], 2)
            outs.append(F.pad(out, (0, 0, 0, qkv[0].shape[2] - sum(documents))))
        return torch.cat(outs)

    floor = partial(attention.forward_backward, plain, *(x.chunk(2, 1)[dist.get_rank()] for x in inputs))
    runs = {"floor": floor, "ours": attention.ours(rows, inputs, **options)[0]}
    medians(runs, 1)
    return medians(runs, 3)


STRATEGIES = {
    "ring": {},
    "Ulysses": {"attention": "ulysses"},
    "FSDP": {"fsdp": True},
    "tensor parallel": {"tensor_parallel_size": 2},
    "tensor sequence parallel": {"tensor_parallel_size": 2, "tensor_sequence_parallel": True},
}


def steps(length):
    batches, seconds = [tiny.collate(tiny.rows(log_normal_documents(length, 5, 1, 1)))] * 5, {}
    for name, strategy in STRATEGIES.items() if dist.get_world_size() > 1 else [("one rank", {})]:
        seconds[name] = statistics.median(
            step_seconds(fitting.LanguageModel(tiny.model(**SMALL)), batches, strategy)[1:]
        )
    return seconds


class WithAdam(fitting.LanguageModel):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def checkpoints(folder, width):
    quiet()
    seconds, batch = {}, tiny.collate(tiny.rows([16]))
    for name, strategy in {
        "replicated": {},
        "FSDP, one file": {"fsdp": True},
        "FSDP, sharded": {"fsdp": True, "sharded_checkpoints": True},
    }.items():
        module = WithAdam(tiny.model(**{**SMALL, "hidden_size": width, "intermediate_size": 3 * width}))
        trainer, path = fitting.trainer(strategy), Path(folder) / f"{name}{width}"
        trainer.fit(module, iter([batch]))

        def load(strategy=trainer.strategy, path=path):
            checkpoint = strategy.load_checkpoint(path)
            strategy.load_model_state_dict(checkpoint)
            strategy.load_optimizer_state_dict(checkpoint)

        seconds |= medians({f"save {name}": partial(trainer.save_checkpoint, path), f"load {name}": load}, 3)
    return seconds


def main():
    for length in (512, 4096):
        print(f"\nAttention on 2 ranks, {length:,} tokens, fp32: share of torch's speed with no communication")
        for name in CASES:
            seconds = ranks.run(2, attention_case, name, length, timeout=600)[0]
            show(f"{name} ({1000 * seconds['ours']:,.0f} ms)", seconds["floor"] / seconds["ours"])
    for length in (512, 8192):
        show_times(
            f"A step of a 3M-parameter Llama, {length:,} packed tokens",
            ranks.run(1, steps, length)[0] | ranks.run(2, steps, length, timeout=600)[0],
        )
    with tempfile.TemporaryDirectory() as folder:
        for width, parameters in ((256, "3M"), (1024, "50M")):
            show_times(
                f"Checkpoints with AdamW, {parameters} parameters, 2 ranks",
                ranks.run(2, checkpoints, folder, width, timeout=600)[0],
            )
        ranks.stop_all()
        quiet()
        for copies in (1, 50):
            file = Path(folder) / f"{copies}.jsonl"
            file.write_text(
                "".join(json.dumps({"text": f"{n} {text}"}) + "\n" for n in range(copies) for text in topics.values())
            )
            pack = partial(packed_document_lengths, str(file), tokenizer=MODEL, sequence_length=4096, cache_dir=folder)
            show_times(
                f"Tokenising and packing {file.stat().st_size / 1e6:.1f} MB",
                medians({"first": pack, "cached": pack}, 1),
            )

    def importing(name):
        return lambda: subprocess.run([sys.executable, "-c", f"import {name}"], check=True)

    show_times("Import", medians({name: importing(name) for name in ("lightning", "lightning_seqpar")}, 3))
