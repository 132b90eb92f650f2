"""Converts between one row of a table and a `PromptPair`, rejecting ambiguous cells."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from ..io.cells import (
    convert_cell_to_text,
    describe_printed_value,
    is_array_repr,
    is_truncated_array,
    parse_literal,
    parse_string_list,
)
from .pairs import Chat, PromptPair
from .span_prompts import join_spans, parse_spans

TEXT_COLUMNS = {
    "clean": ("clean", "clean_prompt", "clean_messages"),
    "corrupt": ("corrupt", "corrupted", "corrupt_prompt", "corrupted_prompt", "corrupt_messages"),
    "answer": ("answer", "answers", "correct", "correct_answer"),
    "wrong": ("wrong", "wrong_answer", "wrong_answers", "incorrect", "incorrect_answer"),
}
"""The accepted column names for each field of `PromptPair`, if it is stored as text."""
ID_COLUMNS = {
    "clean": ("clean_ids",),
    "corrupt": ("corrupt_ids",),
    "answer": ("answer_ids", "correct_idx"),
    "wrong": ("wrong_ids", "incorrect_idx"),
}
"""The accepted column names for each field of `PromptPair`, if it is stored as token ids."""
OPTIONAL_COLUMNS = ("positions", "corrupt_positions", "character_spans", "template")
ANSWER_FIELDS = ("answer", "wrong")
COLUMNS_ADVICE = 'Name other columns with columns={"clean": "prefix", "answer_ids": "idx"}, or --columns clean=prefix.'

_RESERVED_COLUMNS = frozenset(chain(OPTIONAL_COLUMNS, *TEXT_COLUMNS.values(), *ID_COLUMNS.values()))
_MESSAGE_LIST_START = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")
_NUMBER_WITH_SEPARATOR = re.compile(r"\s*\d{1,3},\d{3}\s*")
_YEAR_SPAN = re.compile(r"\b(\d\d)(\d\d)\D+\1 ?\Z")


@dataclass(frozen=True)
class TableContext:
    """The properties of a table that determine how its rows are parsed.

    Attributes:
        is_json: Whether the table is JSON, which stores lists natively.
        is_saved_task: Whether `Task.save` wrote the table, so that a string is always literal text.
        default_positions: The positions of rows that define none.
        required_fields: The fields of `PromptPair` that each row must have.
    """

    is_json: bool
    is_saved_task: bool
    default_positions: Any
    required_fields: tuple[str, ...] = ("clean", "corrupt", "answer")

    @property
    def has_literal_prompts(self) -> bool:
        """Whether a string in a prompt column is text even if it resembles a printed list."""
        return self.is_saved_task or self.is_json


def partition_years(start_year: int) -> tuple[list[str], list[str]]:
    """Return the two-digit years greater than `start_year`, and those less than or equal to it, as strings."""
    years = [f"{year:02}" for year in range(100)]
    return years[start_year + 1 :], years[: start_year + 1]


def parse_greater_than_year(cells: Mapping[str, Any]) -> int | None:
    """Return the two-digit start year if `cells` is a row of an EAP greater-than file, and None otherwise.

    In such a row, `label` or `correct_idx` repeats the last two digits of the prompt's year.
    """
    label = str(cells.get("label", cells.get("correct_idx", ""))).strip().removesuffix(".0")
    year_match = _YEAR_SPAN.search(str(cells.get("clean", "")))
    answer_columns = {*TEXT_COLUMNS["answer"], *TEXT_COLUMNS["wrong"], *ID_COLUMNS["wrong"]} & cells.keys()
    if year_match and not answer_columns and label.isdecimal() and int(label) == int(year_match[2]):
        return int(label)
    return None


def parse_pair(cells: Mapping[str, Any], context: TableContext) -> PromptPair:
    """Build a pair from `cells`, a row's values by normalized column name.

    Raises:
        ValueError: A required cell is missing, or a cell is malformed or ambiguous.
    """
    span_fields = _join_span_cells(cells, context)
    fields = span_fields | {
        field: _parse_field(cells, field, context) for field in TEXT_COLUMNS if field not in span_fields
    }
    fields.setdefault("character_spans", _restore_integers(parse_literal(cells.get("character_spans"))))
    if (start_year := parse_greater_than_year(cells)) is not None:
        fields["answer"], fields["wrong"] = partition_years(start_year)
    for field in context.required_fields:
        if fields[field] is None:
            required_names = " and ".join(", ".join(context.required_fields).rsplit(", ", 1))
            raise ValueError(
                f"There is no {field}. Each row needs {required_names}, and this row has {', '.join(cells)}. "
                + COLUMNS_ADVICE
            )
    if not _is_token_ids(fields["clean"]):
        _check_numeric_answers(cells)
    return PromptPair(
        **fields,
        positions=_parse_positions("positions", cells.get("positions", context.default_positions)),
        corrupt_positions=_parse_positions("corrupt_positions", cells.get("corrupt_positions")),
        template=convert_cell_to_text(cells["template"]) if "template" in cells else None,
        labels=_parse_labels(cells, context),
    )


def serialize_pair(pair: PromptPair) -> dict[str, Any]:
    """Convert `pair` to a row's values by column name, omitting empty fields."""
    cells: dict[str, Any] = {}
    for field in TEXT_COLUMNS:
        value = getattr(pair, field)
        if isinstance(value, Chat):
            cells[f"{field}_messages"] = value.messages
        elif value is not None:
            is_text = isinstance(value, str | tuple) and all(isinstance(item, str) for item in value)
            cells[field if is_text else f"{field}_ids"] = value
    optional_cells = {column: getattr(pair, column) for column in (*OPTIONAL_COLUMNS, "labels")}
    return cells | {column: value for column, value in optional_cells.items() if value not in (None, {})}


def _join_span_cells(cells: Mapping[str, Any], context: TableContext) -> dict[str, Any]:
    """Return the fields `clean`, `corrupt` and `character_spans` if both prompts in `cells` are span lists, else {}."""
    prompts = [cells[column] for field in ("clean", "corrupt") for column in TEXT_COLUMNS[field] if column in cells]
    if not context.has_literal_prompts:
        prompts = list(map(_parse_printed_value, prompts))
    match list(map(parse_spans, prompts)):
        case [list() as clean, list() as corrupt] if "character_spans" not in cells:
            return dict(zip(("clean", "corrupt", "character_spans"), join_spans(clean, corrupt), strict=True))
        case [list() as clean] if "character_spans" not in cells and "corrupt" not in context.required_fields:
            text, _, character_spans = join_spans(clean, clean)
            return {"clean": text, "character_spans": character_spans}
        case [list(), _] | [_, list()]:
            raise ValueError(
                "A prompt is a list of spans. Give both prompts as spans and no character_spans, "
                "or give both as text in a JSON file."
            )
    return {}


def _parse_printed_value(cell: Any) -> Any:
    """Parse `cell` if it is the string representation of a Python or NumPy value. Otherwise return it unchanged."""
    if isinstance(cell, str) and describe_printed_value(cell):
        return parse_string_list(cell) or parse_literal(cell)
    return cell


def _check_numeric_answers(cells: Mapping[str, Any]) -> None:
    """Reject a number in a text answer column of `cells`, which is ambiguous after a text prompt."""
    for field in ANSWER_FIELDS:
        for column in TEXT_COLUMNS[field]:
            if type(cell := cells.get(column)) in (int, float):
                raise ValueError(f'The {field} {cell} could be text or a token id. Write "{cell}", or use {field}_ids.')


def _parse_positions(column: str, cell: Any) -> Any:
    positions = parse_literal(cell)
    if not isinstance(positions, Mapping | None):
        raise ValueError(f'{column} is {positions!r}, but it must be a mapping such as {{"subject": 3}}.')
    return _restore_integers(positions)


def _parse_labels(cells: Mapping[str, Any], context: TableContext) -> dict[str, Any]:
    """Return the `labels` mapping in `cells`, plus the scalars in unreserved columns unless `context.is_saved_task`."""
    explicit_labels = parse_literal(cells.get("labels"))
    if context.is_saved_task:
        return explicit_labels or {}
    labels = {
        column: cell
        for column, cell in cells.items()
        if column and column not in _RESERVED_COLUMNS and not column.startswith("unnamed:")
    }
    if isinstance(explicit_labels, Mapping):
        del labels["labels"]
        labels.update(explicit_labels)
    return {
        name: convert_cell_to_text(cell).strip() for name, cell in labels.items() if isinstance(cell, str | int | float)
    }


def _parse_field(cells: Mapping[str, Any], field: str, context: TableContext) -> Any:
    """Return the value of `field` from its text column, or else from its token id column, or else None."""
    text_columns = [column for column in TEXT_COLUMNS[field] if column in cells]
    id_columns = [column for column in ID_COLUMNS[field] if column in cells]
    if len(text_columns) > 1:
        raise ValueError(f"Both {text_columns[0]} and {text_columns[1]} could be the {field}. Remove or rename one.")
    if not text_columns:
        return _parse_token_ids(cells[id_columns[0]], id_columns[0], field) if id_columns else None
    cell = cells[text_columns[0]]
    is_printed_chat = isinstance(cell, str) and not context.is_saved_task and _MESSAGE_LIST_START.match(cell)
    if text_columns[0].endswith("_messages") or is_printed_chat:
        cell = parse_literal(cell)
    if not isinstance(cell, str):
        return None if cell == [] else _restore_integers(cell)
    if field in ANSWER_FIELDS:
        return _parse_answer_text(cell, field, context)
    if not context.has_literal_prompts and (description := describe_printed_value(cell)) is not None:
        raise ValueError(
            f"{field} is {cell[:60]}, which could be text or {description}. Put token ids under {field}_ids, or use "
            "that key in columns. If it is text, save the task as JSON."
        )
    return cell


def _parse_answer_text(cell: str, field: str, context: TableContext) -> str | list[str] | None:
    """Return `cell` as one answer, or as alternatives if it is a list of strings in JSON, Python or NumPy syntax."""
    if context.is_saved_task:
        return cell
    if alternatives := parse_string_list(cell):
        return alternatives
    if parse_literal(cell) == []:
        return None
    description = describe_printed_value(cell)
    if description is None or (context.is_json and not cell.lstrip().startswith("[") and not is_array_repr(cell)):
        return cell
    raise ValueError(
        f"{field} is {cell[:60]}, which could be text or {description}. For that text, write "
        f"{json.dumps([cell[:60]])}. Otherwise correct it, or put token ids under {field}_ids."
    )


def _parse_token_ids(cell: Any, column: str, field: str) -> Any:
    """Parse `cell` as a token id or a list of token ids. An empty list becomes None."""
    if isinstance(cell, str) and is_truncated_array(cell):
        raise ValueError(f"{column} is {cell[:60]}, {describe_printed_value(cell)}. Save the column again as lists.")
    if isinstance(cell, str) and field in ANSWER_FIELDS and _NUMBER_WITH_SEPARATOR.fullmatch(cell):
        raise ValueError(f"{column} is {cell}, which could be one token id or several. Remove the comma, or add [ ].")
    ids = _restore_integers(parse_literal(cell))
    if isinstance(ids, bool) or not isinstance(ids, int | list):
        raise ValueError(f"{column} is {cell!r}, but it must be a token id or a list of them. Put text under {field}.")
    return None if ids == [] else ids


def _is_token_ids(prompt: Any) -> bool:
    is_chat = isinstance(prompt, list) and any(isinstance(item, Mapping) for item in prompt)
    return not isinstance(prompt, str) and not is_chat


def _restore_integers(value: Any) -> Any:
    """Recursively convert the integral floats in `value` to ints. Spreadsheets and columns with NaN produce them."""
    if isinstance(value, Mapping):
        return {key: _restore_integers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_restore_integers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
