"""The input files of the command-line tests."""

import planted
import pytest


@pytest.fixture(scope="session")
def input_paths(tmp_path_factory):
    """The planted model's directory and its task file, as command-line arguments."""
    directory = tmp_path_factory.mktemp("inputs")
    planted.build_huggingface_model().save_pretrained(directory / "model")
    planted.build_task(32).save(directory / "task.csv")
    return [str(directory / "model"), str(directory / "task.csv")]
