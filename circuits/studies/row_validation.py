"""Validation of a study's input rows, so that a passage or a list of choices is never silently ignored."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..io.cells import convert_cell_to_text, parse_literal, parse_string_list
from ..io.rows import Row

PASSAGE_COLUMNS = ("text", "context", "passage", "paragraph", "article", "story", "premise", "input")
PROMPT_TEXT_COLUMNS = ("question", "subquestion", "instruction", *PASSAGE_COLUMNS)
CHOICE_LIST_COLUMNS = ("choices", "options", "endings", "candidates")
_CHOICE_COLUMN = re.compile(r"(?:choice|option|ending|answer)_?[a-e0-9]")


def check_prompt_columns(row: Row, prompt: str) -> None:
    """Raise ValueError if `row` has a passage or question that is not a substring of `prompt`."""
    for column in PROMPT_TEXT_COLUMNS:
        cell = row.get_cell([column])
        if cell is not None and not _contains_text(prompt, convert_cell_to_text(cell)):
            raise ValueError(
                f"In {row.location}: {column} is {str(cell)[:60]!r}, which is not part of the prompt {prompt[:60]!r} "
                f"and would be ignored. Write the full text in a column named prompt, or remove the column {column}."
            )


def check_choices(row: Row, prompt: str, answers: Sequence[Any]) -> None:
    """Raise ValueError if one of `answers` may be a choice's index, or a letter that `prompt` does not define."""
    choices = _get_choices(row)
    if not choices:
        return
    for answer in (convert_cell_to_text(answer).strip() for answer in answers):
        is_index = answer.isdecimal() and int(answer) <= len(choices)
        if is_index or not (answer in choices or all(_contains_text(prompt, choice) for choice in choices)):
            raise ValueError(
                f"In {row.location}: the answer {answer!r} may refer to one of the choices {str(choices)[:80]}, but "
                "it would be scored as literal text. Use the choice's text as the answer and remove the choices, or "
                "list the choices with letters in the prompt and use the letter."
            )


def _get_choices(row: Row) -> list[str]:
    """Return the multiple-choice options of `row`, from a list-valued column or from one column per option."""
    choices = row.get_cell(CHOICE_LIST_COLUMNS)
    if choices is None:
        columns = list(filter(_CHOICE_COLUMN.fullmatch, row.cells))
        if not columns and row.cells.keys() >= {"a", "b", "c", "d"}:  # MMLU's CSV
            columns = list("abcd")
        choices = [row.cells[column] for column in columns] if len(columns) > 1 else []
    if isinstance(choices, str):
        choices = parse_string_list(choices) or parse_literal(choices)
    if isinstance(choices, Mapping):  # ARC's {"text": [...], "label": [...]}, or {"A": ..., "B": ...}
        choices = choices.get("text", list(choices.values()))
    return [convert_cell_to_text(choice).strip() for choice in (choices if isinstance(choices, list) else [choices])]


def _contains_text(text: str, substring: str) -> bool:
    """Return whether `text` contains `substring`, after normalizing whitespace in both."""
    return " ".join(substring.split()) in " ".join(text.split())
