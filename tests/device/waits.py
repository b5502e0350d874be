"""Counting the times that the host would wait for the device."""

import ctypes
import traceback
from pathlib import Path

from tests.device.library import native

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


class Waits:
    """Between `start` and `stop`, notes each wait as "kind at file:line"."""

    def __init__(self):
        self.syncs = []
        # Uploads that are queued, but from memory that is not pinned. CUDA may make the host wait for a large one.
        self.pageable_uploads = []
        self._callback = _Callback(self._note)

    def start(self):
        native().report_waits_to(self._callback)

    def stop(self):
        native().report_waits_to(_Callback())

    def _note(self, kind):
        frames = [frame for frame in traceback.extract_stack()[:-1] if frame.name != "__torch_function__"]
        where = f"{'/'.join(Path(frames[-1].filename).parts[-3:])}:{frames[-1].lineno}" if frames else "backward"
        (self.pageable_uploads if kind == b"pageable upload" else self.syncs).append(f"{kind.decode()} at {where}")
