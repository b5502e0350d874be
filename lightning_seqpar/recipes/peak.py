"""A device's peak memory in a training step, counted from a model's config.

The count is that of a decoder like Llama, with mixers in place of some attention, on one document, with AdamW and
accumulated gradients.
"""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from lightning_seqpar.attention.cost import Heads
from lightning_seqpar.attention.groups import head_groups
from lightning_seqpar.attention.schedule import BUDGET
from lightning_seqpar.kernels.sums import HELD_BYTES
from lightning_seqpar.loss.head import LossOptions
from lightning_seqpar.models.names import stacks
from lightning_seqpar.recipes.meshes import Model
from lightning_seqpar.recipes.mixer_costs import MixerCost
from lightning_seqpar.step.shard import Settings
from lightning_seqpar.trainer.memory import TRAINING_COPIES, Savings

_DEVICE = torch.device("cuda")


class Widths(NamedTuple):
    """Bytes in a number."""

    # In weights and in the residual stream.
    stored: int
    # In matmuls and attention.
    computed: int


PRECISIONS = {"bf16-mixed": Widths(4, 2), "16-mixed": Widths(4, 2), "bf16-true": Widths(2, 2), "32-true": Widths(4, 4)}


@dataclass(frozen=True)
class Anatomy:
    layers: int
    hidden: int
    heads: Heads
    has_head_norms: bool
    # The width of the MLPs that a token passes, and how many of those are routed experts.
    inner: int
    experts: int
    vocabulary: int
    block_weights: int
    largest_block: int
    other_weights: int
    # The layers with dense attention, and how many modules there are of each other kind.
    attending: int
    mixers: Counter[MixerCost]

    @property
    def active_weights(self) -> int:
        """Those that a token is multiplied by."""
        attention = 2 * (self.heads.queries + self.heads.keys) * self.heads.key_size
        mixing = sum(count * mixer.weights for mixer, count in self.mixers.items())
        return self.hidden * (self.attending * attention + self.layers * 3 * self.inner + self.vocabulary) + mixing

    @classmethod
    def of(cls, config: Any, outline: Model) -> "Anatomy":
        from transformers import AutoModelForCausalLM

        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config := config.get_text_config())
        blocks = [sum(x.numel() for x in block.parameters()) for block in max(stacks(model), key=len)]
        inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
        if experts := getattr(config, "num_experts_per_tok", None) or 0:
            shared = getattr(config, "n_shared_experts", None) or 0
            inner = (experts + shared) * (getattr(config, "moe_intermediate_size", None) or inner)
        return cls(
            layers=len(blocks),
            hidden=config.hidden_size,
            heads=outline.heads,
            has_head_norms=any(name.endswith("q_norm") for name, _ in model.named_modules()),
            inner=inner,
            experts=experts,
            vocabulary=config.vocab_size,
            block_weights=sum(blocks),
            largest_block=max(blocks),
            other_weights=sum(x.numel() for x in model.parameters()) - sum(blocks),
            attending=outline.layers.total(),
            mixers=outline.mixers,
        )


@dataclass(frozen=True)
class Job:
    """All sizes are bytes on one rank."""

    model: Anatomy
    widths: Widths
    data: int
    context: int
    tensor: int
    ulysses: int
    savings: Savings
    tile_size: int = Settings().tile_size_on(_DEVICE.type)
    loss: LossOptions = LossOptions()  # noqa: RUF009

    def longest(self, memory: float) -> int:
        """The tokens in the longest row that fits, or 0."""
        return self.context * max(0, bisect_right(range(2**26), memory, key=lambda x: self.peak(x * self.context)) - 1)

    def peak(self, length: int) -> float:
        tokens = max(1, -(-length // self.context))
        # AdamW's update takes one more copy of the weights.
        state, update = (0, 0) if self.savings.optimizer_offload else (TRAINING_COPIES * self._shard, self._shard)
        return state + max(update, self._activations(tokens) + self._batch(tokens))

    def on_host(self, length: int) -> float:
        kept = self.model.layers * self._kept * length / self.context
        return self.savings.activation_offload * kept + self.savings.optimizer_offload * TRAINING_COPIES * self._shard

    @cached_property
    def _shard(self) -> float:
        ranks = self.data * self.context if self.savings.fsdp else 1
        return self.widths.stored * (self.model.block_weights + self.model.other_weights) / self.tensor / ranks

    def _batch(self, tokens: int) -> float:
        """Each rank has the whole row's tokens, labels and positions, and its own rotary tables and indices."""
        return tokens * (4 * 8 * self.context + 2 * self.model.heads.key_size * self.widths.stored + 32)

    # The next few are for one token in one block.

    @property
    def _residual(self) -> int:
        return self.widths.stored * self.model.hidden

    @property
    def _queries(self) -> float:
        return self.widths.computed * self.model.heads.queries * self.model.heads.key_size / self.tensor

    @property
    def _keys_and_values(self) -> float:
        heads = self.model.heads
        return self.widths.computed * heads.keys * (heads.key_size + heads.value_size) / self.tensor

    @property
    def _inner(self) -> float:
        return self.widths.computed * self.model.inner / self.tensor

    @property
    def _kept(self) -> float:
        lse = 4 * self.model.heads.queries / self.tensor
        return self._residual + (self.savings.activation_checkpointing == "fast") * (self._queries + lse)

    def _norm(self, readers: int) -> int:
        """Its input in fp32, that normalised, and its output, which autocast casts for each layer that reads it."""
        stored, computed = self.widths
        return self.model.hidden * (4 + stored + computed * (readers if computed < stored else 1))

    @property
    def _around_attention(self) -> float:
        computed = self.widths.computed
        head_norms = self.model.has_head_norms * (self._queries + self._keys_and_values / 2) * (4 + computed) / computed
        return head_norms + self._queries

    @property
    def _token_wise(self) -> float:
        """What autograd saves outside attention."""
        routed = 2 * self.model.experts * self.widths.computed * self.model.hidden
        return self._norm(3) + self._around_attention + self._norm(2) + 4 * self._inner + routed

    @cached_property
    def _mixers(self) -> tuple[float, float, float]:
        """What all mixers save, what the largest does, and the most that one holds of whole documents."""
        saved = {mixer: mixer.saved(self.widths.computed, self.context) for mixer in self.model.mixers}
        total = sum(count * saved[mixer] for mixer, count in self.model.mixers.items())
        return total, max(saved.values(), default=0), self.context * max((x.fetched() for x in saved), default=0)

    def _activations(self, tokens: int) -> float:
        """With the copies of weights that a step makes, at the fullest of its moments."""
        model, savings, residual, (stored, computed) = self.model, self.savings, self._residual, self.widths
        block, projected = model.largest_block / self.tensor, self._queries + self._keys_and_values
        tile = tokens / -(-tokens // self.tile_size) if savings.activation_checkpointing else tokens
        saved = self._token_wise + projected + (self.ulysses > 1) * self._queries
        all_mixers, mixer, fetched = self._mixers
        without_attention = self._token_wise - self._around_attention
        if savings.fsdp:
            # A block is gathered beside the next one's message, and a gradient is reduced beside the one before.
            lasting, passing = computed * model.other_weights / self.tensor, block * (3 * computed + stored)
        elif computed < stored and not savings.activation_checkpointing:
            lasting, passing = computed * model.block_weights / self.tensor, 0.0
        else:
            lasting, passing = 0.0, block * (computed < stored) * computed
        head = model.vocabulary * model.hidden / self.tensor
        if not savings.activation_checkpointing:
            others = model.layers - model.attending
            below = tokens * (model.attending * saved + others * without_attention + all_mixers)
            in_block = below + tokens * (residual + max(2 * self._inner, fetched))
            in_loss = below + tokens * (4 + stored) * model.hidden + self._loss(tokens)
            return lasting + max(in_block + passing + savings.fsdp * computed * head, in_loss)
        # With offload, a block's tensors are there, and those of the next are on their way.
        kept = tokens * self._kept * (min(2, model.layers) if savings.activation_offload else model.layers)
        result = tokens * self._queries * (savings.activation_checkpointing == "lean")
        if tile == tokens:
            largest = max(saved * bool(model.attending), without_attention + mixer)
            in_block = tokens * (largest + max(2 * self._inner, fetched))
        else:
            # The gradients of the block's output and input, and of attention's result.
            in_tile = tokens * (2 * residual + self._queries) + tile * (self._token_wise + 2 * self._inner)
            in_attention = tokens * (residual + self._queries + projected) + self._group(tokens)
            in_block = max(result + in_tile, (result + in_attention) * bool(model.attending))
            # A mixer runs on the whole shard, and what it saves is there while the tiles after it run.
            in_mixer = tokens * mixer + max(in_tile, tokens * (2 * residual + fetched))
            in_block = max(in_block, in_mixer) + 4 * block
        in_loss = tokens * residual + self._loss(tokens)
        return lasting + kept + max(in_block + passing + savings.fsdp * computed * head, in_loss)

    def _loss(self, tokens: int) -> float:
        model, (stored, computed) = self.model, self.widths
        classes = model.vocabulary // self.tensor
        is_cast = computed < stored
        # The head's input, the rows of it that have targets, their cast, and their gradient.
        rows = tokens * model.hidden * (2 * stored + is_cast * computed + 4)
        weight = classes * model.hidden * (4 + (is_cast and not self.savings.fsdp) * computed)
        # 16-bit logits are summed in fp32.
        return rows + weight + self.loss.chunk_for(tokens, classes, _DEVICE) * classes * (computed + (computed < 4) * 4)

    def _group(self, tokens: int) -> float:
        """What attention's backward holds for one group of heads."""
        heads, computed, ring = self.model.heads, self.widths.computed, self.context // self.ulysses
        wanted = -(-tokens // self.tile_size)
        counts = heads.queries // self.tensor, heads.keys // self.tensor
        group = head_groups(*counts, self.ulysses, wanted, has_ring=ring > 1)[0]
        size = tokens * self.ulysses * computed * heads.key_size
        q, k = (size * (share[0].stop - share[0].start) for share in (group.queries, group.keys))
        # The kernel reads dense copies, and each round adds a part to the gradient of q.
        parts = q * (ring + 1) / 2
        sums = min(parts, q * 4 / computed + HELD_BYTES + q) + 4 * k
        exchanged = (self.ulysses > 1) * (3 * q + 2 * k)
        # Under zigzag, the K/V that two ranks send each other add up to one and a half shards.
        return 3 * q + sums + exchanged + 2 * k * 1.5 * min(ring - 1, BUDGET)
