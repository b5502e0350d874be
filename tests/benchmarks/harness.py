"""Timing contenders in turn, and printing what they did."""

import statistics
import time

import numpy as np
import torch
import torch.distributed as dist


def medians(contenders, repeats):
    """Each contender's median seconds, on the slowest rank. They take turns, so drift hits all alike."""
    times = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, run in contenders.items():
            if dist.is_initialized():
                dist.barrier()
            start = time.perf_counter()
            run()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            seconds = torch.tensor(time.perf_counter() - start)
            if dist.is_initialized():
                dist.all_reduce(seconds, dist.ReduceOp.MAX)
            times[name].append(float(seconds))
    return {name: statistics.median(each) for name, each in times.items()}


def log_normal_documents(total, mean, sigma, seed):
    ends = np.cumsum(np.random.default_rng(seed).lognormal(mean, sigma, total).astype(int) + 1)
    return np.diff([0, *ends[ends < total], total]).tolist()


def agree(name, ours, theirs, tolerance):
    for index, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        error = float((a.detach().float() - b.detach().float()).norm() / b.detach().float().norm())
        assert error < tolerance, f"{name}: result {index} differs by {error:.2g}"


def show_times(title, seconds):
    print(f"\n{title}\n  " + ", ".join(f"{name} {1000 * value:,.1f} ms" for name, value in seconds.items()), flush=True)


def show(what, value, *, at_least=None, at_most=None):
    verdict = ""
    if at_least is not None:
        verdict = f"  (target >= {at_least:g}: {'met' if value >= at_least else 'MISSED'})"
    if at_most is not None:
        verdict = f"  (target <= {at_most:g}: {'met' if value <= at_most else 'MISSED'})"
    print(f"  {what}: {value:.3g}{verdict}", flush=True)
