"""Tokenised documents on disk: written once, named by their inputs' content, and memory-mapped."""

import hashlib
import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from lightning.pytorch.utilities import rank_zero_info
from tqdm.auto import tqdm

from lightning_seqpar.recipes.data.preparing import Prepared, prepare
from lightning_seqpar.recipes.data.reading import Reader
from lightning_seqpar.recipes.data.records import Purpose, Renderer
from lightning_seqpar.recipes.data.sources import DataSet, Source
from lightning_seqpar.recipes.data.tokenizing import Encoder
from lightning_seqpar.recipes.data.values import DataError

# Raise this when the same inputs start to give other tokens or other files.
_VERSION = 2
_ARRAYS = {
    "tokens": np.int32,
    "targets": np.bool_,
    "lengths": np.int64,
    "records": np.int64,
    "is_prompted": np.bool_,
    "is_rejected": np.bool_,
}


class Corpus:
    """Documents end to end: their `tokens`, and whether each is one of the `targets`.

    For each document there is an entry in `lengths`, `records`, `is_prompted` and `is_rejected`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            summary = json.loads((folder / "summary.json").read_text())
            self.tokens, self.targets, self.lengths, self.records, self.is_prompted, self.is_rejected = (
                np.asarray(np.memmap(folder / name, dtype, "r", shape=summary["sizes"][name]))
                for name, dtype in _ARRAYS.items()
            )
        except (OSError, ValueError) as error:
            raise DataError(f"The token cache {folder} is damaged ({error}). Delete that folder.") from error
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.digest: str = summary["digest"]
        # Each warning, with its number of records and the place of the first.
        self.notes: dict[str, tuple[int, str]] = summary["notes"]
        self.unused_fields: list[str] = summary["unused_fields"]
        self.stop_tokens: list[str] = summary["stop_tokens"]
        self.largest_id: int = summary["largest_id"]

    def __reduce__(self) -> tuple[Any, ...]:
        return Corpus, (self.folder,)  # Pickling a memory map would copy it.


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "lightning_seqpar"


def load_corpus(
    sources: Sequence[Source], reader: Reader, purpose: Purpose, tokenizer: Any, cache_dir: Path, *, is_prepared: bool
) -> Corpus:
    """Open the sources' tokens, and write them first if no process has.

    With `is_prepared`, another call on this node has just hashed the sources, and this one takes its answer.
    """
    encoder = Encoder(tokenizer)
    settings = _hashed((_VERSION, reader, purpose, encoder.identity()))
    latest = cache_dir / f"{_hashed((settings, [source.address() for source in sources]))}.latest"
    if is_prepared and latest.is_file() and (folder := cache_dir / latest.read_text()).is_dir():
        return Corpus(folder)
    folder = cache_dir / _hashed((settings, [source.content() for source in sources]))
    try:
        if not folder.exists():
            cache_dir.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not folder.exists():
                    _write(folder, sources, reader, Renderer(encoder, purpose))
    except OSError as error:
        raise OSError(
            f"Tokens cannot be written to {cache_dir} ({error}). Set `cache_dir` to another folder."
        ) from error
    with suppress(OSError):  # A filled cache may be read-only.
        (written := latest.with_suffix(f".{os.getpid()}")).write_text(folder.name)
        written.replace(latest)
    return Corpus(folder)


def _hashed(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _write(folder: Path, sources: Sequence[Source], reader: Reader, renderer: Renderer) -> None:
    names = str(sources[0]) + (f" and {len(sources) - 1} more" if len(sources) > 1 else "")
    rank_zero_info(f"Tokenising {names}")
    # The folder gets its name last, so that a killed run leaves nothing that looks finished.
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    writer = _Writer(partial)
    sizes = [len(source.loaded) for source in sources if isinstance(source, DataSet)]
    total = sum(sizes) if len(sizes) == len(sources) else None
    records = ((f"{source}, {at}", x) for source in sources for at, x in reader.read(source, partial / "scratch"))
    try:
        with tqdm(desc="Tokenising", total=total, unit=" records", delay=1) as bar:
            for prepared in prepare(records, renderer):
                writer.add(prepared)
                bar.update(prepared.record_count)
        if not writer.sizes["tokens"]:
            reasons = [note.replace("{}", f"{count} record(s)") for note, (count, _) in writer.notes.items()]
            advice = "A record needs text, a prompt with a completion, or a chat with an assistant turn."
            raise DataError(f"There is no usable record in {names}. {' '.join(reasons) or advice}")
        (partial / "summary.json").write_text(json.dumps(writer.summary()))
        shutil.rmtree(partial / "scratch", ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


class _Writer:
    def __init__(self, folder: Path) -> None:
        self.folder, self.sizes = folder, dict.fromkeys(_ARRAYS, 0)
        self.digests = {name: hashlib.sha256() for name in ("tokens", "targets", "lengths")}
        self.notes: dict[str, tuple[int, str]] = {}
        self.stop_tokens: dict[str, None] = {}
        self.fields: dict[str, bool] = {}
        self.next_record = self.largest_id = 0

    def add(self, prepared: Prepared) -> None:
        arrays = {name: np.array(prepared.arrays[name], dtype) for name, dtype in _ARRAYS.items()}
        arrays["records"] += self.next_record
        for name, array in arrays.items():
            with (self.folder / name).open("ab") as file:
                file.write(array.data)
            self.sizes[name] += len(array)
            if name in self.digests:
                self.digests[name].update(array.data)
        self.next_record = int(arrays["records"].max(initial=self.next_record - 1)) + 1
        self.largest_id = int(arrays["tokens"].max(initial=self.largest_id))
        self.stop_tokens |= dict.fromkeys(prepared.stop_tokens)
        self.fields |= {name: is_used or self.fields.get(name, False) for name, is_used in prepared.fields.items()}
        for note, place in prepared.notes:
            count, first = self.notes.get(note, (0, place))
            self.notes[note] = count + 1, first

    def summary(self) -> dict[str, Any]:
        return {
            "sizes": self.sizes,
            "digest": "".join(each.hexdigest()[:12] for each in self.digests.values()),
            "notes": self.notes,
            "unused_fields": [name for name, is_used in self.fields.items() if not is_used],
            "stop_tokens": list(self.stop_tokens),
            "largest_id": self.largest_id,
        }
