"""The meshes that a model can use on some devices, with their traffic and balance."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from lightning_seqpar.attention.cost import Heads, pairs_computed, values_sent
from lightning_seqpar.distributed.mesh import divisors
from lightning_seqpar.layout.layout import Layout
from lightning_seqpar.layout.planning import plan_layout
from lightning_seqpar.layout.reach import Reach


@dataclass(frozen=True)
class Model:
    heads: Heads
    # How many layers have each window and each attention chunk size.
    layers: Counter[tuple[int | None, int | None]]
    tensor_sizes: list[int]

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
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
        patterns = {
            "full_attention": (None, None),
            "sliding_attention": (window, None),
            "chunked_attention": (None, getattr(config, "attention_chunk_size", None)),
        }
        has_plan = any("attn" in name or "attention" in name for name in config.base_model_tp_plan or ())
        width = getattr(config, "intermediate_size", None) or heads
        return cls(
            Heads(heads, kv_heads, key_size, getattr(config, "v_head_dim", None) or key_size),
            Counter(patterns[kind] for kind in kinds if kind in patterns),
            [size for size in divisors(kv_heads) if width % size == 0] if has_plan else [1],
        )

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
    layouts: list[Layout]
    bytes_sent: float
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
    """For each context rank: the bytes that attention sends in forward and backward, and the pairs it computes."""
    heads = model.heads._replace(queries=model.heads.queries // tensor, keys=model.heads.keys // tensor)
    sent, pairs = np.zeros(layout.size), np.zeros(layout.size)
    for (window, chunk), count in model.layers.items():
        own, reach = layout.chunked(chunk) if chunk else layout, Reach.of(True, window)
        for rank in range(layout.size):
            sent[rank] += count * item_size * values_sent(own, reach, heads, ulysses, rank)
            pairs[rank] += count * pairs_computed(own, reach, heads.queries, ulysses, rank)
    return sent, pairs


def options(
    model: Model, rows: list[list[int]], devices: int, node: int, kind: str, item_size: int
) -> Iterator[Option]:
    for context in reversed(divisors(devices)):
        layouts = [plan_layout([row], context, kind=kind, window=model.window) for row in rows]
        for tensor in (size for size in model.tensor_sizes if devices // context % size == 0 and size <= node):
            for ulysses in (size for size in divisors(context) if size <= model.heads.queries // tensor):
                sent, pairs = zip(
                    *(costs(model, layout, tensor, ulysses, item_size) for layout in layouts), strict=True
                )
                imbalance = float(np.mean([each.max() / each.mean() for each in pairs]))
                mesh, total = (devices // context // tensor, context, tensor), float(np.mean(pairs)) * context * tensor
                yield Option(*mesh, ulysses, layouts, float(np.mean(sent)), imbalance, total)
