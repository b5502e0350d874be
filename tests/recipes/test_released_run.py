"""`released/` holds the settings, the log and the checkpoint of step 2 from a run of 4 steps with release 0.1.0."""

import csv
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from lightning_seqpar.recipes.causal_lm import CausalLM
from tests import ranks, tiny
from tests.recipes.test_command import EXAMPLES, command, logged
from tests.recipes.test_data import TEMPLATE, save_tokenizer

RELEASED = Path(__file__).with_name("released")


def lay_out_inputs(folder):
    save_tokenizer(folder / "model")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    tiny.model(vocab_size=300, tie_word_embeddings=True, max_position_embeddings=256, **sizes).save_pretrained(
        folder / "model"
    )
    shutil.copy(EXAMPLES / "data" / "chats.jsonl", folder)


def resume(folder, *flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        words = f"--config={RELEASED / 'config.yaml'}", f"--ckpt_path={RELEASED / 'step=2.ckpt'}"
        command("fit", *words, f"--trainer.accelerator={ranks.DEVICE_TYPE}", "--trainer.devices=2", *flags)


def resume_with_a_warning(*args):
    with pytest.warns(UserWarning, match="may repeat or skip"):
        resume(*args)


def test_it_resumes_from_its_own_settings_and_goes_on_as_it_did(tmp_path):
    lay_out_inputs(tmp_path)
    ranks.run(2, resume, tmp_path)
    with (RELEASED / "metrics.csv").open() as file:
        tiny.assert_close(
            logged(tmp_path, "train_loss"), [float(row["train_loss"]) for row in csv.DictReader(file)][2:]
        )


def test_it_resumes_where_the_targets_have_changed_since(tmp_path):
    lay_out_inputs(tmp_path)
    save_tokenizer(tmp_path / "model", template="x" + TEMPLATE)
    ranks.run(1, resume_with_a_warning, tmp_path, "--trainer.devices=1")
    assert len(logged(tmp_path, "train_loss")) == 2


def test_it_loads_and_exports(tmp_path, monkeypatch):
    lay_out_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)
    command("export", str(RELEASED / "step=2.ckpt"), "out")
    saved = torch.load(RELEASED / "step=2.ckpt")["state_dict"]
    tiny.assert_close(CausalLM.load_from_checkpoint(RELEASED / "step=2.ckpt").state_dict(), saved, 0)
    exported = transformers.AutoModelForCausalLM.from_pretrained("out").state_dict()
    tiny.assert_close({f"model.{name}": x for name, x in exported.items()}, saved, 0)
