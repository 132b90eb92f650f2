"""Parsing of table cells. A data frame that is saved as text stores the `repr` of its lists, arrays and numbers."""

import ast
import json
import re
from typing import Any

_STRING = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_STRING_LIST = re.compile(rf"\s*[\[(]\s*(?:(?:{_STRING})[\s,]*)+[\])]\s*", re.DOTALL)
_CONSTRUCTOR = r"(?:(?:np|numpy)\.(?:(?:u?int|float)\d+|str_)|(?:(?:np|numpy|torch)\.)?\b(?:array|tensor))"
_KEYWORDS = r"(?:,\s*(?:dtype|device|shape|grad_fn)=[^()]*)?"
# The second alternative consumes string literals, so that a constructor call inside one does not match.
_CONSTRUCTOR_CALL = re.compile(
    rf"{_CONSTRUCTOR}\(({_STRING}|[-\d.e+]+|nan|\[[^()]*\]){_KEYWORDS}\)|({_STRING})", re.DOTALL
)
_ARRAY = re.compile(r"\s*(?:np\.)?(?:array|tensor)\((\[.*?)(?:,\s*(?:dtype|device|shape)=.*)?\)\s*", re.DOTALL)
_NUMBER_LIST = re.compile(r"\s*(?:\[[\s\[]*-?\d[\d\s,.\[\]-]*\]|\(\s*\d+\s*,[\d\s,]*\))\s*")
_TRUNCATED_ARRAY = re.compile(
    rf"\s*[\[(][\s\[]*(?:(?:{_STRING}|-?[\d.]*\d\.?)[\s,]+)+\.\.\.(?:[\s,]+(?:{_STRING}|-?[\d.]*\d\.?))*[\s\]]*[\])]\s*"
)
_INTEGRAL_FLOAT = re.compile(r"\s*-?\d+\.0")
_MISSING_VALUE_REPRS = ("nan", "NaN", "<NA>", "NaT")


def convert_cell_to_text(cell: Any) -> str:
    """Return `cell` as a string. An integral float is formatted without `.0`, since pandas casts ints to floats."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def parse_string_list(cell: str) -> list[str]:
    """Return the strings in `cell` if it is a JSON, Python or NumPy list of strings, and otherwise an empty list."""
    cell = _strip_constructors(cell)
    if not _STRING_LIST.fullmatch(cell):
        return []
    return [_parse_string_literal(item) for item in re.findall(_STRING, cell, re.DOTALL)]


def parse_literal(cell: Any) -> Any:
    """Parse `cell` as a JSON, Python or NumPy literal. Return it unchanged if it is not one."""
    if not isinstance(cell, str):
        return cell
    text = _strip_constructors(cell).strip()
    if _NUMBER_LIST.fullmatch(text) and "," not in text:  # NumPy prints no commas
        text = re.sub(r"(?<=[\d.\]])\s+(?=[\d\[-])", ",", text)
    for parser in (json.loads, ast.literal_eval):
        try:
            return parser(text)
        except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
            continue
    return cell


def describe_printed_value(cell: str) -> str | None:
    """Return the type of value whose `repr` matches `cell`, for error messages, or None if `cell` is plain text."""
    text = _strip_constructors(cell).strip()
    if is_truncated_array(cell):
        return "an array that was truncated with ... when it was printed"
    if _NUMBER_LIST.fullmatch(text):
        return "token ids"
    if is_array_repr(cell):
        return "a token id" if text.isdecimal() else "a printed NumPy or torch value"
    if _INTEGRAL_FLOAT.fullmatch(text):
        return "an integer that was saved as a float"
    if text in _MISSING_VALUE_REPRS:
        return "a missing value"
    if parse_string_list(cell) or (
        text.startswith(("[", "{", "b'", 'b"')) and isinstance(parse_literal(text), list | dict | set | bytes)
    ):
        return "a printed list or object"
    return None


def is_truncated_array(cell: str) -> bool:
    """Return whether `cell` is the `repr` of an array in which `...` replaces some of the values."""
    return bool(_TRUNCATED_ARRAY.fullmatch(_strip_constructors(cell).strip()))


def is_array_repr(cell: str) -> bool:
    """Return whether `cell` is the `repr` of a NumPy or torch value, such as `np.int64(464)` or `tensor([464])`."""
    match = _CONSTRUCTOR_CALL.fullmatch(cell.strip())
    return bool(match and match[1] or _ARRAY.fullmatch(cell))


def _strip_constructors(cell: str) -> str:
    """Replace each NumPy or torch constructor call in `cell` with its first argument."""
    if array_match := _ARRAY.fullmatch(cell):
        cell = array_match[1]
    return _CONSTRUCTOR_CALL.sub(lambda match: match[1] or match[2], cell) if "(" in cell else cell


def _parse_string_literal(literal: str) -> str:
    """Return the value of the quoted string `literal`. If it cannot be parsed, only strip its quotes."""
    value = parse_literal(literal)
    return value if isinstance(value, str) and value != literal else literal[1:-1]
