"""Tokenised documents on disk: written once, named by their inputs' content, and memory-mapped."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from lightning.pytorch.utilities import rank_zero_info

from lightning_seqpar.recipes.data.reading import DataError, Reader, file_format
from lightning_seqpar.recipes.data.records import Document, Fields, Renderer
from lightning_seqpar.recipes.data.tokenizing import Encoder

# Raise this when the same inputs start to give other tokens or other files.
_VERSION = 1
_BATCH_CHARACTERS = 1 << 20
_ARRAYS = {"tokens": np.int32, "targets": np.bool_, "lengths": np.int64}


class Corpus:
    """Documents end to end: `tokens`, whether each is one of the `targets`, and the documents' `lengths`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            summary = json.loads((folder / "summary.json").read_text())
            self.tokens, self.targets, self.lengths = (
                np.asarray(np.memmap(folder / name, dtype, "r", shape=summary["sizes"][name]))
                for name, dtype in _ARRAYS.items()
            )
        except (OSError, ValueError) as error:
            raise DataError(f"The token cache {folder} is damaged ({error}). Delete that folder.") from error
        self.digest: str = summary["digest"]
        self.skipped: int = summary["skipped"]
        self.first_skipped: str = summary["first_skipped"]

    def __reduce__(self) -> tuple[Any, ...]:
        return Corpus, (self.folder,)  # Pickling a memory map would copy it.


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "lightning_seqpar"


def load_corpus(
    paths: Sequence[Path], reader: Reader, fields: Fields, tokenizer: Any, cache_dir: Path, *, predicting: bool
) -> Corpus:
    """Open the files' tokens, and write them first if no process has."""
    encoder = Encoder(tokenizer)
    contents = [(file_format(path), path.suffix, _file_digest(path)) for path in paths]
    key = repr((_VERSION, contents, reader, fields, predicting)) + encoder.identity()
    folder = cache_dir / hashlib.sha256(key.encode()).hexdigest()[:32]
    if folder.exists():
        return Corpus(folder)
    try:
        cache_dir.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                _write(folder, paths, reader, Renderer(tokenizer, fields, predicting), encoder)
    except OSError as error:
        raise OSError(
            f"Tokens cannot be written to {cache_dir} ({error}). Set `cache_dir` to another folder."
        ) from error
    return Corpus(folder)


def _file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _write(folder: Path, paths: Sequence[Path], reader: Reader, renderer: Renderer, encoder: Encoder) -> None:
    names = str(paths[0]) + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")
    rank_zero_info(f"Tokenising {names}")
    # The folder gets its name last, so that a killed run leaves nothing that looks finished.
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    summary: dict[str, Any] = {"sizes": dict.fromkeys(_ARRAYS, 0), "skipped": 0, "first_skipped": ""}
    digests = {name: hashlib.sha256() for name in _ARRAYS}
    try:
        for batch in _batches(_documents(paths, reader, renderer, partial / "scratch", summary)):
            for name, array in zip(_ARRAYS, encoder(batch, add_eos=not renderer.predicting), strict=True):
                with (partial / name).open("ab") as file:
                    file.write(array.data)
                digests[name].update(array.data)
                summary["sizes"][name] += len(array)
        if not summary["sizes"]["tokens"]:
            raise DataError(
                f"There is no usable record in {names}. "
                "A record needs text, a prompt with a completion, or a chat with an assistant turn."
            )
        summary["digest"] = "".join(digest.hexdigest()[:12] for digest in digests.values())
        (partial / "summary.json").write_text(json.dumps(summary))
        shutil.rmtree(partial / "scratch", ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _documents(
    paths: Sequence[Path], reader: Reader, renderer: Renderer, scratch: Path, summary: dict[str, Any]
) -> Iterator[Document]:
    for path in paths:
        for where, record in reader.read(path, scratch):
            try:
                document = renderer(record)
                if document is not None:
                    document.text.encode()  # JSON can spell half a surrogate pair, which no tokenizer takes.
            except DataError as error:
                raise DataError(f"{path}, {where} {error}") from error.__cause__
            except UnicodeEncodeError as error:
                character = error.object[error.start]
                raise DataError(f"{path}, {where} holds {character!a}, half of a character. Remove it.") from error
            if document is not None:
                yield document
            elif renderer.predicting:
                raise DataError(f"{path}, {where} is empty, so there is nothing to predict from. Fill or remove it.")
            else:
                summary["skipped"] += 1
                summary["first_skipped"] = summary["first_skipped"] or f"{path}, {where}"


def _batches(documents: Iterator[Document]) -> Iterator[list[Document]]:
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        size += len(document.text) + 16  # Even the shortest document costs some memory.
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
