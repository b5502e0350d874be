"""Slow imports, paid once by the process that test ranks are forked from."""

import gc

import lightning  # noqa: F401
import peft  # noqa: F401
import torch._dynamo
import torch.distributed.checkpoint.state_dict
import torch.distributed.fsdp  # noqa: F401
from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401

import lightning_seqpar.models.transformers.text_models
import lightning_seqpar.trainer.mixins  # noqa: F401

# Otherwise each rank's collector would walk all of this, and so copy its pages.
gc.freeze()
