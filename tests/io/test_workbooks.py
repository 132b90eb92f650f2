"""Reading Excel cells as their displayed text, and the size limits of workbooks."""

import datetime
import zipfile

import openpyxl
import pytest

from circuits import Task
from circuits.io import workbooks

DEFAULT_CELLS = {"clean": "a b", "corrupt": "a c", "answer": "x"}


def write_workbook(path, value, number_format, column="answer"):
    """Write a one-row workbook to `path`, whose cell in `column` has `value` and `number_format`."""
    workbook = openpyxl.Workbook()
    cells = DEFAULT_CELLS | {column: value}
    workbook.active.append(list(cells))
    workbook.active.append(list(cells.values()))
    workbook.active.cell(2, list(cells).index(column) + 1).number_format = number_format
    workbook.save(path)
    return path


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (5, "00", "05"),
        (0.5, "0%", "50%"),
        (0.1255, "0.0%", "12.6%"),
        (5, '"$"#,##0', "$5"),
        (5, "$0", "$5"),
        (5, r'"$"#,##0_);[Red]\("$"#,##0\)', "$5"),
        (-5, r'"$"#,##0_);\("$"#,##0\)', "($5)"),
        (1234.5, r"#,##0.00\ [$€-407]", "1,234.50 €"),
        (2.5, "0.00", "2.50"),
        (2.5, "0", "3"),
        (-7, '0" kg"', "-7 kg"),
        (0.1 + 0.2, "General", "0.3"),
        (100, "General", "100"),
        ("05", "0.00", "05"),
    ],
)
def test_formatted_cell_is_read_as_displayed_text(tmp_path, value, number_format, expected):
    assert Task.from_file(write_workbook(tmp_path / "a.xlsx", value, number_format))[0].answer == expected


@pytest.mark.parametrize(
    ("value", "number_format"),
    [(0.5, "# ?/?"), (500, "0.00E+00"), (5000, "0,"), (datetime.date(2020, 3, 1), "mmm-yy"), ("#N/A", "General")],
)
def test_unsupported_cell_format_is_rejected_only_in_used_column(tmp_path, value, number_format):
    with pytest.raises(ValueError, match="row 2 of a.xlsx: .*format the column as Text"):
        Task.from_file(write_workbook(tmp_path / "a.xlsx", value, number_format))
    assert Task.from_file(write_workbook(tmp_path / "a.xlsx", value, number_format, "comment"))[0].answer == "x"


def test_token_id_with_thousands_separator_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="5,335, which could be one token id or several"):
        Task.from_file(write_workbook(tmp_path / "a.xlsx", 5335, "#,##0", "wrong_ids"))


def test_cell_beyond_row_limit_is_rejected_only_in_data_sheet(tmp_path):
    path = tmp_path / "a.xlsx"
    workbook = openpyxl.Workbook()
    workbook.active.append(list(DEFAULT_CELLS))
    workbook.active.append(list(DEFAULT_CELLS.values()))
    workbook.create_sheet("notes")["XFD1048576"] = "unused"
    workbook.save(path)
    assert len(Task.from_file(path)) == 1
    workbook.active["XFD1048576"] = "outside the table"
    workbook.save(path)
    with pytest.raises(ValueError, match="extends to row 1,048,576 and column 16,384"):
        Task.from_file(path)


def test_workbook_exceeding_decompressed_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(workbooks, "MAX_BYTES", 10**5)
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 10**6)
    with pytest.raises(ValueError, match="unpacks to 1,000,000 bytes"):
        Task.from_file(tmp_path / "a.xlsx")
