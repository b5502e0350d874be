"""Settings that cannot work, and what a run leaves behind."""

import copy
import gc
import warnings
from unittest import mock

import einops
import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.accelerators import CPUAccelerator, MPSAccelerator
from lightning.pytorch.demos import BoringModel

from lightning_seqpar import Layout, SequenceParallelMixin, SequenceParallelStrategy
from tests import fitting, npu_double, ranks, tiny

ROWS = tiny.rows([5, 1, (19, 6), 7], [(20, 3), 9])
BATCH = tiny.collate(ROWS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context_parallel_size": 4}, r"context_parallel_size=4.*\[1, 2, 3, 6\]"),
        ({"tensor_parallel_size": 4}, r"tensor_parallel_size=4.*\[1, 2, 3, 6\]"),
        ({"attention": "hybrid", "ulysses_size": 4}, r"ulysses_size=4.*\[1, 2, 3, 6\]"),
        ({"attention": "ring", "ulysses_size": 2}, "attention='hybrid'"),
        ({"context_parallel_size": 0}, "positive integer"),
        ({"attention": "rings"}, "'rings'.*'ring'"),
        ({"layout": "striped"}, "'striped'.*'zigzag'"),
        ({"kernel": "fast"}, "'fast'.*'portable'"),
        ({"fsdp": "yes"}, "'manual'"),
        ({"fsdp_shard_size": 2}, "fsdp=True"),
        ({"tensor_sequence_parallel": True}, "tensor_parallel_size"),
        ({"cp_size": 2}, "cp_size.*context_parallel_size"),
    ],
)
def test_bad_settings_fail_before_any_process_starts(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        L.Trainer(accelerator="cpu", devices=6, strategy=SequenceParallelStrategy(**options), logger=False)


def test_mps_is_refused(monkeypatch):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr(MPSAccelerator, "parse_devices", staticmethod(lambda devices: [0]))
    monkeypatch.setattr(MPSAccelerator, "get_parallel_devices", staticmethod(lambda devices: [torch.device("mps", 0)]))
    with pytest.raises(ValueError, match="MPS"):
        L.Trainer(accelerator="mps", devices=1, strategy="seqpar_ring", logger=False)


def test_the_wrong_base_class_and_order_are_refused():
    import pytorch_lightning

    with pytest.raises(TypeError, match="import lightning as L"):
        type("Old", (SequenceParallelMixin, pytorch_lightning.LightningModule), {})
    with pytest.raises(TypeError, match="Put the mixin first"):
        type("Late", (L.LightningModule, SequenceParallelMixin), {})


def fit_without_the_mixin():
    fitting.trainer().fit(BoringModel())


def test_a_module_without_the_mixin_is_told_the_fix():
    assert all(
        "class BoringModel(lightning_seqpar.SequenceParallelMixin" in each
        for each in ranks.errors(2, fit_without_the_mixin)
    )


class NoAttention(fitting.Base):
    def training_step(self, batch, batch_idx):
        return self.model(batch["input_ids"]).square().mean()


class NeverShards(fitting.LanguageModel):
    batch_spec = "manual"


def fit_without_attention(verify):
    model = torch.nn.Sequential(torch.nn.Embedding(tiny.VOCABULARY, 8), torch.nn.Linear(8, 8))
    trainer = fitting.trainer({"verify": verify})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(NoAttention(model), fitting.SizedBatches([BATCH], trainer))
    return sum("No attention was sharded" in str(each.message) for each in caught)


@pytest.mark.parametrize("verify", [False, True])
def test_a_setting_that_would_do_nothing_is_named(verify):
    assert ranks.run(2, fit_without_attention, verify) == [1, 0]


def test_a_manual_step_that_never_shards_its_batch_is_sharded_inside_the_model():
    results = ranks.run(2, fitting.fit_tiny, [BATCH], module=NeverShards)
    tiny.assert_trained_alike(results, tiny.train(tiny.model(), [[ROWS]]))


def three_models():
    sizes = {"hidden_size": 48, "num_key_value_heads": 6}
    student, teacher = tiny.model(num_attention_heads=12, **sizes), tiny.model(num_attention_heads=6, seed=1, **sizes)
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    encoder = tiny.model("bert", task="", **dropout)
    return torch.nn.ModuleDict({"student": student, "teacher": teacher.requires_grad_(False), "encoder": encoder})


class Distils(fitting.Base):
    def training_step(self, batch, batch_idx):
        total = self.model.encoder(batch["caption"]).pooler_output.square().mean()
        for half in (batch["first"], batch["second"]):
            logits = [self.model[name](half["input_ids"]).logits for name in ("student", "teacher")]
            total = total + self.sequence_sum(F.mse_loss(*logits, reduction="none"), layout=half.layout).mean() / 100
        return total


PACKINGS = {"first": tiny.rows([9, 23]), "second": tiny.rows([20, 5, 7], seed=1)}
CAPTION = tiny.collate(tiny.rows([6]))["input_ids"]


def state_of(module):
    return {name: sorted(set(vars(each)) - {"_trainer"}) for name, each in module.named_modules() if name}


def distil(attention):
    module = Distils(three_models())
    fitting.enable_checkpointing(module.model.student)
    before = state_of(module)
    batch = {name: tiny.collate(rows) for name, rows in PACKINGS.items()} | {"caption": CAPTION}
    result = fitting.fit(module, [batch], {"attention": attention})
    assert state_of(module) == before and "training_step" not in vars(module)
    assert {model.config._attn_implementation for model in module.model.values()} == {"eager"}
    copy.deepcopy(module)
    return result


@pytest.mark.parametrize("attention", ["ring", "ulysses"])
def test_several_models_and_layouts_in_one_step_and_nothing_stays_patched(attention):
    def objective(models, _):
        total = models.encoder(CAPTION).pooler_output.square().mean()
        for ids, _ in (document for rows in PACKINGS.values() for document in rows[0]):
            logits = [models[name](ids[None]).logits for name in ("student", "teacher")]
            total = total + F.mse_loss(*logits, reduction="none").sum(1).mean() / 100
        return total

    tiny.assert_trained_alike(ranks.run(4, distil, attention), tiny.train(three_models(), [None], objective))


class Ambiguous(fitting.Base):
    def training_step(self, batch, batch_idx):
        return self.sequence_sum(self.token_log_probs(self.model, batch["first"])).mean()


def test_with_two_layouts_none_is_guessed():
    batch = {name: tiny.collate(rows) for name, rows in PACKINGS.items()}
    assert all(
        "layout=batch.layout" in each
        for each in ranks.errors(2, fitting.fit_tiny, [batch], {"verify": False}, module=Ambiguous)
    )


class Generates(fitting.LanguageModel):
    def training_step(self, batch, batch_idx):
        with pytest.raises(KeyError), self.unsharded():
            self.in_step = self.generate()
            raise KeyError
        return super().training_step(batch, batch_idx)

    def on_train_batch_start(self, batch, batch_idx):
        self.between_steps = self.generate()

    def generate(self):
        return self.model.generate(
            CAPTION.to(self.device), max_new_tokens=8, min_new_tokens=8, do_sample=False
        ).tolist()


def generate():
    module = Generates(tiny.model())
    return fitting.fit(module, [BATCH] * 2) | {"generated": [module.in_step, module.between_steps]}


def test_generation_is_ordinary_and_sharding_resumes_after_an_exception():
    model, results = tiny.model(), ranks.run(2, generate)
    tiny.assert_trained_alike(results, tiny.train(tiny.model(), [[ROWS]] * 2))
    tiny.train(model, [[ROWS]])
    expected = model.generate(CAPTION, max_new_tokens=8, min_new_tokens=8, do_sample=False).tolist()
    assert all(result["generated"] == [expected] * 2 for result in results)


class ShardsInAHook(fitting.LanguageModel):
    batch_spec = "manual"

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return self.shard_batch(batch)


def test_sharding_by_hand_in_a_transfer_hook():
    results = ranks.run(2, fitting.fit_tiny, [BATCH] * 2, {"verify": False}, module=ShardsInAHook)
    tiny.assert_trained_alike(results, tiny.train(tiny.model(), [[ROWS]] * 2))


def fit_on_the_npu_double(attention):
    with npu_double.installed() as torch_npu:
        result = fitting.fit_tiny(
            [BATCH, tiny.collate(ROWS[:1])], {"kernel": "npu", "attention": attention}, model=WINDOWED
        )
        assert torch_npu.calls
    return result


WINDOWED = {
    "family": "qwen2",
    "use_sliding_window": True,
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
}


@pytest.mark.skipif(ranks.DEVICE_TYPE != "cpu", reason="The double computes on the CPU.")
@pytest.mark.parametrize("attention", ["ring", "hybrid"])
def test_whole_steps_on_the_ascend_kernel(attention):
    expected = tiny.train(tiny.model(**WINDOWED), [[ROWS], [ROWS[:1]]])
    tiny.assert_trained_alike(ranks.run(4, fit_on_the_npu_double, attention), expected)


class Census(L.Callback):
    def __init__(self):
        self.counts = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx in (99, 499):
            # einops keeps a bounded number of recipes, one for each shape.
            einops.einops._reconstruct_from_shape.cache_clear()
            gc.collect()
            objects = gc.get_objects()
            held = sum(x.nbytes for x in objects if type(x) is torch.Tensor and x.layout == torch.strided)
            self.counts.append((sum(type(x) is Layout for x in objects), held, len(objects)))


def census_of_random_batches():
    generator, census = torch.Generator().manual_seed(0), Census()
    lengths = [torch.randint(1, 30, (1 + step % 4,), generator=generator).tolist() for step in range(500)]
    batches = [tiny.collate(tiny.rows([*row, 9], seed=step)) for step, row in enumerate(lengths)]
    trainer = fitting.trainer({"attention": "hybrid"}, callbacks=[census], accumulate_grad_batches=10)
    model = tiny.model("mistral", sliding_window=7, num_hidden_layers=1, hidden_size=16, num_attention_heads=2)
    trainer.fit(fitting.LanguageModel(model), fitting.SizedBatches(batches, trainer))
    return census.counts


@pytest.mark.exhaustive
def test_memory_stays_flat_over_many_shapes():
    for early, late in ranks.run(4, census_of_random_batches, timeout=240):
        assert late[0] == early[0] and late[1] - early[1] < 20_000 and late[2] - early[2] < 400


def generate_with_flash_attention():
    """The package is not here, so a stand-in notes which one transformers would load."""
    from transformers.integrations import flash_attention

    asked = set()

    def attend(q, k, v, mask, *, attn_implementation, is_causal, softmax_scale, **_):
        asked.add(attn_implementation)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        options = {"is_causal": is_causal and q.shape[2] > 1, "scale": softmax_scale, "enable_gqa": True}
        return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)

    module = Generates(tiny.model())
    module.model.config._attn_implementation_internal = "flash_attention_2"
    with mock.patch.multiple(flash_attention, _flash_attention_forward=attend, get_target_dtype=lambda *_: None):
        fitting.fit(module, [BATCH])
    return asked, module.in_step, module.between_steps


def test_a_model_loaded_with_flash_attention_generates_with_it():
    expected = tiny.model().generate(CAPTION, max_new_tokens=8, min_new_tokens=8, do_sample=False).tolist()
    assert ranks.run(2, generate_with_flash_attention) == [({"flash_attention_2"}, expected, expected)] * 2


def fit_with_tf32():
    """Lightning's CUDA accelerator reads the older setting while it sets a device up."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        with mock.patch.object(CPUAccelerator, "setup_device", lambda *_: torch.get_float32_matmul_precision()):
            return fitting.fit_tiny([BATCH]), matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision
    finally:
        torch.set_float32_matmul_precision("highest")
        matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = before


def test_the_newer_tf32_setting():
    for result, *settings in ranks.run(2, fit_with_tf32):
        tiny.assert_close(result["losses"], tiny.train(tiny.model(), [[ROWS]])["losses"], 1e-2)
        assert settings == ["tf32", "none"]
