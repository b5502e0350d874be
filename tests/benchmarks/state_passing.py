"""The two ways to run a gated delta rule on shards: exchanging heads, as the library does, and passing states."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule as delta_rule

from lightning_seqpar import plan_layout
from lightning_seqpar.distributed.collectives import all_gather
from lightning_seqpar.distributed.transfer import traffic
from lightning_seqpar.mixing.recurrence import Scan, recur
from tests import ranks
from tests.benchmarks.harness import agree, medians, show, show_times
from tests.benchmarks.training import quiet

HEADS, SIZE = 8, 128


def in_segments(operands, state=None):
    """As the library calls it, since its backward is slow on long sequences."""
    results = []
    for parts in zip(*(x.split(512, 1) for x in operands), strict=True):
        out, state = delta_rule(*parts, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True)
        results.append(out)
    return torch.cat(results, 1), state


def by_heads(operands, layout):
    def kernel(per_token, *_):
        return in_segments(per_token.values())[0]

    return recur(Scan(kernel, dict(enumerate(operands)), {}, False), layout, dist.group.WORLD)


def by_states(operands, layout):
    """A span maps the state before it linearly. Further value columns, which start as the identity, carry that map.

    This form needs one document, and spans of one length.
    """
    rank, count = dist.get_rank(), len(layout.spans_of(0).rank)
    q, k, v, g, beta = (x[0].unflatten(0, (count, -1)) for x in operands)
    start = F.pad(torch.eye(SIZE), (SIZE, 0)).expand(count, HEADS, -1, -1)
    out, effect = in_segments((q, k, F.pad(v, (0, SIZE)), g, beta), start)
    effects, state, before = all_gather(effect, 0, dist.group.WORLD), torch.zeros(HEADS, SIZE, SIZE), {}
    for span in layout.spans.place.argsort():
        before[span], (added, kept) = state, effects[span].chunk(2, 2)
        state = kept @ state + added
    own, reading = out.chunk(2, 3)
    states = torch.stack([before[rank * count + at] for at in range(count)])
    return (own + torch.einsum("sthk,shkv->sthv", reading, states) + 0 * state.sum()).flatten(0, 1)[None]


def compare(length):
    quiet()
    torch.manual_seed(dist.get_rank())
    layout = plan_layout([[length]], dist.get_world_size(), kind="contiguous")
    shape, meter, results = (1, layout.local_length, HEADS), traffic(dist.group.WORLD), {}
    operands = [*(torch.randn(*shape, SIZE) for _ in "qkv"), -torch.rand(shape) / 100, torch.rand(shape)]
    operands, weights = [x.requires_grad_() for x in operands], torch.randn(*shape, SIZE)

    def step(way):
        out = way(operands, layout)
        results[way] = [out, *torch.autograd.grad(out, operands, weights)]

    before = meter.bytes_sent
    step(by_heads)
    sent = meter.bytes_sent - before
    step(by_states)
    agree("passing states", results[by_states], results[by_heads], 1e-4)
    return medians({"heads": lambda: step(by_heads), "states": lambda: step(by_states)}, 3), sent


def main():
    for length in (8192,):
        seconds, sent = ranks.run(2, compare, length, timeout=900)[0]
        show_times(f"transformers' gated delta rule on 2 ranks, {length:,} tokens, {HEADS} heads of {SIZE}", seconds)
        show("exchanging heads, times passing states", seconds["states"] / seconds["heads"])
        show("its bytes over those of passing states", sent / (2 * 4 * HEADS * SIZE * 2 * SIZE))
