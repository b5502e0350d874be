"""Finding the modules in a transformers layer that mix tokens outside dense attention."""

from collections.abc import Container

from torch import nn

from lightning_seqpar.models.declared import Convolved
from lightning_seqpar.models.opened import Opened
from lightning_seqpar.models.plan import Convolution
from lightning_seqpar.models.transformers.indexers import Indexed, is_indexed, refuse_indexer
from lightning_seqpar.models.transformers.kernel_functions import open_kernels
from lightning_seqpar.models.transformers.lightning_attention import open_lightning_attention
from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.step.wrappers import plain_name, unwrapped


def adapt_mixers(
    backbone: nn.Module, layer_name: str, layer: nn.Module, planned: Container[nn.Module], swaps: Swaps
) -> None:
    """Those that the plan has ``planned`` run as it says."""
    supported = {module.indexer for module in layer.modules() if is_indexed(module)}
    parts = {unwrapped(child) for child in unwrapped(layer).children()}
    for path, module in layer.named_modules(prefix=layer_name):
        name, kind = plain_name(path), type(module).__name__
        if module is layer or module in planned:
            continue
        if kind.endswith("MiniMaxLightningAttention"):
            swaps.wrap(module, Opened(name, module, open_lightning_attention).run)
        elif kind.startswith("Qwen4") and kind.endswith("NGramEmbedding"):
            swaps.wrap(module, Convolved(name, Convolution(1, module.ngram_size), module).run)
        # Short convolutions, Mamba and gated delta nets all keep a Conv1d in the module that mixes tokens.
        elif module in parts and any(isinstance(child, nn.Conv1d) for child in module.children()):
            swaps.wrap(module, Opened(name, module, open_kernels).run)
        elif is_indexed(module):
            swaps.wrap(module, Indexed(name, module).run)
        elif kind.endswith("Indexer") and module not in supported:
            swaps.wrap(backbone, refuse_indexer, kind)
