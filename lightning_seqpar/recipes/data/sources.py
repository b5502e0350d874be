"""Where records come from: files, `save_to_disk` folders and hub data sets."""

import glob
import hashlib
import importlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from lightning_seqpar.recipes.data.values import DataError

type _Entry = str | os.PathLike | Mapping[str, Any]
type Files = _Entry | Sequence[_Entry]

_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_OPTIONS = ("path", "name", "split", "revision", "data_files", "data_dir")
_USUAL_SPLITS = {"train": "train", "val": "validation", "test": "test", "predict": "test"}


def require(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(f"This needs `{package}`. Install the extra: `lightning-seqpar[cli]`.") from error


@dataclass(frozen=True)
class DataFile:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def format(self) -> str:
        if (kind := _format_of(self.path)) is None:
            raise DataError(f"The format of {self} is not known. Its name must end in one of {', '.join(_FORMATS)}.")
        return kind

    def address(self) -> object:
        """What tells it from other sources without reading it."""
        status = self.path.stat()
        return str(self.path.resolve()), status.st_size, status.st_mtime_ns

    def content(self) -> object:
        """What changes whenever its records do."""
        return self.format, self.path.suffixes, file_digest(self.path)


@dataclass(eq=False)
class DataSet:
    """One that `datasets` loads, by the arguments of `load_dataset`."""

    options: dict[str, Any]
    setting: str

    def __str__(self) -> str:
        return f"{self.options['path']} ({self.options['split']})"

    def address(self) -> object:
        return os.getcwd(), sorted(self.options.items())

    def content(self) -> object:
        files = [file_digest(Path(file["filename"])) for file in self.loaded.cache_files]
        return self.options["split"], files

    @cached_property
    def loaded(self) -> Any:
        datasets, path = require("datasets"), self.options["path"]
        try:
            if not _was_saved_to_disk(path):
                return datasets.load_dataset(**self.options)
            saved = datasets.load_from_disk(path)
            splits = saved if isinstance(saved, Mapping) else {re.split(r"\W", self.options["split"])[0]: saved}
            sizes = {name: len(split) for name, split in splits.items()}
            parts = datasets.ReadInstruction.from_spec(self.options["split"]).to_absolute(sizes)
            return datasets.concatenate_datasets([splits[x.splitname].select(range(x.from_, x.to)) for x in parts])
        except Exception as error:  # The hub client, Arrow and each format have exception types of their own.
            local = "" if os.path.exists(path) else f" is no file or folder in {os.getcwd()}, and"
            raise DataError(
                f"`{self.setting}` names '{path}', which{local} cannot be loaded as a data set: "
                f"{error.__cause__ or error}\nTo choose a config or split, write {{path: ..., name: ..., split: ...}}."
            ) from error


type Source = DataFile | DataSet


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def find_sources(files: Files, split: str) -> list[Source]:
    """In the order given, and by name within a glob. A file that is named twice counts once."""
    setting, found = f"{split}_files", dict[object, Source]()
    for entry in [files] if isinstance(files, str | os.PathLike | Mapping) else files:
        if isinstance(entry, Mapping):
            if "path" not in entry or entry.keys() - set(_HUB_OPTIONS):
                raise DataError(f"`{setting}` has {entry}. Give it `path`, and any of {', '.join(_HUB_OPTIONS[1:])}.")
            options = {**entry, "path": os.path.expanduser(entry["path"])}
        elif paths := _local_files(os.path.expanduser(entry), setting):
            for path in paths:
                found.setdefault(path.resolve(), DataFile(path))
            continue
        else:
            options = {"path": os.path.expanduser(entry)}
        found[repr(options)] = DataSet({"split": _USUAL_SPLITS[split], **options}, setting)
    if not found:
        raise DataError(f"`{setting}` is empty. Give it a path, a glob, a hub name or a list of them.")
    return list(found.values())


def _local_files(pattern: str, setting: str) -> list[Path]:
    """None for a data set."""
    if _was_saved_to_disk(pattern):
        return []
    if os.path.isdir(pattern):
        example = os.path.join(pattern, "*.jsonl")
        raise DataError(f"`{setting}` names the folder {pattern}. Name its files with a glob, such as '{example}'.")
    matches = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
    paths = [Path(match) for match in matches if os.path.isfile(match)]
    if not paths and not (_HUB_NAME.fullmatch(pattern) and _format_of(Path(pattern)) is None):
        raise FileNotFoundError(
            f"`{setting}` names '{pattern}', which matches no file. Relative paths start at {os.getcwd()}."
        )
    for path in paths:
        _ = DataFile(path).format
    return paths


def _format_of(path: Path) -> str | None:
    name = Path(path.name.lower())
    return _FORMATS.get(Path(name.stem).suffix if name.suffix in _COMPRESSED else name.suffix)


def _was_saved_to_disk(path: str) -> bool:
    return any(Path(path, name).is_file() for name in ("state.json", "dataset_dict.json"))
