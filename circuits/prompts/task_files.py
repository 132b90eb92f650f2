"""Reads prompt pairs from a file or table, in this package's format or in that of EAP or auto-circuit."""

import re
from collections.abc import Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from ..config import emit_warning
from ..io.delimited import MissingHeaderError, is_header
from ..io.rows import Row, Table, normalize_column_name
from ..io.tables import collect_items, read_table
from ..io.text import get_suffix, read_text
from .metric_types import Metric
from .pairs import PromptPair
from .saved_tasks import decode_cells, is_saved_task, read_settings
from .task_rows import (
    ANSWER_FIELDS,
    COLUMNS_ADVICE,
    ID_COLUMNS,
    OPTIONAL_COLUMNS,
    TEXT_COLUMNS,
    TableContext,
    parse_greater_than_year,
    parse_pair,
)
from .texts import select_default_metric

COLUMN_KEYS = (*TEXT_COLUMNS, *(names[0] for names in ID_COLUMNS.values()), *OPTIONAL_COLUMNS)
"""The valid keys of the parameter `columns`."""
UNPAIRED_PROMPT_COLUMNS = ("text", "prompt")
"""Aliases of the clean column, in a table that has no corrupt column."""
_CORRUPT_COLUMN_PATTERN = re.compile("corr?up|counterfactual")
_TOKEN_ID_WORDS = frozenset({"id", "ids", "idx", "idxs", "index", "tok", "token", "tokens"})


def read_pairs(
    source: Any, columns: Mapping[str, str] | None, metric: Any = None
) -> tuple[list[PromptPair], dict[str, Any]]:
    """Read the pairs in the file or table `source`, and the keyword arguments of `Task` that it stores or implies.

    Args:
        source: A path or an in-memory table.
        columns: Maps each of `COLUMN_KEYS` to a column name or dotted path, where the default name does not apply.
        metric: The metric that the caller specifies. Pairs need no answers for an internal metric.

    Raises:
        ValueError: `columns` or the table is invalid. The message includes the location of an invalid row.
    """
    column_paths = _validate_columns(columns)
    table = _read_task_table(source, column_paths)
    version, saved_settings = read_settings(table) if is_saved_task(table) else (None, {})
    present_fields = _find_present_fields(table, column_paths)
    is_paired = "corrupt" in present_fields
    if not is_paired and "clean" not in present_fields:
        column_paths |= next(({"clean": name} for name in UNPAIRED_PROMPT_COLUMNS if name in table.columns), {})
    metric = metric or saved_settings.get("metric")
    needs_answers = is_paired and not (isinstance(metric, Metric) and not metric.reads_logits)
    is_required = {"clean": True, "corrupt": is_paired, "answer": needs_answers or "answer" in present_fields}
    required_fields = tuple(field for field in is_required if is_required[field])
    context = TableContext(table.is_json, version is not None, table.metadata.get("word_idxs"), required_fields)
    pairs = []
    for row in table.rows:
        cells = _rename_columns(row, column_paths)
        try:
            _check_answers_are_text(cells, column_paths)
            pairs.append(parse_pair(cells if version is None else decode_cells(cells, version, table), context))
        except ValueError as error:
            raise ValueError(f"In {row.location}: {error}") from None
    settings: dict[str, Any] = {
        "origins": [row.location for row in table.rows],
        "fitted_lengths": _infer_fitted_lengths(table),
    }
    if isinstance(source, str | PathLike):
        settings["name"] = Path(Path(source).name.removesuffix(".gz")).stem
    if not is_paired:
        settings["metric"] = select_default_metric(pairs)
        if version is None:
            _check_unused_columns(table, column_paths, pairs[0])
    if parse_greater_than_year(_rename_columns(table.rows[0], column_paths)) is not None:
        settings["metric"] = "prob_diff"
    return pairs, settings | saved_settings


def _read_task_table(source: Any, column_paths: Mapping[str, str]) -> Table:
    """Read the table `source`, and check that it has a prompt column and all `column_paths`."""
    clean_aliases, corrupt_aliases = (_get_column_aliases(field, column_paths) for field in ("clean", "corrupt"))
    try:
        table = read_table(source, [clean_aliases, corrupt_aliases], optional=[["answer"], ["wrong"]])
    except MissingHeaderError as error:
        unpaired_table = _read_unpaired_file(source, [*clean_aliases, *UNPAIRED_PROMPT_COLUMNS])
        if unpaired_table is None:
            raise ValueError(f"{error} {COLUMNS_ADVICE}") from None
        table = unpaired_table
    for path in column_paths.values():
        if all(row.resolve_path(path) is None for row in table.rows):
            raise ValueError(
                f"columns names {path!r}, but no row of {table.name} has it. The columns are "
                f"{', '.join(table.columns)}."
            )
    return table


def _read_unpaired_file(path: str | PathLike[str], prompt_aliases: list[str]) -> Table | None:
    """Read `path` as a table with one of `prompt_aliases`, or else as a `.txt` file of one text per line."""
    file_name = Path(path).name
    if get_suffix(file_name) != ".txt":
        with suppress(MissingHeaderError):
            return read_table(path, [prompt_aliases])
        return None
    lines = read_text(Path(path)).split("\n")
    # A header must be a first line of single words, since prose can contain a column name between commas.
    cells = [cell.strip(' "\r') for cell in re.split("[,\t;|]", lines[0])]
    if is_header(cells, [prompt_aliases]) and not any(" " in cell for cell in cells):
        return read_table(path, [prompt_aliases])
    rows = (
        Row(f"line {number} of {file_name}", {"clean": line.rstrip()})
        for number, line in enumerate(lines, 1)
        if line.strip()
    )
    return Table(file_name, collect_items(rows, file_name), {}, is_json=True, is_file=True)  # all strings are literal


def _find_present_fields(table: Table, column_paths: Mapping[str, str]) -> set[str]:
    """Return the fields of `PromptPair` for which `table` has a column."""
    columns = {*table.columns, *table.header}
    return {
        field
        for field in TEXT_COLUMNS
        if {field, f"{field}_ids"} & column_paths.keys() or columns & {*TEXT_COLUMNS[field], *ID_COLUMNS[field]}
    }


def _check_unused_columns(table: Table, column_paths: Mapping[str, str], first_pair: PromptPair) -> None:
    """Report the columns of the unpaired `table` that may be corrupt prompts or answers under another name."""
    for column in table.columns:
        if _CORRUPT_COLUMN_PATTERN.search(column) and column not in column_paths.values():
            raise ValueError(
                f"In {table.name}: there is no corrupt column, but there is one named {column}. To use it, pass "
                f'columns={{"corrupt": "{column}"}} (--columns corrupt={column}). Otherwise remove it.'
            )
    if first_pair.labels:
        missing_columns = "corrupt" if first_pair.answers else "corrupt or answer"
        emit_warning(
            f"There is no {missing_columns} column in {table.name}, so the task is unpaired. These columns became "
            f"labels: {', '.join(first_pair.labels)}. To use one as a prompt or an answer, name it in columns."
        )


def _get_column_aliases(field: str, column_paths: Mapping[str, str]) -> list[str]:
    """Return the header names that can hold `field`. For a dotted path, these are the path and its first segment."""
    path = column_paths.get(field, column_paths.get(f"{field}_ids"))
    return [*TEXT_COLUMNS[field], *ID_COLUMNS[field]] if path is None else [path, path.partition(".")[0]]


def _validate_columns(columns: Mapping[str, str] | None) -> dict[str, str]:
    """Check the keys of `columns`, and return it with normalized column names."""
    if not isinstance(columns, Mapping | None):
        raise ValueError(f'columns is {columns!r}, but it must be a mapping such as {{"clean": "my_column"}}.')
    column_paths = {key: normalize_column_name(column) for key, column in (columns or {}).items()}
    if unknown_keys := column_paths.keys() - set(COLUMN_KEYS):
        raise ValueError(
            f"columns has the key {unknown_keys.pop()!r}, but its keys must be among {', '.join(COLUMN_KEYS)}."
        )
    for field in TEXT_COLUMNS:
        if field in column_paths and f"{field}_ids" in column_paths:
            raise ValueError(f"columns has both {field} and {field}_ids. Give only one of them.")
    return column_paths


def _rename_columns(row: Row, column_paths: Mapping[str, str]) -> dict[str, Any]:
    """Return the cells of `row`, with the column at each value of `column_paths` renamed to the corresponding key.

    Other columns that are aliases of those keys are removed.
    """
    root_columns = (path.partition(".")[0] for path in column_paths.values())
    excluded_columns = {*column_paths, *column_paths.values(), *root_columns}
    for key in column_paths:
        field = key.removesuffix("_ids")
        excluded_columns.update(TEXT_COLUMNS.get(field, ()), ID_COLUMNS.get(field, ()))
    cells = {column: cell for column, cell in row.cells.items() if column not in excluded_columns}
    return cells | {key: cell for key, path in column_paths.items() if (cell := row.resolve_path(path)) is not None}


def _check_answers_are_text(cells: Mapping[str, Any], column_paths: Mapping[str, str]) -> None:
    """Reject a numeric text answer in `cells` if the name of its column suggests a token id."""
    for field in ANSWER_FIELDS:
        path = column_paths.get(field, "")
        cell = cells.get(field)
        is_id_column = not _TOKEN_ID_WORDS.isdisjoint(path.replace(".", "_").split("_"))
        if is_id_column and isinstance(cell, str) and cell.strip().removesuffix(".0").isdecimal():
            raise ValueError(
                f"{path} is {cell}, which could be text or a token id. For ids, use the key {field}_ids in "
                "columns. For text, rename the column."
            )


def _infer_fitted_lengths(table: Table) -> tuple[int, ...] | None:
    """Return `Task.fitted_lengths` for `table`, which is None unless it has auto-circuit's `word_idxs`.

    Those positions assume one prompt length. `seq_labels` has one entry per token, and may include BOS.
    """
    if not table.metadata.get("word_idxs"):
        return None
    token_labels = table.metadata.get("seq_labels")
    if not isinstance(token_labels, list) or not token_labels:
        return ()
    first_label = str(token_labels[0])
    starts_with_bos = "bos" in first_label.lower() or first_label.startswith("<")
    return (len(token_labels) - 1,) if starts_with_bos else (len(token_labels),)
