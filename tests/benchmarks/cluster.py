"""By simulation: one flat context group over a cluster, beside a data rank for each node."""

import statistics
import time

import numpy as np

from lightning_seqpar import plan_layout
from lightning_seqpar.attention.cost import Heads, values_exchanged
from lightning_seqpar.attention.schedule import schedule
from lightning_seqpar.layout.reach import Reach
from lightning_seqpar.step.shard import Settings
from tests.benchmarks.harness import log_normal_documents, show
from tests.benchmarks.simulation import BACKWARD, PAIR_FLOPS, ring_time

NODE, LENGTH, SEEDS, CAUSAL, HEADS = 8, 131_072, 40, Reach(right=0), Heads(32, 8, 128, 128)
# What an H100 computes while a byte crosses NVLink, and on a link between nodes that is 8 times slower.
IN_NODE, BETWEEN_NODES = 2000, 16000
# Forward and backward of Llama-3-8B's matmuls, for each token and layer.
TOKEN_WISE = 6 * 7.5e9 / 32 / PAIR_FLOPS


def layer_time(layout, ulysses):
    def link(source, to):
        return IN_NODE if source * ulysses // NODE == to * ulysses // NODE else BETWEEN_NODES

    # Each of a Ulysses group's ranks runs the same ring, on its share of the heads.
    attention = ring_time(layout.merged(ulysses), CAUSAL, link) / ulysses
    exchanges = 2 * values_exchanged(layout, HEADS, ulysses, 0) * IN_NODE / PAIR_FLOPS
    return attention + exchanges + TOKEN_WISE * layout.local_length


def flat(rows, ulysses):
    size, start = NODE * len(rows), time.perf_counter()
    layout = plan_layout(rows, size, remove_padding=True, node_size=NODE)
    assert schedule(layout.merged(ulysses), CAUSAL, 1).local_halves
    seconds = time.perf_counter() - start
    schedules = [schedule(layout.merged(ulysses), CAUSAL, rank) for rank in range(size // ulysses)]
    pairs = np.array([own.pairs for own in schedules])
    ideal = (1 + BACKWARD) * pairs.sum() / size + TOKEN_WISE * layout.local_length
    rounds = statistics.mean(len(own.rounds) for own in schedules)
    return layer_time(layout, ulysses), ideal, pairs.max() / pairs.mean(), seconds, rounds


def fixed(rows):
    """Each node takes the better of ring and Ulysses for its own row."""
    return max(min(layer_time(plan_layout([row], NODE), ulysses) for ulysses in (1, NODE)) for row in rows)


def main():
    for size in (16, 64, 256):
        count = size // NODE
        steps = [[log_normal_documents(LENGTH, 7.5, 1.6, (seed, row)) for row in range(count)] for seed in range(SEEDS)]
        baseline = np.array([fixed(rows) for rows in steps])
        chosen = Settings(node_size=NODE).ulysses_size_for(HEADS.queries, HEADS.keys, size)
        for name, ulysses in ((f"the default, Ulysses {chosen} x ring", chosen), ("ring alone", 1)):
            ours, ideal, imbalance, seconds, rounds = np.array([flat(rows, ulysses) for rows in steps]).T
            print(f"\n{size} ranks, {count} rows of {LENGTH:,} tokens, {SEEDS} seeds: {name}")
            show("fixed mesh / ideal", baseline.sum() / ideal.sum())
            show("flat group / ideal", ours.sum() / ideal.sum())
            show("times the fixed mesh", baseline.sum() / ours.sum(), at_least=1.5 if size >= 64 else None)
            show("slowest / mean work, worst seed", imbalance.max(), at_most=1.05)
            show("ms to plan and schedule, median", 1000 * np.median(seconds), at_most=100)
            show("rounds of a rank, mean", rounds.mean())
