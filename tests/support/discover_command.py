"""A pytest plugin that runs `circuits discover` once, as the reference for resumed and distributed runs."""

from pathlib import Path
from typing import NamedTuple

import planted
import pytest

from circuits.cli import main


class DiscoverRun(NamedTuple):
    inputs: list[str]  # the paths of the model and the task
    output_directory: Path

    def build_arguments(self, output_directory):
        """Return the arguments that repeat this run in `output_directory`."""
        return ["discover", *self.inputs, "--mean-only", "--out", str(output_directory)]


@pytest.fixture(scope="session")
def discover_run(tmp_path_factory):
    """An uninterrupted, single-process run on the planted model."""
    directory = tmp_path_factory.mktemp("discover")
    planted.build_huggingface_model().save_pretrained(directory / "model")
    planted.build_task(32).save(directory / "task.csv")
    run = DiscoverRun([str(directory / "model"), str(directory / "task.csv")], directory / "out")
    assert main(run.build_arguments(run.output_directory)) == 0
    return run


def read_output_files(directory):
    """Return the bytes of each file in `directory` by name, without HTML files and checkpoint directories."""
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.suffix not in (".html", "")}
