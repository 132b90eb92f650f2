"""The versions, warnings and caveats that a result stores, and their presence in its report."""

import itertools
import tomllib
import warnings
from dataclasses import replace

import planted
import pytest
from repository_paths import ROOT

import circuits
from circuits import PromptPair, Task
from circuits.discovery import ranking_methods
from circuits.discovery.criteria import DEFAULT_TARGET, Criterion
from circuits.discovery.search import find_circuits
from circuits.patching import sweep


@pytest.fixture(scope="module")
def model():
    return planted.build_model()


def render_saved_report(result, directory):
    """Save and reload `result` in `directory`, and return the HTML body of its report."""
    result.save(directory / "result.json")
    circuits.write_report(directory / "report.html", "Title", {"Result": circuits.load(directory / "result.json")})
    return (directory / "report.html").read_text().partition("<body>")[2]


def build_permutation_task():
    """Build a task that pairs each of 16 prompts with many others, so that a split must drop pairs."""
    prompts = [[first, second, 1, 2] for first in range(8) for second in (3, 4)]
    permutations = itertools.permutations(prompts, 2)
    return Task([PromptPair(clean, other, clean[0], other[0]) for clean, other in permutations if clean[0] != other[0]])


def test_provenance_records_package_version(model):
    expected = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert circuits.summarize(model, planted.build_task(4)).provenance.versions["lens-circuits"] == expected


def test_saved_result_reports_pairs_dropped_by_alignment(model, tmp_path):
    task = planted.build_task(24)
    with pytest.warns(UserWarning, match="1 of 25 pairs"):
        aligned_task = task.replace(pairs=[*task, PromptPair([1, 2, 3], [2, 3], 1, 2)]).aligned(model)
    for result in (circuits.patch(model, aligned_task), circuits.find_circuit(model, aligned_task, method="gradient")):
        assert "1 of 25 pairs" in render_saved_report(result, tmp_path)
    assert "of 25 pairs" not in repr(circuits.patch(model, task))


def test_saved_result_reports_pairs_dropped_by_split(model, tmp_path):
    task = build_permutation_task()
    with pytest.warns(UserWarning, match="pairs whose two prompts"):
        results = [
            circuits.find_circuit(model, task, method="gradient"),
            circuits.evaluate(model, task.split()[-1], planted.HEADS),
            circuits.compare({"a": model, "b": model}, task, method="patching", splits=2),
        ]
    for result in results:
        assert "pairs whose two prompts" in render_saved_report(result, tmp_path)


def test_filtered_warning_is_stored_once_in_notes(model, monkeypatch):
    monkeypatch.setattr(sweep, "check_gap_on_first_batch", lambda *_: circuits.config.emit_warning("A new warning."))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert circuits.patch(model, planted.build_task(4)).headline().count("A new warning.") == 1


def test_unmet_criterion_is_noted_only_in_corresponding_circuit(model, monkeypatch):
    monkeypatch.setattr(ranking_methods, "HEAD_STEPS", 10)
    settings = {"held_out": False, "seed": 0, "method": "gradient", "stability": 0, "by_position": False}
    criteria = [Criterion(DEFAULT_TARGET, None), Criterion(DEFAULT_TARGET, 1e-4)]
    with pytest.warns(UserWarning, match="No circuit of at most 2 heads"):
        passing_circuit, failing_circuit = find_circuits(
            model, planted.build_task(8), "head", criteria, layers=None, max_size=2, **settings
        )
    assert not passing_circuit.collect_notes()
    assert failing_circuit.collect_notes()[0].startswith("No circuit of at most 2 heads")


def test_circuit_size_from_sparse_grid_is_labelled_upper_bound(model, tmp_path):
    task = planted.build_task(16)
    effects = circuits.patch(model, task)
    curve = circuits.explained_effect(model, task, effects, sizes=[1, 5, 8])
    assert "The size 5 is an upper bound, since 4 smaller sizes were not scored." in render_saved_report(
        curve, tmp_path
    )
    assert "upper bound" not in repr(circuits.explained_effect(model, task, effects))
    comparison = circuits.compare({"a": model, "b": model}, task, method="patching", splits=2)
    assert "upper bound" not in repr(comparison)
    (panel,) = comparison.panels
    sparse_grid_panel = replace(panel, curves=panel.curves | {"b": curve})
    assert "b: The size 5 is an upper bound" in repr(replace(comparison, panels=(sparse_grid_panel,)))


def test_mib_scores_on_training_pairs_are_labelled_in_sample(model, tmp_path):
    ranking_task, held_out_task = planted.build_task(16).split((1, 1))
    effects = circuits.attribute(model, ranking_task)
    report = render_saved_report(circuits.mib_scores(model, ranking_task, effects), tmp_path)
    assert f"{len(ranking_task)} of the {len(ranking_task)} scored pairs also produced the ranking" in report
    held_out_scores = circuits.mib_scores(model, held_out_task, effects)
    assert "held-out pairs" in held_out_scores.headline()[0]
    assert "in-sample" not in repr(held_out_scores)
