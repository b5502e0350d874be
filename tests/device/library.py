"""Compiling and loading the device's C++ side."""

import ctypes
import functools
import os
import shutil
import subprocess
import zlib
from pathlib import Path

import torch
from filelock import FileLock
from torch.utils._python_dispatch import _disable_current_modes

SOURCE = Path(__file__).with_name("device.cpp")
ROOT = SOURCE.parents[2]
# With these on its path, a new process finds the device by importing `torch_npu`.
IMPORT_PATH = [str(SOURCE.with_name("site")), str(ROOT)]
COMPILER = shutil.which(os.environ.get("CXX", "c++"))


def build():
    """The shared library, compiled once for each source and torch version."""
    path = ROOT / "build" / f"device-{torch.__version__}-{zlib.crc32(SOURCE.read_bytes())}.so"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            home, partial = Path(torch.__file__).parent, path.with_suffix(".partial")
            linking = [f"-L{home}/lib", "-ltorch_cpu", "-lc10", f"-Wl,-rpath,{home}/lib"]
            flags = ["-std=c++20", "-w", "-shared", "-fPIC", f"-I{home}/include"]
            subprocess.run([COMPILER, *flags, SOURCE, *linking, "-o", partial], check=True)
            partial.rename(path)
    return str(path)


@functools.cache
def native():
    torch.ops.load_library(build())
    library = ctypes.CDLL(build())
    library.allocated.restype = library.peak.restype = ctypes.c_int64
    return library


def host_view(x):
    """A device tensor's memory as a CPU tensor. Nothing counts this as a copy."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        return torch.ops.simulated.host_view(x.detach())
