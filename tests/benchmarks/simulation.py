"""Running the real ring with a kernel and a transport that only take notes, and playing the notes on a clock.

Time is counted in the forward work of one query-key pair, for 32 query and 8 K/V heads of 128 in bf16.
"""

import heapq
from collections import Counter, defaultdict
from unittest import mock

import torch

from lightning_seqpar.attention import ring
from lightning_seqpar.kernels.interface import Scoring
from lightning_seqpar.kernels.sums import Gradients

PAIR_FLOPS, KV_BYTES, BACKWARD = 4 * 32 * 128, 2 * 8 * 128 * 2, 2.5


class Notes(list):
    """A rank's actions: "compute" and a time, or "send", "expect" or "wait" and a message with its tokens."""

    name = "notes"

    def __init__(self, rank):
        self.rank, self.counts = rank, Counter()

    def forward(self, q, k, v, blocks, *_):
        self.append(("compute", blocks.pairs, 0))

    def backward(self, q, k, v, blocks, *_):
        self.append(("compute", BACKWARD * blocks.pairs, 0))

    def post(self, verb, pair, tensors):
        """Between two ranks, messages are matched in order."""
        if tensors:
            self.counts[pair] += 1
            self.append((verb, (*pair, self.counts[pair]), len(tensors[0])))
        return [("wait", self[-1][1], 0)] if tensors else []

    def transfer(self, group, send, to, receive, source):
        arrival, departure = self.post("expect", (source, self.rank), receive), self.post("send", (self.rank, to), send)
        return mock.Mock(
            spec=["received", "finish"],
            received=lambda: self.extend(arrival) or receive,
            finish=lambda: self.extend(arrival + departure),
        )


def passes(layout, mask, rank):
    """A rank's notes of forward and of backward."""
    x, notes = torch.zeros(layout.local_rows * layout.local_length, 1, 1), Notes(rank)
    own = ring.Ring(layout, mask, object(), range(layout.size), rank, Scoring(1.0), None, "auto", set())
    with mock.patch.multiple(ring, Transfer=notes.transfer, select_kernel=lambda *_: notes):
        out, lse = ring.ring_forward(own, x, x, x, None)
        count = len(notes)
        ring.ring_backward(own, x, x, x, out, lse, x, Gradients.like(x, x, x))
    return notes[:count], notes[count:]


def finish_time(programs, flops_a_byte):
    """A message leaves once both ends have posted it, and a rank sends one message and receives one at a time."""
    programs = [program[::-1] for program in programs]
    clock, sending, receiving = ([0.0] * len(programs) for _ in range(3))
    posts, arrived, ready = defaultdict(list), {}, []

    def advance(rank):
        while programs[rank] and not (programs[rank][-1][0] == "wait" and programs[rank][-1][1] not in arrived):
            verb, what, tokens = programs[rank].pop()
            if verb in ("compute", "wait"):
                clock[rank] = clock[rank] + what if verb == "compute" else max(clock[rank], arrived[what])
                continue
            posts[what].append(clock[rank])
            if len(posts[what]) == 2:
                heapq.heappush(ready, (max(posts[what]), len(posts), what, tokens))

    for rank in range(len(programs)):
        advance(rank)
    while ready:
        start, order, message, tokens = heapq.heappop(ready)
        source, to, _ = message
        if (free := max(sending[source], receiving[to])) > start:
            heapq.heappush(ready, (free, order, message, tokens))
            continue
        duration = tokens * KV_BYTES * flops_a_byte(source, to) / PAIR_FLOPS
        arrived[message] = sending[source] = receiving[to] = start + duration
        advance(source)
        advance(to)
    assert not any(programs), "The schedule deadlocks."
    return max(clock)


def ring_time(layout, mask, flops_a_byte):
    """Of forward and backward. `flops_a_byte` gives the link between two ranks."""
    both = zip(*(passes(layout, mask, rank) for rank in range(layout.size)), strict=True)
    return sum(finish_time(programs, flops_a_byte) for programs in both)
