"""Tests that commands never overwrite inputs, user files, or the output of a concurrent or earlier run."""

import errno
import subprocess
import sys

import planted
import pytest
from discover_command import read_output_files

import circuits
from circuits.cli import main


@pytest.fixture
def inputs(tmp_path):
    """The paths of the planted model and its task, as command-line arguments."""
    planted.build_huggingface_model().save_pretrained(tmp_path / "model")
    planted.build_task(8).save(tmp_path / "task.csv")
    return [str(tmp_path / "model"), str(tmp_path / "task.csv")]


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_input_file_is_never_overwritten(inputs, tmp_path, capsys, flags):
    task_path = (tmp_path / "task.csv").rename(tmp_path / "summary.csv")
    expected = task_path.read_bytes()
    assert main(["summarize", inputs[0], str(task_path), "--out", str(tmp_path), *flags]) == 2
    assert "is an input of this run" in capsys.readouterr().err
    assert task_path.read_bytes() == expected


def test_user_created_and_user_modified_files_are_preserved(inputs, tmp_path, capsys):
    arguments = [*inputs, "--out", str(tmp_path)]
    user_path = tmp_path / "effects.csv"
    user_path.write_text("user data")
    assert main(["patch", *arguments]) == 2
    assert "is not from this command" in capsys.readouterr().err

    user_path.unlink()
    assert main(["patch", *arguments]) == 0
    user_path.write_text("annotated")
    assert main(["patch", *arguments]) == 2
    assert "was changed after the last run" in capsys.readouterr().err

    assert main(["summarize", *arguments, "--overwrite"]) == 0
    assert user_path.read_text() == "annotated"
    assert not (tmp_path / "effects.safetensors").exists()


@pytest.mark.slow
def test_concurrent_run_in_locked_output_directory_is_rejected(inputs, tmp_path, monkeypatch):
    output_directory = tmp_path / "out"
    arguments = [*inputs, "--out", str(output_directory)]
    processes = []
    summarize = circuits.summarize

    def summarize_after_concurrent_run(*args):
        processes.append(subprocess.run([sys.executable, "-m", "circuits", "patch", *arguments], capture_output=True))
        return summarize(*args)

    monkeypatch.setattr(circuits, "summarize", summarize_after_concurrent_run)
    assert main(["summarize", *arguments]) == 0
    assert processes[0].returncode == 2
    assert b"Another run is using" in processes[0].stderr
    assert {path.stem for path in output_directory.iterdir()} == {"run", "report", "summary"}


def test_full_disk_aborts_run_and_preserves_previous_output(inputs, tmp_path, monkeypatch, capsys):
    output_directory = tmp_path / "out"
    arguments = ["patch", *inputs, "--out", str(output_directory)]
    assert main(arguments) == 0
    expected = read_output_files(output_directory)
    synced_descriptors = []

    def fail_after_three_syncs(descriptor):
        synced_descriptors.append(descriptor)
        if len(synced_descriptors) > 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", fail_after_three_syncs)
    assert main([*arguments, "--site", "v", "--overwrite"]) == 2
    assert "No space left on device" in capsys.readouterr().err
    assert read_output_files(output_directory) == expected
