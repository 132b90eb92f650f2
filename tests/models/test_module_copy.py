"""Test loading in-memory Hugging Face models, including quantised ones."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from model_fixtures import TEST_IDS, build_two_layer_model, compute_clean_logit_differences

import circuits
from circuits.models.bridges import build_bridge

pytestmark = pytest.mark.transformer_lens


def quantise_model(module, directory, bit_count, **settings):
    """Save `module` to `directory`, and reload it with `bit_count`-bit bitsandbytes weights."""
    module.save_pretrained(directory)
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bit_count}bit": True})
    return transformers.AutoModelForCausalLM.from_pretrained(directory, quantization_config=config, **settings)


def build_quantised_bridge(directory, bit_count):
    module = build_two_layer_model("llama")
    module.model.embed_tokens.weight.data[::3, 5] *= 300  # triggers the outlier decomposition of 8-bit matmuls
    return build_bridge(quantise_model(module, directory, bit_count, device_map="cpu"), "quantised")


@pytest.mark.parametrize("family", ["gpt2", "llama", "mixtral", "gemma3-multimodal"])
def test_load_model_does_not_modify_hugging_face_model(get_model_and_reference, family):
    module = tiny.build_hugging_face_model(family)
    module.set_attn_implementation("sdpa")
    original_logits = module(TEST_IDS).logits
    original_keys = list(module.state_dict())
    original_config = module.config.to_dict()
    task = tiny.build_task(3)
    effects = circuits.patch(circuits.load_model(module.train()), task)
    assert effects.provenance.engine == "fast"
    assert module.training
    assert module.config._attn_implementation == "sdpa"
    assert module.eval()(TEST_IDS).logits.equal(original_logits)
    assert list(module.state_dict()) == original_keys
    assert module.config.to_dict() == original_config
    expected = circuits.patch(get_model_and_reference(family)[0], task)
    np.testing.assert_allclose(effects.per_prompt, expected.per_prompt, atol=1e-4)


@pytest.mark.parametrize("bit_count", [8, 4])
def test_quantised_model_matches_hugging_face_logits(bit_count, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
    config = transformers.LlamaConfig(**tiny.CONFIGS["llama"]().to_diff_dict() | sizes)
    module = tiny.randomise_weights(transformers.LlamaForCausalLM(config), 0)
    quantised_module = quantise_model(module, tmp_path, bit_count, attn_implementation="eager")
    task = tiny.build_task(2)
    summary = circuits.summarize(circuits.load_model(quantised_module), task)
    assert summary.provenance.engine.startswith("hooks")
    assert summary.clean[0] == pytest.approx(compute_clean_logit_differences(quantised_module, task[:1])[0], abs=1e-3)


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
def test_8_bit_model_is_batch_independent_and_copyable(tmp_path):
    model = build_quantised_bridge(tmp_path, 8)
    task = tiny.build_task(6, lengths=(6, 6))
    expected = circuits.patch(model, task, layers=0).per_prompt
    with circuits.settings(batch_size=1):
        np.testing.assert_allclose(circuits.patch(model, task, layers=0).per_prompt, expected, atol=1e-5)
    ids = torch.arange(3, 11)[None]
    torch.testing.assert_close(circuits.add_gates(model, gate="weight", bias=np.inf)(ids), model(ids))


def test_4_bit_attribution_has_nonzero_gradients_or_is_rejected(tmp_path):
    model = build_quantised_bridge(tmp_path, 4)
    try:
        estimates = circuits.attribute(model, tiny.build_task(4), "node")
    except ValueError as error:
        assert "No gradient flows through this model's quantised weights" in str(error)
    else:
        assert np.abs([estimates[f"a0.h{head}"] for head in range(4)]).min() > 0
