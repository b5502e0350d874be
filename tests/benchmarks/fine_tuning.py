"""The data module and the ready modules, beside TRL's trainers."""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import datasets
import numpy as np
import peft
import torch
import transformers
import trl

from lightning_seqpar.recipes.data import TextDataModule
from lightning_seqpar.recipes.fit_command import Command
from tests import tiny
from tests.benchmarks.harness import agree, medians, show, show_times
from tests.benchmarks.training import MODEL, quiet
from tests.recipes.test_command import logged

WORDS, STEPS = " ".join(topics.values()).split(), 4
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
# TRL would also train on the line break after a stop token. With none there, both have the same targets.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PEER = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "max_length": None}


def texts(count, median_words, seed=0):
    random = np.random.default_rng(seed)
    sizes = random.lognormal(np.log(median_words), 0.7, count).astype(int) + 1
    return [" ".join(WORDS[at : at + size]) for size in sizes for at in random.integers(len(WORDS) - size, size=1)]


def chats(count, messages, median_words):
    said = iter(texts(count * messages, median_words))
    roles = ("user", "assistant") * (messages // 2)
    return [{"messages": [{"role": role, "content": next(said)} for role in roles]} for _ in range(count)]


def pairs(count, prompt_words, answer_words):
    sides = texts(count, prompt_words), texts(count, answer_words, 1), texts(count, answer_words, 2)
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return [
        {key: [{"role": role, "content": text}] for (key, role), text in zip(roles.items(), said, strict=True)}
        for said in zip(*sides, strict=True)
    ]


def load_tokenizer():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def write(records, folder):
    (path := Path(folder, "data.jsonl")).write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def tokenising():
    quiet()
    datasets.disable_progress_bars()
    inputs = {
        "100 texts": [{"text": text} for text in texts(100, 400)],
        "5,000 texts": [{"text": text} for text in texts(5_000, 400)],
        "30,000 short Alpaca records": [{"instruction": x, "output": x[::-1]} for x in texts(30_000, 10)],
        "100 chats of 4 messages": chats(100, 4, 100),
        "3,000 chats of 4 messages": chats(3_000, 4, 100),
        "50 chats of 200 messages": chats(50, 200, 100),
    }
    tokenizer, model = load_tokenizer(), tiny.model(vocab_size=49152, hidden_size=8)
    for title, records in inputs.items():
        with tempfile.TemporaryDirectory() as folder:
            time_tokenising(title, write(records, folder), records[0], tokenizer, model)


def time_tokenising(title, path, example, tokenizer, model):
    """From the file to packed rows, with nothing cached."""
    folder, counts = Path(path).parent, {}

    def ours():
        cache = tempfile.mkdtemp(dir=folder)
        data = TextDataModule(tokenizer=MODEL, train_files=path, cache_dir=cache, sequence_length=2**16)
        data.loaded_tokenizer = tokenizer
        data.setup("fit")
        counts["ours"] = int(data.rows["train"].lengths.sum())

    def peer():
        data = datasets.Dataset.from_json(path, cache_dir=tempfile.mkdtemp(dir=folder))
        if "instruction" in example:
            keys = {"user": "instruction", "assistant": "output"}
            data = data.map(lambda x: {"messages": [{"role": r, "content": x[k]} for r, k in keys.items()]})
        options = {"packing": True, "assistant_only_loss": "text" not in example, "dataset_num_proc": processes}
        settings = trl.SFTConfig(str(folder), **PEER | {"max_length": 2**16}, **options)
        trainer = trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer)
        counts["TRL"] = sum(map(sum, trainer.train_dataset["seq_lengths"]))

    processes = 2 if Path(path).stat().st_size > 1e6 else None
    seconds = medians({"ours": ours, "TRL": peer}, 3)
    assert counts["ours"] == counts["TRL"], counts
    show_times(f"{title}: {Path(path).stat().st_size / 1e6:.1f} MB, {counts['ours']:,} tokens", seconds)
    show("speed over TRL's", seconds["TRL"] / seconds["ours"], at_least=1)


def with_the_command(path, folder, is_dpo):
    settings = {"model.name_or_path": MODEL, "model.lora": json.dumps(LORA), "model.schedule": "constant"}
    settings |= {"data.train_files": path, "data.cache_dir": folder, "data.batch_size": 8, "seed_everything": 0}
    settings |= {"trainer.accelerator": "cpu", "trainer.max_epochs": STEPS, "trainer.default_root_dir": folder}
    settings |= {f"trainer.enable_{name}": False for name in ("checkpointing", "progress_bar", "model_summary")}
    settings |= {"trainer.log_every_n_steps": 1, "trainer.callbacks+": "tests.benchmarks.training.Clock"}
    settings |= {"data.chat_template": TEMPLATE}
    sys.argv[1:] = []
    # TRL would take the process group and the variables that Lightning leaves for a job's, and wrap its model in DDP.
    with mock.patch.dict(os.environ):
        run = Command(["fit", *(f"--{name}={x}" for name, x in settings.items()), *["--dpo.beta=0.1"] * is_dpo], "fit")
    (clock,) = (each for each in run.trainer.callbacks if hasattr(each, "seconds"))
    torch.distributed.destroy_process_group()
    return clock.seconds, logged(Path(folder), "train_loss")


def with_trl(records, folder, is_dpo):
    """One record at a time, which has no padding, and on a CPU is faster than a packed row's dense mask."""
    ends = []

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            ends.append(time.perf_counter())

        on_step_end = on_train_begin

    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": len(records), "max_steps": STEPS}
    options |= {"learning_rate": 2e-5, "lr_scheduler_type": "constant", "max_grad_norm": 0, "logging_steps": 1}
    options |= {"gradient_checkpointing": False, "save_strategy": "no", **PEER}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    parts = {"train_dataset": datasets.Dataset.from_list(records), "peft_config": peft.LoraConfig(**LORA)}
    parts |= {"processing_class": load_tokenizer(), "callbacks": [Clock()]}
    if is_dpo:
        trainer = trl.DPOTrainer(model, args=trl.DPOConfig(folder, **options), **parts)
    else:
        settings = trl.SFTConfig(folder, assistant_only_loss=True, **options)
        trainer = trl.SFTTrainer(model, settings, **parts)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return np.diff(ends).tolist(), [line["loss"] for line in trainer.state.log_history if "loss" in line]


def main():
    quiet()
    datasets.disable_progress_bars()
    jobs = {
        "LoRA, 8 short chats": (chats(8, 2, 12), False),
        "LoRA, 2 long chats": (chats(2, 6, 80), False),
        "DPO, 4 pairs with short prompts": (pairs(4, 15, 40), True),
    }
    for title, (records, is_dpo) in jobs.items():
        with tempfile.TemporaryDirectory() as folder:
            runs = {"ours": with_the_command(write(records, folder), folder, is_dpo)}
            runs["TRL"] = with_trl(records, folder, is_dpo)
        agree(title, *([torch.tensor(losses[0])] for _, losses in runs.values()), 1e-4)
        seconds = {name: statistics.median(each[1:]) for name, (each, _) in runs.items()}
        show_times(title, seconds)
        show("speed over TRL's", seconds["TRL"] / seconds["ours"], at_least=1)
