"""Text and HTML rendering of a result, and collection of the notes of its nested results."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from html import escape
from typing import Any

import numpy as np
import pandas as pd

MAX_DISPLAY_ROWS = 60
_VARIABLE_NOTE_TEXT = re.compile(r"^Rounding .*|[-+]?\d[\d.e+-]*")  # a number, or an entire rounding note


def format_float(value: float) -> str:
    """Format `value` with the precision of all displayed tables."""
    return f"{value:.4f}"


def format_interval(low: float, high: float, number_format: str = ".3f") -> str:
    """Format the 95% interval from `low` to `high`, or state that there is none if a bound is NaN."""
    if np.isnan([low, high]).any():
        return "too few pairs for an interval"
    return f"95%: {low:{number_format}} to {high:{number_format}}"


def blank_missing_values(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with `""` for `<NA>` and None, which the `na_rep` option of pandas does not replace."""
    frame = frame.copy()
    for index, (_, column) in enumerate(frame.items()):
        if column.hasnans and not (isinstance(column.dtype, np.dtype) and column.dtype.kind == "f"):
            frame.isetitem(index, column.astype(object).where(column.notna(), ""))
    return frame


def render_table(frame: pd.DataFrame) -> str:
    """Render `frame` as an HTML table, with empty cells for missing values."""
    return blank_missing_values(frame).to_html(float_format=format_float, border=0, na_rep="")


def render_text(lines: Sequence[str], frame: pd.DataFrame, footer: str) -> str:
    """Render `lines`, the table `frame` and `footer` as plain text."""
    table = blank_missing_values(frame).to_string(float_format=format_float, na_rep="")
    return "\n".join([*lines, table, footer]).rstrip()


def render_html(lines: Sequence[str], frame: pd.DataFrame, footer: str) -> str:
    """Render `lines`, the table `frame` and `footer` as HTML for Jupyter."""
    paragraphs = "".join(f"<p>{escape(line)}</p>" for line in lines)
    body = f"{paragraphs}{render_table(frame)}<p>{footer}</p>"
    # Jupyter typesets the text between two dollar signs as math, unless they are in different elements.
    return f'<div class="tex2jax_ignore mathjax_ignore">{body.replace("$", "<span>$</span>")}</div>'


def collect_nested_notes(result: Any) -> list[str]:
    """Return the notes of `result` and of the dataclasses nested in it, without duplicates.

    A note is a duplicate if an earlier object has a note on the same model that differs only in its numbers. If the
    notes concern several models, each is prefixed with its model's name.
    """
    note_groups = list(_iterate_note_groups(result))
    has_multiple_models = len({model_name for model_name, _ in note_groups if model_name}) > 1
    unique_notes: dict[tuple[str, str, int], str] = {}
    for model_name, notes in note_groups:
        prefix = f"{model_name}: " if has_multiple_models and model_name else ""
        template_counts = Counter[str]()
        for note in dict.fromkeys(notes):
            template = _VARIABLE_NOTE_TEXT.sub("", note) if model_name else note
            template_counts[template] += 1
            unique_notes.setdefault((model_name, template, template_counts[template]), prefix + note)
    return list(dict.fromkeys(unique_notes.values()))


def _iterate_note_groups(value: Any) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield the model name (or `""`) and the `notes` field of each dataclass in `value` that has notes."""
    children: Iterable[Any] = ()
    if is_dataclass(value):
        if notes := getattr(value, "notes", ()):
            yield getattr(value, "model", ""), notes
        children = (getattr(value, field.name) for field in fields(value))
    elif isinstance(value, dict):
        children = value.values()
    elif isinstance(value, tuple) and value and is_dataclass(value[0]):
        children = value
    for child in children:
        yield from _iterate_note_groups(child)
