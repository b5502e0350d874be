"""Small random models and tokens, so that the examples need no download. Put your own in their place."""

import lightning as L
import torch
import transformers

VOCABULARY = 128


def config(model_type, **settings):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return transformers.AutoConfig.for_model(model_type, **{**sizes, **tokens, "initializer_range": 0.2, **settings})


def causal_lm(model_type="llama", **settings):
    return transformers.AutoModelForCausalLM.from_config(config(model_type, num_key_value_heads=2, **settings))


def tokens(*lengths, prompt=0):
    """A batch padded on the right. The first `prompt` tokens of each row are not targets."""
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(3, VOCABULARY, mask.shape) * mask
    labels = ids.masked_fill(~mask | (torch.arange(max(lengths)) < prompt), -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def loader(batches):
    return torch.utils.data.DataLoader(batches, batch_size=None)


def trainer(**options):
    """Two processes: on accelerators if there are two, and otherwise on the CPU."""
    accelerator = "auto" if torch.accelerator.device_count() >= 2 else "cpu"
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    return L.Trainer(strategy="seqpar_ring", accelerator=accelerator, devices=2, max_epochs=1, **quiet, **options)
