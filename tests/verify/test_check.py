"""Planted faults, and that the check leaves nothing behind."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

from lightning_seqpar import Randomizer, Split, TokenLoss, current_shard
from tests import fitting, ranks, tiny

WIDTH = 16
BATCH = tiny.collate(tiny.rows([37, 51, (40, 9)], [(128, 20)]))


class Attention(nn.Module):
    def __init__(self, bypasses):
        super().__init__()
        self.bypasses, self.qkv = bypasses, nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        if self.bypasses:
            return (q @ k.mT).softmax(-1) @ v
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class Block(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.attention, self.drop = Attention(fault == "bypass"), nn.Dropout(0.1 * (fault is None))
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, padding=1) if fault == "convolution" else None
        self.recurrence = nn.GRU(WIDTH, WIDTH, batch_first=True) if fault == "recurrence" else None
        self.up, self.down = nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH)

    def forward(self, x):
        x = x + self.drop(self.attention(x))
        x = x if self.conv is None else self.conv(x.mT).mT
        x = x if self.recurrence is None else self.recurrence(x.float())[0]
        return x + self.down(self.up(x).relu())


class Model(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.tokens, self.positions = fault, nn.Embedding(tiny.VOCABULARY, WIDTH), nn.Embedding(128, WIDTH)
        self.blocks = nn.ModuleList([Block(None), Block(fault)])
        self.head = nn.Linear(WIDTH, 3 if "pooling" in str(fault) else tiny.VOCABULARY)

    def forward(self, ids, noise=0):
        shard = current_shard()
        own = self.fault == "arange" or shard is None
        x = (
            self.tokens(ids)
            + self.positions(torch.arange(ids.shape[1], device=ids.device) if own else shard.positions)
            + noise
        )
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(1) if self.fault == "mean pooling" else x[:, -1] if self.fault == "last pooling" else x)


class Faulty(fitting.Base):
    def __init__(self, fault):
        torch.manual_seed(0)
        super().__init__(Model(fault), fault=fault)

    def tensor_parallel_plan(self):
        return {"*.up": "colwise", "*.down": "rowwise"}

    def on_train_start(self):
        if self.fault == "replicas":
            self.model.head.bias.data += self.global_rank

    def training_step(self, batch, batch_idx):
        ids, shape = batch["input_ids"], (*batch["input_ids"].shape, WIDTH)
        if self.fault == "shared noise":
            noise = torch.randn(shape, device=self.device)
        else:
            with self.shard_rng():
                noise = torch.randn(shape, device=self.device)
        logits = self.model(ids, noise).float()
        if "pooling" in str(self.fault):
            return logits.square().mean()
        if self.fault == "plain mean":
            return F.cross_entropy(logits.mT, batch["shift_labels"])
        targets = (
            F.pad(batch["labels"][:, 1:], (0, 1), value=-100) if self.fault == "late shift" else batch["shift_labels"]
        )
        losses = F.cross_entropy(logits.mT, targets, reduction="none")
        if self.fault == "raw all_reduce":
            count, total, group = (targets >= 0).sum(), losses.sum(), self.device_mesh.get_group("context")
            dist.all_reduce(count, group=group)
            dist.all_reduce(total, group=group)
            return total / count
        return self.token_mean(losses, targets >= 0)


def fit_faulty(fault, strategy=None, **options):
    return fitting.fit(Faulty(fault), [BATCH], strategy, **options)


FAULTS = {
    "arange": ("'model.positions' (Embedding)", "current_shard().positions"),
    "convolution": ("'model.blocks.1.conv' (Conv1d)", "Gather()"),
    "recurrence": ("'model.blocks.1.recurrence' (GRU)", "Gather()"),
    "mean pooling": ("'model.head' (Linear)", "sequence_sum"),
    "last pooling": ("'model.head' (Linear)", "gather_sequence"),
    "bypass": ("'model.blocks.1.attention' (Attention)", "scaled_dot_product_attention"),
    "late shift": ("All modules agree", "shifted within the shard"),
    "plain mean": ("All modules agree", "token_mean"),
    "raw all_reduce": ("0.50 times as large", "all_reduce"),
    "shared noise": ("'model.blocks.0.attention.qkv'", "shard_rng"),
    "replicas": ("'model.head.bias' differs between ranks", "configure_model"),
}
SETUPS = {
    "fp32": (2, {}, {}),
    "bf16": (2, {}, {"precision": "bf16-mixed"}),
    "fsdp": (2, {"fsdp": True}, {}),
    "tensor parallel": (4, {"tensor_parallel_size": 2}, {}),
}


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named_on_every_rank(fault, setup):
    if (fault, setup) == ("replicas", "fsdp"):
        pytest.skip("FSDP has no replicas.")
    world, strategy, options = SETUPS[setup]
    messages = ranks.errors(world, fit_faulty, fault, strategy, **options)
    assert len(set(messages)) == 1 and messages[0].startswith("ShardingMismatchError")
    assert all(part in messages[0] for part in FAULTS[fault]), messages[0]


@pytest.mark.parametrize("setup", SETUPS)
def test_the_same_model_without_a_fault_passes(setup):
    world, strategy, options = SETUPS[setup]
    assert all(result["losses"][0].isfinite() for result in ranks.run(world, fit_faulty, None, strategy, **options))


class CleanValidation(Faulty):
    def validation_step(self, batch, batch_idx):
        return self.token_mean(self.model(batch["input_ids"]).square())


def fit_after_sanity_check():
    trainer = fitting.trainer(num_sanity_val_steps=1)
    trainer.fit(CleanValidation("plain mean"), *[fitting.SizedBatches([BATCH], trainer)] * 2)


def test_sanity_validation_does_not_vouch_for_training():
    assert all("`training_step` gives other" in message for message in ranks.errors(2, fit_after_sanity_check))


class WrongPositions(fitting.Base):
    def training_step(self, batch, batch_idx):
        positions = torch.arange(batch["input_ids"].shape[1], device=self.device)[None]
        return self.model(batch["input_ids"], position_ids=positions, labels=batch["labels"]).loss


def test_a_fresh_transformers_model_in_bf16_shows_its_fault():
    options = {"module": WrongPositions, "model": {"initializer_range": 0.02}, "precision": "bf16-true"}
    assert all(
        "'model.model.rotary_emb'" in message for message in ranks.errors(2, fitting.fit_tiny, [BATCH], **options)
    )


class Stateful(fitting.Base):
    def __init__(self):
        super().__init__(tiny.model("gpt2"), outputs=[], calls=0, stream=Randomizer(1), metric=TokenLoss())
        self.average = copy.deepcopy(self.model.transformer.ln_f).requires_grad_(False)
        self.register_buffer("total", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        output = self.model(**batch)
        with self.stream.fork_rng():
            self.total += torch.rand((), device=self.device) + torch.rand(()).item()
        self.average.bias.data.lerp_(self.model.transformer.ln_f.bias.data + 1, 0.5)
        self.calls += 1
        self.outputs.append(float(self.metric(output.logits, batch["shift_labels"])))
        self.log("loss", output.loss, on_epoch=True)
        self.logger.log_metrics({"direct": self.calls})
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(output.loss)
            self.optimizers().step()
        return output.loss


def everything_after_fit(folder, verify, automatic):
    torch.manual_seed(0)
    module = Stateful()
    module.automatic_optimization = automatic
    logger = CSVLogger(folder, version=f"{verify}{automatic}")
    trainer = fitting.trainer({"verify": verify}, logger=logger, log_every_n_steps=1, max_epochs=2)
    trainer.fit(module, DataLoader(tiny.rows([40], [9, 31], [33]), shuffle=True, collate_fn=tiny.collate))
    state = [*module.state_dict().values(), torch.get_rng_state(), module.metric.count]
    logs = (folder / "lightning_logs" / logger.version / "metrics.csv").read_text()
    return [x.tolist() for x in state], module.outputs, module.calls, trainer.global_step, logs


@pytest.mark.parametrize("automatic", [True, False])
def test_a_run_with_the_check_is_bit_identical_to_one_without(tmp_path, automatic):
    checked, unchecked = (ranks.run(2, everything_after_fit, tmp_path, verify, automatic) for verify in (True, False))
    assert checked == unchecked


class Lengths(fitting.LanguageModel):
    def training_step(self, batch, batch_idx):
        self.seen.appendleft((batch.layout.size, batch["input_ids"].shape[1], batch.layout.length))
        return super().training_step(batch, batch_idx)


class Supplies(Lengths):
    def verify_batch(self, batch):
        return tiny.collate(tiny.rows([11]))


def lengths_seen(kind, rows):
    from collections import deque

    module = kind(tiny.model(), seen=deque())
    fitting.fit(module, [tiny.collate(tiny.rows([length])) for length in rows])
    return list(reversed(module.seen))


def test_the_probe_is_short_has_an_added_slot_and_waits_for_a_telling_batch():
    assert ranks.run(2, lengths_seen, Lengths, [120, 120])[0] == [(1, 25, 25), (2, 13, 25), (2, 60, 120), (2, 60, 120)]
    assert ranks.run(2, lengths_seen, Lengths, [2, 120])[0][3:] == [(1, 25, 25), (2, 13, 25), (2, 60, 120)]
    assert ranks.run(2, lengths_seen, Supplies, [120])[0] == [(1, 11, 11), (2, 6, 11), (2, 60, 120)]


class Uncuttable(fitting.Base):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(2, WIDTH), Attention(False)))

    def context_parallel_plan(self):
        return {"model.0": Split()}

    def training_step(self, batch, batch_idx):
        return self.token_mean(self.model(batch).square())


def warnings_of_an_uncuttable_step():
    trainer = fitting.trainer()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(Uncuttable(), fitting.SizedBatches([torch.ones(1, 2000, 2)], trainer))
    return [str(warning.message) for warning in caught if "first-step" in str(warning.message)]


class TakesAnIterator(fitting.Base):
    def training_step(self, dataloader_iter):
        return self.model(**self.shard_batch(next(dataloader_iter)[0])).loss


def fit_from_an_iterator(batches):
    recorder = fitting.Recorder()
    trainer = fitting.trainer(callbacks=[recorder])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The first-step check.*dataloader_iter")
        trainer.fit(TakesAnIterator(tiny.model()), fitting.SizedBatches(batches, trainer))
    return recorder.result


def test_it_takes_no_batch_from_a_step_that_fetches_its_own():
    steps = [tiny.rows([21], seed=seed) for seed in range(2)]
    results = ranks.run(2, fit_from_an_iterator, [tiny.collate(rows) for rows in steps])
    tiny.assert_trained_alike(results, tiny.train(tiny.model(), [[rows] for rows in steps]))


def test_it_says_why_it_cannot_run():
    (message,) = ranks.run(2, warnings_of_an_uncuttable_step)[0]
    assert "2000 tokens" in message and "verify_batch" in message
