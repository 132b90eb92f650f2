"""CSV export that escapes the strings that a spreadsheet would evaluate as formulas."""

import csv
import re
from typing import Any

import pandas as pd

_FORMULA_PREFIX = re.compile(r"'*\s*[=+\-@]")
INTEGER_PATTERN = re.compile(r"0|-?[1-9][0-9]{0,10}")
"""Matches the strings that are unchanged after pandas or a spreadsheet parses and prints them as numbers."""


def encode_csv(frame: pd.DataFrame, separator: str = ",") -> bytes:
    """Encode `frame` as UTF-8 CSV with formulas escaped. `read_table` removes the escapes."""
    has_carriage_return = frame.map(lambda cell: isinstance(cell, str) and "\r" in cell).to_numpy().any()
    quoting = csv.QUOTE_ALL if has_carriage_return else csv.QUOTE_MINIMAL
    text = escape_formulas(frame).to_csv(index=False, sep=separator, lineterminator="\n", quoting=quoting)
    return text.encode("utf-8-sig")


def escape_formulas(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with an apostrophe before each cell and column name that a spreadsheet would evaluate."""

    def escape_cell(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and _FORMULA_PREFIX.match(cell) and not INTEGER_PATTERN.fullmatch(cell)
        return "'" + cell if is_formula else cell

    return frame.map(escape_cell).rename(columns=escape_cell)


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `escape_formulas` added to `cell`, if any."""
    return cell[1:] if cell.startswith("'") and _FORMULA_PREFIX.match(cell) else cell
