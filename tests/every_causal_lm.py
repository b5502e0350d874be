"""Shrink every causal LM in transformers, and compare it on 2 ranks with itself in one process.

python -m tests.every_causal_lm [--lean] [MODEL_TYPE ...]
"""

import sys
import warnings
from collections import Counter

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests import fitting, ranks, tiny

VOCABULARY, LARGEST = 128, 3_000_000
SIZES = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), VOCABULARY),
    **dict.fromkeys(
        ("hidden_size", "n_embd", "d_model", "embed_dim", "emb_dim", "word_embed_proj_dim", "embedding_size"), 32
    ),
    **dict.fromkeys(
        ("lru_width", "attention_hidden_size", "mamba_d_ssm", "input_embedding_size", "output_embedding_size"), 32
    ),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers"), 4),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"), 4),
    **dict.fromkeys(("decoder_attention_heads", "encoder_attention_heads", "num_key_value_heads"), 4),
    **dict.fromkeys(
        ("head_dim", "v_head_dim", "global_head_dim", "qk_nope_head_dim", "qk_rope_head_dim", "kv_channels"), 8
    ),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "hidden_size_per_layer_input", "laurel_rank", "d_head"), 8),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts", "zero_expert_num"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts", "num_kv_shared_layers"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "mamba_n_groups", "n_groups"), 1),
    **dict.fromkeys(("sliding_window", "attention_chunk_size", "window_size", "attention_window_size"), 6),
    **dict.fromkeys(("mamba_d_state", "state_size", "ssm_state_size", "mamba_chunk_size", "chunk_size"), 8),
    **dict.fromkeys(("mamba_n_heads", "mamba_num_heads", "n_mamba_heads", "mamba_head_dim"), 8),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "linear_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "linear_num_heads", "rotary_dim"), 4),
    **dict.fromkeys(("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions"), 128),
    **dict.fromkeys(("initializer_range", "init_std"), 0.1),
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "is_decoder": True, "decoder_start_token_id": 1},
}
# Their defaults follow from the sizes.
DERIVED = (
    "layer_types",
    "mlp_layer_types",
    "no_rope_layers",
    "moe_layers",
    "qk_head_dim",
    "mamba_d_head",
    "time_step_rank",
)
# These follow from the number of layers.
DERIVED += ("per_layer_config", "swiglu_limits", "index_layers", "attention_layers", "activation_sparsity_pattern")
MAY_BE_NONE = ("sliding_window", "q_lora_rank", "attention_chunk_size", "rotary_dim", "chunk_size", "window_size")
SIZES |= {"n_shared_experts": 1, "num_experts_per_token": 2, "decoder_vocab_size": VOCABULARY}
SIZES |= {"attention_types": [[["global", "local"], 2]]}
TOWER = {"depth": 1, "num_hidden_layers": 1, "out_hidden_size": 32, "projection_dim": 32}


def shrunk(settings, is_tower=False):
    small = {}
    for key, value in settings.items():
        if key.endswith("_config") and isinstance(value, dict):
            small[key] = shrunk(value, is_tower=key != "text_config")
        elif key in DERIVED:
            if key.endswith("layer_types") and value:
                small[key] = (list(dict.fromkeys(value)) * 4)[:4]
        elif is_tower and key in TOWER:
            small[key] = TOWER[key]
        elif key in SIZES and (isinstance(value, int | float | list) or (value is None and key not in MAY_BE_NONE)):
            small[key] = SIZES[key] if value or key != "num_kv_shared_layers" else 0
        elif type(value) in (int, list) and any(
            part in key for part in ("intermediate", "ffn", "d_inner", "dff", "d_ff")
        ):
            small[key] = 48
        elif isinstance(value, float) and any(part in key for part in ("drop", "jitter")):
            small[key] = 0.0
        else:
            small[key] = value
    return small


def build(family):
    kind = transformers.CONFIG_MAPPING[family]
    config = kind(**{key: value for key, value in shrunk(kind().to_dict()).items() if key != "model_type"})
    with torch.device("meta"):
        size = sum(p.numel() for p in transformers.AutoModelForCausalLM.from_config(config).parameters())
    if size > LARGEST:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype="float32").train()


def batches():
    """Padded rows with a prefix in common, and plain ones."""
    ids = torch.randint(10, VOCABULARY, (2, 37), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(37) < torch.tensor([[37], [30]])
    shared = torch.where(torch.arange(37) < 19, ids[0], ids) * mask
    return [
        {"input_ids": shared, "attention_mask": mask.long(), "labels": shared.masked_fill(shared < 30, -100)},
        {"input_ids": ids, "labels": ids.masked_fill(ids < 30, -100)},
    ]


def compare(family, strategy, batch):
    """On each rank. An error is returned, so that the ranks can go on with the next model."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    try:
        expected = tiny.train(build(family), [batch], lambda model, batch: model(**batch, use_cache=False).loss)
        assert expected["losses"][0].isfinite() and expected["norms"][0].isfinite(), "its own loss is not finite"
    except Exception as error:
        return "does not build", f"{type(error).__name__}: {error}"
    try:
        result = fitting.fit(fitting.LanguageModel(build(family)), [batch], strategy)
    except Exception as error:
        is_named = type(error).__name__ in ("NotImplementedError", "ShardingMismatchError")
        return "refused" if is_named else "crashed", f"{type(error).__name__}: {error}"
    try:
        tiny.assert_close(result["losses"], expected["losses"])
        # Some parameters' gradients are rounding noise, so each is measured against all of them together.
        ours, theirs = (each["gradients"][0] for each in (result, expected))
        names = sorted(ours | theirs)
        tiny.assert_close(*(torch.cat([each[name].flatten() for name in names]) for each in (ours, theirs)))
    except (AssertionError, KeyError) as error:
        return "wrong", str(error)
    return "equal", ""


def main():
    counts, strategy = Counter(), {"attention": "ring"}
    strategy |= {"activation_checkpointing": "lean", "tile_size": 16} if "--lean" in sys.argv else {}
    for family in [name for name in sys.argv[1:] if name != "--lean"] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            results = [x for batch in batches() for x in ranks.run(2, compare, family, strategy, batch, timeout=90)]
            verdict, reason = max(results, key=lambda result: result[0] != "equal")
        except (TimeoutError, EOFError, ranks.RankError) as error:
            verdict, reason = "crashed", repr(error)
        counts[verdict] += 1
        print(f"{family:28}{verdict:16}{' '.join(reason.split())[:260]}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    sys.exit(bool(counts["wrong"] or counts["crashed"]))


if __name__ == "__main__":
    from tests.every_causal_lm import main

    main()
