"""Tests `write_submission`."""

import pytest

import circuits


@pytest.fixture(scope="module")
def edge_effects(planted_model, planted_task):
    return circuits.attribute(planted_model, planted_task)


@pytest.mark.parametrize(("key", "message"), [("ioi_gpt2", "2 layers"), ("sums_gpt2", "task"), ("ioi_bert", "model")])
def test_invalid_key_raises_before_any_file_is_written(edge_effects, tmp_path, key, message):
    with pytest.raises(ValueError, match=message):
        circuits.write_submission(tmp_path, {"ioi_interpbench": edge_effects, key: edge_effects})
    assert not list(tmp_path.iterdir())


def test_submission_rejects_head_effects(planted_model, planted_task, tmp_path):
    head_effects = circuits.attribute(planted_model, planted_task, "head")
    with pytest.raises(ValueError, match="a score for each edge"):
        circuits.write_submission(tmp_path, {"ioi_interpbench": head_effects})
    assert not list(tmp_path.iterdir())


def test_submission_writes_scores_to_normalized_path(planted_model, edge_effects, tmp_path):
    (path,) = circuits.write_submission(tmp_path, {"IOI_interpbench": edge_effects})
    assert path == tmp_path / "ioi_interpbench/importances.json"
    assert circuits.read_graph(path, planted_model).scores.tolist() == edge_effects.values.tolist()
