"""The entry point for reading tasks, study data and training text from a file, data frame, dataset or list."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from .columnar import iterate_columnar_rows
from .delimited import ColumnAliases, format_column_names, read_delimited_text
from .json_rows import read_json
from .rows import MAX_ROWS, Row, RowStream, Table, check_row_count
from .text import get_suffix, read_bytes, read_text
from .workbooks import read_workbook

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
COLUMNAR_SUFFIXES = (".parquet", ".pq", ".arrow")
TABLE_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES, *WORKBOOK_SUFFIXES, *COLUMNAR_SUFFIXES)
_IN_MEMORY_NAME = "the table"
_FRAME_CHUNK_ROWS = 10_000


def read_table(data: Any, required: ColumnAliases, optional: ColumnAliases = ()) -> Table:
    """Read all rows of `data`.

    Args:
        data: A file path, a data frame, a dataset, a dict of columns, or an iterable of dicts or tuples.
        required: The accepted names of each required column. A tuple lists these columns' values in order.
        optional: The accepted names of the columns whose values may follow the required ones in a tuple.

    Raises:
        ValueError: If `data` is malformed, is empty, or has more than `MAX_ROWS` rows.
    """
    if isinstance(data, str | PathLike):
        file_name = Path(data).name
        with _open_table_file(Path(data), required, MAX_ROWS) as stream:
            rows = collect_items((row for row in stream.rows if row.cells), file_name)
        is_json = get_suffix(file_name) in JSON_SUFFIXES
        table = Table(file_name, rows, stream.metadata, is_json, stream.header, is_file=True)
    else:
        for column in data.values() if isinstance(data, Mapping) else [data]:
            check_row_count(len(column) if isinstance(column, Sized) else 0, MAX_ROWS, _IN_MEMORY_NAME)
        records = collect_items(_convert_to_records(data))
        rows = [row for row in iterate_in_memory_rows(records, required, optional) if row.cells]
        table = Table(_IN_MEMORY_NAME, rows, {})
    if not table.rows:
        raise ValueError(f"There are no rows of data: {table.name} is empty.")
    return table


def stream_file_rows(path: Path, required: ColumnAliases) -> Iterator[Row]:
    """Yield the rows of the file at `path`. The row count is not limited, so the caller must bound the iteration."""
    with _open_table_file(path, required, None) as stream:
        yield from stream.rows


def collect_items[T](items: Iterable[T], table_name: str = _IN_MEMORY_NAME) -> list[T]:
    """Return `list(items)`. Raise ValueError beyond `MAX_ROWS` items, so that an infinite iterator terminates."""
    if not isinstance(items, Iterable):
        raise ValueError(f"{items!r} is not a table. Pass a file, a data frame, a dataset or a list of dicts.")
    check_row_count(len(items) if isinstance(items, Sized) else 0, MAX_ROWS, table_name)
    collected_items = list(islice(items, MAX_ROWS + 1))
    check_row_count(len(collected_items), MAX_ROWS, table_name)
    return collected_items


def iterate_in_memory_rows(data: Any, required: ColumnAliases, optional: ColumnAliases = ()) -> Iterator[Row]:
    """Yield the rows of `data` lazily, which supports streaming datasets. The arguments are as in `read_table`."""
    columns = [next(iter(aliases)) for aliases in (*required, *optional)]
    for index, record in enumerate(_convert_to_records(data)):
        if isinstance(record, tuple | list) and len(required) <= len(record) <= len(columns):
            record = dict(zip(columns, record, strict=False))
        if not isinstance(record, Mapping):
            raise ValueError(f"Item {index} is {str(record)[:60]!r}. Write it as ({format_column_names(required)}).")
        yield Row.from_mapping(record, f"item {index}")


def is_data_frame(data: Any) -> bool:
    """Return whether `data` is a data frame or a Hugging Face dataset."""
    return hasattr(data, "columns") or hasattr(data, "column_names")


def _convert_to_records(data: Any) -> Iterable[Any]:
    """Convert a data frame or a dict of columns to an iterator of dicts. Return any other `data` unchanged."""
    if isinstance(data, Mapping):
        if any(map(is_data_frame, data.values())):
            raise ValueError(
                f"The data has the splits {', '.join(data)}. Choose one, as in data[{next(iter(data))!r}]."
            )
        if not all(isinstance(column, Iterable) and not isinstance(column, str) for column in data.values()):
            raise ValueError("The data is one dict. Pass a list of dicts, or a dict with a list for each column.")
        data = pd.DataFrame({name: pd.Series(column, dtype=object) for name, column in data.items()})
    if hasattr(data, "to_pandas") and not hasattr(data, "features"):  # Polars or Arrow
        data = data.to_pandas()
    if isinstance(data, pd.DataFrame):
        if not data.columns.is_unique:
            raise ValueError(f"The column {data.columns[data.columns.duplicated()][0]!r} occurs twice. Remove one.")
        frame = data.reset_index() if data.index.name not in (None, *data.columns) else data
        chunks = (frame.iloc[start : start + _FRAME_CHUNK_ROWS] for start in range(0, len(frame), _FRAME_CHUNK_ROWS))
        return (record for chunk in chunks for record in chunk.to_dict("records"))
    return data


@contextmanager
def _open_table_file(path: Path, required: ColumnAliases, max_rows: int | None) -> Iterator[RowStream]:
    """Open `path` with the reader for its suffix. An unknown suffix is read as delimited text."""
    suffix = get_suffix(path)
    try:
        if suffix in JSON_SUFFIXES:
            yield read_json(read_text(path), path.name, max_rows)
        elif suffix in WORKBOOK_SUFFIXES:
            yield read_workbook(read_bytes(path), path.name, required)
        elif suffix in COLUMNAR_SUFFIXES:
            yield RowStream(iterate_columnar_rows(path.expanduser(), max_rows))
        else:
            yield read_delimited_text(read_text(path), path.name, required, max_rows)
    except RecursionError:
        raise ValueError(
            f"{path.name} nests its lists or objects too deeply to be a table. Use a list of rows."
        ) from None
