"""What tiles and their recomputation must keep, beside the gradients of a plain run."""

import warnings
from contextlib import ExitStack
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from lightning_seqpar import SequenceParallelStrategy
from lightning_seqpar.distributed.transfer import traffic
from lightning_seqpar.kernels.cpu import CpuKernel
from tests import fitting, ranks, tiny
from tests.memory import LiveBytes
from tests.models.test_families import CAUSAL
from tests.models.test_recomputation import BATCHES, FAST, LEAN, ROWS, strictly

KINDS = pytest.mark.parametrize("kind", [FAST, LEAN], ids=["fast", "lean"])
EXPECTED = [[rows] for rows in ROWS]


def slope_and_gradient(strategy):
    """Along the gradient: the loss's slope from two more runs with the same masks, and the gradient's length."""

    def run(change):
        model = tiny.model("gpt2", **CAUSAL["gpt2"] | {"resid_pdrop": 0.3, "attn_pdrop": 0.3}).double()
        for name, x in model.named_parameters():
            x.data += change.get(name, 0)
        torch.manual_seed(0)
        return strictly(fitting.fit, fitting.LanguageModel(model), BATCHES[:1], strategy)

    first = run({})
    gradients, length = first["gradients"][0], first["norms"][0]
    high, low = (run({name: step * x / length for name, x in gradients.items()})["losses"][0] for step in (1e-3, -1e-3))
    return float(high - low) / 2e-3, float(length)


@pytest.mark.parametrize(("world", "strategy"), [(2, FAST), (2, LEAN | {"attention": "ulysses"}), (1, LEAN)])
def test_backward_has_the_dropout_masks_of_forward(world, strategy):
    for slope, length in ranks.run(world, slope_and_gradient, strategy):
        assert slope == pytest.approx(length, rel=1e-3)


class Noisy(nn.Module):
    def forward(self, x):
        Noisy.masks.append(nn.functional.dropout(torch.ones_like(x), 0.5))
        return x * Noisy.masks[-1]


def masks_of_forward():
    model, Noisy.masks = tiny.model(num_hidden_layers=1), []
    model.model.layers[0].mlp = Noisy()

    class Keeping(L.Callback):
        def on_before_backward(self, *_):
            self.masks = Noisy.masks[-4:]

    strictly(
        fitting.fit, fitting.LanguageModel(model), [tiny.collate(tiny.rows([128]))], LEAN, callbacks=[kept := Keeping()]
    )
    return kept.masks


def test_every_tile_has_its_own_mask():
    masks = torch.stack([mask for own in ranks.run(2, masks_of_forward) for mask in own])
    assert masks.shape[:3] == (8, 1, 16) and len(masks.unique(dim=0)) == 8


@pytest.mark.parametrize(("precision", "fsdp"), [("bf16-mixed", False), ("bf16-mixed", True), ("bf16-true", False)])
def test_tiles_add_no_rounding_in_16_bits(precision, fsdp):
    exact = tiny.train(tiny.model(), EXPECTED[:1])["gradients"][0]

    def error(strategy):
        result = ranks.run(2, strictly, fitting.fit_tiny, BATCHES[:1], strategy | {"fsdp": fsdp}, precision=precision)
        return torch.cat([(x - exact[name]).flatten() for name, x in result[0]["gradients"][0].items()]).norm()

    assert error(LEAN) <= 1.2 * error({})


def fit_compiled(strategy, is_whole):
    torch._dynamo.reset()
    model = tiny.model()
    for module in [model] if is_whole else model.model.layers:
        module.compile(backend="aot_eager")
    return strictly(fitting.fit, fitting.LanguageModel(model), BATCHES, strategy)


@pytest.mark.parametrize(("kind", "is_whole"), [(LEAN, False), pytest.param(FAST, True, marks=pytest.mark.exhaustive)])
def test_compiled(kind, is_whole):
    tiny.assert_trained_alike(ranks.run(2, fit_compiled, kind, is_whole), tiny.train(tiny.model(), EXPECTED))


def with_hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda *_: None)


def with_counter(model):
    class Counting(nn.SiLU):
        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    model.model.layers[0].mlp.act_fn = counting = Counting()
    counting.register_buffer("calls", torch.zeros(()))


def fit_changed(change):
    change(model := tiny.model())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = fitting.fit(fitting.LanguageModel(model), BATCHES, LEAN)
    calls = getattr(model.model.layers[0].mlp.act_fn, "calls", len(BATCHES))
    return result | {"warnings": " ".join(str(each.message) for each in caught), "calls": int(calls)}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (with_hook, "has a forward hook"),
        (with_counter, "changes its buffers"),
        (fitting.enable_checkpointing, "the model's own activation checkpointing"),
    ],
)
def test_a_block_that_cannot_be_tiled_is_named_and_stays_right(change, reason):
    results = ranks.run(2, fit_changed, change)
    tiny.assert_trained_alike(results, tiny.train(tiny.model(), EXPECTED))
    assert reason in results[0]["warnings"] and "layers.0" in results[0]["warnings"]
    assert results[0]["calls"] == len(BATCHES)


class CheckpointedLayer(LlamaDecoderLayer):
    """As transformers 5.17 does it, and code that calls `checkpoint(block, x)`."""

    def __call__(self, *args, **kwargs):
        return checkpoint(super().__call__, *args, use_reentrant=False, **kwargs)


class CheckpointedFromOutside(fitting.LanguageModel):
    def configure_model(self):
        for layer in self.model.model.layers:
            layer.__class__ = CheckpointedLayer


@pytest.mark.parametrize("strategy", [LEAN, {"tensor_parallel_size": 2, "tensor_sequence_parallel": True}])
def test_a_checkpoint_around_a_blocks_call(strategy):
    results = ranks.run(2, fitting.fit_tiny, BATCHES, strategy, module=CheckpointedFromOutside)
    tiny.assert_trained_alike(results, tiny.train(tiny.model(), EXPECTED))


class TwoBackwards(fitting.Base):
    def training_step(self, batch, batch_idx):
        loss = self.model(**batch).loss
        torch.autograd.grad(loss, self.model.model.embed_tokens.weight, retain_graph=True)
        return loss


@KINDS
def test_a_retained_graph_can_run_again(kind):
    results = ranks.run(2, strictly, fitting.fit_tiny, BATCHES, kind, module=TwoBackwards)
    tiny.assert_trained_alike(results, tiny.train(tiny.model(), EXPECTED))


class Costs(L.Callback):
    """Of the second step."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.watching, self.memory, self.counts = ExitStack(), LiveBytes(), {"kernels": 0, "gathers": 0}
        self.meter = traffic(trainer.strategy.mesh.context)
        self.sent = -self.meter.bytes_sent
        self.count(CpuKernel, "forward", "kernels")
        for name in ("all_gather_into_tensor", "all_gather_single"):
            if hasattr(dist, name):
                self.count(dist, name, "gathers")
        if batch_idx and not trainer.strategy.fsdp:
            self.watching.enter_context(self.memory)

    def count(self, owner, attribute, name):
        function = getattr(owner, attribute)

        def counted(*args, **kwargs):
            self.counts[name] += name == "gathers" or torch._C._current_graph_task_id() >= 0
            return function(*args, **kwargs)

        self.watching.enter_context(mock.patch.object(owner, attribute, counted))

    def on_after_backward(self, trainer, module):
        self.watching.close()
        self.sent += self.meter.bytes_sent


def costs(strategy):
    meter, batches = Costs(), [tiny.collate(tiny.rows([300] * 10))] * 2
    options = {"model": {"intermediate_size": 128, "attention": "sdpa"}, "attributes": {"loss_token_budget": 64}}
    fitting.fit_tiny(
        batches,
        strategy | {"tile_size": 512, "layout": "zigzag", "verify": False},
        callbacks=[meter],
        records=False,
        **options,
    )
    return meter.counts | {"sent": meter.sent, "largest": meter.memory.largest}


def test_fast_repeats_neither_kernels_nor_transfers_and_no_intermediate_is_whole():
    plain, fast, lean = (ranks.run(2, costs, strategy)[0] for strategy in ({}, FAST, LEAN))
    assert fast["kernels"] == 0 < lean["kernels"] and plain["sent"] == fast["sent"] < lean["sent"]
    hidden_states = 1500 * 64 * 4
    assert fast["largest"] == lean["largest"] == hidden_states < plain["largest"]


def test_fsdp_gathers_a_block_as_often_as_without_tiles():
    plain, lean = (ranks.run(2, costs, strategy | {"fsdp": True})[0]["gathers"] for strategy in ({}, LEAN))
    assert lean == plain > 0


class Evaluating(fitting.Base):
    def validation_step(self, batch, batch_idx):
        self.log("loss", self.model(**batch).loss, batch_size=1)


def validate(strategy):
    return fitting.trainer(strategy).validate(Evaluating(tiny.model()), iter(BATCHES[:1]), verbose=False)[0]["loss"]


def test_evaluation_runs_in_tiles_too():
    expected = float(tiny.token_mean(tiny.model(), ROWS[:1]).detach())
    assert ranks.run(2, strictly, validate, LEAN) == [pytest.approx(expected, rel=1e-5)] * 2


class RunningOut(fitting.Base):
    def training_step(self, batch, batch_idx):
        raise torch.OutOfMemoryError("Tried to allocate 2 GiB.")


@pytest.mark.parametrize(
    ("strategy", "advice"),
    [({}, "`fsdp=True`"), (FAST | {"fsdp": True}, "`activation_checkpointing='lean'`")],
)
def test_running_out_of_memory_names_the_next_setting(strategy, advice):
    for message in ranks.errors(2, fitting.fit_tiny, BATCHES, strategy, module=RunningOut):
        assert "Tried to allocate 2 GiB." in message and advice in message


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"activation_checkpointing": True}, "'fast', 'lean'"),
        ({"activation_offload": True}, "activation_checkpointing"),
        ({"optimizer_offload": True}, "fsdp=True"),
        ({"tile_size": 0}, "positive"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(ValueError, match=cause):
        SequenceParallelStrategy(**options)
