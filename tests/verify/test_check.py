"""Faults planted inside blocks are named, the hint gives a right model, and the check leaves nothing behind."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_seqpar import Attention, Field, Gather, Stack, current_shard
from tests import fitting, ranks, tiny
from tests.memory import LiveBytes
from tests.models.handwritten import WIDTH, SmallBlock, SmallGPT, attend

PLAN_ENTRIES = {each.__name__: each for each in (Attention, Gather, Stack)}


class Counter(nn.Module):
    def forward(self, x):
        return torch.arange(x.shape[1], device=x.device).expand(len(x), -1)


class Windowed(nn.Module):
    def __init__(self, window):
        super().__init__()
        self.window = window

    def forward(self, q, k, v):
        index = torch.arange(q.shape[1], device=q.device)
        mask = torch.full((len(index),) * 2, -torch.inf, device=q.device).triu(1)
        return attend(
            q, k, v, attn_mask=mask.masked_fill(index[:, None] - index >= self.window, -torch.inf)[None, None]
        )


class Faulty(SmallBlock):
    def __init__(self, fault, window=None):
        super().__init__()
        self.fault = fault
        self.extra = {
            "an integer arange": Counter,
            "a convolution": lambda: nn.Conv1d(WIDTH, WIDTH, 3, padding=1),
            "a recurrence": lambda: nn.GRU(WIDTH, WIDTH, batch_first=True),
            "batch norm": lambda: nn.BatchNorm1d(WIDTH),
            "a mask": lambda: Windowed(window),
        }.get(fault, nn.Identity)()
        if fault == "local RoPE":
            # As modded-nanoGPT starts, so that nothing of attention reaches the output.
            nn.init.zeros_(self.out.weight), nn.init.zeros_(self.out.bias)
        if fault == "a token shift":
            nn.init.zeros_(self.mlp[2].weight)

    def forward(self, x):
        fault, length, shard = self.fault, x.shape[1], current_shard()
        q, k, v = self.qkv(self.norm(x)).chunk(3, 2)
        if fault in ("local RoPE", "an integer arange", "the shard's positions"):
            own = self.extra(x) if "integer" in fault else torch.arange(length, device=x.device)[None]
            places = shard.positions if "shard" in fault and shard is not None else own
            q, k = (
                y * (places[..., None] * torch.linspace(0, 1, WIDTH, device=x.device)).cos().to(y.dtype) for y in (q, k)
            )
        if fault == "logic on the length" and length >= 1000:
            q = q * 1.2
        x = x + self.out(self.extra(q, k, v) if fault == "a mask" else attend(q, k, v, is_causal=True))
        y = self.mlp(x)
        if fault == "a token shift":
            y = F.pad(y, (0, 0, 1, -1))
        elif fault == "a mean over tokens":
            y = y * y.mean(1, keepdim=True).sigmoid()
        elif fault in ("a convolution", "batch norm"):
            y = self.extra(y.mT).mT
        elif fault == "a recurrence":
            y = self.extra(y)[0]
        elif fault == "a kept statistic":
            self.penalty = y.mean().square()
        elif fault == "kept for each token":
            self.penalty = y.flatten(0, 1)
        return x + y


def build(fault, length=45, window=None):
    torch.manual_seed(0)
    ids = torch.randint(tiny.VOCABULARY, (1 if length > 100 else 2, length))
    return SmallGPT(lambda: Faulty(fault, window), length=length), (ids, ids.roll(1, 1))


def step(model, batch):
    return model(*batch)[1] + getattr(model.body.blocks[1], "penalty", torch.zeros(())).mean().square()


class Planned(fitting.Base):
    def context_parallel_plan(self):
        return self.plan

    def training_step(self, batch, batch_idx):
        return step(self.model, batch)


def fit(fault, plan=None, strategy=None, length=45, window=None, **options):
    model, batch = build(fault, length, window)
    return fitting.fit(Planned(model, plan=plan), [batch], strategy, **options)


def assert_right(fault, plan=None, **sizes):
    model, batch = build(fault, **sizes)
    tiny.assert_trained_alike(ranks.run(2, fit, fault, plan, **sizes), tiny.train(model, [batch], step))


def hinted_plans(message):
    return [eval(text, PLAN_ENTRIES) for text in re.findall(r"`(\{.*?\})`", message)]


FAULTS = {
    "local RoPE": "counts positions itself",
    "an integer arange": "'model.body.blocks.1.extra' \\(Counter\\).* counts positions itself",
    "a token shift": "mixes tokens outside",
    "a mean over tokens": "mixes tokens outside",
    "a convolution": "'model.body.blocks.1.extra' \\(Conv1d\\).* Gather\\(dim=2\\)",
    "a recurrence": "\\(GRU\\).* Gather\\(dim=1\\)",
    "batch norm": "\\(BatchNorm1d\\).* statistics over all tokens",
    "a kept statistic": "`penalty`.* statistic over the tokens",
    "logic on the length": "depends on the sequence's length",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_and_each_hint_gives_a_right_model(fault):
    length = 1101 if fault == "logic on the length" else 45
    first, second = ranks.errors(2, fit, fault, length=length)
    assert first == second and re.search(f"^ShardingMismatchError: 'model.body.blocks.1' .*{FAULTS[fault]}", first), (
        first
    )
    assert hinted_plans(first)
    for plan in hinted_plans(first):
        assert_right(fault, plan, length=length)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("fault", ["local RoPE", "a token shift", "a mean over tokens"])
def test_also_in_bf16(fault, precision):
    assert all(re.search(FAULTS[fault], each) for each in ranks.errors(2, fit, fault, precision=precision))


@pytest.mark.parametrize("strategy", [{"fsdp": True}, {"context_parallel_size": 2}])
def test_also_on_other_meshes(strategy):
    assert all(
        "counts positions" in each for each in ranks.errors(4 if "fsdp" not in strategy else 2, fit_twice, strategy)
    )


def fit_twice(strategy):
    model, batch = build("local RoPE")
    fitting.fit(Planned(model, plan=None), [batch] * 2, strategy)


@pytest.mark.parametrize("fault", [None, "the shard's positions", "kept for each token"])
def test_what_is_no_fault(fault):
    assert_right(fault)


def fit_growing():
    model, (ids, targets) = build("logic on the length", 1101)
    fitting.fit(Planned(model, plan=None), [(ids[:, :length], targets[:, :length].clone()) for length in (800, 1101)])


def test_it_looks_again_when_sequences_grow():
    assert all("depends on the sequence's length" in each for each in ranks.errors(2, fit_growing))


# Each window is wider than a shard. The longer mask is too large to be built for the check.
@pytest.mark.parametrize(("length", "window"), [(45, 30), (2501, 2100)])
@pytest.mark.parametrize("declared", [None, Attention(is_causal=True), Attention(is_causal=True, window=29)])
def test_a_mask_that_a_block_builds_must_be_declared_as_it_is(declared, length, window):
    sizes, plan = {"length": length, "window": window}, declared and {"*.extra": declared}
    message, _ = ranks.errors(2, fit, "a mask", plan, **sizes)
    assert hinted_plans(message) == [{"model.body.blocks.1.extra": Attention(is_causal=True, window=window)}]
    if declared is None:
        assert_right("a mask", hinted_plans(message)[0], **sizes)


class Narrowing(Planned):
    def on_train_batch_end(self, *_):
        self.model.body.blocks[1].extra.window = 3


def fit_narrowing():
    model, batch = build("a mask", window=30)
    fitting.fit(Narrowing(model, plan={"*.extra": Attention(is_causal=True, window=30)}), [batch] * 2)


def test_a_mask_is_compared_on_every_step():
    assert all(
        "is not the declared `Attention(is_causal=True, window=30)`" in each for each in ranks.errors(2, fit_narrowing)
    )


def test_repeats_that_are_not_there():
    messages = ranks.errors(2, fit, None, {"*.blocks.1": Attention(kv_repeats=2)})
    assert all("has not repeated each K/V head 2 times" in each for each in messages)


def fit_with_a_stranger_attention():
    from transformers.models.llama import modeling_llama

    stock = modeling_llama.eager_attention_forward
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            modeling_llama,
            "eager_attention_forward",
            lambda module, q, *args, **kwargs: stock(module, q.abs(), *args, **kwargs),
        )
        fitting.fit_tiny([tiny.collate(tiny.rows([16]))])


def test_a_model_whose_own_attention_does_more_than_its_arguments_say():
    assert all(
        "'model.model.layers.0.self_attn' differs from the model's own" in each
        for each in ranks.errors(2, fit_with_a_stranger_attention)
    )


class FixedLength(SmallBlock):
    def forward(self, x):
        return super().forward(x.view(-1, 45, WIDTH))


def fit_fixed(plan):
    torch.manual_seed(0)
    model = SmallGPT(FixedLength)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.warn", lambda message, *args, **kwargs: warned.append(str(message)))
        warned = []
        return fitting.fit(Planned(model, plan=plan), [build(None)[1]] * 2) | {"warned": warned}


def test_a_block_that_cannot_run_on_a_shard_is_sharded_at_its_attention_unless_the_plan_names_it():
    torch.manual_seed(0)
    expected, results = tiny.train(SmallGPT(FixedLength), [build(None)[1]] * 2, step), ranks.run(2, fit_fixed, None)
    tiny.assert_trained_alike(results, expected)
    (warning,) = (each for each in results[0]["warned"] if "call by call" in each)
    assert "'model.body.blocks.1' cannot run on a part of its tokens" in warning
    assert all("cannot run on shards" in each for each in ranks.errors(2, fit_fixed, {"*.blocks": Stack()}))


class OnShards(fitting.Base):
    batch_spec = {0: Field(), 1: Field()}

    def training_step(self, batch, batch_idx):
        return self.model(*batch)[1]


def fit_on_shards(strategy):
    model, batch = build(None)
    fitting.fit(OnShards(model), [batch], strategy)


@pytest.mark.parametrize("strategy", [{}, {"fsdp": True}])
def test_in_a_step_on_shards_the_whole_model_is_checked(strategy):
    for message in ranks.errors(2, fit_on_shards, strategy):
        assert re.search("'model.body.places' .* counts positions itself.* remove `batch_spec`", message), message


class Observed(SmallBlock):
    def __init__(self):
        super().__init__(dropout=0.3)
        self.register_buffer("calls", torch.zeros(()))
        self.history = []

    def forward(self, x):
        self.calls += 1
        self.history.append(x.shape[1])
        return super().forward(x.mul_(1.5))


def fit_observed(verify):
    torch.manual_seed(0)
    model, hooked = SmallGPT(Observed), []
    block = model.body.blocks[1]
    block.qkv.register_forward_hook(lambda module, args, output: hooked.append(output.shape[1]))
    result = fitting.fit(Planned(model, plan=None), [build(None)[1]] * 2, {"verify": verify})
    return result, (float(block.calls), block.history, hooked), torch.rand(())


def test_it_leaves_nothing_behind():
    checked, unchecked = (ranks.run(2, fit_observed, verify)[0] for verify in (True, False))
    tiny.assert_close(checked, unchecked, tolerance=0)
    assert checked[1] == (2, [23, 23], [23, 23])


class Measured(fitting.LanguageModel):
    def training_step(self, batch, batch_idx):
        with LiveBytes() as memory, pytest.MonkeyPatch.context() as patch:
            patch.setattr("lightning_seqpar.verify.trial._disable_current_modes", torch.no_grad)
            loss = super().training_step(batch, batch_idx)
        self.peaks = [*getattr(self, "peaks", []), memory.peak]
        return loss


def peaks():
    module = Measured(tiny.model(vocab_size=4000), loss_chunk_size=64)
    fitting.fit(module, [tiny.collate(tiny.rows(*[[128]] * 16))] * 2)
    return module.peaks


def test_it_needs_no_more_memory_than_the_step():
    assert all(first <= 1.05 * second for first, second in ranks.run(2, peaks))
