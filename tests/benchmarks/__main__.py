"""Run benchmarks with nothing else running: python -m tests.benchmarks [NAME ...]"""

import argparse
import importlib
import os
import subprocess
import sys

import torch

BENCHMARKS = {
    "attention": "attention.loopback",
    "slow-attention": "attention.slow_link",
    "plans": "plans.main",
    "cluster": "cluster.main",
    "sharing": "sharing.main",
    "loss": "loss.main",
    "slow-fit": "training.against_deepspeed",
    "overhead": "training.overhead",
    "replicas": "replicas.main",
    "memory": "memory.main",
    "longest": "longest.main",
    "recomputation": "longest.speed",
    "peaks": "peaks.main",
    "hybrids": "hybrids.main",
    "hybrid-counts": "hybrids.counts",
    "recurrence": "state_passing.main",
    "slow-recurrence": "state_passing.main",
    "sparse": "hybrids.sparse",
    "tokenising": "fine_tuning.tokenising",
    "fine-tuning": "fine_tuning.main",
    "boundary": "boundary.main",
    "wide": "wide.main",
    "traffic": "traffic.main",
    "gpu": "gpu.main",
    "gpu-training": "gpu_training.main",
}
# Loopback is so fast beside a CPU that it hides all communication.
SLOW_LINK = "ip link set lo up && tc qdisc add dev lo root tbf rate 400mbit burst 256kb latency 200ms"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; default: all")
    parser.add_argument("--inside-namespace", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if unknown := set(given.names) - set(BENCHMARKS):
        parser.error(f"unknown benchmarks: {', '.join(unknown)}")
    for name in given.names or BENCHMARKS:
        if name.startswith("slow-") and not given.inside_namespace:
            if name == "slow-fit":
                importlib.import_module("tests.benchmarks.training").download()
            again = [sys.executable, "-m", "tests.benchmarks", "--inside-namespace", name]
            environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
            subprocess.run(
                ["unshare", "-rn", "sh", "-c", f'{SLOW_LINK} && exec "$@"', "sh", *again], env=environment, check=True
            )
        else:
            module, function = BENCHMARKS[name].split(".")
            getattr(importlib.import_module(f"tests.benchmarks.{module}"), function)()
            importlib.import_module("tests.ranks").stop_all()


if __name__ == "__main__":
    # The profiler, which counts memory, announces every start and stop.
    os.environ.update(KINETO_LOG_LEVEL="6", TORCH_CPP_LOG_LEVEL="ERROR")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is built.
    # Otherwise Lightning gives a lone rank every core.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    main()
