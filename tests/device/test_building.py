"""Building, sharding and gathering a model on an accelerator."""

import lightning as L
import pytest
import torch
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from lightning_seqpar import current_shard, scaled_dot_product_attention
from tests import fitting, ranks, tiny
from tests.device import hccl
from tests.models.test_families import CAUSAL
from tests.trainer.test_model_parallel import BATCHES, ROWS, TSP

DEEP = {"num_hidden_layers": 12, "hidden_size": 256, "intermediate_size": 1024}


class BuiltLate(fitting.LanguageModel):
    def configure_model(self):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(self.folder).train()
        self.table = torch.ones(())[None]

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self.table[0].expand(2).mean()


def fit_built_late(folder, strategy):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.integrations.accelerate.is_accelerate_available", lambda *_: False)
        return fitting.fit(BuiltLate(folder=folder), BATCHES[:1], strategy)


@pytest.mark.simulated
@pytest.mark.parametrize(("world", "strategy"), [(1, {}), (2, {}), (2, {"fsdp": True})])
def test_from_pretrained_in_configure_model_needs_no_accelerate(tmp_path, world, strategy):
    tiny.model().save_pretrained(tmp_path)
    results = ranks.run(world, fit_built_late, str(tmp_path), strategy)
    tiny.assert_trained_alike(results, tiny.train(tiny.model(), [ROWS[:1]]))


class Measured(fitting.Base):
    """Notes bytes for each parameter of the whole model."""

    def configure_model(self):
        self.before = torch.npu.memory_allocated()
        torch.npu.reset_peak_memory_stats()
        self.model = tiny.model(**DEEP)
        self.count = sum(p.numel() for p in self.parameters())

    def on_train_start(self):
        self.bytes = {"set-up": (torch.npu.max_memory_allocated() - self.before) / self.count}

    def training_step(self, batch, batch_idx):
        held, gathered = torch.npu.memory_allocated(), self.gathered()
        loss = self.model(**batch).loss
        self.bytes["kept"] = (torch.npu.memory_allocated() - held) / self.count
        self.bytes["gathered"] = (self.gathered() - gathered) / self.count
        return loss

    def gathered(self):
        return sum(each.traffic.get("all_gather", 0) for each in hccl.communicators.values())


def bytes_under_fsdp():
    module = Measured()
    fitting.fit(module, [tiny.collate(tiny.rows([8]))] * 2, {"fsdp": True, "verify": False}, precision="bf16-mixed")
    return module.bytes


@pytest.mark.simulated
def test_fsdp_never_holds_the_whole_model_and_gathers_16_bits():
    for measured in ranks.run(4, bytes_under_fsdp):
        # A quarter of fp32 is 1. A gather counts its 2 bytes of output and its quarter of that as input.
        assert 1 <= measured["set-up"] < 2 and measured["kept"] < 0.3 and 2.4 < measured["gathered"] < 2.6


class NotesDtypes(L.Callback):
    def on_train_start(self, trainer, module):
        module.model.model.layers[1].self_attn.register_forward_pre_hook(self.note, with_kwargs=True)
        module.model.model.layers[1].input_layernorm.register_forward_pre_hook(self.note_norm)

    def note(self, attention, args, kwargs):
        self.rope, self.matrix = kwargs["position_embeddings"][0].dtype, attention.o_proj.weight.dtype

    def note_norm(self, norm, args):
        self.residual, self.norm = args[0].dtype, norm.weight.dtype


def fit_mixed(model, strategy):
    noted = NotesDtypes()
    result = fitting.fit_tiny(BATCHES[:2], strategy, model=model, precision="bf16-mixed", callbacks=[noted])
    return result, {name: x for name, x in vars(noted).items() if isinstance(x, torch.dtype)}


@pytest.mark.also_simulated
@pytest.mark.parametrize(("world", "strategy"), [(2, {"fsdp": True}), (4, {**TSP, "fsdp": True})])
@pytest.mark.abridged
def test_fsdp_rounds_only_what_autocast_would(world, strategy):
    model = {"tie_word_embeddings": True, "attention_bias": True}
    expected = ranks.run(world, fit_mixed, model, {**strategy, "fsdp": False})[0][0]
    for result, dtypes in ranks.run(world, fit_mixed, model, strategy):
        assert [dtypes[name] for name in ("rope", "residual", "norm")] == [torch.float32] * 3
        assert dtypes["matrix"] == torch.bfloat16
        assert {gradient.dtype for gradient in result["gradients"][0].values()} == {torch.float32}
        tiny.assert_close(result["losses"], tiny.train(tiny.model(**model), [ROWS[:1], ROWS[1:2]])["losses"], 1e-2)
        tiny.assert_close(result["weights"], expected["weights"], 1e-2)


@pytest.mark.parametrize("family", ["gemma2", "qwen2_moe", "deepseek_v3", "lfm2", "gpt_neox"])
def test_families_under_fsdp_in_mixed_precision(family):
    model = {"family": family, **CAUSAL[family]}
    for result in ranks.run(2, fitting.fit_tiny, BATCHES[:1], {"fsdp": True}, model=model, precision="bf16-mixed"):
        tiny.assert_close(result["losses"][0], tiny.token_mean(tiny.model(**model), ROWS[:1]), 2e-2)


def fit_then_train_in_fp32():
    module = fitting.LanguageModel(tiny.model())
    fitting.fit(module, BATCHES[:1], {"fsdp": True}, precision="bf16-mixed")
    fitting.fit(module, BATCHES[:1], {"fsdp": True})


def test_a_module_sharded_for_mixed_precision_refuses_another():
    assert all("another mesh, mixed precision" in message for message in ranks.errors(2, fit_then_train_in_fp32))


class OwnPolicy(fitting.LanguageModel):
    def configure_model(self):
        for unit in (*self.model.model.layers, self.model):
            policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
            fully_shard(unit, mesh=self.device_mesh["data_context"], mp_policy=policy)


@pytest.mark.also_simulated
def test_a_users_own_policy():
    options = {"module": OwnPolicy, "precision": "bf16-mixed", "checkpointing": "non-reentrant"}
    expected = tiny.train(tiny.model(), [ROWS[:1], ROWS[1:2]])
    for result in ranks.run(2, fitting.fit_tiny, BATCHES[:2], {"fsdp": "manual"}, **options):
        tiny.assert_close(result["losses"], expected["losses"], 1e-2)
        tiny.assert_close(result["gradients"][0], expected["gradients"][0], 0.1)


class TakesShard(torch.nn.Linear):
    def forward(self, x, layout, shard):
        assert shard is current_shard()
        x = super().forward(x)[:, None]
        return scaled_dot_product_attention(x, x, x, is_causal=True, layout=layout)[:, 0]


class PassesShard(fitting.Base):
    def configure_model(self):
        self.embedding, self.model = torch.nn.Embedding(tiny.VOCABULARY, 8), TakesShard(8, 8)
        self.embedding.requires_grad_(False)
        fully_shard(self.model, mesh=self.device_mesh["data_context"], mp_policy=MixedPrecisionPolicy(torch.bfloat16))

    def training_step(self, batch, batch_idx):
        return self.token_mean(self.model(self.embedding(batch["input_ids"]), batch.layout, current_shard()).square())


def fit_passing_the_shard():
    return fitting.fit(PassesShard(), BATCHES[:1], {"fsdp": "manual"}, precision="bf16-mixed")["losses"]


def test_a_policy_does_not_copy_a_layout_or_shard_among_a_blocks_arguments():
    first, second = ranks.run(2, fit_passing_the_shard)
    assert first == second and first[0] > 0
