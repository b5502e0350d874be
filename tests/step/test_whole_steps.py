"""Ordinary lines in a step, which see the whole batch."""

import collections
import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_seqpar import Field, current_shard
from lightning_seqpar.step import recomputation
from tests import fitting, ranks, tiny
from tests.models.handwritten import WIDTH, SmallBlock, SmallGPT

ROWS = [tiny.rows([(21, targets)], seed=targets) for targets in (20, 14, 9, 3)]
BATCHES = [tiny.collate(rows) for rows in ROWS]


def stock_loss(model, batch):
    return model(**batch).loss


class Logs(fitting.Base):
    def __init__(self):
        super().__init__(tiny.model(), tokens=torchmetrics.SumMetric(), outputs=collections.defaultdict(list))

    def test_step(self, batch, batch_idx):
        output, targets = self.model(**batch), batch["labels"][:, 1:]
        self.outputs["losses"].append(output.loss.cpu())
        self.outputs["keys"].append(sorted(batch))
        self.tokens((batch["input_ids"] > 0).sum())
        self.log("tokens", self.tokens)
        self.log("top", (output.logits[:, :-1].argmax(-1) > 48).float().mean())
        self.log("targets", (targets >= 0).sum().float(), reduce_fx="sum", sync_dist=True)

    def predict_step(self, batch, batch_idx):
        return self.model.model(batch["input_ids"]).last_hidden_state.mean(1)


def evaluate():
    module, trainer = Logs(), fitting.trainer()
    logged = trainer.test(module, DataLoader(BATCHES, None), verbose=False)[0]
    return logged, dict(module.outputs), trainer.predict(module, DataLoader(BATCHES, None))


def test_logs_metrics_lists_and_predictions_are_those_of_one_device():
    model = tiny.model()
    top = torch.stack([(model(**batch).logits[:, :-1].argmax(-1) > 48).float().mean() for batch in BATCHES]).mean()
    for logged, outputs, predictions in ranks.run(2, evaluate):
        tiny.assert_close(logged, {"tokens": 84, "top": top, "targets": 46})
        tiny.assert_close(outputs["losses"], [stock_loss(model, batch) for batch in BATCHES])
        assert outputs["keys"] == [["input_ids", "labels"]] * 4
        tiny.assert_close(predictions, [model.model(batch["input_ids"]).last_hidden_state.mean(1) for batch in BATCHES])


class Combines(fitting.Base):
    def training_step(self, batch, batch_idx):
        losses = [self.model(**half).loss for half in batch.values()]
        self.values = [*getattr(self, "values", []), losses[0].detach().cpu()]
        return COMBINATIONS[self.form](*losses)


COMBINATIONS = {
    "linear": lambda a, b: (0.5 * a + torch.stack([b]).sum()) / 2,
    "a margin": lambda a, b: -F.logsigmoid(a - b),
    "its own weight": lambda a, b: a * a.detach() + b,
}
# The halves' counts are equal in the first pair, and differ in the second.
PAIRS = [(ROWS[0], tiny.rows([(21, 20)], seed=7)), (ROWS[2], ROWS[3])]


def combine(form):
    module = Combines(tiny.model(), form=form)
    batches = [{"a": tiny.collate(a), "b": tiny.collate(b)} for a, b in PAIRS]
    return fitting.fit(module, batches, accumulate_grad_batches=2) | {"values": module.values}


@pytest.mark.parametrize("form", COMBINATIONS)
def test_the_loss_keeps_its_value_and_only_a_linear_use_is_weighted_by_tokens(form):
    def objective(model, pairs):
        if form == "linear":
            return COMBINATIONS[form](*(tiny.token_mean(model, halves) for halves in zip(*pairs, strict=True)))
        return sum(COMBINATIONS[form](*(tiny.token_mean(model, [half]) for half in pair)) for pair in pairs) / 2

    expected = tiny.train(tiny.model(), [PAIRS], objective)
    for result in ranks.run(2, combine, form):
        tiny.assert_close(result["gradients"], expected["gradients"])
        tiny.assert_close(result["values"], [tiny.token_mean(tiny.model(), [a]) for a, _ in PAIRS])


def balanced(model, batch):
    """As GradNorm does: a loss is weighted by the size of its own gradient."""
    output = model(**batch, output_hidden_states=True)
    inputs = model.lm_head.weight, output.hidden_states[1]
    by_weight, by_state = torch.autograd.grad(output.loss, inputs, retain_graph=True)
    return output.loss * (by_weight.norm() + by_state[:, 5:].norm())


class Steps(fitting.Base):
    def training_step(self, batch, batch_idx):
        return self.step(self.model, batch)


def test_autograd_grad_inside_a_step():
    results = ranks.run(3, fitting.fit_tiny, BATCHES[:1], module=Steps, attributes={"step": balanced})
    tiny.assert_trained_alike(results, tiny.train(tiny.model(), BATCHES[:1], balanced))


class Later(fitting.LanguageModel):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.global_rank == 0:
            self.read = outputs["logits"].cpu()
        self.teacher = getattr(self, "teacher", None) or tiny.model(seed=1).requires_grad_(False).to(self.device)

    def training_step(self, batch, batch_idx):
        if batch_idx:
            self.taught = self.teacher(**batch).loss.cpu()
            self.copy, self.file = [copy.deepcopy(self.model)], io.BytesIO()
            torch.save(self.model, self.file)
            self.model.config.to_json_string()
        output = self.model(**batch)
        return {"loss": output.loss, "logits": output.logits.detach()}


def fit_later():
    module = Later(tiny.model())
    fitting.fit(module, BATCHES[:2])
    is_clean = not any("forward" in vars(each) or "__getstate__" in vars(each) for each in module.copy[0].modules())
    is_clean &= (
        b"seqpar" not in module.file.getvalue().lower() and module.copy[0].config._attn_implementation == "eager"
    )
    return getattr(module, "read", None), module.taught, is_clean


def test_returned_logits_a_model_added_later_and_copies_made_in_the_run():
    model, results = tiny.model(), ranks.run(2, fit_later)
    tiny.train(model, BATCHES[:1], stock_loss)
    tiny.assert_close(results[0][0], model(**BATCHES[1]).logits)
    for _, taught, is_clean in results:
        tiny.assert_close(taught, stock_loss(tiny.model(seed=1), BATCHES[1]))
        assert is_clean


def test_dynamic_rope_follows_the_longest_row_of_all_data_ranks():
    model = {
        "max_position_embeddings": 16,
        "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e2, "factor": 4.0},
    }
    rows = tiny.rows([28], [9, 9, 10])
    together = tiny.collate(rows)
    together["labels"] = together["labels"].masked_fill(together["position_ids"] == 0, -100)
    expected = tiny.train(tiny.model(**model), [together | {"use_cache": False}], stock_loss)
    halves = [tiny.collate([row]) for row in rows]
    for world in (2, 4):
        for result in ranks.run(world, fitting.fit_tiny, halves, {"context_parallel_size": world // 2}, model=model):
            tiny.assert_close(result["gradients"], expected["gradients"])


class NoisyBlock(SmallBlock):
    def forward(self, x):
        self.drawn.append(
            {"sample": torch.rand(len(x), 1, 1).tolist(), "token": torch.randn_like(x)[0, 0, :4].tolist()}
        )
        return super().forward(x)


def draw_in_a_block():
    model = SmallGPT(NoisyBlock)
    model.body.blocks[1].drawn = []
    fitting.fit(Steps(model, step=lambda model, batch: model(*batch)[1]), [(BATCHES[0]["input_ids"].repeat(3, 1),) * 2])
    return model.body.blocks[1].drawn, torch.rand(()).item()


def test_noise_for_a_sample_is_shared_and_noise_for_a_token_is_not():
    ((first,), after), ((second,), other_after) = ranks.run(2, draw_in_a_block)
    assert first["sample"] == second["sample"] and first["token"] != second["token"] and after == other_after


def test_a_router_with_jitter_trains():
    model = {
        "family": "mixtral",
        "num_local_experts": 4,
        "router_jitter_noise": 1e-4,
        "experts_implementation": "eager",
    }
    expected = tiny.train(tiny.model(**model), BATCHES[:1], stock_loss)
    tiny.assert_close(ranks.run(2, fitting.fit_tiny, BATCHES[:1], model=model)[0]["losses"], expected["losses"], 1e-3)


def sometimes(model, batch):
    """The first batch leaves out a block, and no batch uses the spare layer."""
    x = model["embedding"](batch["input_ids"])
    for block in model["blocks"][: 1 + int((batch["labels"] >= 0).sum() < 20)]:
        x = checkpoint(block, x, use_reentrant=True)
    return x.square().mean()


def with_spare_parts():
    torch.manual_seed(0)
    parts = {"embedding": nn.Embedding(tiny.VOCABULARY, WIDTH), "blocks": nn.ModuleList([SmallBlock(), SmallBlock()])}
    return nn.ModuleDict(parts | {"spare": nn.Linear(2, 2)})


def fit_with_spare_parts(strategy, **options):
    return fitting.fit(Steps(with_spare_parts(), step=sometimes), BATCHES, strategy, **options)


@pytest.mark.parametrize(("strategy", "accumulate"), [({}, 1), ({}, 2), ({"context_parallel_size": 1}, 1)])
def test_parameters_that_a_step_or_a_data_rank_does_not_use(strategy, accumulate):
    each = 2 if strategy else accumulate
    steps = [BATCHES[start : start + each] for start in range(0, 4, each)]
    expected = tiny.train(
        with_spare_parts(), steps, lambda model, step: sum(sometimes(model, batch) for batch in step) / each
    )
    tiny.assert_trained_alike(
        ranks.run(2, fit_with_spare_parts, strategy, accumulate_grad_batches=accumulate), expected
    )


class ShardsEmbeddings(fitting.Base):
    batch_spec = "manual"

    def training_step(self, batch, batch_idx):
        embedded = self.model.get_input_embeddings()(batch["input_ids"])
        self.alive = [*getattr(self, "alive", []), weakref.ref(embedded)]
        return self.model(**self.shard_batch({"inputs_embeds": embedded, "labels": batch["labels"]})).loss


def shard_embeddings():
    module = ShardsEmbeddings(tiny.model())
    fitting.enable_checkpointing(module.model)
    result = fitting.fit(module, BATCHES)
    gc.collect()
    return result | {"alive": sum(each() is not None for each in module.alive)}


def test_a_sharded_tensor_with_a_gradient_is_freed_under_checkpointing():
    results = ranks.run(2, shard_embeddings)
    tiny.assert_trained_alike(results, tiny.train(tiny.model(), BATCHES, stock_loss))
    assert [result["alive"] for result in results] == [0, 0]


def test_the_self_test_notices_hooks_that_do_not_work(monkeypatch):
    recomputation.require_working_hooks.__wrapped__()
    monkeypatch.setattr(torch.autograd, "_get_sequence_nr", lambda: 0)
    with pytest.raises(RuntimeError, match="recomputed code does not find the shard"):
        recomputation.require_working_hooks.__wrapped__()


class OnShards(fitting.Base):
    batch_spec = {"labels": Field(fill=-100)}

    def __init__(self, model, line):
        super().__init__(model, line=line, tokens=torchmetrics.SumMetric())

    def setup(self, stage):
        if self.line == "a declared metric":
            self.tokens.process_group = self.device_mesh.get_group("data_context")

    def test_step(self, batch, batch_idx):
        output = self.model(**batch)
        if "metric" in self.line:
            self.tokens(current_shard().valid.sum())
            self.log("value", self.tokens)
        elif self.line == "a logged mean":
            self.log("value", output.logits.mean())
        own = {"best": output.logits.argmax(-1)} if self.line == "a returned shard" else {}
        return {
            "loss": output.logits.mean() if self.line == "a returned mean" else output.loss,
            "logits": output.logits,
            **own,
        }

    def on_test_batch_end(self, outputs, batch, batch_idx):
        self.outputs = outputs

    def predict_step(self, batch, batch_idx):
        logits = self.model(**batch).logits
        results = {"a pooled shard": logits.mean(1), "an undeclared shard": logits.argmax(-1)}
        results["a shard that is equal on all ranks"] = torch.zeros_like(logits).transpose(1, 2)
        if self.line == "a mean beside a gather":
            return logits.mean(1), self.gather_sequence(logits)
        if self.line in results:
            return results[self.line]
        return logits, batch["input_ids"], self.gather_sequence(logits.argmax(-1))


def on_shards(line, stage):
    return getattr(fitting.trainer(), stage)(OnShards(tiny.model(), line), DataLoader(BATCHES[:1], None))[0]


@pytest.mark.parametrize(
    ("line", "stage", "message"),
    [
        ("a logged mean", "test", "logs as 'value' differs between the ranks"),
        ("a returned mean", "test", "returns ['loss'] differs between the ranks"),
        ("a metric", "test", "set its `process_group`"),
        ("a returned shard", "test", "returns ['best'] differs between the ranks"),
        ("a pooled shard", "predict", "never left its shard"),
        ("a shard that is equal on all ranks", "predict", "never left its shard"),
        ("a mean beside a gather", "predict", "`predict_step` returns [0] differs"),
        ("an undeclared shard", "predict", "Return `self.gather_sequence(x)`"),
    ],
)
def test_a_step_on_shards_is_refused_where_it_would_have_to_be_guessed_at(line, stage, message):
    assert all(message in each for each in ranks.errors(2, on_shards, line, stage))


def test_a_step_on_shards_that_declares_what_it_has():
    assert ranks.run(2, on_shards, "a declared metric", "test") == [{"value": 21}] * 2
    logits = tiny.model()(**BATCHES[0]).logits
    tiny.assert_close(
        ranks.run(2, on_shards, "", "predict"), [(logits, BATCHES[0]["input_ids"], logits.argmax(-1))] * 2
    )
