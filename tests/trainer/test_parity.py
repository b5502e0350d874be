"""Training on several ranks against stock transformers, one document at a time."""

import functools

import lightning as L
import pytest
import torch
import torch.distributed as dist

from lightning_seqpar import ChunkedLossMixin, ContextParallelAttentionMixin, Field
from tests import fitting, ranks, tiny

STEPS = [
    tiny.rows([37], [37], seed=1),
    tiny.rows([5, 1, (19, 6), 7], [(20, 3), 9], seed=2),
    tiny.rows([29], [(11, 4)], [2], seed=3),
]
BATCHES = [tiny.collate(rows) for rows in STEPS]


@functools.cache
def expected():
    return tiny.train(tiny.model(), [[rows] for rows in STEPS])


@pytest.mark.parametrize("layout", ["contiguous", "zigzag", "varlen", "balanced"])
@pytest.mark.parametrize(
    ("world", "attention"),
    [(2, "ring"), (3, "ring"), (4, "ring"), (2, "ulysses"), (3, "ulysses"), (4, "ulysses"), (4, "hybrid")],
)
@pytest.mark.abridged
def test_plain_packed_and_padded_batches(world, attention, layout):
    results = ranks.run(world, fitting.fit_tiny, BATCHES, {"attention": attention, "layout": layout})
    tiny.assert_trained_alike(results, expected())
    tiny.assert_close(results[-1]["gradients"], expected()["gradients"])


@pytest.mark.parametrize("name", ["seqpar", "seqpar_ring", "seqpar_ulysses", "seqpar_hybrid"])
def test_registered_names(name):
    tiny.assert_trained_alike(ranks.run(2, fitting.fit_tiny, BATCHES, name), expected())


@pytest.mark.parametrize("strategy", ["auto", {}])
def test_a_group_of_one(strategy):
    tiny.assert_trained_alike(ranks.run(1, fitting.fit_tiny, BATCHES, strategy), expected())


@pytest.mark.parametrize("form", ["auto", "left"])
@pytest.mark.parametrize("remove_padding", [False, True])
@pytest.mark.also_simulated
def test_padding(form, remove_padding):
    batches = [tiny.collate(rows, form) for rows in STEPS]
    tiny.assert_trained_alike(ranks.run(3, fitting.fit_tiny, batches, {"remove_padding": remove_padding}), expected())


@pytest.mark.parametrize("shape", [(-1,), (1, -1)])
def test_cumulative_lengths_that_end_before_trailing_padding(shape):
    rows = tiny.rows([5, 1, 19, 7])
    batch = tiny.collate(rows, "cu_seqlens")
    batch = {key: torch.nn.functional.pad(x, (0, 5)) for key, x in batch.items()} | {
        "cu_seqlens": batch["cu_seqlens"].view(shape)
    }
    tiny.assert_trained_alike(ranks.run(2, fitting.fit_tiny, [batch]), tiny.train(tiny.model(), [[rows]]))


@pytest.mark.parametrize("checkpointing", ["non-reentrant", "reentrant"])
@pytest.mark.also_simulated
def test_activation_checkpointing(checkpointing):
    tiny.assert_trained_alike(ranks.run(2, fitting.fit_tiny, BATCHES, checkpointing=checkpointing), expected())


@pytest.mark.parametrize("heads", [(9, 3), (4, 1), (4, 4)])
@pytest.mark.parametrize("attention", ["ring", "ulysses"])
def test_head_counts(heads, attention):
    model = {"num_attention_heads": heads[0], "num_key_value_heads": heads[1], "hidden_size": 72}
    results = ranks.run(2, fitting.fit_tiny, BATCHES[1:2], {"attention": attention}, model=model)
    tiny.assert_trained_alike(results, tiny.train(tiny.model(**model), [STEPS[1:2]]))


@pytest.mark.parametrize("strategy", [{"context_parallel_size": size} for size in (1, 2, 4)] + ["ddp"])
@pytest.mark.also_simulated
def test_every_split_of_four_ranks_gives_one_gradient(strategy):
    if strategy == "ddp" and ranks.DEVICE_TYPE == "npu":
        pytest.skip("Lightning's DDP needs CUDA streams on any accelerator.")
    rows = tiny.rows([(32, 3)], [(32, 31)], [(32, 9)], [(32, 17)])
    each = strategy["context_parallel_size"] if strategy != "ddp" else 1
    batches = [tiny.collate(rows[start : start + each]) for start in range(0, 4, each)]
    expected = accumulated([[rows[start : start + each] for start in range(0, 4, each)]], 4 // each)
    tiny.assert_trained_alike(ranks.run(4, fitting.fit_tiny, batches, strategy), expected)


MICRO_BATCHES = [
    tiny.rows(*lengths, seed=seed)
    for seed, lengths in enumerate(
        [[[(20, 3)]], [[31], [31]], [[(12, 0)]], [[(9, 2), 16]], [[(7, 0), 25]], [[(30, 1)], [(14, 5)]]]
    )
]
OBJECTIVES = {"token": tiny.token_mean, "batch": tiny.batch_mean, "sample": tiny.sample_mean}


def accumulated(steps, count, reduction="token"):
    return tiny.train(tiny.model(), steps, tiny.accumulated(count, OBJECTIVES[reduction]))


@pytest.mark.parametrize("reduction", OBJECTIVES)
@pytest.mark.parametrize(
    ("world", "strategy", "accumulate", "sized"),
    [
        (2, {}, 4, True),
        (2, {}, 4, False),
        (4, {"context_parallel_size": 2}, 2, True),
        (2, "ddp", 2, False),
        (1, "auto", 4, True),
    ],
)
@pytest.mark.abridged
def test_accumulation_with_uneven_counts_and_a_short_last_window(world, strategy, accumulate, sized, reduction):
    results = ranks.run(
        world,
        fitting.fit_tiny,
        [tiny.collate(rows) for rows in MICRO_BATCHES],
        strategy,
        attributes={"loss_reduction": reduction},
        accumulate_grad_batches=accumulate,
        sized=sized,
        max_epochs=2,
    )
    steps = [MICRO_BATCHES[:4], MICRO_BATCHES[4:]] * 2
    tiny.assert_trained_alike(results, accumulated(steps, 4, reduction))


@pytest.mark.parametrize("sized", [True, False])
def test_reading_ahead_stops_at_the_batch_limit(sized):
    batches = [tiny.collate(rows) for rows in MICRO_BATCHES]
    results = ranks.run(2, fitting.fit_tiny, batches, accumulate_grad_batches=3, limit_train_batches=4, sized=sized)
    tiny.assert_trained_alike(results, accumulated([MICRO_BATCHES[:3], MICRO_BATCHES[3:4]], 3))


class LateLabels(fitting.Base):
    def training_step(self, batch, batch_idx):
        labels = batch["input_ids"].masked_fill(batch["input_ids"] % 2 == 0, -100)
        return self.model(input_ids=batch["input_ids"], labels=labels).loss


class CountedLateLabels(LateLabels):
    def count_targets(self, batch):
        return int((batch["input_ids"][:, 1:] % 2).sum())


@pytest.mark.also_simulated
def test_labels_made_in_the_step():
    steps = [tiny.rows([21], seed=seed) for seed in range(2)]
    batches = [tiny.collate(rows) for rows in steps]
    odd = [[[(ids, ids.masked_fill(ids % 2 == 0, -100)) for ids, _ in row] for row in rows] for rows in steps]
    results = ranks.run(2, fitting.fit_tiny, batches, module=LateLabels)
    tiny.assert_trained_alike(results, tiny.train(tiny.model(), [[rows] for rows in odd]))
    results = ranks.run(2, fitting.fit_tiny, batches, module=CountedLateLabels, accumulate_grad_batches=2)
    tiny.assert_trained_alike(results, accumulated([odd], 2))
    for message in ranks.errors(2, fitting.fit_tiny, batches, module=LateLabels, accumulate_grad_batches=2):
        assert "count_targets" in message and '"batch"' in message


@pytest.mark.parametrize("fsdp", [False, True])
def test_shards_and_batches_without_targets(fsdp):
    steps = [tiny.rows([(16, 3)]), tiny.rows([(16, 0)], seed=1)]
    results = ranks.run(2, fitting.fit_tiny, [tiny.collate(rows) for rows in steps], {"layout": "zigzag", "fsdp": fsdp})
    tiny.assert_trained_alike(results, tiny.train(tiny.model(), [[rows] for rows in steps]))
    for result in results:
        assert result["losses"][1] == 0
        assert all(not gradient.any() for gradient in result["gradients"][1].values())


class ByName(fitting.Base):
    def training_step(self, batch, batch_idx):
        return self.model(batch["input_ids"], labels=batch["labels"], return_dict=False)[0]


class FromLogits(fitting.Base):
    def training_step(self, batch, batch_idx):
        logits = self.model(input_ids=batch["input_ids"]).logits
        return self.token_mean(torch.nn.functional.cross_entropy(logits.mT, batch["shift_labels"], reduction="none"))


class FromHiddenStates(fitting.Base):
    def training_step(self, batch, batch_idx):
        hidden = self.model.model(batch["input_ids"]).last_hidden_state
        return self.cross_entropy(hidden, self.model.lm_head, batch["shift_labels"])


class ShiftsItsLabels(fitting.LanguageModel):
    batch_spec = {"labels": Field(fill=-100, shift=True)}


class ReturnsTheOutput(fitting.Base):
    def training_step(self, batch, batch_idx):
        return self.model(**batch)


class BuiltLate(fitting.LanguageModel):
    def __init__(self, model):
        super().__init__()

    def configure_model(self):
        self.model = self.model or tiny.model()

    def configure_callbacks(self):
        return []


class Manual(fitting.Base):
    def __init__(self, model):
        super().__init__(model, automatic_optimization=False)

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.model(**batch).loss)
        self.optimizers().step()


class WithoutMixin(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    training_step = fitting.LanguageModel.training_step
    configure_optimizers = fitting.Base.configure_optimizers


class AttentionOnly(ContextParallelAttentionMixin, WithoutMixin):
    pass


class LossOnly(ChunkedLossMixin, WithoutMixin):
    pass


@pytest.mark.parametrize(
    "module",
    [ByName, FromLogits, FromHiddenStates, ShiftsItsLabels, ReturnsTheOutput, BuiltLate, Manual, AttentionOnly],
)
def test_ways_to_write_the_module(module):
    tiny.assert_trained_alike(ranks.run(2, fitting.fit_tiny, BATCHES, module=module), expected())


def test_the_loss_mixin_alone_on_one_device():
    tiny.assert_trained_alike(ranks.run(1, fitting.fit_tiny, BATCHES, "auto", module=LossOnly), expected())


def fit_with_a_seed_for_each_rank(strategy):
    return fitting.fit_tiny(BATCHES, strategy, model={"seed": dist.get_rank()})


@pytest.mark.parametrize("strategy", [{}, {"fsdp": True}, {"tensor_parallel_size": 2}])
def test_all_ranks_start_from_the_first_ranks_weights(strategy):
    tiny.assert_trained_alike(ranks.run(2, fit_with_a_seed_for_each_rank, strategy), expected())


def test_learned_positions():
    model = {"family": "gpt2", "attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
    results = ranks.run(2, fitting.fit_tiny, BATCHES, model=model)
    tiny.assert_trained_alike(results, tiny.train(tiny.model(**model), [[rows] for rows in STEPS]))
