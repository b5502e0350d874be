"""Tensor parallelism and FSDP against one process."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from lightning_seqpar import sum_over_tensor_group
from tests import fitting, ranks, tiny
from tests.models.test_families import CAUSAL

ROWS = [tiny.rows([5, (24, 9)], [(20, 6)], seed=seed) if seed % 2 else tiny.rows([27], seed=seed) for seed in range(6)]
BATCHES = [tiny.collate(rows) for rows in ROWS]
TP = {"tensor_parallel_size": 2}
TSP = {**TP, "tensor_sequence_parallel": True}
TIED = {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}


def windows(size, count=3):
    return [ROWS[start : start + size] for start in range(0, size * count, size)]


def data_size(world, strategy):
    return (
        world // strategy.get("tensor_parallel_size", 1) // strategy["context_parallel_size"]
        if "context_parallel_size" in strategy
        else 1
    )


@pytest.mark.parametrize(
    ("world", "strategy"),
    [
        (2, TP),
        (2, TSP),
        (4, {**TP, "attention": "ring"}),
        pytest.param(4, {**TP, "attention": "ulysses"}, marks=pytest.mark.exhaustive),
        pytest.param(4, {**TSP, "attention": "ring"}, marks=pytest.mark.exhaustive),
        (4, {**TSP, "attention": "ulysses"}),
        (4, {**TSP, "context_parallel_size": 1}),
        (4, {"context_parallel_size": 2, "fsdp": True}),
        (4, {"context_parallel_size": 2, "fsdp": True, "fsdp_shard_size": 2}),
        pytest.param(8, {**TP, "context_parallel_size": 2, "fsdp": True}, marks=pytest.mark.exhaustive),
        (8, {**TSP, "context_parallel_size": 2, "fsdp": True, "fsdp_shard_size": 2}),
    ],
)
@pytest.mark.abridged
def test_meshes_with_clipping_by_the_true_norm(world, strategy):
    size = data_size(world, strategy)
    for clip, options in ((None, {"checkpointing": "non-reentrant"}), (0.01, {"gradient_clip_val": 0.01})):
        expected = tiny.train(tiny.model(**TIED), windows(size), tiny.accumulated(size), clip=clip)
        results = ranks.run(world, fitting.fit_tiny, BATCHES[: 3 * size], strategy, model=TIED, **options)
        tiny.assert_trained_alike(results, expected)
        start = dict(tiny.model(**TIED).named_parameters())
        for result in results:
            tiny.assert_close(result["norms"], expected["norms"])
            # A clipped update is small beside the weights, so it is compared by itself.
            updates = [
                torch.cat([(each["weights"][n] - start[n]).flatten() for n in start]) for each in (result, expected)
            ]
            tiny.assert_close(*updates, tolerance=2e-3 if clip else 1e-4)


@pytest.mark.parametrize("strategy", [TP, TSP])
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "phi3", "olmo2", "gpt_neox", "qwen2_moe", "deepseek_v3", "lfm2"])
@pytest.mark.abridged
def test_families_follow_their_own_plans(family, strategy):
    model = {"family": family, **CAUSAL[family]}
    if not tiny.model(**model).config.base_model_tp_plan:
        pytest.skip("This release of transformers has no plan for the family.")
    results = ranks.run(4, fitting.fit_tiny, BATCHES[1:2], strategy, model=model)
    tiny.assert_trained_alike(results, tiny.train(tiny.model(**model), [ROWS[1:2]]))


def with_lora(targets):
    import peft

    model = tiny.model("qwen3", head_dim=16)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad or "norm" in name)
    return model


def fit_lora(strategy, targets, **options):
    return fitting.fit(fitting.LanguageModel(with_lora(targets)), BATCHES, strategy, **options)


@pytest.mark.parametrize("strategy", [TP, TSP, {**TP, "fsdp": True}, {**TSP, "fsdp": True}])
@pytest.mark.also_simulated
@pytest.mark.abridged
def test_lora_with_accumulation(strategy):
    targets = ["q_proj", "o_proj", "down_proj", "lm_head"]
    results = ranks.run(4, fit_lora, strategy, targets, accumulate_grad_batches=2)
    tiny.assert_trained_alike(results, tiny.train(with_lora(targets), windows(2), tiny.accumulated(2)))


class Adam(fitting.LanguageModel):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3, eps=1e-3, **self.flavour)


@pytest.mark.parametrize("flavour", [{}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("strategy", [TP, {**TSP, "fsdp": True}])
@pytest.mark.abridged
def test_adamw_flavours(strategy, flavour):
    model = tiny.model()
    expected = tiny.train(model, windows(1), optimizer=torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-3), clip=1.0)
    attributes = {"flavour": flavour}
    results = ranks.run(
        4, fitting.fit_tiny, BATCHES[:3], strategy, module=Adam, attributes=attributes, gradient_clip_val=1.0
    )
    tiny.assert_trained_alike(results, expected)


class TwoBackwards(fitting.Base):
    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        for share in (0.25, 0.75):
            self.manual_backward(share * self.model(**batch).loss)
        self.clip_gradients(optimizer, 1.0, "norm")
        optimizer.step()


@pytest.mark.parametrize("strategy", [{}, TSP, {**TSP, "fsdp": True}])
def test_manual_optimization(strategy):
    attributes = {"automatic_optimization": False}
    results = ranks.run(4, fitting.fit_tiny, BATCHES[:3], strategy, module=TwoBackwards, attributes=attributes)
    expected = tiny.train(tiny.model(), windows(1), clip=1.0)
    for result in results:
        tiny.assert_close(result["weights"], expected["weights"])


class ShardsItself(fitting.LanguageModel):
    def configure_model(self):
        self.trainer.strategy.apply_tensor_parallelism()
        for unit in (*self.model.model.layers, self.model):
            fully_shard(unit, mesh=self.device_mesh["data_context"])


@pytest.mark.parametrize("strategy", [{}, TP])
def test_a_module_that_shards_itself(strategy):
    results = ranks.run(4, fitting.fit_tiny, BATCHES[:3], {**strategy, "fsdp": "manual"}, module=ShardsItself)
    tiny.assert_trained_alike(results, tiny.train(tiny.model(), windows(1)))


def fit_compiled(strategy):
    torch._dynamo.reset()
    model = tiny.model()
    for index, block in enumerate(model.model.layers):
        model.model.layers[index] = checkpoint_wrapper(torch.compile(block, backend="aot_eager"))
    counters = torch._dynamo.utils.counters["stats"]
    before = counters["unique_graphs"]
    result = fitting.fit(fitting.LanguageModel(model), BATCHES[:1] * 2, strategy)
    assert counters["unique_graphs"] > before
    return result


@pytest.mark.parametrize("strategy", [{}, {**TSP, "fsdp": True}])
@pytest.mark.abridged
def test_compiled_blocks(strategy):
    results = ranks.run(4 if strategy else 2, fit_compiled, strategy, timeout=240)
    tiny.assert_trained_alike(results, tiny.train(tiny.model(), [ROWS[:1]] * 2))


def fit_compiled_whole():
    return fitting.fit(fitting.LanguageModel(torch.compile(tiny.model(), backend="eager")), BATCHES[:1])


def test_a_model_that_is_compiled_whole():
    tiny.assert_trained_alike(ranks.run(2, fit_compiled_whole), tiny.train(tiny.model(), [ROWS[:1]]))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head_norm = nn.LayerNorm(16), nn.LayerNorm(4)
        self.q, self.k, self.v, self.out = (nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        normed = self.norm(x)
        q, k, v = (layer(normed).unflatten(-1, (-1, 4)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        attended = F.scaled_dot_product_attention(self.head_norm(q), k, v, is_causal=True, scale=2.0)
        return x + self.out(attended.transpose(1, 2).flatten(2))


def plain_model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(tiny.VOCABULARY, 16), nn.Sequential(Block(), Block()), nn.Linear(16, tiny.VOCABULARY)
    )


class Planned(fitting.Base):
    def tensor_parallel_plan(self):
        return self.plan

    def training_step(self, batch, batch_idx):
        logits = self.model(batch["input_ids"])
        return self.token_mean(F.cross_entropy(logits.mT, batch["shift_labels"], reduction="none"))


def fit_planned(strategy, by_torch):
    column, row = (ColwiseParallel(), RowwiseParallel()) if by_torch else ("colwise", "rowwise")
    model = plain_model()
    for block in model[1]:
        sum_over_tensor_group(block.head_norm)
    return fitting.fit(Planned(model, plan={"*.[qkv]": column, "*.out": row}), BATCHES[:1] * 2, strategy)


@pytest.mark.parametrize(("strategy", "by_torch"), [(TP, False), (TSP, False), ({**TP, "fsdp": True}, True)])
def test_a_plan_for_any_other_model(strategy, by_torch):
    def loss(model, batch):
        return F.cross_entropy(model(batch["input_ids"])[0, :-1], batch["labels"][0, 1:])

    expected = tiny.train(plain_model(), BATCHES[:1] * 2, loss)
    tiny.assert_trained_alike(ranks.run(4, fit_planned, strategy, by_torch), expected)


def test_sizes_that_cannot_work_are_refused_with_those_that_can():
    for message in ranks.errors(4, fitting.fit_tiny, BATCHES, {"tensor_parallel_size": 4}):
        assert "2 heads of 'model.model.layers.0.self_attn.k_proj'" in message and "[1, 2]" in message
    for message in ranks.errors(2, fitting.fit_tiny, BATCHES, TP, model={"family": "gpt2"}):
        assert "tensor_parallel_plan()" in message


class Pretrained(fitting.LanguageModel):
    def configure_model(self):
        from transformers import AutoModelForCausalLM

        self.model = self.load_pretrained(AutoModelForCausalLM, self.folder).train()
        self.held = sum(p.numel() for p in self.parameters() if not p.is_meta)


def fit_pretrained(folder, strategy):
    module = Pretrained(folder=folder)
    result = fitting.fit(module, BATCHES[:3], strategy)
    assert all(isinstance(p, DTensor) for p in module.parameters())
    assert module.model.lm_head.weight is module.model.model.embed_tokens.weight
    return result | {"held": module.held}


@pytest.mark.also_simulated
def test_only_the_first_rank_reads_a_pretrained_model(tmp_path):
    tiny.model(**TIED).save_pretrained(tmp_path)
    results = ranks.run(4, fit_pretrained, str(tmp_path), {**TP, "fsdp": True})
    tiny.assert_trained_alike(results, tiny.train(tiny.model(**TIED), windows(1)))
    assert [result["held"] > 0 for result in results] == [True, False, False, False]


def count_gradient_reductions():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    calls = []

    def hook(state, bucket):
        calls.append(module.trainer.fit_loop.epoch_loop.batch_idx)
        return allreduce_hook(state, bucket)

    module = fitting.LanguageModel(tiny.model())
    fitting.fit(module, BATCHES * 2, {"ddp_comm_hook": hook}, accumulate_grad_batches=3)
    return set(calls)


def test_gradients_are_reduced_on_final_micro_batches_only():
    """The first reduction is not in buckets, as it shows their order."""
    assert ranks.run(2, count_gradient_reductions) == [{5, 8, 11}] * 2


class Tables(fitting.LanguageModel):
    def on_train_end(self):
        rotary = self.model.model.rotary_emb
        x = torch.zeros(1, device=self.device, dtype=self.model.dtype)
        self.tables = rotary.inv_freq.dtype, rotary(x, torch.arange(131_000, 131_016, device=self.device)[None])


def rope_tables(strategy, precision):
    module = Tables(tiny.model())
    losses = fitting.fit(module, BATCHES[:1], strategy, precision=precision)["losses"]
    return losses[0], module.tables[0], [table.float().cpu() for table in module.tables[1]]


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
@pytest.mark.parametrize(("world", "strategy"), [(1, "auto"), (2, {}), (4, {**TSP, "fsdp": True})])
def test_rope_stays_precise_in_bf16(world, strategy, precision):
    model = tiny.model()
    expected = model.model.rotary_emb(torch.zeros(1), torch.arange(131_000, 131_016)[None])
    for loss, dtype, tables in ranks.run(world, rope_tables, strategy, precision):
        assert dtype == torch.float32
        torch.testing.assert_close(tables, list(expected), atol=1e-2, rtol=0)
        tiny.assert_close(loss, tiny.token_mean(model, ROWS[:1]), tolerance=2e-2)


class OverflowsOnce(fitting.LanguageModel):
    def on_after_backward(self):
        if self.global_rank == 3 and self.trainer.fit_loop.epoch_loop.batch_idx == 0 and self.trainer.global_step == 0:
            self.model.lm_head.weight.grad.to_local().data[0, 0] = torch.inf


def fit_in_fp16(strategy):
    scaler = torch.amp.GradScaler(ranks.DEVICE_TYPE, init_scale=256.0)
    plugin = MixedPrecision("16-mixed", ranks.DEVICE_TYPE, scaler)
    return fitting.fit_tiny(BATCHES[:2], strategy, module=OverflowsOnce, plugins=[plugin]), scaler.get_scale()


@pytest.mark.parametrize("strategy", [TP, {**TSP, "fsdp": True}])
def test_all_ranks_skip_a_step_in_which_one_overflows(strategy):
    expected = tiny.train(tiny.model(), [ROWS[1:2]])
    for result, scale in ranks.run(4, fit_in_fp16, strategy):
        assert scale == 128
        tiny.assert_close(result["gradients"][1], expected["gradients"][0], tolerance=2e-2)
        tiny.assert_close(result["weights"], expected["weights"], tolerance=5e-3)
