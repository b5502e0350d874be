"""Data files as a stream of raw records."""

import csv
import glob
import importlib
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

Files = str | os.PathLike | Sequence[str | os.PathLike]
TextUnit = Literal["file", "paragraph", "line"]
# Where the record is in its file, such as "line 3", and its fields. A text file's record is a bare string.
Located = tuple[str, dict[str, Any] | str]

_FORMATS = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
}
_COMPRESSED = (".gz", ".bz2", ".xz")


class DataError(ValueError):
    """A data file cannot be used as it is."""


def require(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(f"TextDataModule needs `{package}`. Install the extra: `lightning-seqpar[cli]`.") from error


def file_format(path: Path) -> str:
    name = Path(path.name.lower())
    suffix = Path(name.stem).suffix if name.suffix in _COMPRESSED else name.suffix
    if suffix not in _FORMATS:
        raise DataError(f"The format of {path} is not known. Its name must end in one of {', '.join(_FORMATS)}.")
    return _FORMATS[suffix]


def find_files(files: Files, setting: str) -> list[Path]:
    """Expand paths and globs, in the order given and by name within a glob."""
    found: dict[Path, Path] = {}
    for entry in [files] if isinstance(files, str | os.PathLike) else files:
        pattern = os.path.expanduser(entry)
        if os.path.isdir(pattern):
            example = os.path.join(pattern, "*.jsonl")
            raise DataError(f"`{setting}` names the folder {pattern}. Name its files with a glob, such as '{example}'.")
        matches = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
        paths = [Path(match) for match in matches if os.path.isfile(match)]
        if not paths:
            raise FileNotFoundError(
                f"`{setting}` names '{pattern}', which matches no file. Relative paths start at {os.getcwd()}."
            )
        for path in paths:
            file_format(path)
            found.setdefault(path.resolve(), path)
    if not found:
        raise DataError(f"`{setting}` is empty. Give it a path, a glob or a list of them.")
    return list(found.values())


@dataclass(frozen=True)
class Reader:
    """Streams files through `datasets`, which keeps no copy of them that could go stale.

    JSON and CSV are parsed from its lines, because its own parsers infer types: "NA" would become a missing value,
    "007" a number and "2020-01-01" a timestamp.
    """

    fields: tuple[str, ...]
    text_unit: TextUnit
    encoding: str

    def read(self, path: Path, scratch: Path) -> Iterator[Located]:
        kind = file_format(path)
        try:
            if kind == "parquet":
                yield from self._parquet(path, scratch)
            elif kind == "json":
                yield from _json(path, self._lines(path, scratch))
            elif kind == "csv":
                yield from self._csv(path, self._lines(path, scratch))
            else:
                yield from self._text(self._lines(path, scratch))
        except (DataError, ImportError):
            raise
        except UnicodeError as error:
            raise DataError(
                f"{path} is not {self.encoding.removesuffix('-sig')} text ({error}). "
                "Save it as UTF-8, or set `encoding`, for example to 'cp1252' or 'utf-16'."
            ) from error
        except Exception as error:  # Each decompressor and Arrow have exception types of their own.
            raise DataError(
                f"{path} cannot be read as {kind} ({error}). Check that it is whole and that its name fits its format."
            ) from error

    def _lines(self, path: Path, scratch: Path) -> Iterator[str]:
        stream = require("datasets").Dataset.from_text(
            _literal(path), streaming=True, cache_dir=str(scratch), encoding=self.encoding, chunksize=1 << 20
        )
        for batch in stream.iter(batch_size=1024):
            yield from batch["text"]

    def _parquet(self, path: Path, scratch: Path) -> Iterator[Located]:
        stream = require("datasets").Dataset.from_parquet(_literal(path), streaming=True, cache_dir=str(scratch))
        # Other columns may be large, or need a decoder that is not installed.
        wanted = [name for name in stream.column_names if field_key(name) in self.fields]
        if not wanted:
            raise self._no_column(path, stream.column_names)
        number = itertools.count(1)
        for batch in stream.select_columns(wanted).iter(batch_size=256):
            for values in zip(*batch.values(), strict=True):
                yield f"row {next(number)}", dict(zip(batch, values, strict=True))

    def _text(self, lines: Iterator[str]) -> Iterator[Located]:
        if self.text_unit == "file":
            yield "line 1", "\n".join(lines).strip("\n")
            return
        for filled, run in itertools.groupby(enumerate(lines, 1), key=lambda item: bool(item[1].strip())):
            if filled and self.text_unit == "line":
                yield from ((f"line {number}", line) for number, line in run)
            elif filled:
                numbers, paragraph = zip(*run, strict=True)
                yield f"line {numbers[0]}", "\n".join(paragraph)

    def _csv(self, path: Path, lines: Iterator[str]) -> Iterator[Located]:
        above, first = next(((number, line) for number, line in enumerate(lines, 1) if line.strip(" ,;\t|")), (0, ""))
        if not first:
            return
        # The separator is the one under which the header names the most fields that we look for.
        headers = {mark: next(csv.reader([first], delimiter=mark, skipinitialspace=True)) for mark in ",;\t|"}
        if ".tsv" in path.name.lower():
            headers = {"\t": headers["\t"], **headers}
        mark = max(headers, key=lambda m: (sum(field_key(name) in self.fields for name in headers[m]), len(headers[m])))
        header = headers[mark]
        keys = [field_key(name) for name in header]
        if not set(keys) & set(self.fields):
            raise self._no_column(path, header, " The header must be the first line.")
        for name in self.fields:
            if keys.count(name) > 1:
                raise DataError(f"{path} has more than one column named '{name}'. Rename or remove one.")

        rows = csv.reader(
            (line + "\n" for line in lines), delimiter=mark, strict=True, skipinitialspace=mark + " " in first
        )
        start = above + 1
        limit = csv.field_size_limit(2**31 - 1)  # The default of 128 KiB is less than one long document.
        try:
            for cells in rows:
                filled = any(cell.strip() for cell in cells)
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise DataError(
                        f"{path}, line {start} has {len(cells)} cells but the header has {len(header)}. "
                        f"Put double quotes around text that contains {mark!r}."
                    )
                if filled and cells != header:  # Concatenated exports repeat their header.
                    yield f"line {start}", dict(zip(header, itertools.chain(cells, itertools.repeat("")), strict=False))
                start = above + rows.line_num + 1
        except csv.Error as error:
            raise DataError(
                f"{path}, line {start} is not valid CSV ({error}). "
                "Put double quotes around a cell that contains quotes, and double each quote inside it."
            ) from error
        finally:
            csv.field_size_limit(limit)

    def _no_column(self, path: Path, columns: Sequence[str], hint: str = "") -> DataError:
        return DataError(
            f"{path} has the columns {list(columns)}, and none of {list(self.fields)}.{hint} "
            "Set `text_field`, `prompt_field` and `completion_field`, or `messages_field` to the ones to use."
        )


def field_key(name: str) -> str:
    """Field names match whatever their case and the space around them."""
    return name.strip().lower()


def _literal(path: Path) -> str:
    """`datasets` takes every path for a glob."""
    return glob.escape(str(path.absolute()))


def _json(path: Path, lines: Iterator[str]) -> Iterator[Located]:
    seen = False
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        if not seen and line.lstrip().startswith("["):
            items = _parse_json(path, number, "\n".join([line, *lines]))
            for index, item in enumerate(items, 1):
                yield _json_record(path, f"item {index}", item)
        else:
            yield _json_record(path, f"line {number}", _parse_json(path, number, line))
        seen = True


def _parse_json(path: Path, first_line: int, text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise DataError(
            f"{path}, line {first_line + error.lineno - 1} is not valid JSON ({error.msg}, column {error.colno}): "
            f"{text[max(error.pos - 30, 0) : error.pos + 30]!r}. Write one JSON object on each line."
        ) from error


def _json_record(path: Path, where: str, value: Any) -> Located:
    if not isinstance(value, dict):
        raise DataError(
            f"{path}, {where} holds {value!r:.60}, which is not a JSON object. Write one object on each line, "
            'such as {"text": "..."}.'
        )
    return where, value
