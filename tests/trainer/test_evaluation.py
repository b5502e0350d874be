"""Validation, test and prediction."""

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import BasePredictionWriter
from torch.utils.data import DataLoader

from lightning_seqpar import Perplexity, TokenAccuracy, TokenLoss, current_shard
from tests import fitting, ranks, tiny

ROWS = tiny.rows([37], [(16, 3)], [9, 12], [(11, 0)], [26])
MESHES = [
    (1, "auto"),
    (2, {}),
    (4, {}),
    (4, {"context_parallel_size": 2}),
    (4, {"context_parallel_size": 2, "fsdp": True}),
    (4, {"context_parallel_size": 1, "tensor_parallel_size": 2}),
    (4, {"tensor_parallel_size": 2, "tensor_sequence_parallel": True, "fsdp": True}),
]


def loader():
    return DataLoader(ROWS, collate_fn=tiny.collate)


class Evaluates(fitting.LanguageModel):
    def __init__(self):
        super().__init__(tiny.model())
        own = {"loss": TokenLoss(), "perplexity": Perplexity(), "accuracy": TokenAccuracy()}
        self.own, self.samples, self.tokens = (
            torch.nn.ModuleDict(own),
            torchmetrics.SumMetric(),
            torchmetrics.SumMetric(),
        )

    def validation_step(self, batch, batch_idx):
        output = self.model(**batch)
        for name, metric in self.own.items():
            metric(output.logits, batch["shift_labels"])
            self.log(name, metric)
        self.samples.update(len(batch["input_ids"]))
        self.tokens.update(current_shard().valid.float())
        self.log_dict({"samples": self.samples, "tokens": self.tokens})
        self.log("logged samples", 1.0, reduce_fx="sum", sync_dist=True)
        self.log("batch loss", output.loss, sync_dist=True)
        self.log("stepwise", output.loss, on_step=True, sync_dist=True)
        self.log("own batch loss", output.loss)

    test_step = validation_step

    def on_validation_end(self):
        self.first = getattr(self, "first", None) or {k: float(v) for k, v in self.trainer.callback_metrics.items()}


def evaluate(strategy):
    module, trainer = Evaluates(), fitting.trainer(strategy, num_sanity_val_steps=-1, max_steps=1)
    results = [trainer.validate(module, loader(), verbose=False)[0], trainer.test(module, loader(), verbose=False)[0]]
    module.first = None
    trainer.fit(module, loader(), loader())
    return [*results, module.first]


@pytest.mark.parametrize(("world", "strategy"), MESHES)
def test_every_sample_and_token_counts_once(world, strategy):
    model = tiny.model()
    logits = torch.cat([model(ids[None]).logits[0, :-1] for row in ROWS for ids, _ in row])
    targets = torch.cat([labels[1:] for row in ROWS for _, labels in row])
    loss = F.cross_entropy(logits, targets)
    expected = {
        "loss": loss,
        "perplexity": loss.exp(),
        "accuracy": (logits.argmax(-1) == targets).sum() / (targets >= 0).sum(),
        "samples": 5,
        "logged samples": 5,
        "tokens": 111,
        "batch loss": tiny.batch_mean(model, [[row] for row in ROWS]),
    }
    expected["stepwise_epoch"] = expected["batch loss"]
    if "context_parallel_size" not in strategy:
        expected["own batch loss"] = expected["batch loss"]
    for stages in ranks.run(world, evaluate, strategy):
        for logged in stages:
            tiny.assert_close({name: logged[name] for name in expected}, expected)


def test_accuracy_counts_the_highest_logit():
    metric = TokenAccuracy()
    assert metric(torch.eye(4)[None], torch.tensor([[0, 1, 0, -100]])) == pytest.approx(2 / 3)
    assert metric(torch.zeros(1, 2, 4), torch.tensor([[0, 3]])) == 0.5
    assert metric.compute() == pytest.approx(0.6)


class Predicts(fitting.Base):
    def predict_step(self, batch, batch_idx):
        def note_length(module, args):
            self.local_length = args[0].shape[1]

        with self.model.model.layers[0].mlp.register_forward_pre_hook(note_length):
            output = self.model(**batch, output_hidden_states=True)
        # As wide as a shard is long, and not a shard.
        pooled = self.sequence_sum(output.hidden_states[-1])[:, : self.local_length]
        return {"logits": output.logits, "ids": batch["input_ids"], "pooled": pooled}


class Writer(BasePredictionWriter):
    def __init__(self):
        super().__init__("batch_and_epoch")
        self.batches, self.all = [], []

    def write_on_batch_end(self, trainer, module, prediction, batch_indices, *args):
        self.batches += batch_indices

    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        self.all += [index for batch in batch_indices[0] for index in batch]


def predict(strategy):
    module, writer = Predicts(tiny.model()), Writer()
    predictions = fitting.trainer(strategy, callbacks=[writer]).predict(module, loader())
    return predictions, writer.batches, writer.all, module.local_length


@pytest.mark.parametrize(("world", "strategy"), MESHES[1:5])
@pytest.mark.also_simulated
def test_predictions_are_whole_in_order_and_written_once(world, strategy):
    results, model = ranks.run(world, predict, strategy), tiny.model()
    size = strategy.get("context_parallel_size", world)
    assert sorted(index for _, batches, _, _ in results for index in batches) == list(range(5))
    assert sorted(index for _, _, everything, _ in results for index in everything) == list(range(5))
    assert results[0][3] == -(-26 // size)
    for rank, (predictions, *_) in enumerate(results):
        for row, prediction in zip(ROWS[rank // size :: world // size], predictions, strict=True):
            ids = tiny.collate([row])["input_ids"]
            assert torch.equal(prediction["ids"], ids) and prediction["pooled"].shape == (1, -(-ids.shape[1] // size))
            tiny.assert_close(prediction["logits"], torch.cat([model(each[None]).logits for each, _ in row], 1))


def validate_uneven(strategy):
    trainer = fitting.trainer(strategy)
    batches = fitting.Batches([tiny.collate([row]) for row in (ROWS * 2)[:9]], trainer)
    return trainer.validate(Evaluates(), batches, verbose=False)[0]["samples"]


@pytest.mark.parametrize("fsdp", [False, True])
def test_streams_of_different_lengths_finish(fsdp):
    assert ranks.run(4, validate_uneven, {"context_parallel_size": 2, "fsdp": fsdp}) == [9] * 4


def train_after_inference_mode():
    module, trainer = Evaluates(), fitting.trainer()
    batch = tiny.collate(ROWS[:1])
    with pytest.MonkeyPatch.context() as patch:
        # Lightning picks inference mode on every backend but gloo.
        patch.setattr("lightning.pytorch.loops.utilities._distributed_is_initialized", lambda: False)
        trainer.validate(module, fitting.SizedBatches([batch], trainer), verbose=False)
    return fitting.fit(module, [batch])


def test_evaluation_in_inference_mode_leaves_nothing_that_training_trips_on():
    tiny.assert_trained_alike(ranks.run(2, train_after_inference_mode), tiny.train(tiny.model(), [[ROWS[:1]]]))
