"""Slow imports, paid once by the process that test ranks are forked from."""

import lightning  # noqa: F401
import torch._dynamo  # noqa: F401
from transformers import LlamaForCausalLM  # noqa: F401
