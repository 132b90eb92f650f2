"""Tests the protection of existing results in the output directory."""

from circuits.cli import main


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_run_with_different_settings_requires_overwrite(input_paths, tmp_path, capsys):
    arguments = [*input_paths, "--out", str(tmp_path)]
    assert main(["patch", *arguments]) == 0
    assert main(["patch", *arguments]) == 0
    original_files = read_files(tmp_path)
    assert main(["patch", *arguments, "--site", "v"]) == 2
    assert main(["trace", *arguments]) == 2
    assert "holds a run with another site" in capsys.readouterr().err
    assert read_files(tmp_path) == original_files
    assert main(["summarize", *arguments, "--overwrite"]) == 0
    assert {path.stem for path in tmp_path.iterdir()} == {"run", "report", "summary"}
