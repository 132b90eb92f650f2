"""A reader for Excel workbooks that returns each cell as the text that Excel displays."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import islice
from typing import Any
from zipfile import BadZipFile, ZipFile

lazy from openpyxl import load_workbook

from .delimited import (
    MAX_HEADER_LINES,
    ColumnAliases,
    MissingHeaderError,
    build_row,
    format_column_names,
    is_data_row,
    is_header,
)
from .rows import MAX_ROWS, RowStream, normalize_header
from .text import MAX_BYTES

MAX_CELLS = 20 * MAX_ROWS  # including the empty cells before each row's last value
MAX_SHEET_ROWS = 2**20  # Excel's limit
_LITERAL = r"""(?:"[^"]*"|\\.|_.|\[\$[^\]]*\]|[$€£¥ ()+-])*"""
_NUMBER_FORMAT = re.compile(
    rf"(?P<prefix>{_LITERAL})(?P<integer>[#,]*0+)(?:\.(?P<fraction>0+))?(?P<percent>%?)(?P<suffix>{_LITERAL})"
)
_LITERAL_MARKUP = re.compile(r""""([^"]*)"|\\(.)|_.|\[\$([^\]-]*)[^\]]*\]""")


@dataclass(frozen=True, repr=False)
class UnreadableCell:
    """A placeholder for a cell whose displayed text is unknown. It causes an error only if its column is used."""

    description: str

    def __repr__(self) -> str:
        return f"{self.description} (format the column as Text and enter it again, or save the sheet as CSV)"


def read_workbook(content: bytes, file_name: str, required: ColumnAliases) -> RowStream:
    """Return the rows of the worksheet in `content` that has the `required` columns.

    Only the first `MAX_HEADER_LINES` rows of the other worksheets are parsed.
    """
    try:
        with ZipFile(io.BytesIO(content)) as archive:
            byte_count = sum(member.file_size for member in archive.infolist())
        if byte_count > MAX_BYTES:
            raise ValueError(
                f"{file_name} unpacks to {byte_count:,} bytes, and the limit is {MAX_BYTES:,}. Use a sample."
            )
        sheets = load_workbook(io.BytesIO(content), read_only=True, data_only=True, keep_links=False).worksheets
        sheet, header_row_number, header = _find_sheet(sheets, file_name, required)
        location = file_name if len(sheets) == 1 else f"sheet {sheet.title} of {file_name}"
        columns = normalize_header(header, f"row {header_row_number} of {location}")
        rows = [
            build_row(f"row {row_number} of {location}", columns, cells)
            for row_number, cells in _iterate_rows(sheet, location)
            if row_number > header_row_number and is_data_row(cells, columns)
        ]
    except (BadZipFile, KeyError, OSError, SyntaxError, TypeError, IndexError) as error:
        raise ValueError(
            f"{file_name} cannot be read as a workbook ({error}). Save it again as .xlsx, or as CSV."
        ) from None
    return RowStream(rows, header=columns)


def _find_sheet(sheets: list[Any], file_name: str, required: ColumnAliases) -> tuple[Any, int, list[Any]]:
    """Return the only one of `sheets` that has the `required` columns, its header's row number, and the header."""
    matches: list[tuple[Any, int, list[Any]]] = []
    for sheet in sheets:
        sheet.reset_dimensions()  # openpyxl pads each row to the declared size, which may be wrong
        for row_number, cells in enumerate(islice(sheet.iter_rows(), MAX_HEADER_LINES), 1):
            values = list(map(_read_cell, cells))
            if is_header(values, required):
                matches.append((sheet, row_number, values))
                break
    if len(matches) > 1:
        titles = ", ".join(sheet.title for sheet, _, _ in matches)
        raise ValueError(f"The sheets {titles} of {file_name} all have the required columns. Save one sheet per file.")
    if not matches:
        raise MissingHeaderError(f"{file_name} has no header with the columns {format_column_names(required)}.")
    return matches[0]


def _iterate_rows(sheet: Any, location: str) -> Iterator[tuple[int, list[Any]]]:
    """Yield the 1-based number and the values of each non-empty row of `sheet`."""
    cell_count = 0
    for row_number, cells in enumerate(sheet.iter_rows(), 1):
        cell_count += len(cells)
        has_value = any(cell.value is not None for cell in cells)
        max_row_number = MAX_ROWS + MAX_HEADER_LINES if has_value else MAX_SHEET_ROWS
        if cell_count > MAX_CELLS or row_number > max_row_number:
            raise ValueError(
                f"{location} extends to row {row_number:,} and column {len(cells):,}, and the limits are {MAX_ROWS:,} "
                f"rows and {MAX_CELLS:,} cells. Delete the cells outside the table, or use a sample."
            )
        if has_value:
            yield row_number, list(map(_read_cell, cells))


def _read_cell(cell: Any) -> Any:
    """Return the text that Excel displays for `cell`, a boolean unchanged, or an `UnreadableCell` if it is unknown."""
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return UnreadableCell(f"the Excel error {value}")
    if isinstance(value, str | bool):
        return value
    text = format_number(value, cell.number_format) if isinstance(value, int | float) else None
    return text or UnreadableCell(f"{value} in the Excel format {cell.number_format}")


def format_number(value: float, number_format: str) -> str | None:
    """Format `value` as Excel does in an English locale.

    Return None if `number_format` is scientific, fractional or conditional.
    """
    number = Decimal(f"{value:.15g}")  # Excel's precision
    if number_format.lower() in ("general", "@"):
        return f"{number:f}"
    sections = number_format.split(";")  # for positive numbers, negative numbers and zero
    section_index = 1 if value < 0 else 2 if value == 0 else 0
    if section_index >= len(sections):
        section_index = 0
    match = _NUMBER_FORMAT.fullmatch(sections[section_index])
    if match is None or re.search(r"\[[<>=]", number_format):
        return None
    resolution = Decimal(10) ** -len(match["fraction"] or "")
    magnitude = abs(number) * (100 if match["percent"] else 1)
    magnitude = magnitude.quantize(resolution, context=Context(999, ROUND_HALF_UP))
    thousands_separator = "," if "," in match["integer"] else ""
    integer, decimal_point, fraction = f"{magnitude:{thousands_separator}f}".partition(".")
    prefix, suffix = (_LITERAL_MARKUP.sub(r"\1\2\3", match[group]) for group in ("prefix", "suffix"))
    sign = "-" if value < 0 and section_index == 0 and magnitude else ""
    digits = integer.zfill(match["integer"].count("0")) + decimal_point + fraction
    return f"{sign}{prefix}{digits}{match['percent']}{suffix}"
