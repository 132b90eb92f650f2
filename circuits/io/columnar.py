"""A reader for Parquet and Arrow files that decodes one record batch at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
lazy from pyarrow import parquet

from .rows import Row, check_row_count
from .storage import check_file
from .text import MAX_BYTES, get_suffix, read_bytes

BATCH_ROWS = 1024


def iterate_columnar_rows(path: Path, max_rows: int | None) -> Iterator[Row]:
    """Yield the rows of the Parquet or Arrow file at `path`.

    If `max_rows` is not None, more than `max_rows` rows or `MAX_BYTES` decoded bytes raise `ValueError`.
    """
    check_file(path)
    is_arrow = get_suffix(path) == ".arrow"
    is_compressed = path.suffix.lower() == ".gz"
    row_count = byte_count = 0
    try:
        with pa.BufferReader(read_bytes(path)) if is_compressed else pa.memory_map(str(path)) as file:
            batches = pa.ipc.open_stream(file) if is_arrow else _iterate_parquet_batches(file, path.name, max_rows)
            for batch in batches:
                byte_count += batch.nbytes
                check_row_count(row_count + len(batch), max_rows, path.name)
                if max_rows is not None and byte_count > MAX_BYTES:
                    raise ValueError(f"{path} unpacks to more than the limit of {MAX_BYTES:,} bytes. Use a sample.")
                for record in batch.to_pylist(maps_as_pydicts="strict"):
                    row_count += 1
                    record.pop("__index_level_0__", None)  # pandas's unnamed index
                    yield Row.from_mapping(record, f"row {row_count} of {path.name}")
    except (pa.ArrowException, OSError) as error:
        file_format = "an Arrow stream" if is_arrow else "Parquet"
        raise ValueError(f"{path.name} cannot be read as {file_format} ({error}). Copy or save it again.") from None


def _iterate_parquet_batches(file: Any, file_name: str, max_rows: int | None) -> Iterator[Any]:
    """Check the row count in the metadata of `file` against `max_rows`, and return its record batches."""
    reader = parquet.ParquetFile(file)
    check_row_count(reader.metadata.num_rows, max_rows, file_name)
    return reader.iter_batches(BATCH_ROWS)
