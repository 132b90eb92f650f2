"""Escaping of spreadsheet formulas in exported CSV files."""

from circuits import PromptPair, Task


def test_csv_export_escapes_formula_prefixes(tmp_path):
    Task([PromptPair("=1+1", "@a", "+b", "-c")]).save(tmp_path / "a.csv")
    assert "'=1+1,'@a,'+b,'-c" in (tmp_path / "a.csv").read_text()
