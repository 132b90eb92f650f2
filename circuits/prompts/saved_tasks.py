"""Writes and decodes the format of `Task.save`: a table that includes the task's settings.

The table can be round-tripped through pandas and spreadsheets, because each string that they would convert, such as
`05` or `NA`, is wrapped in a list. Line-based formats number their rows, so that truncation is detected.
"""

import io
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, asdict, fields
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from ..io.cells import convert_cell_to_text, describe_printed_value, parse_string_list
from ..io.migrations import migrate_task_row
from ..io.rows import Table
from ..io.spreadsheet_export import INTEGER_PATTERN, encode_csv, escape_formulas, unescape_formula
from ..io.storage import write_file_atomically
from .metric_types import parse_metric
from .pairs import Chat
from .position_rules import PositionRules
from .task_rows import TEXT_COLUMNS, serialize_pair

TASK_FORMAT_VERSION = 3
VERSION_COLUMN = "lens_circuits_format"
ROW_NUMBER_COLUMN = "lens_circuits_row"
NAME_COLUMN = "task"
SCALAR_SETTINGS = ("metric", "bos", "chat", "align_end", "insert_space", "chat_date", "held_out_templates")
JSON_SETTINGS = ("chat_template_kwargs", "notes", "fitted_lengths", "published", "published_on", "position_rules")
MAX_EXCEL_CELL_LENGTH = 32_767
_SETTING_COLUMNS = (VERSION_COLUMN, *SCALAR_SETTINGS, *JSON_SETTINGS, NAME_COLUMN)
_FREE_TEXT_COLUMNS = (*TEXT_COLUMNS, "template", "chat_date", NAME_COLUMN)
_CHANGED_BY_EXCEL = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_x[0-9A-Fa-f]{4}_|\A#[A-Z/0]+[!?A]\Z")
_CONVERTED_BY_PANDAS = re.compile(
    r"[^\w=]*\d[\W\de]*|\s*[-+#<]?(n/?a( n/a)?|nan|null|none|true|false|inf|infinity|1\.#\w+)>?\s*", re.IGNORECASE
)


def write_task(task: Any, path: str | PathLike[str]) -> None:
    """Write `task` atomically to `path`, in the format that its suffix selects."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx"):
        raise ValueError(f"{path} must end in .csv, .tsv, .json, .jsonl, .parquet or .xlsx.")
    is_json = suffix.startswith(".json")
    rows = _encode_rows([serialize_pair(pair) for pair in task], is_json)
    (settings,) = _encode_rows([_get_settings(task)], is_json)
    if suffix == ".json":
        content = json.dumps(settings | {"pairs": rows}, ensure_ascii=False, indent=1).encode()
    else:
        row_numbers = [f"{number} of {len(rows)}" for number in range(1, len(rows) + 1)]
        if suffix == ".jsonl":
            records = (
                row | {ROW_NUMBER_COLUMN: number} | settings for row, number in zip(rows, row_numbers, strict=True)
            )
            content = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()
        else:
            numbering = {ROW_NUMBER_COLUMN: row_numbers} if suffix in (".csv", ".tsv") else {}
            content = _serialize_frame(pd.DataFrame(rows).assign(**numbering, **settings), suffix)
    write_file_atomically(path, content)


def _get_settings(task: Any) -> dict[str, Any]:
    """Return the non-default settings and name of `task`. The format version is last, so truncation is detected."""
    defaults = {
        field.name: field.default if field.default_factory is MISSING else field.default_factory()
        for field in fields(task)
    }
    values = {key: getattr(task, key) for key in (*SCALAR_SETTINGS, *JSON_SETTINGS)}
    if task.position_rules is not None:
        values["position_rules"] = asdict(task.position_rules)
    settings = {
        key: json.dumps(value, ensure_ascii=False, default=str) if key in JSON_SETTINGS else value
        for key, value in values.items()
        if value != defaults[key]
    }
    if "metric" in settings or not task.is_paired:  # an unpaired table has another default metric
        settings["metric"] = task.resolved_metric.serialize()
    if task.chat or any(isinstance(prompt, Chat) for pair in task for prompt in (pair.clean, pair.corrupt)):
        settings["chat_date"] = task.chat_date  # the default may change between releases
    return settings | {NAME_COLUMN: task.name, VERSION_COLUMN: TASK_FORMAT_VERSION}


def _encode_rows(rows: Sequence[Mapping[str, Any]], is_json: bool) -> list[dict[str, Any]]:
    """Wrap in a list each string in `rows` that pandas or a spreadsheet would convert to another type.

    If `is_json` is False, nested values and token ids are also serialized as JSON.
    """
    complete_columns = {column for column in _FREE_TEXT_COLUMNS if all(column in row for row in rows)}

    def encode_cell(column: str, value: Any) -> Any:
        if (
            column in _FREE_TEXT_COLUMNS
            and isinstance(value, str)
            and _needs_list_wrapping(value, column in complete_columns)
        ):
            value = [value]
        is_nested = isinstance(value, list | tuple | Mapping) or column.endswith("_ids")
        return json.dumps(value, ensure_ascii=False) if is_nested and not is_json else value

    return [{column: encode_cell(column, value) for column, value in row.items()} for row in rows]


def _needs_list_wrapping(text: str, is_column_complete: bool) -> bool:
    """Return whether `text` must be wrapped in a list to be read back unchanged."""
    if INTEGER_PATTERN.fullmatch(text):
        return not is_column_complete  # pandas converts an integer column with missing values to floats
    return bool(_CONVERTED_BY_PANDAS.fullmatch(text) or describe_printed_value(text) or unescape_formula(text) != text)


def _serialize_frame(frame: pd.DataFrame, suffix: str) -> bytes:
    if suffix == ".parquet":
        return frame.to_parquet(index=False)
    if suffix != ".xlsx":
        return encode_csv(frame, "\t" if suffix == ".tsv" else ",")
    texts = (cell for cell in frame.to_numpy().flat if isinstance(cell, str))
    if any(len(text) > MAX_EXCEL_CELL_LENGTH or _CHANGED_BY_EXCEL.search(text) for text in texts):
        raise ValueError("Excel would truncate or alter a very long text, or one with control characters. Use .json.")
    content = io.BytesIO()
    escape_formulas(frame).to_excel(content, index=False)
    return content.getvalue()


def is_saved_task(table: Table) -> bool:
    """Return whether `Task.save` wrote `table`. Only then are columns such as `metric` read as settings."""
    return (
        VERSION_COLUMN in table.metadata
        or VERSION_COLUMN in table.header
        or any(VERSION_COLUMN in row.cells for row in table.rows)
    )


def read_settings(table: Table) -> tuple[int, dict[str, Any]]:
    """Return the format version of the saved task `table`, and its keyword arguments for `Task`.

    Raises:
        ValueError: `table` is truncated, has rows with different settings, or has an unsupported format version.
    """
    if VERSION_COLUMN not in table.metadata:
        _check_rows(table)
    cells = table.metadata if VERSION_COLUMN in table.metadata else table.rows[0].cells
    version = str(cells[VERSION_COLUMN]).strip().removesuffix(".0")
    if version not in map(str, range(1, TASK_FORMAT_VERSION + 1)):
        raise ValueError(f"{table.name} has format version {cells[VERSION_COLUMN]}. Upgrade lens-circuits to read it.")
    if int(version) >= 3:
        cells = decode_cells(cells, int(version), table)
    booleans = {"true": True, "false": False}
    settings = {key: booleans.get(str(cells[key]).lower(), cells[key]) for key in SCALAR_SETTINGS if key in cells}
    for key in filter(cells.__contains__, JSON_SETTINGS):
        try:
            value = json.loads(cells[key]) if isinstance(cells[key], str) else cells[key]
        except json.JSONDecodeError:
            raise ValueError(f"In {table.name}: {key} is {cells[key][:60]!r}, but it must be JSON.") from None
        settings[key] = tuple(value) if isinstance(value, list) else value
    if "metric" in settings:
        settings["metric"] = parse_metric(settings["metric"])
    if "position_rules" in settings:
        settings["position_rules"] = _parse_position_rules(settings["position_rules"], table.name)
    if NAME_COLUMN in cells:
        settings["name"] = str(cells[NAME_COLUMN])
    return int(version), settings


def _parse_position_rules(value: Any, table_name: str) -> PositionRules:
    def is_layout(layout: Any) -> bool:
        match layout:
            case [str() | None, [*token_ids]]:
                return all(isinstance(token_id, int) for token_id in token_ids)
        return False

    match value:
        case {"names": [*names], "is_derived": bool(is_derived), "layouts": [*layouts]}:
            if all(isinstance(name, str) for name in names) and all(map(is_layout, layouts)):
                return PositionRules(tuple(names), is_derived, tuple((name, tuple(ids)) for name, ids in layouts))
    raise ValueError(
        f"In {table_name}: position_rules is {str(value)[:60]!r}, but it must be the value that Task.save wrote. "
        "Remove that column to treat the pairs' positions as declared ones."
    )


def _check_rows(table: Table) -> None:
    """Raise a ValueError if `table` is truncated, or if its rows have different settings."""
    first_row = table.rows[0]
    for row in table.rows:
        if VERSION_COLUMN not in row.cells:
            raise ValueError(
                f"In {row.location}: the row lacks {VERSION_COLUMN}, which every row of a saved task has. If the "
                "file was truncated, copy it again. If you added the row, copy the settings cells from another row."
            )
        for column in _SETTING_COLUMNS:
            cell = row.cells.get(column)
            expected_cell = first_row.cells.get(column)
            if column != VERSION_COLUMN and cell != expected_cell:
                actual, expected = ("its default" if value is None else repr(value) for value in (cell, expected_cell))
                raise ValueError(
                    f"In {row.location}: {column} is {actual}, but it is {expected} in {first_row.location}. "
                    "A task has one set of settings. Read each saved task separately, and join them with "
                    "a.replace(pairs=[*a, *b])."
                )
        if convert_cell_to_text(row.cells[VERSION_COLUMN]) != convert_cell_to_text(first_row.cells[VERSION_COLUMN]):
            raise ValueError(
                f"In {row.location}: {VERSION_COLUMN} differs from {first_row.location}. "
                "Read each saved task separately."
            )
    # Rows may be filtered or reordered intentionally. Only a proper prefix of a file can result from truncation.
    saved_row_count = str(first_row.cells.get(ROW_NUMBER_COLUMN, "")).partition(" of ")[2]
    is_prefix = all(
        row.cells.get(ROW_NUMBER_COLUMN) == f"{number} of {saved_row_count}" for number, row in enumerate(table.rows, 1)
    )
    if table.is_file and is_prefix and saved_row_count != str(len(table.rows)):
        raise ValueError(
            f"{table.name} holds only the first {len(table.rows):,} of {saved_row_count} saved pairs. If it was "
            f"truncated, copy it again. If you removed the other rows, remove the column {ROW_NUMBER_COLUMN} too."
        )


def decode_cells(cells: Mapping[str, Any], version: int, table: Table) -> dict[str, Any]:
    """Restore the saved strings in `cells`, a row of `table` in format `version`, even after a pandas round trip."""
    if version < 3:
        return migrate_task_row(cells, is_json=table.is_json, is_file=table.is_file)
    return {column: _decode_text(cell) if column in _FREE_TEXT_COLUMNS else cell for column, cell in cells.items()}


def _decode_text(cell: Any) -> Any:
    """Convert a parsed number back to a string, and undo the list wrapping and formula escaping of `cell`."""
    if type(cell) in (int, float):
        return convert_cell_to_text(cell)
    if isinstance(cell, str):
        cell = parse_string_list(cell) or unescape_formula(cell)
    return cell[0] if isinstance(cell, list) and len(cell) == 1 and isinstance(cell[0], str) else cell
