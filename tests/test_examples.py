"""Every example runs as it is, and trains as its model does in one process with none of the library."""

import importlib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from examples.grpo import roll_out
from tests import fitting, ranks, tiny


def log_probs(model, batch):
    logits = model(input_ids=batch["input_ids"], attention_mask=batch.get("attention_mask")).logits
    return -F.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none")


def finetune(module, batch):
    return module.model(**batch).loss


def dpo(module, batch):
    ratios = [(log_probs(module.model, half) - log_probs(module.reference, half)).sum(1) for half in batch.values()]
    return -F.logsigmoid(0.1 * (ratios[0] - ratios[1])).mean()


def grpo(module, prompt):
    rollout = roll_out(module.model, prompt)
    answers = log_probs(module.model, {**rollout, "labels": rollout["input_ids"]})[:, len(prompt) - 1 :]
    return -((answers - answers.detach()).exp() * rollout["advantages"][:, None]).mean()


def encoder(module, batch):
    inputs = {key: value for key, value in batch.items() if key != "topic"}
    output, real = module.model(**inputs, output_hidden_states=True), batch["attention_mask"][..., None]
    mean = (output.hidden_states[-1] * real).sum(1) / real.sum(1)
    return output.loss + F.cross_entropy(module.classifier(mean), batch["topic"])


def plain_torch(module, batch):
    return F.nll_loss(module.model(*batch), batch[1].flatten())


def diffusion(module, batch):
    video, caption = batch
    time, noise = torch.rand(len(video), 1, 1), torch.randn_like(video)
    return F.mse_loss(module.model(video.lerp(noise, time), time, caption), noise - video)


def hybrid(module, batch):
    return tiny.token_mean(module.model, [[[(ids, ids) for ids in batch["input_ids"][0].split([37, 51, 40])]]])


REFERENCES = {each.__name__: each for each in (finetune, dpo, grpo, encoder, plain_torch, diffusion, hybrid)}


def example(name):
    return importlib.import_module(f"examples.{name}")


def fit(name, **options):
    module, batches = example(name).build()
    return fitting.fit(module, batches, "seqpar_ring", **options)


def run_main(name):
    example(name).main()


def test_every_example_has_a_reference():
    scripts = {path.stem for path in (Path(__file__).parents[1] / "examples").glob("*.py")}
    assert scripts - {"__init__", "small"} == set(REFERENCES)


@pytest.mark.parametrize("name", REFERENCES)
@pytest.mark.parametrize("world", [2, 4])
@pytest.mark.also_simulated
def test_example_matches_one_process(name, world):
    if name in ("grpo", "diffusion") and ranks.DEVICE_TYPE != "cpu":
        pytest.skip("The reference draws its random numbers on the CPU.")
    module, batches = example(name).build()
    expected = tiny.without_prefix(tiny.train(module, batches, REFERENCES[name]))
    tiny.assert_trained_alike(ranks.run(world, fit, name), expected)
    if name == "dpo":
        assert expected["losses"][0] == pytest.approx(0.693147)


@pytest.mark.parametrize("name", REFERENCES)
def test_example_runs_and_passes_the_check_in_bf16(name):
    if ranks.DEVICE_TYPE == "cpu":
        ranks.run(2, run_main, name)
    for result in ranks.run(2, fit, name, precision="bf16-mixed"):
        assert torch.stack(result["losses"]).isfinite().all()
