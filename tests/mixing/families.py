"""Small configs of the families that mix tokens outside dense attention."""

EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "eager", "moe_intermediate_size": 32}
QWEN_EXPERTS = {**EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 32}
DELTA = {
    **{"layer_types": ["linear_attention", "full_attention"], "head_dim": 16},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 12, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 8, "mamba_chunk_size": 8}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 12, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 8}
RECURRENT = {
    "qwen3_next": DELTA | QWEN_EXPERTS,
    "qwen3_5_text": DELTA,
    "olmo_hybrid": DELTA | {"linear_num_value_heads": 2},
    "kimi_linear": {
        **LATENT,
        **{"layer_types": DELTA["layer_types"], "linear_head_dim": 8, "linear_num_heads": 4},
        **{"mlp_layer_types": ["dense"] * 2, "num_key_value_heads": 8},
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4},
    "bamba": MAMBA_2 | {"attn_layer_indices": [1]},
    "granitemoehybrid": {**MAMBA_2, "mamba_n_groups": 1, "num_local_experts": 0, "shared_intermediate_size": 96}
    | {"layer_types": DELTA["layer_types"]},
    "nemotron_h": {
        **{"layers_block_type": ["mamba", "attention"], "head_dim": 8, "chunk_size": 8},
        **{"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 4, "ssm_state_size": 8},
    },
    "falcon_h1": MAMBA_2 | {"mamba_d_ssm": 128, "head_dim": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "minimax": {**EXPERTS, "num_local_experts": 4, "layer_types": DELTA["layer_types"], "block_size": 8, "head_dim": 8},
}
DSA = {
    **LATENT,
    **{"index_topk": 6, "index_n_heads": 4, "index_head_dim": 16, "num_key_value_heads": 8},
    **{"first_k_dense_replace": 2, "mlp_layer_types": ["dense"] * 2},
}
QSA = {
    **{**DELTA, "layer_types": ["linear_attention", "indexed_attention"], "hc_count": 2, "hc_lowrank": 8},
    **{"indexer_budget": 6, "indexer_compress_ratio": 3, "indexer_n_heads": 4, "indexer_kv_heads": 1},
    "indexer_head_dim": 16,
}
N_GRAMS = {"ple_layer_ids": [1], "ngram_vocab_size_base": 50, "heads_per_ngram": 2}
SPARSE = {
    "deepseek_v32": DSA,
    "glm_moe_dsa": DSA | {"indexer_types": ["full", "shared"]},
    "qwen4_text": QSA,
    "qwen4_moe_text": QSA | QWEN_EXPERTS | N_GRAMS,
    "qwen4_exp_text": QSA | QWEN_EXPERTS | {"layer_types": ["linear_attention", "full_attention"]},
}
