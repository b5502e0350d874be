"""Other libraries' models, shrunk, each with a batch and the step that its users write."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
import transformers

from tests import tiny
from tests.models import handwritten

LENGTH = 37


class Case(NamedTuple):
    model: torch.nn.Module
    batch: Any
    step: Callable
    # A layer inside a block, and the whole length of the sequence that it works on.
    inside: str
    length: int = LENGTH


CASES = {}


def case(*variants):
    def register(build):
        for variant in variants or [None]:
            name = build.__name__ + f" {variant}" * bool(variants)
            CASES[name] = functools.partial(build, variant) if variants else build
        return build

    return register


def build(name):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return CASES[name]()


def widened(model, scale=0.2):
    """Weights large enough that attention is far from uniform, and that no gate is shut."""
    for parameter in model.parameters():
        if parameter.ndim > 1 or not parameter.any():
            parameter.data.normal_(std=min(scale, 1.5 * parameter[0].numel() ** -0.5))
    return model.train()


def ids(rows=2, length=LENGTH):
    return torch.randint(10, tiny.VOCABULARY, (rows, length))


def stock_loss(model, batch):
    return model(**batch).loss


@case()
def nanogpt():
    targets = ids().masked_fill(ids() < 40, -1)
    return Case(handwritten.SmallGPT(), (ids(), targets), lambda model, batch: model(*batch)[1], "body.blocks.1.qkv")


def next_token_loss(model, tokens):
    return F.cross_entropy(model(tokens[:, :-1]).reshape(-1, tiny.VOCABULARY), tokens[:, 1:].reshape(-1))


@case()
def llama3():
    return Case(handwritten.SmallLlama(), ids(length=LENGTH + 1), next_token_loss, "layers.1.q")


@case("llama", "mistral", "gemma2", "lora")
def litgpt(variant):
    import litgpt.lora
    from litgpt.utils import chunked_cross_entropy

    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 4, "n_query_groups": 2, "head_size": 8, "intermediate_size": 48}
    sizes |= {"block_size": 64, "padded_vocab_size": 128}
    windows = {"sliding_window_size": 25, "sliding_window_indices": [1, 0]}
    if variant == "lora":
        adapters = {"lora_r": 4, "lora_query": True, "lora_value": True, "lora_mlp": True, "lora_head": True}
        model = litgpt.lora.GPT(litgpt.lora.Config.from_name("Llama-3-8B", **sizes, **adapters))
        litgpt.lora.mark_only_lora_as_trainable(model)
    else:
        caps = {"attention_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "attention_scores_scalar": 6}
        name, settings = {
            "llama": ("Llama-3-8B", {}),
            "mistral": ("Mistral-7B-v0.1", windows),
            "gemma2": ("Gemma-2-2b", windows | caps),
        }[variant]
        model = litgpt.GPT(litgpt.Config.from_name(name, **sizes, **settings))

    def step(model, batch):
        if variant in ("llama", "gemma2"):
            return chunked_cross_entropy(model(batch["input_ids"])[..., :-1, :], batch["labels"][..., 1:], 16)
        logits = model(batch["input_ids"], lm_head_chunk_size=16)
        logits[-1] = logits[-1][..., :-1, :]
        return chunked_cross_entropy(logits, batch["labels"][..., 1:])

    tokens = ids()
    batch = {"input_ids": tokens, "labels": tokens.masked_fill(tokens < 30, -100)}
    return Case(widened(model), batch, step, "transformer.h.1.attn.proj")


@case("wan", "flux", "sd3", "qwen image", "ltx", "hunyuan video", "cogvideox")
def diffusers(variant):
    import diffusers

    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "in_channels": 4, "out_channels": 4, "num_layers": 2}
    # The caption is as long as a shard on two ranks.
    batch = {"encoder_hidden_states": torch.randn(2, 18, 16), "timestep": torch.tensor([0.3, 0.8])}
    video, tokens, pooled = torch.randn(2, 4, 1, 10, 14), torch.randn(2, 35, 4), torch.randn(2, 8)
    mask = torch.arange(18) < torch.tensor([[18], [11]])
    inside = "transformer_blocks.1.attn.to_q"
    if variant == "wan":
        model = diffusers.WanTransformer3DModel(**sizes, text_dim=16, freq_dim=8, ffn_dim=32, rope_max_seq_len=32)
        batch, inside = batch | {"hidden_states": video}, "blocks.1.attn2.to_q"
    elif variant == "flux":
        sizes |= {"num_single_layers": 2, "joint_attention_dim": 16, "pooled_projection_dim": 8}
        model = diffusers.FluxTransformer2DModel(**sizes, axes_dims_rope=(4, 4, 4))
        places = {"img_ids": torch.randint(7, (35, 3)).float(), "txt_ids": torch.zeros(18, 3)}
        batch |= {"hidden_states": tokens, "pooled_projections": pooled, **places}
    elif variant == "sd3":
        sizes |= {"joint_attention_dim": 16, "caption_projection_dim": 24, "pooled_projection_dim": 8}
        model = diffusers.SD3Transformer2DModel(**sizes, sample_size=16, pos_embed_max_size=8)
        batch |= {"hidden_states": video[:, :, 0], "pooled_projections": pooled}
    elif variant == "qwen image":
        model = diffusers.QwenImageTransformer2DModel(
            **sizes, patch_size=1, joint_attention_dim=16, axes_dims_rope=(4, 4, 4)
        )
        batch |= {"hidden_states": tokens, "encoder_hidden_states_mask": mask, "img_shapes": [[(1, 5, 7)]] * 2}
    elif variant == "ltx":
        model = diffusers.LTXVideoTransformer3DModel(**sizes, cross_attention_dim=24, caption_channels=16)
        batch |= {"hidden_states": tokens, "encoder_attention_mask": mask, "num_frames": 1, "height": 5, "width": 7}
        inside = "transformer_blocks.1.norm2"
    elif variant == "hunyuan video":
        sizes |= {"num_single_layers": 1, "num_refiner_layers": 1, "text_embed_dim": 16, "pooled_projection_dim": 8}
        model = diffusers.HunyuanVideoTransformer3DModel(**sizes, guidance_embeds=False, rope_axes_dim=(4, 4, 4))
        batch |= {"hidden_states": video, "encoder_attention_mask": mask, "pooled_projections": pooled}
    else:
        sizes |= {"time_embed_dim": 8, "text_embed_dim": 16, "max_text_seq_length": 18, "attention_head_dim": 16}
        model = diffusers.CogVideoXTransformer3DModel(**sizes, sample_width=14, sample_height=10, sample_frames=1)
        batch, inside = batch | {"hidden_states": video.transpose(1, 2)}, "transformer_blocks.1.norm1.norm"

    def step(model, batch):
        return F.mse_loss(model(**batch).sample, batch["hidden_states"].flip(-1))

    return Case(widened(model), batch, step, inside, 35)


def import_timm():
    """Its vision transformers use nothing of torchvision, which is not built for every torch."""
    names = (
        "",
        ".ops",
        ".ops.misc",
        ".transforms",
        ".transforms.functional",
        ".datasets",
        ".models",
        ".models.feature_extraction",
    )
    absent = mock.MagicMock(FrozenBatchNorm2d=torch.nn.Identity, ToTensor=object, RandomResizedCrop=object)
    stand_ins = {f"torchvision{name}": absent for name in names if "timm" not in sys.modules}
    sys.modules.update(stand_ins)
    try:
        import timm.models.eva
        import timm.models.vision_transformer
    finally:
        for name in stand_ins:
            del sys.modules[name]
    return timm


@case("vit", "pooled")
def timm(variant):
    options = {"global_pool": "avg", "init_values": 1e-5, "qk_norm": True} if variant == "pooled" else {}
    sizes = {"img_size": 24, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 4, "num_classes": 5}
    model = import_timm().models.vision_transformer.VisionTransformer(**sizes, **options)
    batch = torch.randn(2, 3, 24, 24), torch.tensor([1, 4])
    return Case(
        widened(model), batch, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]), "blocks.1.attn.qkv"
    )


@case("eager", "sdpa")
def vit(attention):
    model = tiny.model("vit", "ImageClassification", attention=attention, image_size=24, patch_size=4)
    batch = {"pixel_values": torch.randn(2, 3, 24, 24), "labels": torch.tensor([1, 0])}
    return Case(model, batch, stock_loss, "*.1.*[._]q*")


def padded(side="right"):
    batch = tiny.collate(tiny.rows([LENGTH], [(22, 21)]), side)
    return batch | {"input_ids": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, 0)}


@case("absolute", "rotary")
def esm(positions):
    quiet = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = tiny.model(
        "esm", "MaskedLM", **quiet, position_embedding_type=positions, token_dropout=True, mask_token_id=5
    )
    return Case(model, padded(), stock_loss, "esm.encoder.layer.1.attention.self.query")


@case()
def left_padded_opt():
    model = tiny.model("opt", dropout=0.0, ffn_dim=96, word_embed_proj_dim=64, init_std=0.2)
    return Case(model, padded("left"), stock_loss, "model.decoder.layers.1.self_attn.q_proj")


@case()
def wav2vec2():
    quiet = dict.fromkeys(
        ("hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout", "layerdrop"), 0.0
    )
    front = {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (2, 2), "feat_extract_norm": "layer"}
    model = tiny.model(
        "wav2vec2",
        "CTC",
        **quiet,
        **front,
        apply_spec_augment=False,
        num_conv_pos_embeddings=8,
        ctc_loss_reduction="mean",
        initializer_range=0.1,
    )
    mask = (torch.arange(148) < torch.tensor([[148], [90]])).long()
    batch = {"input_values": torch.randn(2, 148), "attention_mask": mask, "labels": ids(length=6)}

    def step(model, batch, ctc_loss=F.ctc_loss):
        # In fp32, CTC's long sums of log-probabilities alone put the reference 1e-5 from the exact gradient.
        with mock.patch.object(F, "ctc_loss", lambda x, *args, **kwargs: ctc_loss(x.double(), *args, **kwargs)):
            return stock_loss(model, batch).float()

    return Case(model, batch, step, "wav2vec2.encoder.layers.1.attention.q_proj")


def seq2seq_sizes():
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
    }
    return sizes | {
        "d_model": 32,
        "vocab_size": tiny.VOCABULARY,
        "init_std": 0.2,
        "dropout": 0.0,
        "pad_token_id": 0,
        "decoder_start_token_id": 1,
    }


@case("encoder", "whole")
def whisper(part):
    config = transformers.WhisperConfig(
        **seq2seq_sizes(), num_mel_bins=6, max_source_positions=LENGTH, bos_token_id=1, eos_token_id=2
    )
    model, sound = transformers.WhisperForConditionalGeneration(config).train(), torch.randn(2, 6, 2 * LENGTH)
    if part == "whole":
        return Case(
            model, {"input_features": sound, "labels": ids(length=13)}, stock_loss, "model.encoder.layers.1.fc1"
        )
    return Case(
        model.model.encoder, sound, lambda model, x: model(x).last_hidden_state.mean(1).sin().mean(), "layers.1.fc1"
    )


@case("bart", "mbart", "pegasus", "blenderbot")
def decoder_of(family):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **seq2seq_sizes()))
    return Case(model.train(), padded(), stock_loss, "model.decoder.layers.1.fc1")


@case()
def llama4():
    settings = {"attention_chunk_size": 8, "head_dim": 8, "intermediate_size_mlp": 96, "num_local_experts": 4}
    model = tiny.model(
        "llama4_text", **settings, no_rope_layers=[1, 0], attn_temperature_tuning=True, floor_scale=4, attn_scale=0.5
    )
    return Case(model, padded(), stock_loss, "model.layers.1.self_attn.k_proj")


@case()
def gemma4():
    layers = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    sizes = {
        "head_dim": 8,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": tiny.VOCABULARY,
    }
    model = tiny.model("gemma4_text", **layers, **sizes, sliding_window=6, initializer_range=0.05)
    return Case(model, padded(), stock_loss, "model.layers.3.self_attn.q_proj")


def with_images(tokens_each, starts):
    """Images across the shards' edges, each after a marker."""
    batch = padded()
    for row, start in starts:
        batch["input_ids"][row, start - 1], batch["input_ids"][row, start : start + tokens_each] = 4, 3
    marker = torch.zeros_like(batch["input_ids"], dtype=torch.bool)
    for row, start in starts:
        marker[row, start : start + tokens_each] = True
    batch["input_ids"] = batch["input_ids"].masked_fill(~marker & (batch["input_ids"] == 3), 9)
    return batch | {"labels": batch["labels"].masked_fill(marker, -100)}, marker.long()


@case("qwen2_5_vl", "qwen3_vl")
def vision_language(family):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    vision |= {"patch_size": 2, "temporal_patch_size": 1, "spatial_merge_size": 2}
    vision |= (
        {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
        if family == "qwen3_vl"
        else {"window_size": 8, "fullatt_block_indexes": [1]}
    )
    text = tiny.SIZES | {"rope_parameters": rope, "head_dim": 8, "num_hidden_layers": 3}
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=vision, image_token_id=3, vision_start_token_id=4
    )
    batch, is_image = with_images(12, [(0, 5), (1, 6)])
    batch |= {
        "pixel_values": torch.randn(96, 12),
        "image_grid_thw": torch.tensor([[1, 6, 8]] * 2),
        "mm_token_type_ids": is_image,
    }
    model = widened(transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    return Case(model, batch, stock_loss, "model.language_model.layers.2.self_attn.q_proj")


@case()
def gemma3_with_images():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tiny.SIZES | {
        "head_dim": 8,
        "sliding_window": 6,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 8,
    }
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config=vision | {"image_size": 12, "patch_size": 4},
        mm_tokens_per_image=9,
        image_token_index=3,
    )
    batch, is_image = with_images(9, [(0, 3), (0, 22), (1, 6)])
    model = widened(transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    batch |= {"pixel_values": torch.randn(3, 3, 12, 12), "token_type_ids": is_image}
    return Case(model, batch, stock_loss, "model.language_model.layers.1.self_attn.q_proj")
