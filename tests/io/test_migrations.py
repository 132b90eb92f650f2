"""Loading of files from earlier releases. The fixtures in tests/saved must never be regenerated."""

import json
from dataclasses import replace

import planted
import pytest
from repository_paths import SAVED_DIRECTORY

import circuits
from circuits import PromptPair, Task
from circuits.results.columns import NAME_COLUMNS


def read_stored_fields(path):
    """Return the encoded fields of the result in the JSON file at `path`."""
    return json.loads(path.read_text())["header"]["fields"]


@pytest.mark.parametrize("path", sorted(SAVED_DIRECTORY.glob("*.json")), ids=lambda path: path.stem)
def test_saved_result_fixture_reproduces_saved_table(path):
    result = circuits.load(path)
    expected = path.with_suffix(".csv").read_text()
    # The raw change, and the columns that are parsed from member names, were added after some fixtures were written.
    added_columns = [name for name in (*NAME_COLUMNS, "change") if name not in expected.partition("\n")[0].split(",")]
    assert result.to_frame().drop(columns=added_columns, errors="ignore").round(6).to_csv() == expected
    figure = result.plot()
    assert figure.data or figure.layout.annotations


@pytest.mark.parametrize("path", sorted((SAVED_DIRECTORY / "1-tasks").iterdir()), ids=lambda path: path.name)
def test_version_1_task_file_loads_original_pairs(path):
    pairs = [
        PromptPair("[1, 2]", "=a", "4.0", ["nan", "(1, 2)"], positions={"S": 0}, template="t"),
        PromptPair([1, 2], [1, 3], 4, [[5, 6]]),
        PromptPair("a\nb", "c", "[]", "nan"),
    ]
    assert Task.from_file(path) == Task(pairs, name="old", metric="logprob", bos=False)


def test_missing_model_dimensions_remain_unrecorded_after_saving(tmp_path):
    original_path = SAVED_DIRECTORY / "1-heads.json"
    effects = circuits.load(original_path)
    assert {"linear_layers", "n_experts", "head_sizes"} <= set(effects.shape.unrecorded_fields)
    assert "n_layers" not in effects.shape.unrecorded_fields
    effects.save(tmp_path / "a.json")
    assert read_stored_fields(tmp_path / "a.json")["shape"] == read_stored_fields(original_path)["shape"]


def test_renamed_field_is_saved_under_stored_name(tmp_path):
    circuits.load(SAVED_DIRECTORY / "1-importance.json").save(tmp_path / "a.json")
    _, masking = read_stored_fields(tmp_path / "a.json")["maskings"]["items"][0]
    assert list(masking["fields"]) == ["heads", "chosen", "random", "clusters"]


def test_select_replaces_legacy_rounding_note():
    provenance = circuits.patch(planted.build_model(), planted.build_task(8)).provenance
    note = 'Rounding here moves shares on the order of 1e-02. For more digits, use dtype="float64".'
    (actual,) = replace(provenance, noise_floor=0.01, notes=(note,)).select(range(8)).notes
    assert actual.startswith("Rounding here changes normalized effects on the order of 1e-02.")
