"""A reader for JSON and JSON Lines tables: lists of records, dicts of columns, and pandas's `orient` layouts."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice, repeat
from typing import Any

import pandas as pd

from .rows import Row, RowStream, check_row_count

_NON_WHITESPACE = re.compile(r"[^\s\ufeff]")
_ITEM_SEPARATOR = re.compile(r"[\s,]*")


def read_json(text: str, file_name: str, max_rows: int | None) -> RowStream:
    """Return the rows of `text`, which is one JSON document or a sequence of documents, whatever the file's suffix."""
    check_row_count(text.count("\n{"), max_rows, file_name)
    if max_rows is not None and text.count("{") > max_rows:
        item_count = sum(1 for _ in islice(_iterate_item_line_numbers(text), max_rows + 1))
        check_row_count(item_count, max_rows, file_name)
    documents = _iterate_documents(text, file_name)
    leading_documents = list(islice(documents, 2))
    records: Iterable[tuple[str, Any]] = chain(leading_documents, documents)
    metadata: dict[str, Any] = {}
    if len(leading_documents) == 1:
        _, document = leading_documents[0]
        items = _extract_records(document, file_name, max_rows)
        if items is not None:
            check_row_count(len(items), max_rows, file_name)
            if isinstance(document, Mapping):
                metadata = Row.from_mapping(document, file_name).cells
            # Line numbers exist only if the records are a list in the text, and were not built from columns.
            is_list = isinstance(document, list) or any(value is items for value in document.values())
            line_labels = chain((f" (line {line})" for line in _iterate_item_line_numbers(text) if is_list), repeat(""))
            records = (
                (f"item {number}{next(line_labels)} of {file_name}", item) for number, item in enumerate(items, 1)
            )
    rows = (
        Row.from_mapping({"text": record} if isinstance(record, str) else record, location)
        for location, record in records
    )
    return RowStream(rows, metadata)


def _iterate_documents(text: str, file_name: str) -> Iterator[tuple[str, Any]]:
    """Yield the location and value of each top-level JSON document in `text`."""
    decoder = json.JSONDecoder()
    offset = 0
    line_number = 1
    while match := _NON_WHITESPACE.search(text, offset):
        line_number += text.count("\n", offset, match.start())
        try:
            document, offset = decoder.raw_decode(text, match.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"In line {error.lineno} of {file_name}: this is not valid JSON ({error.msg}).") from None
        yield f"line {line_number} of {file_name}", document
        line_number += text.count("\n", match.start(), offset)


def _extract_records(document: Any, file_name: str, max_rows: int | None) -> list[Any] | None:
    """Return the records of `document` if it is a table, or None if it is a single record."""
    if not isinstance(document, Mapping):
        return document if isinstance(document, list) else None
    values = list(document.values())
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):  # orient="split"
        check_row_count(len(document["data"]), max_rows, file_name)
        return [dict(zip(document["columns"], row, strict=False)) for row in document["data"]]
    if values and all(isinstance(value, Mapping) for value in values):  # orient="columns" or orient="index"
        is_keyed_by_row = all(key.isdecimal() for key in document)
        return values if is_keyed_by_row else _transpose_columns(document, file_name, max_rows)
    record_lists = [value for value in values if isinstance(value, list) and value and isinstance(value[0], Mapping)]
    # A list of chat messages is one cell of a record, not a table.
    if len(record_lists) == 1 and not record_lists[0][0].keys() >= {"role", "content"}:
        return record_lists[0]
    is_keyed_by_column = all(isinstance(value, list) and len(value) == len(values[0]) for value in values)
    if values and is_keyed_by_column and any(isinstance(cell, str | list) for cell in values[0]):
        return _transpose_columns(document, file_name, max_rows)
    return None


def _transpose_columns(columns: Mapping[str, Any], file_name: str, max_rows: int | None) -> list[Any]:
    """Convert the mapping `columns` to a list of records."""
    check_row_count(max(map(len, columns.values())), max_rows, file_name)
    return pd.DataFrame(columns, dtype=object).to_dict("records")


def _iterate_item_line_numbers(text: str) -> Iterator[int]:
    """Yield the line number of each item in the first list of objects in `text`."""
    opening_bracket = re.search(r"\[(?=\s*\{)", text)
    if opening_bracket is None:
        return
    decoder = json.JSONDecoder()
    offset = opening_bracket.end()
    line_number = 1
    previous_start = 0
    while True:
        start = _ITEM_SEPARATOR.match(text, offset).end()  # type: ignore[union-attr]
        line_number += text.count("\n", previous_start, start)
        previous_start = start
        try:
            _, offset = decoder.raw_decode(text, start)
        except json.JSONDecodeError:  # the closing bracket
            return
        yield line_number
