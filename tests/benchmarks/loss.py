"""The loss, forward and backward, on 4,096 x 576 hidden states and a vocabulary of 49,152 in fp32."""

from functools import partial

import torch
import torch.nn.functional as F

from lightning_seqpar import chunked_cross_entropy
from tests.benchmarks.harness import agree, medians, show, show_times


def peak_bytes(run):
    """From the allocator's own record, which also sees inside torch's operators."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run()
    events = sorted(
        (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    return int(torch.tensor([event.nbytes() for event in events]).cumsum(0).max())


def contenders(hidden, weight, targets, chunks=(256, 1024)):
    def fused(**options):
        return F.linear_cross_entropy(hidden, weight, targets, options=torch.nn.LinearCrossEntropyOptions(**options))

    def with_gradients(loss):
        value = loss()
        return value, *torch.autograd.grad(value, [hidden, weight])

    losses = {
        "ours": lambda: chunked_cross_entropy(hidden, weight, targets),
        "full logits": lambda: F.cross_entropy(hidden @ weight.T, targets),
    }
    if hasattr(F, "linear_cross_entropy"):
        losses["linear_cross_entropy"] = fused
        for size in chunks:
            losses[f"linear_cross_entropy, chunks of {size}"] = partial(
                fused, batch_chunk_size=size, chunking_method=None
            )
    return {name: partial(with_gradients, loss) for name, loss in losses.items()}


def main():
    torch.manual_seed(0)
    hidden, weight = torch.randn(4096, 576, requires_grad=True), (torch.randn(49152, 576) / 24).requires_grad_()
    for ignored, target in ((0.0, 1.5), (0.6, 3)):
        targets = torch.randint(49152, (4096,)).masked_fill(torch.rand(4096) < ignored, -100)
        runs = contenders(hidden, weight, targets)
        expected = runs["full logits"]()
        for name, run in runs.items():
            agree(name, run(), expected, 1e-4)
        seconds, memory = medians(runs, 3), {name: peak_bytes(run) for name, run in runs.items()}
        show_times(f"Loss, {ignored:.0%} of targets ignored", seconds)
        print("  " + ", ".join(f"{name} {value / 2**20:,.0f} MiB" for name, value in memory.items()))
        fastest = min((name for name in runs if name.startswith("linear")), key=seconds.get)
        show(
            "times linear_cross_entropy with its default options",
            seconds["linear_cross_entropy"] / seconds["ours"],
            at_least=target,
        )
        show("memory / its memory", memory["ours"] / memory["linear_cross_entropy"], at_most=1)
        show("times linear_cross_entropy at its fastest", seconds[fastest] / seconds["ours"], at_least=target)
        show("memory / its memory", memory["ours"] / memory[fastest], at_most=1)
        show("times full logits", seconds["full logits"] / seconds["ours"], at_least=1)
