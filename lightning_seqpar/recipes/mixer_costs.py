"""What a model's recurrences, convolutions and sparse attention cost each rank, from its config and a layout."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from lightning_seqpar.attention.head_exchange import head_shares
from lightning_seqpar.layout.layout import Layout, ranges
from lightning_seqpar.mixing.recurrence import cut_pieces

# A chunked recurrence costs about as much as attention to this many keys.
_KEYS_IN_A_CHUNK = 128


class Operand(NamedTuple):
    """A per-token tensor that travels."""

    heads: int
    size: int
    is_fp32: bool = False


@dataclass(frozen=True)
class MixerCost:
    """One module. By itself, a convolution, whose few tokens of halo are left out."""

    weights: int
    # For each token: the numbers that its projections and its convolution give.
    activations: int

    def sent(self, layout: Layout, item_size: int) -> np.ndarray:
        """Each rank's bytes, in forward and backward."""
        return np.zeros(layout.size)

    def work(self, layout: Layout) -> np.ndarray:
        """Each rank's work, as attention's would be counted: pairs of a query and a key, times heads and size."""
        return np.zeros(layout.size)

    def saved(self, item_size: int, ranks: int) -> float:
        """The bytes that it keeps for each token of the shard."""
        return item_size * self.activations

    def fetched(self) -> int:
        """The bytes that its backward holds for each token of the whole document."""
        return 0


@dataclass(frozen=True)
class RecurrenceCost(MixerCost):
    # Its result comes first.
    operands: tuple[Operand, ...]

    def _widths(self, item_size: int, ranks: int) -> np.ndarray:
        """The bytes of each rank's heads in a token."""
        widths = np.zeros(ranks)
        for heads, size, is_fp32 in self.operands:
            counts = [share.stop - share.start for _, share in head_shares(self.operands[0].heads, heads, ranks)]
            widths += np.array(counts) * size * (4 if is_fp32 else item_size)
        return widths

    def sent(self, layout: Layout, item_size: int) -> np.ndarray:
        cut, widths = _tokens(layout, cut_pieces(layout)), self._widths(item_size, layout.size)
        return cut * (widths.sum() - widths) + (cut.sum() - cut) * widths

    def work(self, layout: Layout) -> np.ndarray:
        (heads, size, _), cut = self.operands[0], _tokens(layout, cut_pieces(layout))
        own = np.array([share.stop - share.start for share, _ in head_shares(heads, 1, layout.size)])
        whole = _tokens(layout, layout.pieces.document >= 0) - cut
        return (whole * heads + cut.sum() * own) * size * _KEYS_IN_A_CHUNK

    def saved(self, item_size: int, ranks: int) -> float:
        # The gated norm after it keeps about four tensors in fp32.
        norm = 4 * 4 * self.operands[0].heads * self.operands[0].size
        return super().saved(item_size, ranks) + ranks * self._widths(item_size, ranks).max() + norm


@dataclass(frozen=True)
class SparseCost(MixerCost):
    heads: int
    # Of the key that each head reads, and all numbers that are fetched of a token.
    key_size: int
    keyed: int
    picks: int
    # The indexer's numbers that are fetched of a token, and its multiplications for a query and an earlier token.
    index_key: int
    index_work: float

    def sent(self, layout: Layout, item_size: int) -> np.ndarray:
        spans, is_cut = layout.spans, cut_pieces(layout)
        held = np.zeros((layout.size, len(is_cut)))
        np.add.at(held, (spans.rank, spans.piece), spans.length * is_cut[spans.piece])
        out, back = held @ ((held > 0).sum(0) - 1), ((held > 0) * (held.sum(0) - held)).sum(1)
        # Keys go out in forward and again in backward, and their gradients return in fp32.
        return out * (self.index_key + 2 * self.keyed) * item_size + back * self.keyed * 4

    def work(self, layout: Layout) -> np.ndarray:
        spans, pieces = layout.spans, layout.pieces
        lengths = spans.length * (pieces.document[spans.piece] >= 0)
        seen = ranges(spans.place - pieces.place[spans.piece], lengths) + 1
        # Attention's count stands for two products in each of 3.5 passes, and the indexer makes one.
        work = (
            np.minimum(seen, self.picks) * self.heads * self.key_size + (seen > self.picks) * seen * self.index_work / 7
        )
        return np.bincount(spans.rank.repeat(lengths), work, layout.size)

    def saved(self, item_size: int, ranks: int) -> float:
        return super().saved(item_size, ranks) + 4 * self.picks

    def fetched(self) -> int:
        # Their gradients in fp32, as they are summed, sorted and sent.
        return self.keyed * 3 * 4


def _tokens(layout: Layout, pieces: np.ndarray) -> np.ndarray:
    """How many tokens of these pieces each rank has."""
    return np.bincount(layout.spans.rank, layout.spans.length * pieces[layout.spans.piece], layout.size)


def mixer_costs(config: Any) -> Iterator[MixerCost]:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

    from lightning_seqpar.models.transformers.indexers import is_indexed

    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    for module in model.modules():
        operands = _operands(module)
        if is_indexed(module):
            yield _sparse(module, config)
        elif operands:
            yield RecurrenceCost(*_sizes(module), operands)
        elif any(isinstance(child, nn.Conv1d) for child in module.children()):
            yield MixerCost(*_sizes(module))


def _sizes(module: Any, unused: tuple[str, ...] = ()) -> tuple[int, int]:
    layers = [x for name, x in module.named_modules() if isinstance(x, nn.Linear | nn.Conv1d) and name not in unused]
    # Autograd keeps about one more tensor for each of theirs: the input of an activation, or of the next layer.
    return sum(x.weight.numel() for x in layers), 2 * sum(len(x.weight) for x in layers)


def _operands(x: Any) -> tuple[Operand, ...]:
    kind = type(x).__name__
    if kind.endswith("GatedDeltaNet"):
        value, key = Operand(x.num_v_heads, x.head_v_dim), Operand(x.num_k_heads, x.head_k_dim)
        return value, value, key, key, Operand(x.num_v_heads, 1), Operand(x.num_v_heads, 1, True)
    if kind.endswith("DeltaAttention"):
        return *[Operand(x.num_heads, x.head_dim)] * 4, Operand(x.num_heads, 1), Operand(x.num_heads, x.head_dim, True)
    if kind.endswith("LightningAttention"):
        return (Operand(x.num_attention_heads, x.head_dim),) * 4
    if hasattr(x, "ssm_state_size") and hasattr(x, "n_groups"):
        value = Operand(x.num_heads, x.head_dim)
        return value, value, Operand(x.num_heads, 1), Operand(x.n_groups, 2 * x.ssm_state_size)
    if hasattr(x, "ssm_state_size") and hasattr(x, "conv1d"):
        return *[Operand(x.intermediate_size, 1)] * 4, Operand(1, 2 * x.ssm_state_size)
    return ()


def _sparse(x: Any, config: Any) -> SparseCost:
    heads = config.num_attention_heads
    if hasattr(x, "expand_kv"):
        latent, size = x.kv_lora_rank + x.qk_rope_head_dim, config.index_head_dim * (x.indexer is not None)
        sizes = _sizes(x, ("kv_b_proj", "indexer.wq_b"))
        return SparseCost(*sizes, heads, latent, latent, config.index_topk, size, config.index_n_heads * size)
    indexer, keyed = x.indexer, 2 * config.num_key_value_heads * x.head_dim
    rotary = 2 * int(x.head_dim * config.rope_parameters.get("partial_rotary_factor", 1))
    work = indexer.index_n_heads * indexer.index_head_dim / indexer.compress_ratio
    return SparseCost(*_sizes(x), heads, x.head_dim, keyed, indexer.token_budget, indexer.index_head_dim + rotary, work)
