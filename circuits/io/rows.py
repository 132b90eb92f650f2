"""Tables and rows. Each row records its source location, for error messages."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from .cells import convert_cell_to_text, describe_printed_value, parse_literal, parse_string_list

MAX_ROWS = 1_000_000


@dataclass(frozen=True)
class Row:
    """One table row. Its accessors take `aliases`, the accepted names of a column in order of precedence.

    Attributes:
        location: The row's source, such as `"line 7 of pairs.csv"`.
        cells: The non-empty cells, by normalized column name.
    """

    location: str
    cells: dict[str, Any]

    @classmethod
    def from_mapping(cls, record: Any, location: str) -> Row:
        """Build a row from the mapping `record`, with arrays converted to lists and missing values dropped."""
        if not isinstance(record, Mapping):
            raise ValueError(f"In {location}: {str(record)[:60]!r} is not an object with named fields.")
        cells = zip(normalize_header(record, location), map(_convert_to_builtin_types, record.values()), strict=True)
        return cls(location, {column: value for column, value in cells if not _is_missing(value)})

    def get_cell(self, aliases: Sequence[str]) -> Any:
        """Return the first non-blank cell among the columns `aliases`, or None."""
        return next((self.cells[name] for name in aliases if str(self.cells.get(name, "")).strip()), None)

    def require_cell(self, aliases: Sequence[str]) -> Any:
        """Return the first non-blank cell among the columns `aliases`, or raise ValueError."""
        cell = self.get_cell(aliases)
        if cell is None:
            raise ValueError(f"In {self.location}: there is no {aliases[0]}. Add a value, or remove the row.")
        return cell

    def get_text(self, aliases: Sequence[str]) -> str:
        """Return the cell of the column named by one of `aliases`. Raise ValueError unless it is text or a number."""
        cell = self.require_cell(aliases)
        value_type = describe_printed_value(cell) if isinstance(cell, str) else None
        if isinstance(cell, list | dict):
            value_type = f"a {type(cell).__name__}"
        elif not isinstance(cell, str | int | float):
            raise ValueError(f"In {self.location}: {aliases[0]} is {cell!r}, but it must be text.")
        if value_type is not None:
            raise ValueError(
                f"In {self.location}: {aliases[0]} is {str(cell)[:60]}, which looks like {value_type}. Use plain text."
            )
        return convert_cell_to_text(cell)

    def get_list(self, aliases: Sequence[str]) -> list[Any]:
        """Return the cell in `aliases` as a list. A single value becomes a list of length 1."""
        cell = self.require_cell(aliases)
        if isinstance(cell, Mapping):
            return [cell]
        if isinstance(cell, list | tuple):
            return list(cell)
        strings = parse_string_list(cell) if isinstance(cell, str) else []
        return strings or [self.get_text(aliases)]

    def resolve_path(self, path: str) -> Any:
        """Return the value at `path`, a column name or a dotted path such as `choices.0.text`, or None if absent."""
        if path in self.cells:
            return self.cells[path]
        value: Any = self.cells
        for key in path.split("."):
            value = parse_literal(value)  # CSV stores a nested value as its repr
            items = enumerate(value) if isinstance(value, list) else value.items() if isinstance(value, dict) else ()
            value = next((item for name, item in items if normalize_column_name(name) == key), None)
        return None if _is_missing(value) else value


@dataclass(frozen=True)
class RowStream:
    """The rows of a file, which may be parsed lazily. `metadata` and `header` are as in `Table`."""

    rows: Iterable[Row]
    metadata: dict[str, Any] = field(default_factory=dict)
    header: Sequence[str] = ()


@dataclass(frozen=True)
class Table:
    """A fully parsed table.

    Attributes:
        name: The file name, or `"the table"` for in-memory data.
        rows: The non-empty rows.
        metadata: The top-level fields of a JSON document.
        is_json: Whether the source is JSON. It has native lists, so a string that resembles a list is only a string.
        header: The column names of a CSV file or worksheet, including empty columns.
        is_file: Whether the source is a file.
    """

    name: str
    rows: list[Row]
    metadata: dict[str, Any]
    is_json: bool = False
    header: Sequence[str] = ()
    is_file: bool = False

    @property
    def columns(self) -> list[str]:
        """The names of the columns that have a value in at least one row."""
        return list(dict.fromkeys(column for row in self.rows for column in row.cells))


def check_row_count(row_count: int, max_rows: int | None, table_name: str) -> None:
    """Raise ValueError if `row_count` exceeds `max_rows`. None means no limit."""
    if max_rows is not None and row_count > max_rows:
        raise ValueError(f"There are more than {max_rows:,} rows in {table_name}, which is the limit. Use a sample.")


def normalize_column_name(column: Any) -> str:
    """Return `column` in snake case, without the byte order mark that concatenated files repeat in each header."""
    return re.sub(r"[\s\-]+", "_", str(column).removeprefix("\ufeff").strip().lower())


def normalize_header(header: Collection[Any], location: str) -> list[str]:
    """Return the normalized column names in `header`. Raise ValueError if a non-empty name is duplicated."""
    columns = list(map(normalize_column_name, header))
    if len(set(columns)) < len(columns):
        duplicates = [name for name, count in Counter(columns).items() if name and count > 1]
        if duplicates:
            raise ValueError(f"In {location}: the column {duplicates[0]!r} occurs twice. Remove or rename one.")
    return columns


def _convert_to_builtin_types(value: Any) -> Any:
    """Recursively convert the NumPy and torch values in `value` to built-in types."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        # Parquet stores None for each key that a dict lacks.
        return {key: _convert_to_builtin_types(item) for key, item in value.items() if item is not None}
    return [_convert_to_builtin_types(item) for item in value] if isinstance(value, list | tuple) else value


def _is_missing(value: Any) -> bool:
    return (
        value is None
        or value is pd.NA
        or value is pd.NaT
        or value == ""
        or (isinstance(value, float) and math.isnan(value))
    )
