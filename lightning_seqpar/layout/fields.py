"""The batch fields that have a known meaning."""

IGNORE_INDEX = -100

TOKENS = ("input_ids", "inputs_embeds")
TARGETS = ("labels", "shift_labels")
LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
PER_TOKEN = (
    *(*TOKENS, *TARGETS, *LOSS_MASKS),
    *("attention_mask", "position_ids", "token_type_ids", "seq_idx", "special_tokens_mask"),
)
CUMULATIVE_LENGTHS = ("cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k")
# They say where documents and padding lie.
DESCRIBING = ("attention_mask", "position_ids", *CUMULATIVE_LENGTHS)
# They describe packing to kernels that are given whole rows.
PACKING = (*CUMULATIVE_LENGTHS, "max_length_q", "max_length_k", "seq_idx")
