"""Tests that interrupted runs resume from their checkpoints, and never from those of another run."""

import subprocess
import sys
import time

import numpy as np
import pytest
import tiny
from discover_command import read_output_files

import circuits
from circuits.cli import main
from circuits.engine.execution.executor import BatchExecutor
from circuits.runtime import checkpoint

pytest_plugins = ["discover_command"]
pytestmark = pytest.mark.filterwarnings("ignore:.*AT CHANCE")
CHECKPOINT_FILES = "progress-*/part-*"


def log_gradient_calls(monkeypatch, interrupt_at=None):
    """Return a list that gains an entry per gradient computation. Call `interrupt_at` raises `KeyboardInterrupt`."""
    calls = []
    compute_gradient = BatchExecutor.compute_gradient

    def log_and_compute(*args):
        calls.append(None)
        if len(calls) == interrupt_at:
            raise KeyboardInterrupt
        return compute_gradient(*args)

    monkeypatch.setattr(BatchExecutor, "compute_gradient", log_and_compute)
    return calls


@pytest.mark.slow
def test_killed_run_resumes_to_identical_files(discover_run, tmp_path, monkeypatch):
    arguments = discover_run.build_arguments(tmp_path)
    script = "import circuits.cli, circuits.runtime.checkpoint as c; c.SAVE_INTERVAL_SECONDS = 0; circuits.cli.main()"
    process = subprocess.Popen([sys.executable, "-c", script, *arguments])
    while len(list(tmp_path.glob(CHECKPOINT_FILES))) < 75:
        assert process.poll() is None
        time.sleep(0.01)
    process.kill()
    process.wait()
    assert not (tmp_path / "circuit.csv").exists()

    calls = log_gradient_calls(monkeypatch)
    assert main(arguments) == 0
    assert 0 < len(calls) < 90
    assert read_output_files(tmp_path) == read_output_files(discover_run.output_directory)


@pytest.mark.slow
def test_checkpoint_is_ignored_if_settings_differ_or_file_is_truncated(discover_run, tmp_path, monkeypatch, capsys):
    arguments = discover_run.build_arguments(tmp_path)
    with monkeypatch.context() as interrupted_run:
        log_gradient_calls(interrupted_run, interrupt_at=100)
        interrupted_run.setattr(checkpoint, "SAVE_INTERVAL_SECONDS", 1e9)
        assert main(arguments) == 130
    (checkpoint_path,) = tmp_path.glob(CHECKPOINT_FILES)

    calls = log_gradient_calls(monkeypatch)
    assert main([*arguments, "--method", "gradient"]) == 0
    assert checkpoint_path.exists()
    assert len(calls) == 3  # to rank the heads, to prune them, and to estimate the paths between them

    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-9])
    assert main([*arguments, "--overwrite"]) == 0
    assert "is damaged" in capsys.readouterr().err
    assert len(calls) > 150
    assert read_output_files(tmp_path) == read_output_files(discover_run.output_directory)


def test_checkpoint_is_ignored_if_model_differs(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "SAVE_INTERVAL_SECONDS", 0)
    for settings in ({}, {"seed": 1}, {"act_fn": "relu"}):
        with checkpoint.enable_checkpointing(tmp_path):
            actual = circuits.patch(tiny.build_toy_model(**settings), tiny.build_task())
        expected = circuits.patch(tiny.build_toy_model(**settings), tiny.build_task())
        np.testing.assert_array_equal(actual.values, expected.values)
