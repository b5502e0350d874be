"""The quality of plans for 8 ranks and 128K tokens, by simulation, and the time to make them."""

import statistics
import time

import numpy as np

from lightning_seqpar import plan_layout
from lightning_seqpar.attention.schedule import schedule
from lightning_seqpar.layout.reach import Reach
from tests.benchmarks.harness import log_normal_documents, medians, show, show_times

SIZE, LENGTH, SEEDS = 8, 131_072, 40
MASKS = {
    "causal": {"is_causal": True, "window": None},
    "bidirectional": {"is_causal": False, "window": None},
    "window of 4,096": {"is_causal": True, "window": 4096},
}
# Time is counted in the forward work of one query-key pair, for 32 query and 8 K/V heads of 128 in bf16 on a link
# of 5,000 FLOP for each byte. Backward does 2.5 times that work.
TOKEN, BACKWARD = 5000 * (2 * 8 * 128 * 2) / (4 * 32 * 128), 2.5


def program(own, is_backward):
    """A rank's actions in the ring's order: "compute" and a time, or "post", "receive" or "finish" and a key."""
    speed = BACKWARD if is_backward else 1
    early, late = (half.pairs for half in own.local_halves) if is_backward else (own.local.pairs, 0)
    posted = own.rounds[0].posted if own.rounds else 0
    actions = [*(("post", ("kv", index)) for index in range(posted)), ("compute", early * speed)]
    returning = []
    for index, step in enumerate(own.rounds):
        if step.posted > posted:
            actions += [("finish", ("kv", done)) for done in range(index)]
            actions += [("post", ("kv", ahead)) for ahead in range(posted, step.posted)]
            posted = step.posted
        actions += [("receive", ("kv", index)), ("compute", step.blocks.pairs * speed)]
        if is_backward:
            while returning and own.rounds[returning[0]].posted <= index:
                actions += [(verb, ("dkv", returning[0])) for verb in ("receive", "finish")]
                returning.pop(0)
            actions.append(("post", ("dkv", index)))
            returning.append(index)
    actions.append(("compute", late * speed))
    actions += [(verb, ("dkv", index)) for index in returning for verb in ("receive", "finish")]
    return actions + [("finish", ("kv", index)) for index in range(posted)]


def finish_time(schedules, is_backward):
    """A message leaves once both ends have posted it, and a rank sends one message and receives one at a time."""
    programs = [program(own, is_backward) for own in schedules]
    clock, sending, receiving = np.zeros((3, SIZE))
    posted, arrived, unsent = {}, {}, []

    def messages(rank, key):
        step = schedules[rank].rounds[key[1]]
        out, back = (rank, step.to, step.sent_tokens), (step.source, rank, step.received_tokens)
        if key[0] == "dkv":
            out, back = (rank, step.source, step.received_tokens), (step.to, rank, step.sent_tokens)
        return {"finish": (key, *out), "receive": (key, *back)}

    def ready_at(message):
        key, source, to, _ = message
        return max(posted.get((source, key), np.inf), posted.get((to, key), np.inf), sending[source], receiving[to])

    while any(programs):
        for rank, actions in enumerate(programs):
            while actions:
                verb, argument = actions[0]
                if verb == "compute":
                    clock[rank] += argument
                elif verb == "post":
                    posted[rank, argument] = clock[rank]
                    unsent += [message for message in [messages(rank, argument)["finish"]] if message[3]]
                elif (message := messages(rank, argument)[verb])[3]:
                    if message not in arrived:
                        break
                    clock[rank] = max(clock[rank], arrived[message])
                actions.pop(0)
        if unsent:
            message = min(unsent, key=lambda each: (ready_at(each), each[0][1]))
            assert ready_at(message) < np.inf, "The schedule deadlocks."
            arrived[message] = sending[message[1]] = receiving[message[2]] = ready_at(message) + TOKEN * message[3]
            unsent.remove(message)
    return clock.max()


def measure(documents, mask, kind="balanced"):
    start = time.perf_counter()
    layout, reach = plan_layout([documents], SIZE, kind=kind, **mask), Reach.of(**mask)
    assert schedule(layout, reach, 3).local_halves
    seconds = time.perf_counter() - start
    schedules = [schedule(layout, reach, rank) for rank in range(SIZE)]
    pairs = np.array([own.pairs for own in schedules])
    sent = sum(step.sent_tokens for own in schedules for step in own.rounds) / (LENGTH * (SIZE - 1))
    finish = (finish_time(schedules, False) + finish_time(schedules, True)) / ((1 + BACKWARD) * pairs.mean())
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
