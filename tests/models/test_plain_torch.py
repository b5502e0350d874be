"""Models that know nothing of transformers or of the library."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_seqpar import Attention, Field, Gather, Split, Stack, Whole, current_shard, scaled_dot_product_attention
from tests import fitting, ranks, tiny

WIDTH = 16


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


PAIR = random(2, 105, WIDTH), random(2, 105, WIDTH, seed=1)


class Regression(fitting.Base):
    plan, batch_spec = None, "shard"

    def context_parallel_plan(self):
        return self.plan

    def training_step(self, batch, batch_idx):
        x, y, *context = batch
        return self.token_mean(F.mse_loss(self.model(x, *context), y, reduction="none"))


def mse(model, batch):
    x, y, *context = batch
    return F.mse_loss(model(x, *context), y)


def built(kind, *args):
    torch.manual_seed(0)
    return kind(*args)


def fit(kind, args, batches, plan=None, strategy=None, module=Regression, **attributes):
    return fitting.fit(module(built(kind, *args), plan=plan, **attributes), batches, strategy)


def check(kind, *args, batches=(PAIR,), world=4, objective=mse, **options):
    expected = tiny.train(built(kind, *args), batches, objective)
    tiny.assert_trained_alike(ranks.run(world, fit, kind, args, batches, **options), expected)


class Encoder(nn.Module):
    def __init__(self, mask):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 32, dropout=0.0, batch_first=True)
        self.encoder, self.mask = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), mask

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device) if self.mask else None
        run = lambda x: self.encoder(3 * x, mask, is_causal=True if self.mask == "stated" else None)  # noqa: E731
        return checkpoint(run, x, use_reentrant=False)


@pytest.mark.parametrize("attention", ["ring", "ulysses"])
@pytest.mark.parametrize("mask", [None, "stated"])
@pytest.mark.parametrize("batch_spec", ["auto", "shard"])
def test_transformer_encoder_on_float_tuples(mask, attention, batch_spec):
    check(Encoder, mask, strategy={"attention": attention}, batch_spec=batch_spec)


def test_causality_that_torch_would_guess_must_be_declared_on_shards():
    check(Encoder, "guessed", batch_spec="auto")
    assert all("context_parallel_plan()" in each for each in ranks.errors(2, fit, Encoder, ["guessed"], [PAIR]))
    check(Encoder, "guessed", plan={"*.self_attn": Attention(is_causal=True)})


class Windowed(nn.Module):
    """Like litgpt: it repeats its K/V heads, and builds a mask for the length that it sees."""

    def __init__(self, window):
        super().__init__()
        self.window, self.q, self.kv = window, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q = self.q(x).unflatten(-1, (4, -1)).transpose(1, 2)
        k, v = (each.repeat_interleave(2, 1) for each in self.kv(x).unflatten(-1, (2, 2, -1)).permute(2, 0, 3, 1, 4))
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril().triu(1 - self.window)
        return F.scaled_dot_product_attention(q, k, v, mask, scale=2.0).transpose(1, 2).flatten(2)


def test_a_mask_for_the_local_length_is_refused_unless_declared():
    # The window is wider than a shard, so the local mask looks merely causal.
    assert all("Attention(is_causal=True, window=40)" in each for each in ranks.errors(4, fit, Windowed, [40], [PAIR]))
    check(Windowed, 40, plan={"model": Attention(is_causal=True, window=40, kv_repeats=2)})


def test_without_a_stack_each_attention_call_is_sharded():
    check(Windowed, 40, batch_spec="auto")


@pytest.mark.parametrize("batch_spec", ["auto", "shard"])
def test_a_wrongly_declared_mask_is_caught(batch_spec):
    messages = ranks.errors(2, fit, Windowed, [5], [PAIR], {"model": Attention(is_causal=True)}, batch_spec=batch_spec)
    assert all("ShardingMismatchError" in each for each in messages)


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout=0.0, batch_first=True)
        self.own, self.cross = (nn.MultiheadAttention(WIDTH, 4, batch_first=True) for _ in range(2))

    def forward(self, x, context):
        context = self.tower(context)
        x = x + self.own(3 * x, 3 * x, x)[0]
        return x + self.cross(3 * x, context, context)[0]


@pytest.mark.parametrize("plan", [None, {"model.tower": Whole(), "model.cross": Attention(kv="replicated")}])
@pytest.mark.parametrize("context_length", [6, 27])
def test_cross_attention_stays_local_even_when_the_context_is_as_long_as_a_shard(context_length, plan):
    check(Conditioned, batches=[(*PAIR, random(2, context_length, WIDTH))], plan=plan)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.TransformerDecoderLayer(WIDTH, 4, 32, 0.0, batch_first=True) for _ in range(2))

    def forward(self, x, context, padding=None):
        for layer in self.layers:
            x = layer(3 * x, context, tgt_key_padding_mask=padding)
        return x


@pytest.mark.parametrize("context_length", [27, 105])
def test_a_blocks_context_may_be_as_long_as_a_shard_or_the_sequence(context_length):
    check(Decoder, batches=[(*PAIR, random(2, context_length, WIDTH, seed=3))], batch_spec="auto")


def conditioned_loss(model, batch):
    real = batch["attention_mask"]
    return model(batch["inputs_embeds"], batch["context"], ~real)[real].sin().mean()


class WithContext(Regression):
    batch_spec = "auto"

    def training_step(self, batch, batch_idx):
        return conditioned_loss(self.model, batch)


def test_with_padding_such_a_context_has_two_readings_and_the_plan_must_choose():
    batch = {
        "inputs_embeds": PAIR[0],
        "context": PAIR[1],
        "attention_mask": torch.arange(105) < torch.tensor([[105], [40]]),
    }
    messages = ranks.errors(2, fit, Decoder, [], [batch], module=WithContext)
    assert all("`Stack(arguments={'memory': 1})`" in each for each in messages), messages
    plan = {"model.layers": Stack(arguments={"memory": None})}
    check(Decoder, batches=[batch], objective=conditioned_loss, module=WithContext, plan=plan)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(WIDTH, WIDTH, 5, padding=2)
        self.recurrence = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, x):
        return self.recurrence(self.conv(x.mT).mT)[0]


class Packed(Regression):
    batch_spec = {"x": Field(), "y": Field()}

    def training_step(self, batch, batch_idx):
        return super().training_step((batch["x"], batch["y"]), batch_idx)


@pytest.mark.parametrize("lengths", [[37, 28, 40], [3, 2]])
@pytest.mark.parametrize("world", [1, 4])
def test_named_mixers_run_on_each_whole_document(world, lengths):
    def alone(model, batch):
        outputs = [model(x) for x in batch["x"][:, : sum(lengths)].split(lengths, 1)]
        return F.mse_loss(torch.cat(outputs, 1), batch["y"][:, : sum(lengths)])

    batch = {"x": PAIR[0][:1], "y": PAIR[1][:1], "cu_seqlens": torch.tensor([0, *lengths]).cumsum(0)}
    plan = {"model.conv": Gather(dim=2), "model.recurrence": Gather()}
    check(Mixer, batches=[batch], world=world, objective=alone, plan=plan, module=Packed)


class SequenceFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 4, kdim=8, vdim=8)

    def forward(self, x, padding):
        return self.attention(3 * x, x[..., :8], x[..., 8:], key_padding_mask=padding)[0]


class Padded(Regression):
    batch_spec = {"x": Field(dim=0)}

    def training_step(self, batch, batch_idx):
        return self.token_mean(self.model(batch["x"], batch["attention_mask"] == 0).transpose(0, 1).square())


def test_sequence_first_tensors_with_a_padding_mask():
    def objective(model, batch):
        return model(batch["x"], batch["attention_mask"] == 0).transpose(0, 1)[batch["attention_mask"]].square().mean()

    batch = {"x": PAIR[0].transpose(0, 1), "attention_mask": torch.arange(105) < torch.tensor([[105], [40]])}
    check(SequenceFirst, batches=[batch], objective=objective, module=Padded)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head, self.table = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3), random(105, WIDTH, seed=2)

    def forward(self, x):
        x = self.embed(x)
        shard = current_shard()
        table = self.table.to(x.device)[None, : x.shape[1] if shard is None else shard.global_length]
        x = (x * (table if shard is None else shard.shard(table)))[:, None]
        return scaled_dot_product_attention(x, x, x)[:, 0]


class Pooled(Regression):
    def training_step(self, batch, batch_idx):
        whole = self.gather_sequence(self.model(batch[0]))
        return self.model.head(whole[:, 0] + whole[:, -1] + whole.mean(1)).square().mean()


@pytest.mark.parametrize("plan", [None, {"model.embed": Split()}, {"model.embed": Split(at="input")}])
@pytest.mark.parametrize("batch_spec", ["auto", "shard"])
def test_rope_rows_and_a_pooled_head_after_a_gather(plan, batch_spec):
    def objective(model, batch):
        x = model.embed(batch[0]) * model.table
        whole = ((x @ x.mT) / WIDTH**0.5).softmax(-1) @ x
        return model.head(whole[:, 0] + whole[:, -1] + whole.mean(1)).square().mean()

    check(Rotary, objective=objective, module=Pooled, plan=plan, batch_spec=batch_spec)


def test_outside_a_step_it_is_torchs_function():
    q = random(1, 2, 5, 4)
    assert torch.equal(
        scaled_dot_product_attention(q, q, q, is_causal=True), F.scaled_dot_product_attention(q, q, q, is_causal=True)
    )
    assert current_shard() is None


def test_a_pattern_that_matches_nothing_is_named():
    assert all("'*.atn'" in each for each in ranks.errors(2, fit, Windowed, [5], [PAIR], {"*.atn": Whole()}))
