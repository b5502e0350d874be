"""Tokenised documents on disk: written once, named by their inputs' content, and memory-mapped."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from lightning.pytorch.utilities import rank_zero_info
from tqdm.auto import tqdm

from lightning_seqpar.recipes.data.reading import Reader
from lightning_seqpar.recipes.data.records import Example, Purpose, Renderer
from lightning_seqpar.recipes.data.sources import DataSet, Source
from lightning_seqpar.recipes.data.tokenizing import Document, Encoder
from lightning_seqpar.recipes.data.values import DataError

# Raise this when the same inputs start to give other tokens or other files.
_VERSION = 2
_BATCH_CHARACTERS = 1 << 20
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
    writer, notes = _Writer(partial, renderer), dict[str, tuple[int, str]]()
    sizes = [len(source.loaded) for source in sources if isinstance(source, DataSet)]
    total = sum(sizes) if len(sizes) == len(sources) else None
    try:
        examples = _examples(sources, reader, renderer, partial / "scratch", notes)
        with tqdm(examples, "Tokenising", total, unit=" records", delay=1) as counted:
            for batch in _batches(counted):
                writer.add(batch)
        if not writer.sizes["tokens"]:
            reasons = [note.replace("{}", f"{count} record(s)") for note, (count, _) in notes.items()]
            advice = "A record needs text, a prompt with a completion, or a chat with an assistant turn."
            raise DataError(f"There is no usable record in {names}. {' '.join(reasons) or advice}")
        unused = [name for name in renderer.seen if name not in renderer.used]
        (partial / "summary.json").write_text(json.dumps(writer.summary() | {"notes": notes, "unused_fields": unused}))
        shutil.rmtree(partial / "scratch", ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


class _Writer:
    def __init__(self, folder: Path, renderer: Renderer) -> None:
        self.folder, self.encoder, self.add_eos = folder, renderer.encoder, not renderer.purpose.predicting
        self.sizes = dict.fromkeys(_ARRAYS, 0)
        self.digests = {name: hashlib.sha256() for name in ("tokens", "targets", "lengths")}
        self.stop_tokens: dict[str, None] = {}
        self.record_count = self.largest_id = 0

    def add(self, batch: list[Example]) -> None:
        documents = [document for example in batch for side in example for document in side]
        encoded = self.encoder(documents, self.add_eos)
        counts = np.array([[len(side) for side in example] for example in batch])
        arrays: dict[str, Any] = {
            "tokens": np.concatenate([each.ids for each in encoded]),
            "targets": np.concatenate([each.targets for each in encoded]),
            "lengths": [len(each.ids) for each in encoded],
            "records": np.repeat(self.record_count + np.arange(len(batch)), counts.sum(1)),
            "is_prompted": [each.is_prompted for each in encoded],
            "is_rejected": np.repeat(np.tile([False, True], len(batch)), counts.flatten()),
        }
        for name, dtype in _ARRAYS.items():
            array = np.asarray(arrays[name], dtype)
            with (self.folder / name).open("ab") as file:
                file.write(array.data)
            self.sizes[name] += len(array)
            if name in self.digests:
                self.digests[name].update(array.data)
        self.record_count += len(batch)
        self.largest_id = int(np.max(arrays["tokens"], initial=self.largest_id))
        for document in (each for each in documents if isinstance(each, Document)):
            self.stop_tokens |= dict.fromkeys(document.stops or [self.encoder.eos])

    def summary(self) -> dict[str, Any]:
        digest = "".join(each.hexdigest()[:12] for each in self.digests.values())
        return {
            "sizes": self.sizes,
            "digest": digest,
            "stop_tokens": [*self.stop_tokens],
            "largest_id": self.largest_id,
        }


def _examples(
    sources: Sequence[Source], reader: Reader, renderer: Renderer, scratch: Path, notes: dict[str, tuple[int, str]]
) -> Iterator[Example]:
    for source in sources:
        for where, record in reader.read(source, scratch):
            try:
                example = renderer(record)
                for document in (each for side in example or () for each in side if isinstance(each, Document)):
                    document.text.encode()  # JSON can spell half a surrogate pair, which no tokenizer takes.
            except DataError as error:
                raise DataError(f"{source}, {where} {error}") from error.__cause__
            except UnicodeEncodeError as error:
                character = error.object[error.start]
                raise DataError(f"{source}, {where} holds {character!a}, half of a character. Remove it.") from error
            if example is None and renderer.purpose.predicting:
                raise DataError(f"{source}, {where} is empty, so there is nothing to predict from. Fill or remove it.")
            for note in sorted(renderer.notes):
                count, first = notes.get(note, (0, f"{source}, {where}"))
                notes[note] = count + 1, first
            if example is not None:
                yield example


def _batches(examples: Iterable[Example]) -> Iterator[list[Example]]:
    batch, size = [], 0
    for example in examples:
        batch.append(example)
        # Even the shortest document costs some memory.
        size += sum(len(document[0]) + 16 for side in example for document in side)
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
