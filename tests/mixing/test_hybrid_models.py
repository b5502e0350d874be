"""Stock transformers models with recurrences, convolutions and indexers, against each document run alone."""

import sys
import types
import warnings
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch import nn
from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback

from lightning_seqpar import Gather, plan_layout
from tests import fitting, ranks, tiny
from tests.memory import LiveBytes
from tests.mixing.families import RECURRENT, SPARSE

FAMILIES = RECURRENT | SPARSE
LENGTHS = [[1, 2, 8, 11, 47], [13, 18, 19, 29]]
ROWS = tiny.rows(*LENGTHS)
BATCH = tiny.collate(ROWS)
LEAN = {"activation_checkpointing": "lean", "tile_size": 16}


def model_of(family, **changes):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"This version of transformers has no {family}.")
    return {"family": family, **FAMILIES[family], **changes}


def fit_on_shards(*arguments, fit=fitting.fit_tiny, **options):
    """A run that is right because it fell back to whole documents or whole blocks would prove nothing."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(runs on whole documents|is recomputed whole)")
        return fit(*arguments, **options)


def check(family, world, strategy=None, rows=ROWS, **options):
    model = model_of(family)
    results = ranks.run(world, fit_on_shards, [tiny.collate(rows)], strategy, model=model, **options)
    tiny.assert_trained_alike(results, tiny.train(tiny.model(**model), [[rows]]))


@pytest.mark.parametrize("world", [2, 3])
def test_the_rows_are_cut_at_every_distance_from_a_start(world):
    layout = plan_layout(LENGTHS, world, kind="varlen", remove_padding=True)
    assert set(layout.spans.place - layout.pieces.place[layout.spans.piece]) >= set(range(9))


@pytest.mark.parametrize(("family", "world"), [(family, world) for family in FAMILIES for world in (2, 3)])
@pytest.mark.abridged
def test_family(family, world):
    check(family, world, {"layout": "varlen", **(LEAN if world == 3 else {})})


@pytest.mark.parametrize(("family", "world"), [("qwen3_5_text", 1), ("kimi_linear", 2), ("bamba", 2)])
@pytest.mark.abridged
def test_a_document_of_several_segments(family, world):
    check(family, world, rows=tiny.rows([600]))


SETUPS = {
    "one rank, packed": (1, {}),
    "one rank, one document": (1, {"rows": tiny.rows([50])}),
    "one rank in tiles": (1, {"rows": tiny.rows([50], [50]), "strategy": LEAN}),
    "fewer tokens than ranks": (4, {"rows": tiny.rows([3])}),
    "rows that are kept": (2, {"rows": tiny.rows([33], [33]), "strategy": {"layout": "zigzag"}}),
    "fast, FSDP": (2, {"strategy": {**LEAN, "activation_checkpointing": "fast", "fsdp": True}}),
    "lean without tiles": (2, {"strategy": {"activation_checkpointing": "lean"}}),
    "the model's reentrant checkpointing": (3, {"checkpointing": "reentrant"}),
    "the model's checkpointing": (2, {"checkpointing": "non-reentrant"}),
    "tensor parallel": (4, {"strategy": {"tensor_parallel_size": 2}}),
}


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("family", ["qwen4_text", "glm_moe_dsa"])
@pytest.mark.abridged
def test_setups(family, setup):
    world, options = SETUPS[setup]
    check(family, world, **options)


@pytest.mark.simulated
@pytest.mark.parametrize("family", ["qwen4_text", "deepseek_v32", "granitemoehybrid", "jamba"])
@pytest.mark.abridged
def test_offload_and_fsdp_on_an_accelerator(family):
    check(family, 2, {**LEAN, "activation_offload": True, "fsdp": True})


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("family", ["qwen4_text", "deepseek_v32", "bamba", "jamba", "minimax"])
@pytest.mark.abridged
def test_16_bits_stay_on_shards(family, precision):
    model = model_of(family, initializer_range=0.02)
    for result in ranks.run(2, fit_on_shards, [BATCH], LEAN, model=model, precision=precision):
        tiny.assert_close(result["losses"][0], tiny.token_mean(tiny.model(**model), [ROWS]), 2e-2)


def with_lora(model, dropout=0.0):
    torch.manual_seed(0)
    targets = ["kv_b_proj", "q_b_proj", "in_proj_qkv", "down_proj"]
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, lora_dropout=dropout)
    return peft.get_peft_model(tiny.model(**model), config)


def fit_with_lora(model, strategy, dropout=0.0):
    return fit_on_shards(fitting.LanguageModel(with_lora(model, dropout)), [BATCH], strategy, fit=fitting.fit)


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v32"])
@pytest.mark.abridged
def test_lora(family):
    model = model_of(family)
    tiny.assert_trained_alike(ranks.run(2, fit_with_lora, model, LEAN), tiny.train(with_lora(model), [[ROWS]]))


def test_dropout_on_the_latent_is_refused_by_name():
    for message in ranks.errors(2, fit_with_lora, model_of("deepseek_v32"), None, 0.1):
        assert "`kv_b_proj` has dropout" in message


def test_another_indexer_is_refused_by_name():
    model = {**model_of("deepseek_v32"), "family": "axk2"}
    assert all("AXK2Indexer picks keys" in each for each in ranks.errors(2, fitting.fit_tiny, [BATCH], model=model))


class Shifting(nn.Module):
    def __init__(self, projection):
        super().__init__()
        self.projection = projection

    def forward(self, x):
        return self.projection(x + x.roll(1, 1))


def with_a_shift():
    model = tiny.model(**model_of("lfm2"))
    model.model.layers[0].conv.out_proj = Shifting(model.model.layers[0].conv.out_proj)
    return model


def fit_with_a_shift():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = fitting.fit(fitting.LanguageModel(with_a_shift()), [BATCH], {"layout": "varlen", **LEAN})
    return result | {"warnings": [str(each.message) for each in caught]}


def test_a_mixer_that_mixes_in_a_further_way_runs_on_whole_documents_and_says_so():
    results = ranks.run(2, fit_with_a_shift)
    tiny.assert_trained_alike(results, tiny.train(with_a_shift(), [[ROWS]]))
    assert sum("'layers.0.conv' runs on whole documents" in each for each in results[0]["warnings"]) == 1


class Gathering(fitting.LanguageModel):
    def context_parallel_plan(self):
        return {"model.model.layers.0.linear_attn": Gather()}


def test_the_plan_has_the_last_word():
    model, rows = model_of("qwen3_5_text"), tiny.rows([530])
    results = ranks.run(2, fitting.fit_tiny, [tiny.collate(rows)], model=model, module=Gathering)
    tiny.assert_trained_alike(results, tiny.train(tiny.model(**model), [[rows]]))


def fit_with_a_package(model):
    """As flash-linear-attention does, it has its own names for its arguments, and takes offsets."""
    file, calls = transformers.models.qwen3_5.modeling_qwen3_5, []
    stock = file.torch_chunk_gated_delta_rule

    def chunk_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=False, cu_seqlens=None):
        lengths = [q.shape[1]] if cu_seqlens is None else cu_seqlens.diff().tolist()
        calls.append(lengths if torch.is_grad_enabled() else None)
        documents = zip(*(x.split(lengths, 1) for x in (q, k, v, g, beta)), strict=True)
        return torch.cat(
            [stock(*each, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)[0] for each in documents], 1
        ), None

    def in_torch(query, key, value, g, beta, **kwargs):
        raise AssertionError("The package was passed over.")

    with mock.patch.dict(sys.modules, package=types.SimpleNamespace(chunk_rule=chunk_rule)):
        kernel = use_kernel_func_from_hub_with_fallback("chunk_rule", "package")(in_torch)
    with mock.patch.object(file, "torch_chunk_gated_delta_rule", kernel):
        result = fit_on_shards([BATCH], {"layout": "contiguous"}, model=model)
        assert file.torch_chunk_gated_delta_rule is kernel
    return result | {"calls": list(filter(None, calls))}


def test_an_installed_kernel_gets_all_whole_documents_in_one_call():
    model = model_of("qwen3_5_text")
    results = ranks.run(2, fit_with_a_package, model)
    tiny.assert_trained_alike(results, tiny.train(tiny.model(**model), [[ROWS]]))
    assert [each["calls"] for each in results] == [[[13], [1, 2, 8, 11, 47]], [[13], [18, 19, 29]]]


def largest_tensor(model, length):
    batch = tiny.collate(tiny.rows([length]))
    with LiveBytes() as memory:
        fit_on_shards([batch], model=model, records=False)
    return memory.largest


@pytest.mark.parametrize("family", ["deepseek_v32", "qwen4_text"])
@pytest.mark.abridged
def test_no_tensor_grows_with_the_square_of_the_length(family):
    # A mask of one byte for each pair would be larger than this.
    assert max(ranks.run(2, largest_tensor, model_of(family, max_position_embeddings=8192), 6000)) < 3000 * 3000
