"""Check the library on this host's devices against plain torch, and time it. Put the output into a bug report."""

import argparse
import logging
import os
import platform
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from datetime import timedelta
from importlib import metadata

import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from lightning_seqpar.distributed.collectives import gather_objects
from lightning_seqpar.recipes.examinations import Examiner, Finding
from lightning_seqpar.trainer.accelerator import NPUAccelerator

_PACKAGES = "lightning-seqpar lightning transformers triton torch-npu flash-attn-3 flash-attn-4 numpy"
# The first run on a GPU also compiles kernels.
_TIME_LIMIT = timedelta(minutes=10)


def main(args: list[str]) -> None:
    parser = argparse.ArgumentParser("lightning-seqpar doctor", description=__doc__)
    parser.add_argument("--devices", type=int, metavar="N", help="default: every accelerator, or 2 CPU processes")
    parser.add_argument("--accelerator", choices=["cuda", "npu", "cpu"], help="default: the one that this host has")
    given = parser.parse_args(args)
    counts = {"cuda": torch.cuda.device_count(), "npu": NPUAccelerator.auto_device_count()}
    kind = given.accelerator or next((name for name, count in counts.items() if count), "cpu")
    size = counts.get(kind, 2) if given.devices is None else given.devices
    if not 1 <= size <= counts.get(kind, size):
        found = f"This host has {counts[kind]} {kind} devices, and" if kind in counts else "There must be one or more:"
        raise ValueError(f"{found} `--devices {size}` cannot be used.")

    print(_versions(kind, size), flush=True)
    ranks = torch.multiprocessing.start_processes(_rank, (kind, size, find_free_network_port()), size, join=False)
    deadline = time.monotonic() + _TIME_LIMIT.total_seconds()
    try:
        while not ranks.join(1):
            if time.monotonic() > deadline:
                sys.exit(f"\nThe check after the last line above did not finish within {_TIME_LIMIT.seconds} s.")
    except torch.multiprocessing.ProcessRaisedException as error:
        sys.exit(f"{error}\nThe check after the last line above raised this error.")
    except torch.multiprocessing.ProcessExitedException as error:
        sys.exit("\nFAILED: see above." if error.exit_code == 1 else f"\nFAILED: {error}.")
    finally:
        for process in ranks.processes:
            process.kill()
    print("\nEverything matches plain torch.")


def _versions(kind: str, size: int) -> str:
    installed = {name: each.version for name in _PACKAGES.split() for each in metadata.distributions(name=name)}
    installed = {"Python": platform.python_version(), "torch": torch.__version__} | installed
    if kind == "cuda":
        nccl = ".".join(map(str, torch.cuda.nccl.version())) if dist.is_nccl_available() else None
        installed |= {"CUDA": torch.version.cuda, "ROCm": torch.version.hip, "NCCL": nccl}  # type: ignore[dict-item]
        installed["cuDNN"] = str(torch.backends.cudnn.version())
    module = torch.get_device_module(kind)
    names = {platform.machine() if kind == "cpu" else module.get_device_name(index) for index in range(size)}
    # These change how devices talk to each other.
    variables = [f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith(("NCCL_", "HCCL_", "GLOO_"))]
    lines = [
        f"{size} x {kind} ({', '.join(sorted(names))}) on {platform.platform()}",
        ", ".join(f"{name} {version}" for name, version in installed.items() if version),
        *variables,
    ]
    return "\n".join(lines)


def _rank(rank: int, kind: str, size: int, port: int) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank), NODE_RANK="0")
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # Lightning's advice on loaders and the like says nothing about this host.
    warnings.filterwarnings("ignore", module=r"lightning\.|torch\.distributed")
    torch.set_num_threads(max(1, torch.get_num_threads() // size))
    if kind == "npu":
        NPUAccelerator()
    device = torch.device("cpu") if kind == "cpu" else torch.device(kind, rank)
    if kind != "cpu":
        torch.get_device_module(kind).set_device(device)
    # As Lightning starts a job.
    backend, bound = dist.get_default_backend_for_device(device), None if kind == "cpu" else device
    dist.init_process_group(backend, timeout=_TIME_LIMIT, world_size=size, rank=rank, device_id=bound)

    examiner, has_failed = Examiner(device), False
    if rank == 0:
        print(f"\n{examiner.describe()}\n\n{'':22}{'error':>9}{'ms':>10}{'floor, ms':>11}{'of floor':>10}", flush=True)
    for name, examine, is_local in examiner.examinations():
        findings = gather_objects(_catching(examine) if is_local else examine(), dist.group.WORLD)
        has_failed |= not all(finding.is_right for finding in findings)
        if rank == 0:
            print(f"{name:22}{_row(findings)}", flush=True)
    dist.barrier()
    dist.destroy_process_group()
    if has_failed and rank == 0:
        sys.exit(1)


def _catching(examine: Callable[[], Finding]) -> Finding:
    """No other rank waits inside this examination, so the rest can still run after it fails."""
    try:
        return examine()
    except Exception:
        return Finding(error=float("inf"), note=traceback.format_exc())


def _row(findings: list[Finding]) -> str:
    """The worst rank's error, and the slowest rank's times."""
    rank, worst = max(enumerate(findings), key=lambda pair: (not pair[1].is_right, pair[1].error or 0))
    seconds, floor = max(each.seconds for each in findings), max(each.floor for each in findings)
    figures = f"{worst.error:9.1e}" if worst.error is not None else ""
    figures += f"{1000 * seconds:10.1f}{1000 * floor:11.1f}{floor / seconds:10.0%}" if floor else ""
    verdict = "" if worst.is_right else f"MISMATCH on rank {rank}"
    return "  ".join(filter(None, (figures, verdict, worst.note)))
