"""The checkpoints that signals have written to a folder, and which of them a run resumes from."""

import json
import os
import re
import warnings
from collections.abc import Callable
from typing import Any

from fsspec.core import url_to_fs
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import rank_zero_info

from lightning_seqpar.trainer.shard_folders import INDEX


class SignalFiles:
    """Beside each ``hpc_ckpt_N.ckpt`` lies a note of the run and the SLURM job that wrote it."""

    def __init__(self, folder: str) -> None:
        self.folder, self.files = folder, url_to_fs(folder)[0]

    def _note(self, path: str) -> str:
        # Lightning takes every name with "hpc_ckpt_" in it for a checkpoint.
        return re.sub(r"hpc_ckpt_(\d+)\.ckpt$", r".signal_\1.json", path)

    def _path(self, number: int) -> str:
        return os.path.join(self.folder, f"hpc_ckpt_{number}.ckpt")

    def _numbers(self) -> list[int]:
        names = self.files.ls(self.folder, detail=False) if self.files.isdir(self.folder) else ()
        matches = (re.fullmatch(r"hpc_ckpt_(\d+)\.ckpt", os.path.basename(name)) for name in names)
        return sorted(int(match[1]) for match in matches if match)

    def saved(self) -> list[str]:
        """The oldest first, without a folder of shards whose save did not finish."""
        paths = map(self._path, self._numbers())
        return [path for path in paths if self.files.isfile(path) or self.files.exists(os.path.join(path, INDEX))]

    def origin(self, path: str) -> dict[str, Any]:
        return json.loads(self.files.read_text(self._note(path))) if self.files.exists(self._note(path)) else {}

    def claim_next(self, run: str) -> str:
        """Jobs that share the folder may be stopped at the same moment, so a number belongs to who writes its note."""
        self.files.makedirs(self.folder, exist_ok=True)
        number = max(self._numbers(), default=0)
        while True:
            number += 1
            try:
                with self.files.open(self._note(self._path(number)), "xb") as note:
                    note.write(json.dumps({"run": run, "job": os.environ.get("SLURM_JOB_ID")}).encode())
            except FileExistsError:
                continue
            return self._path(number)

    def remove_earlier(self, latest: str, run: str) -> None:
        saved = self.saved()
        for path in saved if latest in saved else ():
            if path != latest and self.origin(path).get("run") == run:
                self.files.rm(path, recursive=True)
                self.files.rm(self._note(path))

    def of_this_job(self) -> str | None:
        """A requeued job keeps its number. A checkpoint without a note is Lightning's own or an earlier release's."""
        job, is_requeued = os.environ.get("SLURM_JOB_ID"), bool(int(os.environ.get("SLURM_RESTART_COUNT", 0)))
        own = [path for path in self.saved() if self.origin(path).get("job", job if is_requeued else "") == job]
        return own[-1] if own else None


def choose_checkpoint(trainer: Trainer, wanted: Any, lightnings_choice: Callable[[], Any]) -> Any:
    """What ``ckpt_path`` stands for. Lightning's choice here leaves the signals' checkpoints out."""
    files, is_fit = SignalFiles(trainer.default_root_dir), trainer.state.fn == "fit"
    is_open = wanted in ("last", "hpc") or (wanted is None and is_fit and SLURMEnvironment.detect())
    if not is_open or not (saved := files.saved()):
        return lightnings_choice()
    if wanted == "hpc":
        return saved[-1]
    own = saved[-1] if wanted == "last" else files.of_this_job()
    if own is None:
        rank_zero_info(f"Another job has left {saved[-1]}. To resume from it, pass `ckpt_path='last'`.")
        return lightnings_choice()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no last checkpoint available")
        candidates = filter(None, [own, lightnings_choice()])
    return max(candidates, key=lambda path: url_to_fs(str(path))[0].modified(str(path)))
