"""Each extra does its job with nothing else installed, started as a user starts it."""

import re
from pathlib import Path

import huggingface_hub
import pytest
import torch

from tests import ranks, tiny
from tests.environments import Environment
from tests.recipes.test_command import EXAMPLES, logged

COMMAND = "-m", "lightning_seqpar"
SCRIPT = """
import sys
import lightning as L, torch, transformers
from lightning_seqpar import SequenceParallelMixin

class Module(SequenceParallelMixin, L.LightningModule):
    def configure_model(self):
        self.model = transformers.AutoModelForCausalLM.from_pretrained("model")

    def training_step(self, batch, batch_idx):
        loss = self.model(**batch).loss
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)

trainer = L.Trainer(accelerator=sys.argv[1], devices=2, strategy="seqpar", max_epochs=1, log_every_n_steps=1)
trainer.fit(Module(), torch.utils.data.DataLoader(torch.load("batches.pt"), batch_size=None))
"""


@pytest.fixture(scope="module")
def core(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("core"))


def test_the_core_has_no_transformers_and_says_what_a_command_needs(core, tmp_path):
    assert "No module named 'transformers'" in core.run("-c", "import transformers", cwd=tmp_path).stderr
    assert "Install the extra: `lightning-seqpar[cli]`" in core.run(*COMMAND, "fit", cwd=tmp_path).stderr


def test_the_demo(core, tmp_path):
    printed = core.output(*COMMAND, "demo", "--steps=5", cwd=tmp_path)
    assert "5/5" in printed and "equal at every step" in printed
    assert not list(tmp_path.iterdir())


@pytest.mark.also_simulated
def test_doctor(core, tmp_path):
    """On the simulated device this is the `npu` extra, whose one package the device stands in for."""
    size = 2 if ranks.DEVICE_TYPE == "cpu" or ranks.IS_SIMULATED else torch.accelerator.device_count()
    printed = core.output(*COMMAND, "doctor", f"--devices={size}", cwd=tmp_path)
    kernel = {"cuda": "efficient"}.get(ranks.DEVICE_TYPE, ranks.DEVICE_TYPE)
    for row in (f"kernel {kernel}", "kernel portable", "loss", "FSDP step", *["ring", "Ulysses"] * (size > 1)):
        assert re.search(rf"^{row} +\d\.\de-\d\d .* \d+%", printed, re.MULTILINE), printed
    assert f"{size} x {ranks.DEVICE_TYPE}" in printed and f"torch {torch.__version__}" in printed
    assert ("GB/s" in printed) == (size > 1) and not list(tmp_path.iterdir())


BROKEN = """
import torch
from lightning_seqpar.attention import groups
from lightning_seqpar.recipes.command import main

right = groups._backward
groups._backward = lambda *args: [x if x is None else x * (1 + torch.distributed.get_rank()) for x in right(*args)]
if __name__ == "__main__":
    main(["doctor", "--accelerator=cpu"])
"""


@pytest.mark.exhaustive
def test_doctor_fails_on_a_mismatch_and_on_devices_that_are_not_there(core, tmp_path):
    (tmp_path / "broken.py").write_text(BROKEN)
    result = core.run("broken.py", cwd=tmp_path)
    assert result.returncode == 1 and "Everything matches" not in result.stdout
    named = set(re.findall(r"^(\w+) .*MISMATCH on rank", result.stdout, re.MULTILINE))
    assert named == {"kernel", "ring", "Ulysses", "FSDP"}
    assert (
        "`--devices 99` cannot"
        in core.run(*COMMAND, "doctor", "--accelerator=cuda", "--devices=99", cwd=tmp_path).stderr
    )


@pytest.mark.simulated
def test_transformers_extra_with_a_users_own_script(tmp_path):
    steps = [tiny.rows([5, 24], seed=seed) for seed in range(2)]
    tiny.model().save_pretrained(tmp_path / "model")
    torch.save([tiny.collate(rows) for rows in steps], tmp_path / "batches.pt")
    (tmp_path / "train.py").write_text(SCRIPT)
    environment = Environment(tmp_path / "venv", "transformers")
    assert environment.run("-c", "import accelerate", cwd=tmp_path).returncode
    environment.output("train.py", "npu", cwd=tmp_path)
    tiny.assert_close(logged(tmp_path, "train_loss"), tiny.train(tiny.model(), [[rows] for rows in steps])["losses"])


def test_plot_extra_draws_a_plan(tmp_path):
    tiny.model().config.save_pretrained(tmp_path / "model")
    words = "plan", "model", "--devices=2", "--length=96", "--plot=plan.png"
    Environment(tmp_path / "venv", "plot").output(*COMMAND, *words, cwd=tmp_path)
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.simulated
@pytest.mark.timeout(600)
def test_cli_extra_runs_the_readmes_command_as_the_cpu_does(tmp_path):
    try:
        huggingface_hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    except OSError as error:
        pytest.skip(f"The model cannot be downloaded: {error}")
    # Two ranks of this model need the memory.
    ranks.stop_all()
    environment, losses = Environment(tmp_path / "venv", "cli"), {}
    for accelerator, devices in (("npu", 2), ("cpu", 1)):
        words = {"data.train_files": Path(EXAMPLES.parent, "docs", "*.md"), "data.sequence_length": 128}
        words |= {"data.cache_dir": tmp_path / "cache", "model.export_dir": "null", "trainer.max_steps": 3}
        words |= {"trainer.accelerator": accelerator, "trainer.devices": devices, "trainer.enable_checkpointing": False}
        (folder := tmp_path / accelerator).mkdir()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SEQPAR_ALLOW_CPU", "1")
            flags = [f"--{name}={value}" for name, value in words.items()]
            printed = environment.output(*COMMAND, "fit", "--config", EXAMPLES / "smollm2.yaml", *flags, cwd=folder)
        assert f"kernel {accelerator}" in printed or "kernel torch" in printed
        losses[accelerator] = logged(folder, "train_loss")
    assert len(losses["cpu"]) == 3
    tiny.assert_close(losses["npu"], losses["cpu"])
