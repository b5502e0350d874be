"""Activations and the optimizer in host memory."""

from unittest import mock

import lightning as L
import pytest
import torch

from lightning_seqpar.trainer import strategy as strategy_module
from tests import fitting, ranks, tiny
from tests.device.waits import Waits
from tests.models.test_recomputation import BATCHES, FAST, LEAN, ROWS, strictly
from tests.trainer import test_checkpoints as saving

pytestmark = pytest.mark.simulated
OFFLOAD = {"activation_offload": True}
OPTIMIZER = {"fsdp": True, "optimizer_offload": True}


class Places(L.Callback):
    def on_train_end(self, trainer, module):
        matrices = [x for x in module.parameters() if x.ndim > 1]
        assert {x.device.type for x in matrices} == {"cpu"}


@pytest.mark.parametrize(
    ("world", "strategy"),
    [(2, FAST | OFFLOAD), (2, LEAN | OFFLOAD | OPTIMIZER), (4, OPTIMIZER | {"tensor_parallel_size": 2})],
    ids=["fast", "lean, optimizer", "optimizer, tensor parallel"],
)
@pytest.mark.abridged
def test_training_is_unchanged(world, strategy):
    model, callbacks = {"num_hidden_layers": 3}, [Places()] * ("fsdp" in strategy)
    options = {"model": model, "accumulate_grad_batches": 2, "callbacks": callbacks}
    results = ranks.run(world, strictly, fitting.fit_tiny, BATCHES * 2, strategy, **options)
    tiny.assert_trained_alike(results, tiny.train(tiny.model(**model), [ROWS] * 2))


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_offloaded_gradients_are_clipped_and_unscaled_like_others(precision):
    options = {"gradient_clip_val": 0.05, "precision": precision}
    expected = ranks.run(2, fitting.fit_tiny, BATCHES * 4, {"fsdp": True}, **options)[0]
    for result in ranks.run(2, fitting.fit_tiny, BATCHES * 4, OPTIMIZER, **options):
        tiny.assert_close(result["weights"], expected["weights"])
        assert not torch.equal(result["weights"]["lm_head.weight"], tiny.model().lm_head.weight)


@pytest.mark.parametrize("sharded", [False, True])
def test_an_offloaded_optimizer_resumes(tmp_path, sharded):
    strategy = OPTIMIZER | {"sharded_checkpoints": sharded}
    unbroken = ranks.run(2, saving.fit, strategy, folder=tmp_path)[0]
    saving.assert_continues(ranks.run(2, saving.fit, strategy, ckpt_path=tmp_path / "step=2.ckpt"), unbroken)


class Peaks(L.Callback):
    def __init__(self):
        self.peaks, self.waits = [], Waits()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        torch.npu.reset_peak_memory_stats()
        self.waits.start() if batch_idx == 2 else None

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.peaks.append(torch.npu.max_memory_allocated())
        self.waits.stop()


def bytes_for_each_token(layers, strategy):
    peaks, batches = Peaks(), [tiny.collate(tiny.rows([64] * count)) for count in (8, 8, 8, 16)]
    options = {"model": {"num_hidden_layers": layers}, "callbacks": [peaks], "records": False}
    fitting.fit_tiny([{key: x.pin_memory() for key, x in batch.items()} for batch in batches], strategy, **options)
    return (peaks.peaks[3] - peaks.peaks[2]) / 256, peaks.waits.syncs


def test_memory_for_a_token_does_not_grow_with_depth():
    lean = LEAN | {"tile_size": 128}
    settings = (3, lean | OFFLOAD), (8, lean | OFFLOAD), (8, lean)
    (shallow, _), (deep, waits), (kept, waits_without) = (ranks.run(2, bytes_for_each_token, *x)[0] for x in settings)
    assert deep <= 1.02 * shallow and waits == waits_without
    assert kept - deep >= 4 * 4 * tiny.SIZES["hidden_size"]


def fit_on_a_small_host(strategy):
    with mock.patch.object(strategy_module, "host_memory", lambda: 20_000):
        fitting.fit_tiny(BATCHES, strategy)


@pytest.mark.parametrize("strategy", [LEAN | OFFLOAD, OPTIMIZER], ids=["activations", "optimizer"])
def test_what_the_host_cannot_hold_is_refused(strategy):
    assert all(
        "GiB of host memory for each rank" in message for message in ranks.errors(2, fit_on_a_small_host, strategy)
    )
