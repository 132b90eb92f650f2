"""Test loading Hugging Face checkpoints from a directory or the Hub."""

import json
import subprocess
import sys

import pytest
import tiny
import torch
from model_fixtures import TEST_IDS, save_tiny_llama

import circuits

pytestmark = pytest.mark.transformer_lens


def save_word_tokenizer(directory):
    tiny.attach_word_tokenizer(tiny.build_model()).tokenizer.save_pretrained(directory)


@pytest.mark.parametrize("family", ["gemma3-multimodal", "qwen3.5-multimodal", "gpt-oss"])
def test_model_from_checkpoint_directory_uses_fast_backend(family, tmp_path):
    module = tiny.build_hugging_face_model(family)
    module.save_pretrained(tmp_path)
    model = circuits.load_model(tmp_path)
    torch.testing.assert_close(model(TEST_IDS), module(TEST_IDS).logits)
    assert circuits.summarize(model, tiny.build_task(2)).provenance.engine == "fast"


def test_loading_multimodal_directory_starts_no_subprocess(tmp_path, monkeypatch):
    module = tiny.build_hugging_face_model("gemma3-multimodal")
    module.save_pretrained(tmp_path)
    save_word_tokenizer(tmp_path)
    circuits.load_model(module)  # triggers lazy imports, which may start unrelated subprocesses
    commands = []

    def block_subprocess(command, *args, **kwargs):
        commands.append(command)
        raise OSError("subprocesses are blocked")

    monkeypatch.setattr(subprocess, "Popen", block_subprocess)
    monkeypatch.setitem(sys.modules, "torchvision", None)
    model = circuits.load_model(tmp_path)
    assert commands == []
    torch.testing.assert_close(model(TEST_IDS), module(TEST_IDS).logits)


@pytest.mark.parametrize("has_tokenizer", [False, True])
@pytest.mark.parametrize(
    ("transform_weights", "message"),
    [
        (
            lambda weights: {key: weight for key, weight in weights.items() if "1.self_attn" not in key},
            "missing keys model.layers.1.self_attn.k_proj",
        ),
        (lambda weights: {f"_orig_mod.{key}": weight for key, weight in weights.items()}, "unexpected keys _orig_mod"),
        (lambda weights: weights | {"v_head.weight": torch.ones(3)}, "unexpected keys v_head.weight"),
    ],
)
def test_missing_or_unexpected_keys_are_rejected(tmp_path, transform_weights, message, has_tokenizer):
    if has_tokenizer:
        save_word_tokenizer(tmp_path)
    with pytest.raises(ValueError, match=message):
        circuits.load_model(save_tiny_llama(tmp_path, transform_weights))


def test_truncated_weights_and_malformed_config_are_rejected(tmp_path):
    weights_path = save_tiny_llama(tmp_path) / "model.safetensors"
    original_bytes = weights_path.read_bytes()
    weights_path.write_bytes(original_bytes[: len(original_bytes) // 2])
    with pytest.raises(ValueError, match="damaged, incomplete"):
        circuits.load_model(tmp_path)
    weights_path.write_bytes(original_bytes)
    (tmp_path / "config.json").write_text("[" * 2000 + "]" * 2000)
    with pytest.raises(ValueError, match="damaged, incomplete"):
        circuits.load_model(tmp_path)


def test_remote_code_is_rejected_without_prompting(tmp_path, monkeypatch):
    config_path = save_tiny_llama(tmp_path) / "config.json"
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    config = json.loads(config_path.read_text()) | {"model_type": "custom", "auto_map": auto_map}
    config_path.write_text(json.dumps(config))
    monkeypatch.setattr("builtins.input", lambda _: pytest.fail("load_model prompted for trust_remote_code."))
    with pytest.raises(ValueError, match="requires remote code, which is never executed"):
        circuits.load_model(tmp_path)


def test_revision_is_rejected_for_directory(tmp_path):
    with pytest.raises(ValueError, match="is a directory, which has no revisions"):
        circuits.load_model(save_tiny_llama(tmp_path), revision="step1000")


@pytest.mark.pretrained
def test_hub_revision_is_recorded_and_unknown_revision_is_rejected():
    model = circuits.load_model("EleutherAI/pythia-70m", revision="main")
    summary = circuits.summarize(model, tiny.build_task(2))
    revision = summary.provenance.revision
    assert revision
    assert revision[:12] in repr(summary)
    assert circuits.add_gates(model).sparse_card.revision == revision
    with pytest.raises(ValueError, match="lists the revision 'no-such-step'"):
        circuits.load_model("EleutherAI/pythia-70m", revision="no-such-step")


def test_gpt2_parameters_are_aligned_and_remain_tied(gpt2):
    """The tensors in GPT-2's checkpoint start at odd byte offsets."""
    assert {weight.data_ptr() % weight.itemsize for weight in gpt2.parameters()} == {0}
    assert gpt2.W_E.data_ptr() == gpt2.W_U.data_ptr()
