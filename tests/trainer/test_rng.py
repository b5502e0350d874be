import random
import threading

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_seqpar import Randomizer, RNGSyncCallback, current_shard
from tests import fitting, ranks, tiny

BATCHES = [tiny.collate(tiny.rows([9, 23], seed=seed)) for seed in range(2)]


class Draws(fitting.LanguageModel):
    batch_spec = "shard"

    def training_step(self, batch, batch_idx):
        ones = torch.ones(256, device=self.device)
        with self.shard_rng():
            noise = torch.randn_like(ones)
        self.drawn = {
            "dropout": F.dropout(ones, 0.5).tolist(),
            "module dropout": nn.Dropout(0.5)(ones).tolist(),
            "noise": noise.tolist(),
            "ambient": (
                torch.rand(()).item(),
                torch.rand((), device=self.device).item(),
                random.random(),
                np.random.rand(),
            ),
        }
        return super().training_step(batch, batch_idx)


def draws(strategy, **options):
    module = Draws(tiny.model())
    fitting.fit(module, BATCHES, strategy, **options)
    return module.drawn


def test_which_ranks_share_which_stream():
    drawn = ranks.run(8, draws, {"context_parallel_size": 2, "tensor_parallel_size": 2})
    for name in ("dropout", "module dropout", "noise"):
        assert all(drawn[rank][name] == drawn[rank + 1][name] for rank in range(0, 8, 2))
        assert len({tuple(each[name]) for each in drawn}) == 4
    assert drawn[0]["dropout"] != drawn[0]["module dropout"]
    assert [each["ambient"] for each in drawn] == [drawn[0]["ambient"]] * 4 + [drawn[4]["ambient"]] * 4
    assert all(a != b for a, b in zip(drawn[0]["ambient"], drawn[4]["ambient"], strict=True))


def test_a_listed_callback_is_used_and_its_seed_fixes_the_streams():
    runs = [ranks.run(2, draws, {}, callbacks=[RNGSyncCallback(seed)]) for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]


class DrawsOnRankZero(L.Callback):
    def on_train_batch_end(self, trainer, *args):
        if trainer.is_global_zero:
            torch.rand(3)


def test_peers_agree_again_after_a_draw_on_one_rank():
    first, second = ranks.run(2, draws, {}, callbacks=[DrawsOnRankZero()])
    assert first["ambient"] == second["ambient"]


def test_other_trainers_are_left_alone():
    from lightning.pytorch.demos import BoringModel

    trainer = L.Trainer(fast_dev_run=True, accelerator="cpu", enable_progress_bar=False, enable_model_summary=False)
    trainer.fit(BoringModel())
    assert not any(type(callback).__module__.startswith("lightning_seqpar") for callback in trainer.callbacks)


class InAnotherThread:
    def backward(self, loss):
        thread = threading.Thread(target=loss.backward)
        thread.start()
        thread.join()


class Threaded(InAnotherThread, fitting.LanguageModel):
    pass


def fit_seeded(*args, **kwargs):
    torch.manual_seed(0)
    return fitting.fit_tiny(*args, **kwargs)


@pytest.mark.parametrize(
    ("model", "strategy"),
    [
        ({"family": "gpt2"}, {}),
        (
            {"family": "opt", "ffn_dim": 96, "word_embed_proj_dim": 64, "attention_dropout": 0.2},
            {"attention": "ulysses"},
        ),
        ({"family": "phi3", "resid_pdrop": 0.2}, {"tensor_parallel_size": 2, "tensor_sequence_parallel": True}),
    ],
)
@pytest.mark.parametrize("checkpointing", ["non-reentrant", "reentrant"])
@pytest.mark.abridged
def test_checkpointing_changes_no_gradient_under_dropout(model, strategy, checkpointing):
    expected = ranks.run(4, fit_seeded, BATCHES, strategy, model=model)[0]
    for module in (fitting.LanguageModel, Threaded):
        results = ranks.run(4, fit_seeded, BATCHES, strategy, model=model, checkpointing=checkpointing, module=module)
        tiny.assert_trained_alike(results, expected, tolerance=1e-6)


class BareFunction(InAnotherThread, fitting.Base):
    """Nothing inside the checkpointed code is a module, and the step has two layouts."""

    batch_spec = "manual"

    def __init__(self, reentrant):
        super().__init__(nn.Embedding(tiny.VOCABULARY, 8), reentrant=reentrant)

    def block(self, x):
        with self.shard_rng():
            x = x + torch.randn_like(x) + current_shard().positions[..., None] / 10
        x = F.dropout(x, 0.3)[:, None]
        return F.scaled_dot_product_attention(x, x, x, is_causal=True, dropout_p=0.1)[:, 0]

    def training_step(self, batches, batch_idx):
        total = 0
        for batch in map(self.shard_batch, batches):
            with self.sharded_as(batch.layout):
                x = self.model(batch["input_ids"])
                x = self.block(x) if self.reentrant is None else checkpoint(self.block, x, use_reentrant=self.reentrant)
                total = total + self.token_mean(x.square())
        return total


def fit_bare(reentrant):
    torch.manual_seed(0)
    pair = [tiny.collate(tiny.rows([9, 23])), tiny.collate(tiny.rows([20, 5, 7]))]
    return fitting.fit(BareFunction(reentrant), [pair])


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_finds_its_own_layout_and_streams(reentrant):
    tiny.assert_trained_alike(ranks.run(2, fit_bare, reentrant), ranks.run(2, fit_bare, None)[0], tolerance=1e-6)


def draw(stream, **options):
    with stream.fork_rng(**options):
        return torch.rand(4, device=stream.device).tolist()


def test_a_randomizer_advances_and_leaves_the_ambient_stream_alone():
    stream, ambient = Randomizer(7), torch.get_rng_state()
    first, saved, second = draw(stream), stream.state_dict(), draw(stream, enable_cpu=True)
    with pytest.raises(KeyError), stream.fork_rng(enable_cpu=True):
        torch.rand(4)
        raise KeyError
    assert torch.equal(torch.get_rng_state(), ambient)
    assert first == draw(Randomizer(7)) and first != second and first != draw(Randomizer(8))
    restored = Randomizer(0)
    restored.load_state_dict(saved)
    assert draw(restored) == second


def test_a_randomizer_refuses_recomputation():
    stream = Randomizer(7)

    def noisy(x):
        with stream.fork_rng():
            return F.dropout(x, 0.5) * x

    with pytest.raises(RuntimeError, match="shard_rng"):
        checkpoint(noisy, torch.ones(4, requires_grad=True), use_reentrant=False).sum().backward()


def created():
    Randomizer.reset_index()
    streams = [Randomizer.create(0), Randomizer.create(0), Randomizer.create(0, by_rank=False)]
    if dist.get_rank():
        Randomizer.increment_index()
    assert not Randomizer.is_index_synchronized()
    with pytest.raises(RuntimeError, match="synchronize_index"):
        Randomizer.create(0)
    Randomizer.synchronize_index()
    assert Randomizer.index() == 3 and Randomizer.is_index_synchronized()
    return [tuple(draw(stream)) for stream in streams]


def test_creation_by_rank_and_by_index_does_not_collide():
    first, second = ranks.run(2, created)
    assert len({*first[:2], *second[:2], first[2]}) == 5 and first[2] == second[2]
