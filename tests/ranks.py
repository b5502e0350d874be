"""Real processes for distributed tests, started once per world size and reused."""

import atexit
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.connection import wait
from unittest import mock

import torch
import torch.distributed as dist

from tests.device import library

ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)
DEVICE_TYPE = ACCELERATOR.type if ACCELERATOR is not None and ACCELERATOR.type != "mps" else "cpu"
# Whether ranks run on the simulated NPU. The process that starts them stays on the CPU.
IS_SIMULATED = False

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preload"])
# The most recently used last. A rank holds some hundred megabytes, on an accelerator of its memory too.
_pools, _RANKS_KEPT = {}, 28 if DEVICE_TYPE == "cpu" else 8


class RankError(Exception):
    """At least one rank raised; the message holds each traceback."""


@contextmanager
def simulated():
    """Inside, `run` and `errors` use ranks that have the simulated device."""
    library.build()
    with mock.patch.multiple(__name__, DEVICE_TYPE="npu", IS_SIMULATED=True):
        yield


def device(rank=None):
    """A rank's device. Ranks share accelerators when there are too few."""
    if DEVICE_TYPE == "cpu":
        return torch.device("cpu")
    rank = int(os.environ.get("LOCAL_RANK", 0)) if rank is None else rank
    return torch.device(DEVICE_TYPE, rank % torch.accelerator.device_count())


def run(world_size, function, *args, timeout=120, **kwargs):
    """Call a module-level function on every rank of a process group, and return the results in rank order."""
    outcomes = _call(world_size, function, args, kwargs, timeout, patience=3)
    errors = [f"rank {rank}: {value}" for rank, (ok, value) in sorted(outcomes.items()) if not ok]
    if errors:
        raise RankError("\n".join(errors))
    return [outcomes[rank][1] for rank in range(world_size)]


def errors(world_size, function, *args, timeout=60, **kwargs):
    """Like `run`, for a call that must raise on every rank. Returns each rank's error message."""
    return run(world_size, _message_of, function, args, kwargs, timeout=timeout)


def _message_of(function, args, kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
    raise AssertionError("Nothing was raised.")


def _call(world_size, function, args, kwargs, timeout, patience):
    key = world_size, IS_SIMULATED
    _pools[key] = _pools.pop(key, None) or _start(world_size)
    while sum(map(len, _pools.values())) > _RANKS_KEPT:
        _stop(next(iter(_pools)))
    _signal(key, signal.SIGCONT)
    pipes = [pipe for _, pipe in _pools[key]]
    outcomes, deadline = {}, time.monotonic() + timeout
    try:
        for pipe in pipes:
            pipe.send_bytes(pickle.dumps((function, args, kwargs)))
        while waiting := [pipe for rank, pipe in enumerate(pipes) if rank not in outcomes]:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            if not ready and all(ok for ok, _ in outcomes.values()):
                raise TimeoutError(f"{len(waiting)} of {world_size} ranks were still running after {timeout} s.")
            if not ready:
                break
            for pipe in ready:
                ok, _ = outcomes[pipes.index(pipe)] = pickle.loads(pipe.recv_bytes())
                if not ok:
                    deadline = min(deadline, time.monotonic() + patience)
    finally:
        # After a failure the group may be in the middle of a collective.
        if len(outcomes) < world_size or not all(ok for ok, _ in outcomes.values()):
            _stop(key)
        # Each gloo group of an idle rank polls, and together they would take a core from the ranks that work.
        _signal(key, signal.SIGSTOP)
    return outcomes


def _signal(key, number):
    for process, _ in _pools.get(key, []):
        os.kill(process.pid, number)


def _start(world_size):
    folder = tempfile.mkdtemp(prefix="seqpar-ranks-")
    pool = []
    for rank in range(world_size):
        ours, theirs = _context.Pipe()
        process = _context.Process(target=_serve, args=(rank, world_size, folder, theirs, IS_SIMULATED))
        process.start()
        theirs.close()
        pool.append((process, ours))
    return pool


def _stop(key):
    for process, _ in _pools.pop(key, []):
        process.kill()
        process.join()


def stop_all():
    for key in list(_pools):
        _stop(key)


atexit.register(stop_all)


def _serve(rank, world_size, folder, pipe, is_simulated):
    if is_simulated:
        sys.path += library.IMPORT_PATH
        importlib.import_module("torch_npu")
        globals().update(DEVICE_TYPE="npu", IS_SIMULATED=True)
    os.environ["LOCAL_RANK"] = str(rank)
    os.chdir(folder)
    torch.set_num_threads(1)
    backend = "gloo"
    if DEVICE_TYPE != "cpu":
        torch.accelerator.set_device_index(device())
        if torch.accelerator.device_count() >= world_size:
            backend = dist.get_default_backend_for_device(device())
    # Lightning binds an accelerator to the group too.
    bound = None if backend == "gloo" else device()
    dist.init_process_group(
        backend, f"file://{folder}/store", timedelta(seconds=120), world_size, rank, device_id=bound
    )
    dist.all_reduce(torch.zeros(1, device=device()))
    environment = dict(os.environ)
    while True:
        try:
            message = pipe.recv_bytes()
        except EOFError:
            return
        try:
            function, args, kwargs = pickle.loads(message)
            outcome = pickle.dumps((True, function(*args, **kwargs)))
        except BaseException:
            outcome = pickle.dumps((False, traceback.format_exc()))
        os.environ.clear()
        os.environ.update(environment)
        pipe.send_bytes(outcome)
