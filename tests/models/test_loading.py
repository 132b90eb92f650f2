"""Test how `load_model` resolves sparse models, their base models and devices."""

import pytest
import tiny
from model_fixtures import TEST_IDS, save_tiny_llama

import circuits


@pytest.mark.transformer_lens
def test_directory_with_bundled_model_name_requires_explicit_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base_model = circuits.load_model(tiny.build_hugging_face_model("gpt2"))
    sparse_model = circuits.add_gates(base_model)
    directory = circuits.save_model(sparse_model, "gpt2-sparse")
    with pytest.raises(ValueError, match=r'Write "\./gpt2-sparse" for the directory'):
        circuits.load_model("gpt2-sparse", base=base_model)
    for source in ("./gpt2-sparse", directory):
        assert circuits.load_model(source, base=base_model)(TEST_IDS).equal(sparse_model(TEST_IDS))


@pytest.mark.transformer_lens
def test_sparse_model_requires_base_model_with_identical_weights(tmp_path):
    edited_model = circuits.load_model(save_tiny_llama(tmp_path / "dense"))
    edited_model.blocks[1].mlp.out.weight.data /= 2
    sparse_model = circuits.add_gates(edited_model)
    directory = circuits.save_model(sparse_model, tmp_path / "sparse")
    with pytest.raises(ValueError, match="adapter for another base model"):
        circuits.load_model(directory)
    assert circuits.load_model(directory, base=edited_model)(TEST_IDS).equal(sparse_model(TEST_IDS))
    with pytest.raises(ValueError, match="copied unchanged"):
        circuits.load_model(directory, base=edited_model, dtype="bfloat16")


def test_mps_device_is_rejected():
    with pytest.raises(ValueError, match="MPS"):
        circuits.load_model("gpt2", device="mps")
