"""The quality of plans for 8 ranks and 128K tokens, by simulation, and the time to make them."""

import statistics
import time

import numpy as np

from lightning_seqpar import plan_layout
from lightning_seqpar.attention.schedule import schedule
from lightning_seqpar.layout.reach import Reach
from tests.benchmarks.harness import log_normal_documents, medians, show, show_times
from tests.benchmarks.simulation import BACKWARD, ring_time

SIZE, LENGTH, SEEDS = 8, 131_072, 40
MASKS = {
    "causal": {"is_causal": True, "window": None},
    "bidirectional": {"is_causal": False, "window": None},
    "window of 4,096": {"is_causal": True, "window": 4096},
}
# What a device computes while one byte crosses the link.
LINK = 5000


def measure(documents, mask, kind="balanced"):
    start = time.perf_counter()
    layout, reach = plan_layout([documents], SIZE, kind=kind, **mask), Reach.of(**mask)
    assert schedule(layout, reach, 3).local_halves
    seconds = time.perf_counter() - start
    schedules = [schedule(layout, reach, rank) for rank in range(SIZE)]
    pairs = np.array([own.pairs for own in schedules])
    sent = sum(step.sent_tokens for own in schedules for step in own.rounds) / (LENGTH * (SIZE - 1))
    finish = ring_time(layout, reach, lambda *_: LINK) / ((1 + BACKWARD) * pairs.mean())
    return pairs.max() / pairs.mean(), finish, sent, seconds


def main():
    for shape, traffic in (((7, 1.4), 0.15), ((9, 1.3), 0.40)):
        for name, mask in MASKS.items():
            rows = [log_normal_documents(LENGTH, *shape, seed) for seed in range(SEEDS)]
            imbalance, finish, sent, seconds = zip(*(measure(row, mask) for row in rows), strict=True)
            print(f"\nPlans, log-normal{shape} documents, {name}, {SEEDS} seeds")
            show("slowest / mean work, worst seed", max(imbalance), at_most=1.03)
            show("simulated finish time / ideal, mean", statistics.mean(finish), at_most=1.1)
            show("K/V sent / a full ring pass, mean", statistics.mean(sent), at_most=traffic)
            show("ms to plan and schedule, median", 1000 * statistics.median(seconds), at_most=5)

    def plan_and_schedule(documents):
        return lambda: schedule(plan_layout([documents], SIZE), Reach(right=0), 3)

    many = np.random.default_rng(0).integers(1, 300, 100_000).tolist()
    seconds = medians({"16M tokens": plan_and_schedule([2**24]), "100,000 documents": plan_and_schedule(many)}, 3)
    show_times("Planning and scheduling very large rows", seconds)
    show("seconds, the slower", max(seconds.values()), at_most=2)
