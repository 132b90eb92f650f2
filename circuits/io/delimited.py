"""A reader for CSV and other delimited text, which detects the header line and the delimiter. All cells are strings.

It uses the `csv` module because pandas silently drops unbalanced quotes and does not report line numbers.
"""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from .rows import Row, RowStream, check_row_count, normalize_column_name, normalize_header
from .spreadsheet_export import unescape_formula
from .text import MAX_BYTES, get_suffix

MAX_HEADER_LINES = 50  # the number of leading lines that are searched for the header
ColumnAliases = Collection[Collection[str]]
"""The accepted names of each column. Error messages use the first name."""
_LINE = re.compile(r".*\n|.+")


class MissingHeaderError(ValueError):
    """Raised if no line of a table contains the required column names."""


def read_delimited_text(text: str, file_name: str, required: ColumnAliases, max_rows: int | None) -> RowStream:
    """Return the rows of `text` that follow the first header with the `required` columns."""
    if not text.strip():
        return RowStream([])
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))  # a cell can contain thousands of answers
    header_index, delimiter, header = _find_header(text, file_name, required)
    columns = normalize_header(header, f"line {header_index + 1} of {file_name}")
    # Spaces around the column names indicate manual alignment, so spaces around the cells are not data either.
    is_padded = len(header) > 1 and sum(cell != cell.strip() for cell in header) >= len(header) - 1

    def create_reader() -> Any:
        lines = islice(_iterate_lines(text), header_index + 1, None)
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=is_padded, strict=not is_padded)

    def iterate_rows() -> Iterator[Row]:
        reader = create_reader()
        while True:
            location = f"line {header_index + 2 + reader.line_num} of {file_name}"
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                hint = 'Quote a cell that contains a quote character, and double that character: "a ""b""".'
                raise ValueError(f"In {location}: {error}. {hint}") from None
            if any(cell.strip() for cell in cells[len(columns) :]):
                raise ValueError(
                    f"In {location}: there are {len(cells)} cells, but the header has {len(columns)}. "
                    f"Quote each cell that contains {delimiter!r}."
                )
            if is_data_row(cells, columns):
                yield build_row(location, columns, [cell.strip(" ") for cell in cells] if is_padded else cells)

    # The line count is only an upper bound on the row count, since a cell can span lines.
    if max_rows is not None and text.count("\n") > max_rows:
        with suppress(csv.Error):  # `iterate_rows` reports the error with its line number
            row_count = sum(1 for _ in islice(filter(any, create_reader()), max_rows + 1))
            check_row_count(row_count, max_rows, file_name)
    return RowStream(iterate_rows(), header=columns)


def is_header(cells: Sequence[Any], required: ColumnAliases) -> bool:
    """Return whether `cells` contains a name of each `required` column."""
    columns = set(map(normalize_column_name, cells))
    return all(columns.intersection(aliases) for aliases in required)


def format_column_names(columns: ColumnAliases) -> str:
    """Join the first name of each of `columns` with commas."""
    return ", ".join(next(iter(aliases)) for aliases in columns)


def is_data_row(cells: Sequence[Any], columns: list[str]) -> bool:
    """Return whether `cells` is neither blank nor a repetition of the header `columns`."""
    is_repeated_header = len(cells) == len(columns) and all(
        normalize_column_name(cell) == column for cell, column in zip(cells, columns, strict=True)
    )
    return not is_repeated_header and any(str(cell).strip() for cell in cells)


def build_row(location: str, columns: list[str], cells: Sequence[Any]) -> Row:
    """Build a row from the non-empty `cells`, with formula escapes removed."""
    values = (unescape_formula(cell) if isinstance(cell, str) else cell for cell in cells)
    return Row(location, {column: value for column, value in zip(columns, values, strict=False) if value != ""})


def _iterate_lines(text: str) -> Iterator[str]:
    return (match[0] for match in _LINE.finditer(text))


def _find_header(text: str, file_name: str, required: ColumnAliases) -> tuple[int, str, list[str]]:
    """Return the line index, delimiter and cells of the first line of `text` that has the `required` columns."""
    # A single-column header matches any delimiter, so the default for the suffix is tried first.
    delimiters = "\t,;|" if get_suffix(file_name) == ".tsv" else ",\t;|"
    for line_index, line in enumerate(islice(_iterate_lines(text), MAX_HEADER_LINES)):
        for delimiter in delimiters:
            try:
                cells = next(csv.reader([line], delimiter=delimiter), [])
            except csv.Error:
                continue
            if is_header([cell.strip(' "') for cell in cells], required):
                return line_index, delimiter, [cell.replace('"', "") for cell in cells]
    first_line = text.lstrip()[:100].partition("\n")[0].strip()
    raise MissingHeaderError(
        f"{file_name} has no header with the columns {format_column_names(required)}. Its first line is {first_line!r}."
    )
