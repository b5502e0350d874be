"""List the meshes that a model can use on some devices, with their traffic and balance. Needs no accelerator."""

import argparse
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lightning_seqpar.attention.cost import Heads, pairs_computed, values_sent
from lightning_seqpar.distributed.mesh import divisors
from lightning_seqpar.layout.layout import Layout
from lightning_seqpar.layout.planning import PLANNERS, plan_layout
from lightning_seqpar.layout.reach import Reach
from lightning_seqpar.step.shard import Settings

# Rows of a data file that the figures are averaged over.
_SAMPLED_ROWS = 8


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
                yield Option(
                    devices // context // tensor, context, tensor, ulysses, layouts, float(np.mean(sent)), imbalance
                )


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("lightning-seqpar plan", description=__doc__)
    parser.add_argument("model", help="a hub name, a local folder or a config.json")
    parser.add_argument("--devices", type=_positive, required=True, help="devices in all")
    parser.add_argument("--devices-per-node", type=_positive, help="default: 8, or all if they are fewer")
    parser.add_argument("--length", type=_positive, help="tokens in a row; default: the model's longest")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--data", nargs="+", help="files to pack into rows, as `fit` does; default: one document a row")
    source.add_argument("--documents", nargs="+", type=_positive, help="the document lengths of one row")
    parser.add_argument("--tokenizer", help="for --data; default: the model's")
    parser.add_argument("--layout", choices=list(PLANNERS), default="balanced")
    parser.add_argument("--precision", choices=["bf16", "fp16", "fp32"], default="bf16")
    parser.add_argument("--plot", metavar="FILE", help="draw the layout into this PNG, SVG or PDF")
    return parser


def main(args: list[str]) -> None:
    from transformers import AutoConfig

    given = _parser().parse_args(args)
    node = given.devices_per_node or (8 if given.devices % 8 == 0 else given.devices)
    if given.devices % node:
        raise ValueError(f"--devices-per-node {node} does not divide --devices {given.devices}.")
    config = AutoConfig.from_pretrained(given.model)
    model = Model.of(config)
    rows = [given.documents or [given.length or config.get_text_config().max_position_embeddings]]
    if given.data:
        from lightning_seqpar.recipes.data import packed_document_lengths

        tokenizer = given.tokenizer or (str(Path(given.model).parent) if Path(given.model).is_file() else given.model)
        rows = packed_document_lengths(given.data, tokenizer=tokenizer, sequence_length=rows[0][0])
        rows = rows[:: -(-len(rows) // _SAMPLED_ROWS)]

    found = list(options(model, rows, given.devices, node, given.layout, 4 if given.precision == "fp32" else 2))
    ulysses = Settings(node_size=node).ulysses_size_for(model.heads.queries, model.heads.keys, given.devices)
    chosen = next(each for each in found if (each.context, each.ulysses) == (given.devices, ulysses))
    print(
        f"{config.model_type}: {model.layers.total()} attention layers, {model.heads.queries} query and "
        f"{model.heads.keys} K/V heads. Rows of {max(map(sum, rows)):,} tokens in "
        f"{np.mean([len(row) for row in rows]):.3g} document(s), {given.layout} layout.\n"
    )
    print("  data  context  tensor  attention      tokens/rank   MB sent/rank  slowest/mean")
    for each in found:
        name = f"hybrid {each.ulysses}x{each.context // each.ulysses}" if each.attention == "hybrid" else each.attention
        print(
            f"{'*' if each is chosen else ' '} {each.data:4}  {each.context:7}  {each.tensor:6}  {name:13}  "
            f"{max(layout.local_length for layout in each.layouts):11,}  "
            f"{each.bytes_sent / 1e6:13,.1f}  {each.imbalance:12.2f}"
        )
    print("\nMB sent is attention's own traffic for one row, forward and backward. * is what `auto` picks:\n")
    print(_yaml(chosen, node, given.layout))
    if given.plot:
        from lightning_seqpar.recipes.picture import draw

        draw(chosen.layouts[0], Reach.of(True, model.window), costs(model, chosen.layouts[0], 1, 1, 2)[1], given.plot)
        print(f"\nDrew the layout into {given.plot}.")


def _yaml(option: Option, node: int, layout: str) -> str:
    hybrid = f"\n      ulysses_size: {option.ulysses}" if option.attention == "hybrid" else ""
    return f"""trainer:
  devices: {node}
  num_nodes: {option.context // node}
  strategy:
    class_path: lightning_seqpar.SequenceParallelStrategy
    init_args:
      context_parallel_size: {option.context}
      attention: {option.attention}{hybrid}
      layout: {layout}"""
