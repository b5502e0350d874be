"""Starting a job's processes, and making sure that none outlives a failure."""

import atexit
import faulthandler
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, override

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.trainer import private
from lightning_seqpar.trainer.checkpoints import gather_tensors, plain_state_dict

# How long other ranks get to report their own error, and how long this one gets to shut down.
_GRACE_SECONDS, _EXIT_SECONDS = 3, 15
PARENT_VARIABLE = "SEQPAR_PARENT_PID"


class ScriptLauncher(private.ScriptLauncherBase):
    """Runs the script again for the other ranks, and tells them which process to watch."""

    @override
    def before_children_start(self) -> None:
        os.environ[PARENT_VARIABLE] = str(os.getpid())


class GatheringLauncher(private.ProcessLauncherBase):
    """Spawn and fork, handing the whole trained weights back to the parent process."""

    @override
    def collect(self, original: Callable[[], Any], trainer: Trainer) -> Any:
        module = trainer.lightning_module
        state = gather_tensors(plain_state_dict(module)) if trainer.state.fn == "fit" else {}
        with Swaps() as swaps:
            swaps.set(module, "state_dict", lambda: state)
            return original()

    @override
    def before_recovery(self, trainer: Trainer, has_weights: bool) -> None:
        module = trainer.lightning_module
        # Lightning would load the weights into a module that has not built its model yet, and so drop them.
        is_unbuilt = is_overridden("configure_model", module) and next(module.parameters(), None) is None
        if has_weights and is_unbuilt and getattr(trainer.strategy, "fsdp", None) != "manual":
            module.configure_model()


class JobGuard:
    """A rank that waits in a collective does not notice that its peer has gone. Its process must be ended for it."""

    def __init__(self, launcher: Any) -> None:
        self._children = launcher.procs if isinstance(launcher, ScriptLauncher) else []
        self._is_over = threading.Event()
        # Other launchers watch their ranks themselves, and a shell that started a rank is free to go.
        if os.environ.get(PARENT_VARIABLE) == str(os.getppid()):
            threading.Thread(target=self._watch_parent, args=(os.getppid(),), daemon=True).start()

    def _watch_parent(self, parent: int) -> None:
        while not self._is_over.wait(1):
            if os.getppid() != parent and not self._is_over.wait(1):
                print("lightning_seqpar: the process that started this rank has gone. Stopping.", file=sys.stderr)
                os._exit(1)

    def release(self) -> None:
        self._is_over.set()
        atexit.unregister(self._end_job)

    def fail(self) -> None:
        """The caller may still handle the error, so the others are only ended when this process exits."""
        self._is_over.set()
        atexit.register(self._end_job)

    def _end_job(self) -> None:
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline and any(child.poll() is None for child in self._children):
            time.sleep(0.05)
        for child in self._children:
            child.kill()
        # Closing a group with a collective in flight can block. This timer needs no Python thread.
        faulthandler.dump_traceback_later(_EXIT_SECONDS, exit=True)
