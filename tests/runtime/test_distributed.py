"""Tests that two processes under torchrun reproduce the results of one process."""

import subprocess
from pathlib import Path
from typing import NamedTuple

import distributed_worker
import numpy as np
import pytest
import tiny
import workloads
from discover_command import read_output_files
from search_stops import assert_results_identical

import circuits

pytest_plugins = ["discover_command"]
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*AT CHANCE")]


class DistributedRun(NamedTuple):
    directory: Path
    stdout: str


@pytest.fixture(scope="module")
def distributed_run(discover_run, tmp_path_factory):
    """One two-process launch. The command writes to the subdirectory `out`, and each rank to `RANK.npz`."""
    directory = tmp_path_factory.mktemp("distributed")
    arguments = [distributed_worker.__file__, directory, *discover_run.build_arguments(directory / "out")]
    process = subprocess.run([*workloads.TORCHRUN, *arguments], capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    return DistributedRun(directory, process.stdout)


@pytest.mark.parametrize("rank", [0, 1])
def test_each_rank_runs_its_shard_and_matches_single_process(distributed_run, workload_outputs, rank):
    outputs = dict(np.load(distributed_run.directory / f"{rank}.npz"))
    assert sorted(outputs.pop("pair_indices")) == [rank, rank + 2, rank + 4]
    assert outputs.pop("rejections").sum() == 4
    expected = circuits.patch(tiny.build_model(), tiny.build_task(6, seed=rank)).values
    np.testing.assert_allclose(outputs.pop("undistributed_effects"), expected, atol=1e-5)
    workloads.assert_outputs_close(outputs, workload_outputs)


@pytest.mark.parametrize("reason", ["timeout", "interrupt"])
def test_abort_in_one_rank_terminates_search_in_all_ranks(distributed_run, reason):
    first, second = (circuits.load(distributed_run.directory / f"{reason}-{rank}.json") for rank in (0, 1))
    assert first.stop_reason == reason
    assert_results_identical(first, second)


@pytest.mark.parametrize("rank", [0, 1])
def test_distributed_search_resumes_to_uninterrupted_result(distributed_run, rank):
    paths = (distributed_run.directory / f"{name}-{rank}.json" for name in ("resumed", "uninterrupted"))
    assert_results_identical(*map(circuits.load, paths))


def test_distributed_command_saves_once_and_matches_single_process(distributed_run, discover_run):
    directories = distributed_run.directory / "out", discover_run.output_directory
    assert distributed_run.stdout.count("Saved in") == 1
    assert read_output_files(directories[0]).keys() == read_output_files(directories[1]).keys()
    for name in ("heads", "circuit"):
        actual, expected = (circuits.load(directory / f"{name}.safetensors").to_frame() for directory in directories)
        np.testing.assert_allclose(actual.iloc[:, :3], expected.iloc[:, :3], atol=1e-5)
