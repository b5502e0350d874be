"""The records of a CSV file, in which every cell is text."""

import csv
import itertools
from collections.abc import Collection, Iterator, Sequence

from lightning_seqpar.recipes.data.sources import Source
from lightning_seqpar.recipes.data.values import DataError, field_key

_SEPARATORS = ",;\t|"
# How far down the header may be, under titles, comments and a spreadsheet's `sep=` line.
_HEADER_LINES = 30


class Cells(dict[str, str]):
    """A record that can hold a list only as JSON text."""


def read_csv(source: Source, lines: Iterator[str], fields: Collection[str]) -> Iterator[tuple[str, dict[str, str]]]:
    limit = csv.field_size_limit(2**31 - 1)  # The default of 128 KiB is less than one long document.
    try:
        if found := _find_header(source, lines, fields):
            yield from _rows(source, lines, *found)
    finally:
        csv.field_size_limit(limit)


def no_column(source: Source, columns: Sequence[str], fields: Collection[str]) -> DataError:
    return DataError(
        f"{source} has the columns {list(columns)}, and none of {list(fields)}. "
        "Set `text_field`, `prompt_field` and `completion_field`, or `messages_field` to the ones to use."
    )


def _find_header(source: Source, lines: Iterator[str], fields: Collection[str]) -> tuple[int, str, str] | None:
    """The first line that names one of the fields: its number, its text and its separator."""
    marks = "\t" * (".tsv" in str(source).lower()) + _SEPARATORS
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip(" " + _SEPARATORS))
    first_cells: list[str] = []
    for number, line in itertools.islice(filled, _HEADER_LINES):
        keys = {mark: [field_key(name) for name in _cells(line, mark)] for mark in marks}
        mark = max(marks, key=lambda m, keys=keys: (sum(key in fields for key in keys[m]), len(keys[m])))  # type: ignore[misc]
        if named := [key for key in keys[mark] if key in fields]:
            for name in (name for name in named if named.count(name) > 1):
                raise DataError(f"{source} has more than one column named '{name}'. Rename or remove one.")
            return number, line, mark
        if not first_cells and not line.startswith(("#", "sep=")):
            first_cells = _cells(line, mark)
    if first_cells:
        raise no_column(source, first_cells, fields)
    return None


def _cells(line: str, mark: str) -> list[str]:
    return next(csv.reader([line], delimiter=mark, skipinitialspace=True))


def _rows(source: Source, lines: Iterator[str], above: int, first: str, mark: str) -> Iterator[tuple[str, dict]]:
    header, start = _cells(first, mark), above + 1
    whole_lines = (line + "\n" for line in lines)
    rows = csv.reader(whole_lines, delimiter=mark, strict=True, skipinitialspace=mark + " " in first)
    try:
        for cells in rows:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise DataError(
                    f"{source}, line {start} has {len(cells)} cells but the header has {len(header)}. "
                    f"Put double quotes around text that contains {mark!r}."
                )
            if any(cell.strip() for cell in cells) and cells != header:  # Concatenated exports repeat their header.
                yield f"line {start}", Cells(zip(header, itertools.chain(cells, itertools.repeat("")), strict=False))
            start = above + rows.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{source}, line {start} is not valid CSV ({error}). "
            "Put double quotes around a cell that contains quotes, and double each quote inside it."
        ) from error
