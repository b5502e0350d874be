"""A source as a stream of raw records."""

import glob
import itertools
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lightning_seqpar.recipes.data.columns import Fields
from lightning_seqpar.recipes.data.sources import DataFile, DataSet, Source, require
from lightning_seqpar.recipes.data.tables import no_column, read_csv
from lightning_seqpar.recipes.data.values import DataError, field_key

TextUnit = Literal["file", "paragraph", "line"]
# Where the record is in its file, such as "line 3", and its fields. A text file's record is a bare string.
type Located = tuple[str, dict[str, Any] | str]


@dataclass(frozen=True)
class Reader:
    """Streams files through `datasets`, which keeps no copy of them that could go stale.

    JSON and CSV are parsed from its lines, because its own parsers infer types: "NA" would become a missing value,
    "007" a number and "2020-01-01" a timestamp.
    """

    fields: Fields
    text_unit: TextUnit
    encoding: str

    def read(self, source: Source, scratch: Path) -> Iterator[Located]:
        if isinstance(source, DataSet):
            return self._arrow(source, source.loaded)
        if source.format in ("parquet", "arrow"):
            with self._decoding(source):
                return self._arrow(source, _stream(source, source.format, scratch))
        lines = self._lines(source, scratch)
        if source.format == "csv":
            return read_csv(source, lines, self.fields.main)
        return _json(source, lines) if source.format == "json" else self._text(lines)

    @contextmanager
    def _decoding(self, source: Source) -> Iterator[None]:
        try:
            yield
        except (DataError, ImportError):
            raise
        except UnicodeError as error:
            raise DataError(
                f"{source} is not {self.encoding.removesuffix('-sig')} text ({error}). "
                "Save it as UTF-8, or set `encoding`, for example to 'cp1252' or 'utf-16'."
            ) from error
        except Exception as error:  # Each decompressor and Arrow have exception types of their own.
            kind = source.format if isinstance(source, DataFile) else "a data set"
            raise DataError(
                f"{source} cannot be read as {kind} ({error}). Check that it is whole, and named for its format."
            ) from error

    def _batches(self, source: Source, table: Any) -> Iterator[dict[str, list]]:
        with self._decoding(source):
            yield from table.iter(batch_size=256)

    def _lines(self, source: DataFile, scratch: Path) -> Iterator[str]:
        with self._decoding(source):
            stream = _stream(source, "text", scratch, encoding=self.encoding, chunksize=1 << 20)
        for batch in self._batches(source, stream):
            yield from batch["text"]

    def _arrow(self, source: Source, table: Any) -> Iterator[Located]:
        features = table.features
        if not any(field_key(name) in self.fields.main for name in features):
            raise no_column(source, features, self.fields.main)
        # Other columns may be large, or need a decoder that is not installed.
        wanted = [name for name in features if field_key(name) in self.fields.known]
        unread, number = dict.fromkeys(features), itertools.count(1)
        for batch in self._batches(source, table.select_columns(wanted)):
            for values in zip(*batch.values(), strict=True):
                record = {name: _without_nulls(x, features[name]) for name, x in zip(batch, values, strict=True)}
                yield f"row {next(number)}", unread | record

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


def _stream(source: DataFile, kind: str, scratch: Path, **options: Any) -> Any:
    """`load_dataset(kind)` would do the same, and report the load to the hub."""
    require("datasets")
    builder = getattr(require(f"datasets.packaged_modules.{kind}.{kind}"), kind.title())
    path = glob.escape(str(source.path.absolute()))  # `datasets` takes every path for a glob.
    return builder(data_files=path, cache_dir=str(scratch), **options).as_streaming_dataset("train")


def _without_nulls(value: Any, feature: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others, as nulls."""
    if isinstance(value, dict) and isinstance(feature, Mapping):
        return {key: _without_nulls(x, feature[key]) for key, x in value.items() if x is not None}
    if isinstance(value, list) and isinstance(inner := getattr(feature, "feature", None), Mapping):
        return [_without_nulls(x, inner) for x in value]
    return value


def _json(source: Source, lines: Iterator[str]) -> Iterator[Located]:
    seen = False
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        if not seen and line.lstrip().startswith("["):
            items = _parse_json(source, number, "\n".join([line, *lines]))
            for index, item in enumerate(items, 1):
                yield _json_record(source, f"item {index}", item)
        else:
            yield _json_record(source, f"line {number}", _parse_json(source, number, line))
        seen = True


def _parse_json(source: Source, first_line: int, text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise DataError(
            f"{source}, line {first_line + error.lineno - 1} is not valid JSON ({error.msg}, column {error.colno}): "
            f"{text[max(error.pos - 30, 0) : error.pos + 30]!r}. Write one JSON object on each line."
        ) from error


def _json_record(source: Source, where: str, value: Any) -> Located:
    if not isinstance(value, dict):
        raise DataError(
            f"{source}, {where} holds {value!r:.60}, which is not a JSON object. Write one object on each line, "
            'such as {"text": "..."}.'
        )
    return where, value
