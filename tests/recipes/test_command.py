import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
import yaml
from lightning.pytorch.cli import LightningCLI

from lightning_seqpar import SequenceParallelStrategy, hybrid_attention, plan_layout
from lightning_seqpar.distributed.transfer import traffic
from lightning_seqpar.recipes import meshes as plan
from lightning_seqpar.recipes.causal_lm import CausalLM
from lightning_seqpar.recipes.command import main
from lightning_seqpar.recipes.data import TextDataModule
from tests import ranks, tiny
from tests.recipes.test_data import PROSE, save_tokenizer

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("command")
    save_tokenizer(folder / "model")
    tiny.model(vocab_size=512, tie_word_embeddings=True).save_pretrained(folder / "model")
    words = PROSE.split()
    records = [
        {"prompt": " ".join(words[: 1 + n % 5]), "completion": " ".join(words[n % 7 :] * (1 + n % 2))}
        for n in range(24)
    ]
    (folder / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


def flags(folder, out, devices):
    data = {f"--data.{split}_files": folder / "data.jsonl" for split in ("train", "val", "test", "predict")}
    given = {
        "--model.name_or_path": folder / "model",
        "--data.sequence_length": 96,
        "--data.cache_dir": folder / "cache",
        **data,
    }
    given |= {"--model.export_dir": out / "export", "--trainer.default_root_dir": out, "--trainer.devices": devices}
    given |= {
        "--trainer.accelerator": "npu" if ranks.IS_SIMULATED else "cpu",
        "--trainer.enable_progress_bar": False,
        "--trainer.log_every_n_steps": 1,
    }
    return [f"{flag}={value}" for flag, value in given.items()]


def command(*words):
    sys.argv[1:] = []
    main(list(words))


def logged(out, name):
    with next(out.glob("lightning_logs/*/metrics.csv")).open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row.get(name)]


def stock_losses(folder, rows_per_step, steps, **adamw):
    """The same rows in the same order, with stock transformers and one document at a time."""
    data = TextDataModule(
        tokenizer=str(folder / "model"),
        train_files=str(folder / "data.jsonl"),
        sequence_length=96,
        batch_size=rows_per_step,
        cache_dir=str(folder / "cache"),
    )
    windows = []
    for batch in list(data.train_dataloader())[:steps]:
        real = batch["attention_mask"].bool()
        starts = (batch["position_ids"][real] == 0).nonzero()[1:, 0]
        windows.append(
            [[list(zip(*(batch[key][real].tensor_split(starts) for key in ("input_ids", "labels")), strict=True))]]
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    return tiny.train(model, windows, optimizer=torch.optim.AdamW(model.parameters(), **adamw, weight_decay=0))


def test_fit_from_yaml_with_a_strategy_name_in_real_processes(folder, tmp_path):
    words = ["fit", f"--config={EXAMPLES / 'smollm2.yaml'}", *flags(folder, tmp_path, 2), "--trainer.max_steps=2"]
    script = Path(sys.executable).with_name("lightning-seqpar")
    subprocess.run([script, *words], check=True, timeout=180, cwd=tmp_path, env={**os.environ, "OMP_NUM_THREADS": "1"})
    tiny.assert_close(logged(tmp_path, "train_loss"), stock_losses(folder, 1, 2, lr=5e-5)["losses"])
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    loaded = CausalLM.load_from_checkpoint(next(tmp_path.glob("**/*.ckpt"))).model
    tiny.assert_close(exported.state_dict(), loaded.state_dict(), tolerance=0)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "export").eos_token == "</s>"


@pytest.mark.also_simulated
def test_fit_from_yaml_with_a_class_path_on_every_kind_of_parallelism(folder, tmp_path):
    changes = [
        "--trainer.precision=32",
        "--trainer.max_steps=1",
        "--trainer.accumulate_grad_batches=2",
        "--model.warmup_steps=0",
    ]
    changes += ["--trainer.gradient_clip_val=null", "--model.learning_rate=0.01"]
    ranks.run(
        8,
        command,
        "fit",
        f"--config={EXAMPLES / 'large_model.yaml'}",
        *flags(folder, tmp_path, 8),
        *changes,
        timeout=240,
    )
    expected = stock_losses(folder, 4, 1, lr=0.01)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    # Adam turns rounding in a gradient near zero into a whole step.
    tiny.assert_close(dict(exported.named_parameters()), expected["weights"], tolerance=1e-3)
    assert exported.lm_head.weight is exported.model.embed_tokens.weight


@pytest.mark.parametrize(("name", "prefix"), [("validate", "val"), ("test", "test")])
def test_validate_and_test(folder, tmp_path, name, prefix):
    ranks.run(2, command, name, *flags(folder, tmp_path, 2))
    tiny.assert_close(logged(tmp_path, f"{prefix}_loss"), stock_losses(folder, 100, 1)["losses"])


def test_predict_writes_each_record_once_and_never_overwrites(folder, tmp_path):
    strategy = {"class_path": "lightning_seqpar.SequenceParallelStrategy", "init_args": {"context_parallel_size": 2}}
    config = {"trainer": {"strategy": strategy}}
    (tmp_path / "config.yaml").write_text(yaml.dump(config))
    words = ["predict", f"--config={tmp_path / 'config.yaml'}", *flags(folder, tmp_path, 4), "--data.batch_size=5"]
    ranks.run(4, command, *words, f"--predictions.path={tmp_path / 'out.jsonl'}")
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [line["record"] for line in lines] == list(range(24))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    for line in lines:
        ids = torch.tensor(line["input_ids"])
        tiny.assert_close(
            torch.tensor(line["token_log_probs"]),
            model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0],
        )
    records = [json.loads(line) for line in (folder / "data.jsonl").read_text().splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    for line, record in zip(lines, records, strict=True):
        cut = len(line["token_log_probs"]) - line["completion_tokens"]
        # A token that spans both belongs to the completion.
        assert len(tokenizer.decode(line["input_ids"][: cut + 1])) <= len(record["prompt"])
        assert len(tokenizer.decode(line["input_ids"][: cut + 2])) > len(record["prompt"])
        expected = sum(line["token_log_probs"][:cut]), sum(line["token_log_probs"][cut:])
        assert (line["prompt_log_prob"], line["completion_log_prob"]) == pytest.approx(expected)
    assert (
        "exists already"
        in ranks.run(
            1, exit_message, "predict", *flags(folder, tmp_path, 1), f"--predictions.path={tmp_path / 'out.jsonl'}"
        )[0]
    )


def exit_message(*words):
    with pytest.raises(SystemExit) as stopped:
        command(*words)
    return str(stopped.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--data.train_files=absent.jsonl", "absent.jsonl"),
        ("--data.text_field=body", "body"),
        ("--model.loss_reduction=mean", "'mean'"),
        ("--model.name_or_path=/absent", "The model '/absent' cannot be loaded"),
        ("--model.lora.rank=4", "LoraConfig.*'rank'"),
        ("--model.lora.target_modules=[absent]", "LoRA settings do not fit"),
        ("--model.config.rope=1", "`rope`, which LlamaConfig does not have"),
        ("--model.optimizer=Adamant", "'Adamant'"),
        ("--model.optimizer_args.momentum=1", "AdamW refuses.*momentum"),
        ("--model.schedule=cosign", "'cosign'.*cosine"),
        ("--model.warmup_ratio=10", "`warmup_ratio`"),
        ("--dpo.beta=0.1", "DPO needs 'chosen'"),
        ("--dpo.reference=base", "with an adapter"),
    ],
)
def test_a_bad_file_or_field_is_named_without_a_traceback(folder, tmp_path, change, message):
    assert re.search(message, ranks.run(1, exit_message, "fit", *flags(folder, tmp_path, 1), change)[0])


def test_an_error_in_the_librarys_own_code_keeps_its_traceback(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "lightning_seqpar.recipes.data.packing.best_fit", lambda sizes, _: np.zeros((len(sizes), 2), int)
    )
    monkeypatch.setattr(sys, "argv", ["lightning-seqpar"])
    with pytest.raises(ValueError):
        main(["preview", *flags(folder, tmp_path, 1)])


def test_preview_needs_only_the_tokenizer(tmp_path, capsys, monkeypatch):
    words = [
        "preview",
        f"--config={EXAMPLES / 'dpo.yaml'}",
        f"--data.tokenizer={save_tokenizer(tmp_path / 'tokenizer')}",
    ]
    words += ["--model.name_or_path=/absent", f"--data.cache_dir={tmp_path}", "--trainer.devices=99", "--records=1"]
    monkeypatch.chdir(EXAMPLES.parent)
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    main(words)
    printed = capsys.readouterr().out
    assert "year?</s>\n<s>assistant\n[[It has 366 days.</s>]]" in printed and "Record 2" not in printed
    assert re.search(r"document 2 of 2, rejected: \d+ tokens, \d+ targets", printed)
    assert "6 records make 12 documents" in printed and sum(map(int, re.findall(r" (\d+) #", printed))) == 12
    monkeypatch.setenv("FORCE_COLOR", "1")
    main(words)
    assert "\x1b[30;42mIt has 366 days.</s>\x1b[0m" in capsys.readouterr().out


def own_cli(*words):
    sys.argv[1:] = []
    return LightningCLI(CausalLM, TextDataModule, args=list(words)).trainer.strategy.settings.attention


def test_a_users_own_cli(folder, tmp_path):
    words = ["fit", *flags(folder, tmp_path, 2), f"--data.tokenizer={folder / 'model'}", "--trainer.max_steps=1"]
    assert ranks.run(2, own_cli, *words, "--trainer.strategy=seqpar_ulysses") == ["ulysses"] * 2


def test_plan_lists_meshes_prints_usable_yaml_and_draws(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    main(
        [
            "plan",
            str(folder / "model"),
            "--devices=4",
            "--length=96",
            "--data",
            str(folder / "data.jsonl"),
            f"--plot={tmp_path / 'plan.png'}",
        ]
    )
    printed = capsys.readouterr().out
    meshes = {
        tuple(line[1:].split()[:3]) for line in printed.splitlines() if line[1:].split()[:1] in (["1"], ["2"], ["4"])
    }
    assert meshes == {("1", "4", "1"), ("2", "2", "1"), ("1", "2", "2"), ("4", "1", "1"), ("2", "1", "2")}
    config = yaml.safe_load(printed[printed.index("trainer:") : printed.index("Drew")])
    assert config["trainer"]["strategy"]["init_args"] == {
        "context_parallel_size": 4,
        "attention": "ring",
        "layout": "balanced",
    }
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_plan_recommends_more_savings_for_less_memory(tmp_path, capsys):
    transformers.LlamaConfig(num_key_value_heads=8, num_hidden_layers=16).save_pretrained(tmp_path)
    chosen = []
    for memory in ("4000", "80GB", "40", "24", "0.5"):
        main(["plan", str(tmp_path), "--devices=8", "--length=500000", f"--memory={memory}"])
        _, _, advice = capsys.readouterr().out.partition("trainer:")
        options = yaml.safe_load(f"trainer:{advice}")["trainer"]["strategy"]["init_args"] if advice else {}
        settings = SequenceParallelStrategy(**options).settings
        chosen.append((settings.activation_checkpointing, settings.activation_offload) if advice else None)
    assert chosen == [(False, False), ("fast", False), ("lean", False), ("lean", True), None]


def test_plan_prefers_one_flat_group_for_uneven_rows(tmp_path, capsys, monkeypatch):
    transformers.LlamaConfig(num_key_value_heads=8).save_pretrained(tmp_path)
    rows = [[131072], *[[2048] * 64] * 3]
    monkeypatch.setattr("lightning_seqpar.recipes.data.packed_document_lengths", lambda *_, **__: rows)
    main(["plan", str(tmp_path), "--devices=32", "--rows=4", "--data=unread"])
    table, _, advice = capsys.readouterr().out.partition("trainer:")
    waits = {
        tuple(line[1:].split()[:4]): line.split()[-2]
        for line in table.splitlines()[3:]
        if line[:6].strip("* ").isdigit()
    }
    assert float(waits["4", "8", "1", "ring"]) > 3 and float(waits["1", "32", "1", "ring"]) < 1.05
    assert yaml.safe_load(f"trainer:{advice}")["trainer"]["strategy"]["init_args"]["context_parallel_size"] == 32


def test_plan_lists_meshes_for_an_encoder(tmp_path, capsys):
    transformers.ModernBertConfig().save_pretrained(tmp_path)
    main(["plan", str(tmp_path), "--devices=4"])
    assert "context_parallel_size: 4" in capsys.readouterr().out


def bytes_counted(rows, ulysses_size, windows):
    layout, meter = plan_layout(rows, dist.get_world_size()), traffic(dist.group.WORLD)
    before = meter.bytes_sent
    for window in windows:
        q, k, v = (
            torch.ones(1, heads, layout.local_length, 8, device=ranks.device(), requires_grad=True)
            for heads in (9, 3, 3)
        )
        hybrid_attention(q, k, v, layout=layout, group=None, ulysses_size=ulysses_size, window=window).sum().backward()
    return meter.bytes_sent - before


@pytest.mark.parametrize("ulysses_size", [1, 2, 4])
def test_planned_traffic_is_what_the_transport_counts(ulysses_size):
    sizes = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3, "num_hidden_layers": 2}
    config = transformers.Qwen2Config(
        **sizes, use_sliding_window=True, sliding_window=20, layer_types=["sliding_attention", "full_attention"]
    )
    rows = [[150, 7, 60, 33]]
    planned, _ = plan.costs(plan.Model.of(config), plan_layout(rows, 4), 1, ulysses_size, 4)
    assert ranks.run(4, bytes_counted, rows, ulysses_size, [20, None]) == planned.tolist()
