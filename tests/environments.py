"""Environments that hold only what `pip install ".[extra]"` would bring, linked from the one that runs the tests."""

import os
import subprocess
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from tests import ranks
from tests.device import library


def _required(name, extras, found):
    """Add the distributions that a requirement leads to, with the extras that are asked of each."""
    distribution = metadata.distribution(name)
    if new := {"", *extras} - found.setdefault(distribution.name, set()):
        found[distribution.name] |= new
        for needed in map(Requirement, distribution.requires or ()):
            if needed.marker is None or any(needed.marker.evaluate({"extra": extra}) for extra in new):
                _required(needed.name, needed.extras, found)
    return found


class Environment:
    def __init__(self, folder, extra=""):
        venv.create(folder, symlinks=True)
        self.python = Path(folder) / "bin" / "python"
        site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        (site / "lightning_seqpar").symlink_to(library.ROOT / "lightning_seqpar")
        for name in _required("lightning-seqpar", {extra}, {}).keys() - {"lightning-seqpar"}:
            distribution = metadata.distribution(name)
            for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(distribution.locate_file(top))

    def run(self, *words, cwd, timeout=240):
        """Python with these arguments. Where a test's ranks have the simulated device, so has this process."""
        path = os.pathsep.join(library.IMPORT_PATH if ranks.IS_SIMULATED else [])
        variables = {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
        command = [self.python, *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, timeout=timeout, cwd=cwd, env=variables)

    def output(self, *words, **options):
        result = self.run(*words, **options)
        assert result.returncode == 0, f"{result.stdout}{result.stderr}\nExit status {result.returncode}"
        return result.stdout + result.stderr
