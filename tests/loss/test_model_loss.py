"""The loss and the logits that a transformers model returns inside a step."""

import pytest
import torch
import torch.nn.functional as F

from lightning_seqpar import Field, TokenAccuracy, TokenLoss
from tests import fitting, ranks, tiny
from tests.memory import LiveBytes, saved_activations
from tests.trainer.test_model_parallel import TP, with_lora

ROWS = tiny.rows([5, 1, (19, 6), 7], [(20, 3), 9])
BATCH = tiny.collate(ROWS)


def head_variant(name):
    if name == "lora":
        return with_lora(["lm_head"])
    families = {
        "scale": {"family": "cohere", "logit_scale": 0.0625},
        "softcap": {"family": "gemma2", "head_dim": 8, "final_logit_softcapping": 2.0},
    }
    model = tiny.model(**families.get(name, {"tie_word_embeddings": name == "tied"}))
    model.lm_head.requires_grad_(name != "frozen")
    if name == "bias":
        model.lm_head.bias = torch.nn.Parameter(torch.linspace(-1, 1, tiny.VOCABULARY))
    return model


def fit_variant(name, strategy):
    return fitting.fit(fitting.LanguageModel(head_variant(name), loss_chunk_size=7), [BATCH] * 2, strategy)


@pytest.mark.parametrize("strategy", [{}, {"fsdp": True}, TP])
@pytest.mark.parametrize("name", ["scale", "softcap", "bias", "tied", "frozen", "lora"])
@pytest.mark.abridged
def test_the_models_own_head_is_honoured(name, strategy):
    tiny.assert_trained_alike(ranks.run(2, fit_variant, name, strategy), tiny.train(head_variant(name), [[ROWS]] * 2))


def test_label_smoothing_and_z_loss():
    def objective(model, rows):
        logits = torch.cat([model(ids[None]).logits[0, :-1] for row in rows for ids, _ in row])
        targets = torch.cat([labels[1:] for row in rows for _, labels in row])
        return (
            F.cross_entropy(logits, targets, label_smoothing=0.1)
            + 0.01 * logits[targets >= 0].logsumexp(-1).square().mean()
        )

    results = ranks.run(2, fitting.fit_tiny, [BATCH], attributes={"label_smoothing": 0.1, "z_loss": 0.01})
    tiny.assert_trained_alike(results, tiny.train(tiny.model(), [ROWS], objective))


class Weighted(fitting.Base):
    batch_spec = {"weights": Field(shift=True)}

    def training_step(self, batch, batch_idx):
        losses = -self.token_log_probs(self.model, batch) * batch["weights"]
        return (
            self.sequence_sum(losses, per_document=True).square().mean()
            + self.sequence_sum(losses) @ batch["advantages"]
        )


@pytest.mark.parametrize("remove_padding", [False, True])
def test_weights_shift_with_the_labels_and_sum_by_row_and_by_document(remove_padding):
    batch = BATCH | {"weights": torch.rand(BATCH["labels"].shape) / 10, "advantages": torch.tensor([0.5, -2.0])}

    def objective(model, rows):
        sums = []
        for row, weights in zip(rows, batch["weights"], strict=True):
            parts = weights[: sum(len(ids) for ids, _ in row)].split([len(ids) for ids, _ in row])
            losses = [
                F.cross_entropy(model(ids[None]).logits[0, :-1], labels[1:], reduction="none") for ids, labels in row
            ]
            sums.append(torch.stack([loss @ part[1:] for loss, part in zip(losses, parts, strict=True)]))
        return torch.cat(sums).square().mean() + torch.stack([each.sum() for each in sums]) @ batch["advantages"]

    results = ranks.run(3, fitting.fit_tiny, [batch], {"remove_padding": remove_padding}, module=Weighted)
    tiny.assert_trained_alike(results, tiny.train(tiny.model(), [ROWS], objective))


class Measured(fitting.Base):
    def training_step(self, batch, batch_idx):
        with saved_activations(self) as saved, LiveBytes() as memory:
            output = self.model(**batch)
            for metric in (TokenLoss(), TokenAccuracy()):
                metric.to(self.device)(output.logits, batch["shift_labels"])
        self.measured = sum(saved.values()), memory.largest
        return output.loss


def measure(model, length, strategy=None):
    module = Measured(tiny.model(**model), loss_chunk_size=64)
    fitting.fit(module, [tiny.collate(tiny.rows([length]))], {"verify": False, **(strategy or {})})
    return module.measured


def test_neither_the_loss_nor_the_metrics_hold_full_logits():
    for _, largest in ranks.run(2, measure, {"vocab_size": 8000, "tie_word_embeddings": True}, 1024):
        assert largest == 64 * 8000 * 4


@pytest.mark.parametrize("model", [{}, {"family": "lfm2", "layer_types": ["conv", "full_attention"]}])
@pytest.mark.parametrize("attention", ["ring", "ulysses"])
def test_saved_activations_shrink_with_the_group(model, attention):
    alone = ranks.run(1, measure, model, 512)[0][0]
    for saved, _ in ranks.run(4, measure, model, 512, {"attention": attention}):
        assert saved < 1.15 * alone / 4


class KeepsLogits(fitting.Base):
    def training_step(self, batch, batch_idx):
        output = self.model(**batch)
        self.late = output.logits.detach()
        self.read = self.gather_sequence(self.model(**batch).logits).detach().cpu()
        return output.loss


def read_logits():
    module = KeepsLogits(tiny.model("granite", logits_scaling=4.0))
    fitting.fit(module, [tiny.collate(tiny.rows([21]))])
    with pytest.raises(RuntimeError, match=r"call `.clone\(\)`"):
        module.late.sum()
    return module.read


def test_logits_are_the_shards_or_an_error_with_the_fix():
    expected = tiny.model("granite", logits_scaling=4.0)(tiny.collate(tiny.rows([21]))["input_ids"]).logits
    tiny.assert_close(ranks.run(2, read_logits), [expected] * 2)


def test_a_label_outside_the_vocabulary_stops_every_rank():
    batch = BATCH | {"labels": BATCH["labels"].index_put((torch.tensor(0), torch.tensor(2)), torch.tensor(500))}
    assert all(
        "label 500 is outside the vocabulary of 97" in each
        for each in ranks.errors(2, fitting.fit_tiny, [batch], {"verify": False})
    )
