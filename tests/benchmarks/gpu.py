"""One GPU replays each rank's blocks of a job on 8 ranks. The slowest rank's time stands for the job's."""

import torch

from lightning_seqpar import plan_layout
from lightning_seqpar.attention.schedule import schedule
from lightning_seqpar.kernels.interface import Scoring
from lightning_seqpar.kernels.select import select_kernel
from lightning_seqpar.kernels.sums import Gradients, RunningSoftmax
from lightning_seqpar.layout.reach import Reach
from tests.benchmarks import loss
from tests.benchmarks.harness import log_normal_documents, medians, show, show_times


def slowest_rank(documents, kind, kernel_name, device):
    layout, scoring, seconds = plan_layout([documents], 8, kind=kind), Scoring(128**-0.5), []
    q, k, v = (
        torch.randn(layout.local_length, heads, 128, device=device, dtype=torch.bfloat16) for heads in (32, 8, 8)
    )
    for rank in range(8):
        own = schedule(layout, Reach(right=0), rank)
        steps = [blocks for blocks in (own.local, *(step.blocks for step in own.rounds)) if blocks]

        def replay(steps=steps):
            kernels = [select_kernel(kernel_name, q, v, blocks, scoring) for blocks in steps]
            softmax = RunningSoftmax(q, 128)
            for kernel, blocks in zip(kernels, steps, strict=True):
                kernel.forward(q, k, v, blocks, scoring, softmax)
            out, gradients = softmax.result(), Gradients.like(q, k, v)
            for kernel, blocks in zip(kernels, steps, strict=True):
                kernel.backward(q, k, v, blocks, scoring, out, softmax.lse, q, gradients)
            return [gradient.result() for gradient in gradients]

        medians({"": replay}, 1)
        seconds.append(medians({"": replay}, 3)[""])
    return max(seconds)


def main(length=65_536, device="cuda", baseline="flash"):
    if device == "cuda" and not torch.cuda.is_available():
        print("\nThe GPU benchmark did not run: there is no CUDA device.")
        return
    setups = {"ours": ("balanced", "auto"), "zigzag": ("zigzag", baseline), "per-document zigzag": ("varlen", baseline)}
    for name, documents, target in (
        ("one document", [length], 1.5),
        ("packed", log_normal_documents(length, 7, 1.4, 0), 2),
    ):
        seconds = {each: slowest_rank(documents, *setup, device) for each, setup in setups.items()}
        show_times(f"The slowest of 8 ranks, {length:,} tokens, 32/8 heads of 128, {name}", seconds)
        show("times zigzag on the flash kernel", seconds["zigzag"] / seconds["ours"], at_least=target)
        show("times per-document zigzag", seconds["per-document zigzag"] / seconds["ours"], at_least=1)

    shapes = (length // 8, 4096), (length * 2, 4096)
    hidden, weight = (
        (torch.randn(shape, device=device, dtype=torch.bfloat16) / 8).requires_grad_() for shape in shapes
    )
    runs = loss.contenders(hidden, weight, torch.randint(len(weight), (len(hidden),), device=device), chunks=(2048,))
    medians(runs, 1)
    seconds = medians(runs, 3)
    show_times(f"Loss, {len(hidden):,} x 4,096, vocabulary {len(weight):,}, bf16", seconds)
    if fused := [value for name, value in seconds.items() if name.startswith("linear")]:
        show("times linear_cross_entropy", min(fused) / seconds["ours"], at_least=1)
