"""Whole jobs, as users start and stop them."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch

from tests import tiny
from tests.trainer.job import expected_weights

JOB = ["-m", "tests.trainer.job"]


@contextmanager
def started(folder, *command, **environment):
    with (folder / "output").open("a") as output:
        process = subprocess.Popen(
            [sys.executable, *map(str, command)],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def assert_trained(folder, *processes):
    assert [process.wait(120) for process in processes] == [0] * len(processes), (folder / "output").read_text()
    tiny.assert_close(dict(torch.load(folder / "weights.pt")), expected_weights())


@pytest.mark.parametrize("arguments", [["without-extras"], ["fsdp", "spawn"], ["plain", "fork"]])
@pytest.mark.abridged
def test_subprocess_spawn_and_fork(tmp_path, arguments):
    with started(tmp_path, *JOB, tmp_path, *arguments) as process:
        assert_trained(tmp_path, process)
    assert (tmp_path / "output").read_text().count("seqpar: data 1 x context 2 x tensor 1") == 1


def test_torchrun(tmp_path):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    with started(tmp_path, *launcher, *JOB, tmp_path, "plain") as process:
        assert_trained(tmp_path, process)


def test_slurm(tmp_path):
    shared = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_NODEID": "0", "SLURM_JOB_ID": "7"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    tasks = [
        started(tmp_path, *JOB, tmp_path, "plain", **shared, SLURM_PROCID=rank, SLURM_LOCALID=rank) for rank in "01"
    ]
    with tasks[0] as first, tasks[1] as second:
        assert_trained(tmp_path, first, second)


def wait_until(condition, seconds, folder):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, (folder / "output").read_text()
        time.sleep(0.1)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def wait_for_training(folder):
    wait_until(lambda: len(list(folder.glob("*.pid"))) == 2, 120, folder)


def wait_for_the_end(folder):
    wait_until(lambda: not any(is_running(path.stem) for path in folder.glob("*.pid")), 30, folder)


@pytest.mark.parametrize(
    "mode",
    [
        pytest.param("raise-0", marks=pytest.mark.exhaustive),
        "raise-1",
        "kill-0",
        pytest.param("kill-1", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.abridged
def test_one_ranks_failure_ends_the_whole_job(tmp_path, mode):
    with started(tmp_path, *JOB, tmp_path, mode) as process:
        wait_for_training(tmp_path)
        wait_for_the_end(tmp_path)
        assert process.wait() != 0
    assert ("KeyError: 'planted'" in (tmp_path / "output").read_text()) == mode.startswith("raise")
    assert (tmp_path / "on_exception.ckpt").exists() == mode.startswith("raise")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_sigterm_and_ctrl_c_stop_cleanly(tmp_path, number):
    with started(tmp_path, *JOB, tmp_path, "forever") as process:
        wait_for_training(tmp_path)
        # A terminal and a scheduler send it to every process of the job, the loaders' workers too.
        os.killpg(process.pid, number)
        wait_for_the_end(tmp_path)
        assert process.wait() == (number == signal.SIGINT)
    assert (tmp_path / "hpc_ckpt_1.ckpt").exists() == (number == signal.SIGTERM)
    assert "Traceback" not in (tmp_path / "output").read_text()
