"""Common prefixes are computed once and padding never, with the results of each document run alone."""

from dataclasses import replace
from unittest import mock

import lightning as L
import peft
import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from lightning_seqpar import SequenceParallelMonitor, TokenLoss
from lightning_seqpar.step import head_work
from lightning_seqpar.step.shard import Settings
from tests import every_causal_lm, fitting, forests, ranks, tiny
from tests.models.test_families import CAUSAL

ROWS = forests.rows(0)


def fit(module, batches, strategy=None, **options):
    """With the share of tokens that the monitor saw saved. The head's rows move whenever they are uneven."""
    with mock.patch.object(head_work, "_WORTH_MOVING", 1):
        result = fitting.fit(module, batches, strategy, callbacks=[SequenceParallelMonitor(99)], **options)
    return result | {"saved": float(module.trainer.callback_metrics["seqpar/share_of_tokens_saved"])}


def fit_tiny(steps, strategy=None, model=None, module=fitting.LanguageModel, own_checkpoints=None, **attributes):
    built = tiny.model(**model or {})
    if own_checkpoints is not None:
        fitting.enable_checkpointing(built, reentrant=own_checkpoints == "reentrant")
    return fit(module(built, **attributes), [tiny.collate(rows) for rows in steps], strategy)


def check(world, steps, strategy=None, model=None, *, shares=True, objective=tiny.token_mean, **options):
    results = ranks.run(world, fit_tiny, steps, strategy, model, **options)
    tiny.assert_trained_alike(results, tiny.train(tiny.model(**model or {}), [[rows] for rows in steps], objective))
    assert all(result["saved"] > 0.1 if shares else result["saved"] == 0 for result in results)


@pytest.mark.also_simulated
@pytest.mark.parametrize(
    ("seed", "world", "strategy"),
    [
        (0, 2, {}),
        (1, 1, {}),
        (2, 3, {"layout": "zigzag", "kernel": "portable"}),
        (3, 3, {"layout": "varlen"}),
        (4, 2, {"layout": "contiguous"}),
        (5, 2, {"attention": "ulysses"}),
        (6, 4, {"attention": "hybrid"}),
        (7, 2, {"activation_checkpointing": "lean", "tile_size": 32, "fsdp": True}),
        (8, 4, {"tensor_parallel_size": 2, "tensor_sequence_parallel": True}),
    ],
)
def test_random_trees(seed, world, strategy):
    check(world, [forests.rows(10 * seed + in_row, in_row) for in_row in (1, 3, 6)], strategy)


@pytest.mark.parametrize("kind", ["reentrant", "not reentrant"])
def test_under_the_models_own_checkpointing(kind):
    check(2, [ROWS], own_checkpoints=kind)


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "llama4_text", "lfm2"])
@pytest.mark.parametrize("in_row", [1, 2])
def test_learned_positions_windows_chunks_and_mixers(family, in_row):
    check(2, [forests.rows(1, in_row)], model={"family": family, **CAUSAL[family]}, shares=family != "lfm2")


def test_it_can_be_turned_off():
    check(2, [ROWS], {"share_prefixes": False}, shares=False)


def test_the_mean_over_samples():
    check(3, [ROWS], objective=tiny.sample_mean, loss_reduction="sample")


class Steps(fitting.Base):
    def training_step(self, batch, batch_idx):
        return self.step(self.model, batch)


def fit_step(build, batch, step, strategy=None):
    return fit(Steps(build(), step=step), [batch], strategy)


def check_step(build, batch, step, *, shares=True, worlds=(2,)):
    expected = tiny.train(build(), [batch], step)
    for world in worlds:
        results = ranks.run(world, fit_step, build, batch, step)
        tiny.assert_trained_alike(results, expected)
        assert all((result["saved"] > 0) == shares for result in results)


def stock_loss(model, batch):
    return model(**batch).loss


def own_loss(model, batch):
    output, mask = model(**batch, output_hidden_states=True), batch["attention_mask"]
    logits, weights = output.logits[:, :-1].flatten(0, 1), torch.arange(mask.numel(), device=mask.device).view_as(mask)
    # Each copy of a token has a factor of its own.
    states = (output.hidden_states[-1] + weights[..., None].cos()).square().mean(-1) * mask
    return F.cross_entropy(logits, batch["labels"][:, 1:].flatten()) + states.mean()


def test_logits_and_hidden_states_in_a_loss_of_ones_own():
    check_step(tiny.model, tiny.collate(ROWS), own_loss, worlds=(1, 3))


def experts():
    return tiny.model("mixtral", **CAUSAL["mixtral"] | {"output_router_logits": True, "router_aux_loss_coef": 1.0})


def test_a_balance_loss_counts_a_token_as_often_as_it_stands_in_the_batch():
    check_step(experts, tiny.collate(ROWS), stock_loss)


def encoder():
    return tiny.model("bert", "MaskedLM", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)


def reads_neighbours():
    sizes = {"embedding_size": 16, "true_hidden_size": 32, "intra_bottleneck_size": 32, "num_feedforward_networks": 1}
    return tiny.model("mobilebert", "MaskedLM", attention_probs_dropout_prob=0.0, **sizes)


@pytest.mark.parametrize("build", [encoder, reads_neighbours])
def test_a_bidirectional_model_shares_nothing(build):
    check_step(build, tiny.collate(ROWS), stock_loss, shares=False, worlds=(1, 2))


def has_a_root_after_its_layers():
    return every_causal_lm.build("gemma3n_text")


def test_padding_that_stays_in_a_layer_sends_it_no_gradient():
    check_step(has_a_root_after_its_layers, every_causal_lm.batches()[0], stock_loss, shares=False)


def steered(model, batch):
    """A hook inside a layer gives each row a vector of its own."""
    vectors = torch.arange(len(batch["labels"]) * 64.0, device=model.device).view(-1, 1, 64).sin()
    with model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output + vectors):
        return model(**batch).loss


def from_embeddings(model, batch):
    """As with images: the ids are equal, and what stands for them is not."""
    ids = batch["input_ids"]
    added = (
        torch.arange(len(ids), device=ids.device)[:, None, None] * (torch.arange(ids.shape[1]) == 5).to(ids)[:, None]
    )
    with model.model.embed_tokens.register_forward_hook(lambda module, args, output: output + added):
        return model(**batch).loss


@pytest.mark.parametrize("step", [steered, from_embeddings])
def test_rows_that_the_step_tells_apart_share_nothing(step):
    check_step(tiny.model, tiny.collate(ROWS), step, shares=False, worlds=(1, 2))


def losses_of_equal_rows(part):
    model = tiny.model(attention_dropout=0.5 * (part == "attention"))
    if part != "attention":
        target = "lm_head" if part == "head" else "layers.1.mlp.up_proj"
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=[target], lora_dropout=0.5, init_lora_weights=False)
        )

    class Keeping(fitting.Base):
        def training_step(self, batch, batch_idx):
            log_probs = self.token_log_probs(self.model, batch)
            self.kept = log_probs.detach().cpu()
            return -log_probs.mean()

    module = Keeping(model)
    return fit(module, [tiny.collate(tiny.rows([40]) * 2)])["saved"], module.kept


@pytest.mark.parametrize(("part", "saved"), [("attention", 0), ("second layer", 0.25), ("head", 0.5)])
def test_from_the_first_dropout_on_each_copy_has_its_own_noise(part, saved):
    for share, (first, second) in ranks.run(2, losses_of_equal_rows, part):
        assert share == saved and (first != second)[5:-1].all()


class Pairs(fitting.Base):
    def training_step(self, batch, batch_idx):
        chosen, rejected = self.token_log_probs(self.model, batch["chosen"], batch["rejected"])
        assert (chosen.shape, rejected.shape) == tuple(half["input_ids"].shape for half in batch.values())
        return -F.logsigmoid(0.1 * (chosen.sum() - rejected.sum()))


def fit_pairs(halves):
    return fit(Pairs(tiny.model()), [dict(zip(("chosen", "rejected"), map(tiny.collate, halves), strict=True))])


def preference(model, halves):
    chosen, rejected = (sum(loss for loss, _ in tiny.document_losses(model, rows)) for rows in halves)
    return -F.logsigmoid(0.1 * (rejected - chosen))


@pytest.mark.parametrize("form", ["rows", "packed", "one of each"])
def test_several_batches_share_their_prompts(form):
    (one, two), (three, four) = forests.answers(30, [9, 17]), forests.answers(22, [12, 5], seed=7)
    halves = [[one + three] if form != "rows" else [one, three], [two + four] if form == "packed" else [two, four]]
    results = ranks.run(2, fit_pairs, halves)
    tiny.assert_trained_alike(results, tiny.train(tiny.model(), [halves], preference))
    assert results[0]["saved"] == pytest.approx(0 if form == "one of each" else 52 / 147)


class Pooling(fitting.Base):
    def training_step(self, batch, batch_idx):
        output = self.model(**batch, output_hidden_states=True)
        self.metric(output.logits, batch["shift_labels"])
        self.sums = self.sequence_sum(output.hidden_states[-1], per_document=True).detach().cpu()
        return output.loss


def fit_pooling(rows):
    module = Pooling(tiny.model(), metric=TokenLoss())
    module.on_train_batch_end = lambda *_: setattr(module, "value", module.metric.compute().cpu())
    fit(module, [tiny.collate(rows)])
    return module.sums, module.value


def test_sums_and_metrics_count_every_copy():
    rows, model = forests.rows(2, 2), tiny.model()
    sums = torch.stack([model.model(ids[None]).last_hidden_state[0].sum(0) for row in rows for ids, _ in row])
    for result in ranks.run(2, fit_pooling, rows):
        tiny.assert_close(result, (sums, tiny.token_mean(model, [rows])))


class Validating(fitting.Base):
    def validation_step(self, batch, batch_idx):
        self.log("loss", self.model(**batch).loss, batch_size=1)


def validate(rows):
    trainer = fitting.trainer()
    return trainer.validate(Validating(tiny.model()), iter([tiny.collate(rows)]), verbose=False)[0]["loss"]


def test_in_inference_mode():
    rows = forests.rows(3, 2)
    tiny.assert_close(ranks.run(2, validate, rows), [tiny.token_mean(tiny.model(), [rows])] * 2)


def reads_a_gradient(model, batch):
    output = model(**batch, output_hidden_states=True)
    output.hidden_states[1].register_hook(lambda gradient: gradient * 2)
    return output.loss


def test_the_gradient_of_a_single_copy_is_refused_by_name():
    for message in ranks.errors(2, fit_step, tiny.model, tiny.collate(ROWS), reads_a_gradient):
        assert "share_prefixes=False" in message


class Counting(L.Callback):
    def on_train_batch_start(self, *_):
        self.counter = FlopCounterMode(display=False).__enter__()

    def on_before_optimizer_step(self, *_):
        self.counter.__exit__(None, None, None)


def matmul_flops(rows, **model):
    counting = Counting()
    fitting.fit_tiny([tiny.collate(rows)] * 2, model=model, callbacks=[counting])
    return sum(count for name, count in counting.counter.get_flop_counts()["Global"].items() if "mm" in str(name))


def test_padding_and_copies_cost_nothing():
    padded, packed = tiny.rows([100], [10], [10]), tiny.rows([100, 10, 10])
    assert ranks.run(2, matmul_flops, padded) == ranks.run(2, matmul_flops, packed)
    # With all its targets, a second copy of a row adds no work, in the head either.
    assert ranks.run(1, matmul_flops, tiny.rows([100]) * 2) == ranks.run(1, matmul_flops, tiny.rows([100]))


def test_every_rank_has_a_share_of_the_head():
    flops = ranks.run(4, matmul_flops, forests.answers(96, [24]), vocab_size=32000)
    assert max(flops) == min(flops)


def plans_in_steps():
    """On ranks that take each other for nodes."""
    planned, plan = [], Settings.plan

    def noting(settings, documents, size, prefixes=None):
        planned.append((module.trainer.global_step, size))
        return plan(settings, documents, size, prefixes)

    class Nodes(fitting.LanguageModel):
        def on_train_start(self):
            strategy = self.trainer.strategy
            strategy.settings = replace(strategy.settings, node_size=1)

        def training_step(self, batch, batch_idx):
            before, loss = len(planned), super().training_step(batch, batch_idx)
            self.counts.append(sum(size > 1 for _, size in planned[before:]))
            return loss

    module, recorder = Nodes(tiny.model(), counts=[]), fitting.Recorder()
    batches = [tiny.collate(rows) for rows in AHEAD]
    loader = torch.utils.data.DataLoader(batches, batch_size=None, num_workers=1)
    with mock.patch.object(Settings, "plan", noting):
        fitting.trainer(callbacks=[recorder]).fit(module, loader)
    return recorder.result | {"counts": module.counts}


AHEAD = [ROWS, forests.rows(1), tiny.rows([50], [20, 9])]


def test_over_several_nodes_the_next_batch_is_planned_before_its_step():
    results = ranks.run(2, plans_in_steps)
    tiny.assert_trained_alike(results, tiny.train(tiny.model(), [[rows] for rows in AHEAD]))
    assert all(result["counts"] == [1, 0, 0] for result in results)
