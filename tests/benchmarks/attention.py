"""Attention, forward and backward, on 2 ranks of one thread."""

from functools import partial

import torch
import torch.distributed as dist

from lightning_seqpar import plan_layout, ring_attention, ulysses_attention
from tests import ranks
from tests.benchmarks import peers
from tests.benchmarks.harness import agree, log_normal_documents, medians, show, show_times

LENGTH = 8192
PACKED = log_normal_documents(LENGTH, 6, 1, seed=19)


def whole_inputs(rows, length, heads=(8, 8), dtype=torch.bfloat16):
    """q, k, v and the upstream gradient, laid out in memory as a model's projections leave them."""
    torch.manual_seed(0)
    return [torch.randn(rows, length, count, 64, dtype=dtype).transpose(1, 2) for count in (*heads, *heads[::-1])]


def forward_backward(attend, q, k, v, upstream):
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attend(*inputs)
    return out, *torch.autograd.grad(out, inputs, upstream)


def on_shards(attend, layout, inputs):
    return partial(forward_backward, attend, *(layout.shard(x, dist.get_rank(), 2) for x in inputs))


def ours(documents, inputs, function=ring_attention, plan=None, **options):
    """Plans afresh on every call, although a model's layers share one plan."""
    mask = {name: options[name] for name in ("is_causal", "window") if name in options}
    make = partial(plan_layout, documents, dist.get_world_size(), **mask, **plan or {})
    return on_shards(lambda *qkv: function(*qkv, layout=make(), group=None, **options), make(), inputs), make()


def compare(documents, heads, repeats):
    inputs, size, rank = whole_inputs(1, sum(documents), heads), dist.get_world_size(), dist.get_rank()
    runs = {
        "ours": ours([documents], inputs),
        "ours, Ulysses": ours([documents], inputs, ulysses_attention, {"kind": "contiguous"}),
    }
    contiguous, zigzag = (plan_layout([documents], size, kind=kind) for kind in ("contiguous", "zigzag"))
    runs["DeepSpeed"] = on_shards(peers.deepspeed_ulysses(documents), contiguous, inputs), contiguous
    for rotation in ("ALL_GATHER", "ALL_TO_ALL") if len(documents) == 1 and heads[0] == heads[1] else ():
        runs[f"torch ring ({rotation.lower()})"] = on_shards(peers.torch_ring(rotation), zigzag, inputs), zigzag

    def plain(*qkv):
        return peers.per_document(*(x.transpose(1, 2) for x in qkv), documents).transpose(1, 2)

    expected = forward_backward(plain, *inputs)
    for name, (run, layout) in runs.items():
        agree(name, run(), [layout.shard(x, rank, 2) for x in expected], 2e-2)
    # An even share of the work: all tokens, and half of the heads.
    share = [x.transpose(1, 2).chunk(size, 2)[rank].contiguous().transpose(1, 2) for x in inputs]
    return medians(
        {"floor": partial(forward_backward, plain, *share), **{name: run for name, (run, _) in runs.items()}}, repeats
    )


def best_peer(seconds):
    return min(value for name, value in seconds.items() if name != "floor" and not name.startswith("ours"))


def windowed(repeats):
    inputs = whole_inputs(1, LENGTH)
    return medians({"full": ours([[LENGTH]], inputs)[0], "window": ours([[LENGTH]], inputs, window=512)[0]}, repeats)


def loopback():
    for name, documents, target, repeats in (
        ("one document", [LENGTH], 0.95, 5),
        (f"{len(PACKED)} documents", PACKED, 0.9, 15),
    ):
        seconds = ranks.run(2, compare, documents, (8, 8), repeats, timeout=240)[0]
        show_times(f"Attention, {name}, loopback", seconds)
        show("share of the floor's speed", seconds["floor"] / seconds["ours"], at_least=target)
        show("times the best peer", best_peer(seconds) / seconds["ours"], at_least=1)
    seconds = ranks.run(2, windowed, 3, timeout=240)[0]
    show_times("Attention, window of 512", seconds)
    show("times our full causal attention", seconds["full"] / seconds["window"], at_least=4)


def slow_link():
    # Nothing has been tuned to the rows after the first two.
    rows = [[LENGTH], PACKED, *(log_normal_documents(LENGTH, 6, 1, seed) for seed in range(100, 105))]
    for documents in rows:
        name, target = f"{len(documents)} document(s)", 1.3 if len(documents) == 1 else 3
        seconds = ranks.run(2, compare, documents, (8, 8), 3, timeout=240)[0]
        show_times(f"Attention, {name}, emulated 400 Mbit/s", seconds)
        show("times the best peer", best_peer(seconds) / seconds["ours"], at_least=target)
        show("share of the floor's speed", seconds["floor"] / seconds["ours"])
