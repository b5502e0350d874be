"""Unmodified transformers models against their own eager attention."""

import pytest
import torch
import torch.nn.functional as F

from tests import fitting, ranks, tiny

ALTERNATING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "eager"}
QWEN_EXPERTS = {**EXPERTS, "num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
CAUSAL = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True},
    "mistral": {"sliding_window": 7},
    "qwen2": {**ALTERNATING, "use_sliding_window": True},
    "qwen3": {"head_dim": 16},
    "gemma2": {
        **ALTERNATING,
        "head_dim": 16,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 12,
    },
    "gemma3_text": {**ALTERNATING, "head_dim": 16, "query_pre_attn_scalar": 12},
    "phi3": {"sliding_window": 9},
    "olmo2": {},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.3, "residual_multiplier": 0.7},
    "cohere": {"logit_scale": 0.0625},
    "gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "deepseek_v3": {
        **EXPERTS,
        **{
            "n_routed_experts": 4,
            "n_group": 1,
            "topk_group": 1,
            "first_k_dense_replace": 1,
            "moe_intermediate_size": 32,
        },
        **{"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 8},
        "num_key_value_heads": 8,
    },
    "mixtral": {**EXPERTS, "num_local_experts": 4},
    "qwen2_moe": {**QWEN_EXPERTS, **ALTERNATING, "use_sliding_window": True},
    "qwen3_moe": QWEN_EXPERTS,
    "gpt_oss": {**EXPERTS, **ALTERNATING, "num_local_experts": 4, "head_dim": 16},
    "llama4_text": {
        **{"attention_chunk_size": 8, "attn_temperature_tuning": False, "head_dim": 8},
        **{"moe_layers": [], "intermediate_size_mlp": 96},
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": {
        **QWEN_EXPERTS,
        **{"layer_types": ["linear_attention", "full_attention"], "head_dim": 16},
        **{
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
    },
    # Not named anywhere in the library.
    "opt": {"dropout": 0.0, "ffn_dim": 96, "word_embed_proj_dim": 64, "init_std": 0.2},
    "starcoder2": {"sliding_window": 6},
}
ROWS = tiny.rows([5, 1, (27, 9), 14], [(20, 6), 19])


@pytest.mark.parametrize("family", CAUSAL)
def test_causal_family(family):
    model = {"family": family, **CAUSAL[family]}
    expected = tiny.train(tiny.model(**model), [[ROWS]])
    for world, options in ((3, {"checkpointing": "non-reentrant"}), (4, {"strategy": {"attention": "hybrid"}})):
        tiny.assert_trained_alike(
            ranks.run(world, fitting.fit_tiny, [tiny.collate(ROWS)], model=model, **options), expected
        )


@pytest.mark.parametrize("family", CAUSAL)
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.abridged
def test_no_false_alarm_on_a_fresh_model_in_bf16(family, precision):
    model = {"family": family, **CAUSAL[family], "initializer_range": 0.02}
    for result in ranks.run(2, fitting.fit_tiny, [tiny.collate(ROWS)], model=model, precision=precision):
        assert result["losses"][0].isfinite()


def stock_loss(model, batch):
    return model(**batch).loss


def check_against_the_stock_loss(model, batch, world=2, strategy=None, **options):
    expected = tiny.train(tiny.model(**model), [batch], stock_loss)
    tiny.assert_trained_alike(ranks.run(world, fitting.fit_tiny, [batch], strategy, model=model, **options), expected)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 2.0},
        {
            "rope_type": "longrope",
            "short_factor": [1.0] * 4,
            "long_factor": [3.0] * 4,
            "original_max_position_embeddings": 32,
            "factor": 1.0,
        },
    ],
)
def test_rope_that_depends_on_the_whole_length(rope):
    model = {"max_position_embeddings": 32, "rope_parameters": {**rope, "rope_theta": 100.0}}
    check_against_the_stock_loss(model, tiny.collate(tiny.rows([47])), strategy={"layout": "contiguous"})


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "gpt_oss"])
@pytest.mark.parametrize("lengths", [([33], [33]), ([33], [20])])
def test_router_balance_loss_covers_the_whole_sequence(family, lengths):
    model = {"family": family, **CAUSAL[family], "output_router_logits": True, "router_aux_loss_coef": 0.5}
    check_against_the_stock_loss(model, tiny.collate(tiny.rows(*lengths)))


def test_a_full_mask_in_the_batch():
    prefix = torch.ones(31, 31).tril().index_fill(1, torch.arange(9), 1) > 0
    mask = torch.where(prefix, 0.0, torch.finfo(torch.float32).min).expand(2, 1, 31, 31)
    check_against_the_stock_loss({}, tiny.collate(tiny.rows([31], [31])) | {"attention_mask": mask}, world=3)


def test_left_padding_with_learned_positions():
    batch = tiny.collate(tiny.rows([31], [(17, 16)]), "left")
    check_against_the_stock_loss({"family": "gpt2", **CAUSAL["gpt2"]}, batch)


NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
ENCODERS = {
    "bert": NO_DROPOUT,
    "roberta": NO_DROPOUT,
    "modernbert": {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2, "classifier_pooling": "mean"},
}


def encoder_batch(task):
    batch = tiny.collate(tiny.rows([37], [22], [5]))
    if task == "SequenceClassification":
        return batch | {"labels": torch.tensor([1, 0, 1])}
    labels = batch["labels"].masked_fill(batch["input_ids"] % 3 == 0, -100)
    return batch | {"labels": labels if task == "MaskedLM" else labels.where(labels < 0, labels % 2)}


@pytest.mark.parametrize("task", ["MaskedLM", "TokenClassification", "SequenceClassification"])
@pytest.mark.parametrize("family", ENCODERS)
def test_encoder(family, task):
    model = {"family": family, "task": task, **ENCODERS[family]}
    check_against_the_stock_loss(model, encoder_batch(task), world=3)
    check_against_the_stock_loss(model, encoder_batch(task), strategy={"remove_padding": True, "attention": "ulysses"})
    for result in ranks.run(
        2, fitting.fit_tiny, [encoder_batch(task)], model={"family": family, "task": task}, precision="bf16-mixed"
    ):
        assert result["losses"][0].isfinite()


def test_classification_from_the_last_token():
    check_against_the_stock_loss({"task": "SequenceClassification"}, encoder_batch("SequenceClassification"), world=3)


@pytest.mark.parametrize("family", ENCODERS)
def test_packed_documents_in_an_encoder(family):
    model, rows = {"family": family, "task": "MaskedLM", **ENCODERS[family]}, tiny.rows([9, 21, 4])

    def alone(model, documents):
        logits = torch.cat([model(ids[None]).logits[0] for ids, _ in documents])
        return F.cross_entropy(logits, torch.cat([labels for _, labels in documents]))

    results = ranks.run(2, fitting.fit_tiny, [tiny.collate(rows, "cu_seqlens")], model=model)
    tiny.assert_trained_alike(results, tiny.train(tiny.model(**model), rows, alone))


def llava():
    import transformers

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**tiny.SIZES),
        vision_config=transformers.CLIPVisionConfig(**vision, image_size=16, patch_size=4),
        image_token_index=1,
        vision_feature_layer=-1,
    )
    torch.manual_seed(0)
    model = transformers.LlavaForConditionalGeneration(config)
    model.model.vision_tower.post_layernorm.requires_grad_(False)
    return model


def fit_llava(batch):
    return fitting.fit(fitting.LanguageModel(llava()), [batch], {"layout": "zigzag"})


def test_an_image_across_a_shard_edge():
    batch = tiny.collate(tiny.rows([(33, 12)])) | {"pixel_values": torch.randn(1, 3, 16, 16)}
    batch["input_ids"][0, 3:19] = 1
    tiny.assert_trained_alike(ranks.run(2, fit_llava, batch), tiny.train(llava(), [batch], stock_loss))


class WithArguments(fitting.Base):
    batch_spec = "shard"

    def training_step(self, batch, batch_idx):
        return self.model(**batch | self.arguments(batch)).loss


def fit_with(arguments):
    options = {
        "output_attentions": lambda batch: {"output_attentions": True},
        "position_bias": lambda batch: {"position_bias": torch.zeros(1)},
        "logits_to_keep": lambda batch: {"logits_to_keep": 1},
        "cu_seq_lens_q": lambda batch: {"cu_seq_lens_q": torch.tensor([0, 4, 8])},
        "slice a shard": lambda batch: {"input_ids": batch["input_ids"][:, :-1]},
    }
    batches, attributes = [tiny.collate(tiny.rows([16]))], {"arguments": options[arguments]}
    fitting.fit_tiny(batches, {"verify": False}, module=WithArguments, attributes=attributes)


@pytest.mark.parametrize(
    "name",
    [
        "output_attentions",
        "position_bias",
        "logits_to_keep",
        "cu_seq_lens_q",
        "slice a shard",
    ],
)
def test_arguments_that_cannot_work_are_refused_by_name(name):
    assert all(name in message for message in ranks.errors(2, fit_with, name))


def test_a_model_with_attention_of_its_own_is_refused_by_name():
    messages = ranks.errors(2, fitting.fit_tiny, [tiny.collate(tiny.rows([16]))], model={"family": "bloom"})
    assert all("BloomForCausalLM computes attention itself" in each for each in messages), messages


def described_in_the_step(model, batch):
    """Padding and packing that the batch does not have, a slice of its rows, and the last logits alone."""
    ids = batch["input_ids"][:, :-1]
    mask = (torch.arange(30, device=ids.device) < torch.tensor([[30], [12]], device=ids.device)).long()
    padded = model(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)).loss
    positions = torch.arange(30, device=ids.device)[None] % 11
    return padded + model(ids, position_ids=positions, use_cache=False, logits_to_keep=12).logits.logsumexp(-1).mean()


class Describes(fitting.Base):
    def training_step(self, batch, batch_idx):
        return described_in_the_step(self.model, batch)


def test_arguments_that_are_made_in_the_step():
    batches = [tiny.collate(tiny.rows([31], [31]))]
    expected = tiny.train(tiny.model(), batches, described_in_the_step)
    tiny.assert_trained_alike(ranks.run(2, fitting.fit_tiny, batches, module=Describes), expected)
