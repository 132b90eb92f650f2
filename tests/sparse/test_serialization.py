"""Tests saving and loading sparse models, including files from released versions."""

import json

import numpy as np
import pytest
import tiny
from repository_paths import SAVED_DIRECTORY
from sparse_training import TOKEN_IDS

import circuits
from circuits.io.storage import read_bundle


@pytest.mark.parametrize("gate", ["weight", "score"])
def test_format_version_1_model_reproduces_logits(gate):
    directory = SAVED_DIRECTORY / "1-training"
    expected = json.loads((directory / "logits.json").read_text())[gate]
    model = circuits.load_model(directory / gate, base=tiny.build_model())
    np.testing.assert_allclose(model(TOKEN_IDS[:1])[0, -1].detach(), expected, atol=1e-5)


def test_format_version_2_model_reproduces_logits():
    directory = SAVED_DIRECTORY / "2-training"
    expected = json.loads((directory / "expected.json").read_text())["ids"]["logits"]
    model = circuits.load_model(directory / "ramp", base=tiny.build_model())
    np.testing.assert_allclose(model(TOKEN_IDS[:1])[0, -1].detach(), expected, atol=1e-5)


def test_saved_header_contains_all_format_version_2_keys(sparse_model, tmp_path):
    expected, _ = read_bundle(SAVED_DIRECTORY / "2-training" / "ramp" / "sparse.safetensors", "sparse model")
    actual, _ = read_bundle(circuits.save_model(sparse_model, tmp_path) / "sparse.safetensors", "sparse model")
    assert actual.keys() >= expected.keys()


def test_existing_file_wrong_base_and_modified_weights_are_rejected(dense_model, tmp_path):
    model = circuits.add_gates(dense_model)
    circuits.save_model(model, tmp_path)
    with pytest.raises(ValueError, match="already contains a sparse model"):
        circuits.save_model(model, tmp_path)
    with pytest.raises(ValueError, match="adapter for another base model"):
        circuits.load_model(tmp_path, base=tiny.build_model(seed=1))
    with pytest.raises(ValueError, match="not sparse"):
        circuits.save_model(dense_model, tmp_path / "dense")
    with pytest.raises(ValueError, match="already sparse"):
        circuits.sparsify(model, TOKEN_IDS)
    model.embed.original_component.weight.data[3] *= 1.01
    with pytest.raises(ValueError, match="weights changed"):
        circuits.save_model(model, tmp_path / "edited")
