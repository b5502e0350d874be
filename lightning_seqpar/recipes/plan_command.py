"""List the meshes that a model can use on some devices, with their traffic, balance and memory."""

import argparse
import json
import re
from itertools import zip_longest
from pathlib import Path

import numpy as np

from lightning_seqpar.layout.planning import PLANNERS
from lightning_seqpar.layout.reach import Reach
from lightning_seqpar.recipes.advice import advise, relative_times
from lightning_seqpar.recipes.meshes import Model, Option, costs, options
from lightning_seqpar.recipes.peak import PRECISIONS, Anatomy
from lightning_seqpar.step.shard import Settings
from lightning_seqpar.trainer.memory import Savings

# Rows of a data file that the figures are averaged over.
_SAMPLED_ROWS = 8
_SHORT_NAMES = {"bf16": "bf16-mixed", "fp16": "16-mixed", "fp32": "32-true"}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _gibibytes(text: str) -> float:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:G|GB|GiB)?", text, re.IGNORECASE)) or not float(found[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of GiB, such as 80")
    return float(found[1])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("lightning-seqpar plan", description=__doc__)
    parser.add_argument("model", help="a hub name, a local folder or a config.json")
    parser.add_argument("--devices", type=_positive, required=True, help="devices in all")
    parser.add_argument("--devices-per-node", type=_positive, help="default: 8, or all if they are fewer")
    parser.add_argument("--length", type=_positive, help="tokens in a row; default: the model's longest")
    parser.add_argument("--rows", type=_positive, help="rows in a step, over all devices; default: one a data rank")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--data", nargs="+", help="files to pack into rows, as `fit` does; default: one document a row")
    source.add_argument("--documents", nargs="+", type=_positive, help="the document lengths of one row")
    parser.add_argument("--tokenizer", help="for --data; default: the model's")
    parser.add_argument("--layout", choices=list(PLANNERS), default="balanced")
    parser.add_argument("--precision", type=lambda x: _SHORT_NAMES.get(x, x), choices=PRECISIONS, default="bf16-mixed")
    parser.add_argument("--memory", type=_gibibytes, metavar="GIB", help="a device's memory; estimates what fits in it")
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
        wanted = max(_SAMPLED_ROWS, given.rows or 0)
        rows = rows[:: max(1, len(rows) // wanted)][:wanted]

    widths, length = PRECISIONS[given.precision], max(map(sum, rows))
    found = list(options(model, rows, given.devices, node, given.layout, widths.computed, given.rows))
    ulysses = Settings(node_size=node).ulysses_size_for(model.heads.queries, model.heads.keys, given.devices)
    ulysses = ulysses if model.layers else 1
    chosen = next(each for each in found if (each.context, each.ulysses) == (given.devices, ulysses))
    mixers = f" and {model.mixers.total()} linear, convolutional or sparse ones" * bool(model.mixers)
    print(
        f"{config.model_type}: {model.layers.total()} attention layers{mixers}, {model.heads.queries} query and "
        f"{model.heads.keys} K/V heads. Rows of {length:,} tokens in "
        f"{np.mean([len(row) for row in rows]):.3g} document(s), {given.layout} layout.\n"
    )
    # Only a causal language model's weights can be counted, and a plain list of meshes does without them.
    anatomy = Anatomy.of(config, model) if given.rows or given.memory else None
    times = relative_times(anatomy, widths, found, length, node) if anatomy and given.rows else []
    print(f"{Option.TITLE}  tokens/rank   MB sent/rank  slowest/mean" + "  time" * bool(times))
    for each, time in zip_longest(found, times):
        print(
            f"{'*' if each is chosen else ' '} {each.row}  {max(layout.local_length for layout in each.layouts):11,}  "
            f"{each.bytes_sent / 1e6:13,.1f}  {each.imbalance:12.2f}" + (f"  {time:4.2f}" if time else "")
        )
    print("\nMB sent is what attention and mixers send for one row, forward and backward. * is what `auto` picks.")
    if anatomy is None:
        print("\n" + _yaml(chosen, Savings(), node, given.layout))
    elif given.memory is None:
        print("Time is a rough estimate, over the shortest. The fastest should be this:\n")
        print(_yaml(found[times.index(1)], Savings(), node, given.layout))
    elif best := advise(anatomy, widths, found, length, given.memory, node):
        print(_yaml(*best, node, given.layout) + f"\n  precision: {given.precision}")
    if given.plot:
        from lightning_seqpar.recipes.picture import draw

        draw(chosen.layouts[0], Reach.of(True, model.window), costs(model, chosen.layouts[0], 1, 1, 2)[1], given.plot)
        print(f"\nDrew the layout into {given.plot}.")


def _yaml(option: Option, savings: Savings, node: int, layout: str) -> str:
    more = {"ulysses_size": option.ulysses} if option.attention == "hybrid" else {}
    more |= {"tensor_parallel_size": option.tensor} if option.tensor > 1 else {}
    lines = "".join(f"\n      {name}: {json.dumps(x)}" for name, x in (more | savings.beyond(Savings())).items())
    batch = f"# Each data rank loads {option.rows} rows in a batch.\n" * (option.rows > 1)
    return f"""{batch}trainer:
  devices: {node}
  num_nodes: {option.data * option.context * option.tensor // node}
  strategy:
    class_path: lightning_seqpar.SequenceParallelStrategy
    init_args:
      context_parallel_size: {option.context}
      attention: {option.attention}
      layout: {layout}{lines}"""
