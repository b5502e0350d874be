"""The meshes that a model can use on some devices, with their traffic and balance."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched
from typing import Any, ClassVar

import numpy as np

from lightning_seqpar.attention.cost import Heads, pairs_computed, values_exchanged, values_sent
from lightning_seqpar.distributed.mesh import divisors
from lightning_seqpar.layout.layout import Layout
from lightning_seqpar.layout.planning import plan_layout
from lightning_seqpar.layout.reach import Reach
from lightning_seqpar.recipes.mixer_costs import MixerCost, mixer_costs


@dataclass(frozen=True)
class Model:
    heads: Heads
    # How many layers have each window and each attention chunk size.
    layers: Counter[tuple[int | None, int | None]]
    tensor_sizes: list[int]
    # How many modules cost that.
    mixers: Counter[MixerCost]

    @classmethod
    def of(cls, config: Any) -> "Model":
        config = config.get_text_config()
        heads = getattr(config, "num_attention_heads", None)
        if heads is None:
            raise ValueError(f"A {config.model_type} model has no attention to plan for.")
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        key_size = (
            getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or config.hidden_size // heads
        )
        window = getattr(config, "sliding_window", None) or None
        kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
        kinds = kinds or ["sliding_attention"] * config.num_hidden_layers
        patterns = {
            **dict.fromkeys(("full_attention", "attention", "hybrid"), (None, None)),
            "sliding_attention": (window, None),
            "chunked_attention": (None, getattr(config, "attention_chunk_size", None)),
        }
        has_plan = any("attn" in name or "attention" in name for name in config.base_model_tp_plan or ())
        width = getattr(config, "intermediate_size", None) or heads
        return cls(
            Heads(heads, kv_heads, key_size, getattr(config, "v_head_dim", None) or key_size),
            Counter(patterns[kind] for kind in kinds if kind in patterns),
            [size for size in divisors(kv_heads) if width % size == 0] if has_plan else [1],
            Counter(mixer_costs(config)),
        )

    def heads_of(self, tensor_size: int) -> Heads:
        return self.heads._replace(queries=self.heads.queries // tensor_size, keys=self.heads.keys // tensor_size)

    @property
    def window(self) -> int | None:
        """The window, if every layer has it."""
        return next(iter(self.layers))[0] if len(self.layers) == 1 else None


@dataclass(frozen=True)
class Option:
    data: int
    context: int
    tensor: int
    ulysses: int
    # The rows that a data rank takes in a step, and how some steps' rows are cut.
    rows: int
    layouts: list[Layout]
    # By a rank for one row, and the parts of that in Ulysses' all-to-alls and in the mixers'.
    bytes_sent: float
    bytes_exchanged: float
    bytes_mixed: float
    # A step's slowest rank over its mean, among all data ranks.
    imbalance: float
    # Of queries and keys in a row, over all heads and layers.
    pairs: float

    TITLE: ClassVar[str] = "  data  context  tensor  attention    "

    @property
    def row(self) -> str:
        name = f"hybrid {self.ulysses}x{self.context // self.ulysses}" if self.attention == "hybrid" else self.attention
        return f"{self.data:4}  {self.context:7}  {self.tensor:6}  {name:13}"

    @property
    def attention(self) -> str:
        return "ring" if self.ulysses == 1 else "ulysses" if self.ulysses == self.context else "hybrid"


def costs(model: Model, layout: Layout, tensor: int, ulysses: int, item_size: int) -> tuple[np.ndarray, np.ndarray]:
    """For each context rank: the bytes that attention and mixers send, forward and backward, and their pairs."""
    heads = model.heads_of(tensor)
    sent, pairs = np.zeros(layout.size), np.zeros(layout.size)
    for (window, chunk), count in model.layers.items():
        own, reach = layout.chunked(chunk) if chunk else layout, Reach.of(True, window)
        for rank in range(layout.size):
            sent[rank] += count * item_size * values_sent(own, reach, heads, ulysses, rank)
            pairs[rank] += count * pairs_computed(own, reach, heads.queries, ulysses, rank)
    # Tensor parallelism leaves a mixer's heads whole.
    for mixer, count in model.mixers.items():
        sent += count * mixer.sent(layout, item_size)
        pairs += count * mixer.work(layout) / heads.key_size
    return sent, pairs


def options(
    model: Model, rows: list[list[int]], devices: int, node: int, kind: str, item_size: int, rows_in_step: int | None
) -> Iterator[Option]:
    """A step takes ``rows_in_step`` of the rows, or by default one for each data rank."""

    @functools.cache
    def plan(numbers: tuple[int, ...], context: int, tensor: int) -> Layout:
        own, node_size = [rows[number] for number in numbers], max(1, node // tensor)
        return plan_layout(own, context, kind=kind, window=model.window, remove_padding=True, node_size=node_size)

    costs_of = functools.cache(functools.partial(costs, model, item_size=item_size))
    for context in reversed(divisors(devices)):
        for tensor in (size for size in model.tensor_sizes if devices // context % size == 0 and size <= node):
            data = devices // context // tensor
            if (in_step := rows_in_step or data) % data:
                continue
            numbers = [number % len(rows) for number in range(max(1, len(rows) // in_step) * in_step)]
            layouts = [plan(own, context, tensor) for own in batched(numbers, in_step // data)]
            most = model.heads.queries // tensor if model.layers else 1
            mixed = sum(
                count * x.sent(layout, item_size).mean() for x, count in model.mixers.items() for layout in layouts
            )
            for ulysses in (size for size in divisors(context) if size <= most):
                sent, pairs = np.stack([costs_of(layout, tensor, ulysses) for layout in layouts], 1) / (in_step // data)
                by_step, heads = pairs.reshape(-1, data * context), model.heads_of(tensor)
                exchanged = np.mean([values_exchanged(layout, heads, ulysses, 0) for layout in layouts])
                yield Option(
                    *(data, context, tensor, ulysses, in_step // data, layouts),
                    bytes_sent=float(sent.mean()),
                    bytes_exchanged=float(exchanged) * model.layers.total() * item_size / (in_step // data),
                    bytes_mixed=float(mixed) / len(numbers),
                    imbalance=float((by_step.max(1) / by_step.mean(1)).mean()),
                    pairs=float(pairs.mean()) * context * tensor,
                )
