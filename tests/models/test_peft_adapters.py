"""Test that `load_model` reproduces a PEFT model's logits, from the object or from its adapter directory."""

import copy

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from model_fixtures import TEST_IDS, add_random_adapter
from safetensors.torch import load_file, save_file

import circuits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
ADAPTER_CASES = {
    "tied lm_head": ("gemma2", {"target_modules": ["lm_head"]}),
    "tied embedding": ("gpt2", {"target_modules": ["wte"]}),
    "both tied matrices": ("gemma2", {"target_modules": ["embed_tokens", "lm_head"]}),
    "saved lm_head": ("llama", {"modules_to_save": ["lm_head"]}),
    "saved tied lm_head": ("gemma2", {"modules_to_save": ["lm_head"]}),
    "all biases": ("qwen2", {"bias": "all"}),
    "lora bias": ("llama", {"lora_bias": True}),
    "trainable tokens": ("gpt2", {"target_modules": ["c_fc"], "trainable_token_indices": [3, 9]}),
    "multimodal": ("qwen3.5-multimodal", {"target_modules": ["v_proj", "qkv"]}),
}


def add_single_layer_lora(base_model, target_modules=("v_proj", "down_proj"), layer=1, scale=0.3, **settings):
    """Return a `PeftModel` with a LoRA on `target_modules` in `layer`, whose factors are random with std `scale`."""
    config = peft.LoraConfig(r=2, target_modules=list(target_modules), layers_to_transform=[layer], **settings)
    model = peft.get_peft_model(base_model, config)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if "lora_A" in name or "lora_B" in name:
            weight.data = scale * torch.randn(weight.shape, generator=generator)
    return model.eval()


@pytest.mark.transformer_lens
@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("llama", {"use_dora": True}), ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True})],
)
def test_lora_object_directory_and_merged_model_are_equivalent(family, settings, tmp_path):
    tiny.build_hugging_face_model(family).save_pretrained(tmp_path / "base")
    peft_model = add_single_layer_lora(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), **settings)
    peft_model.save_pretrained(tmp_path / "adapter")
    expected = peft_model(TEST_IDS).logits
    base_model = circuits.load_model(tmp_path / "base")
    for source in (peft_model, tmp_path / "adapter", copy.deepcopy(peft_model).merge_and_unload()):
        torch.testing.assert_close(circuits.load_model(source)(TEST_IDS), expected, atol=1e-4, rtol=1e-4)
        effects = circuits.patch(base_model, tiny.build_task(3), "attn", source=source)
        assert effects["a0"] == pytest.approx(0, abs=1e-4)
        assert abs(effects["a1"]) > 0.01
    assert peft_model(TEST_IDS).logits.equal(expected)
    assert (expected - base_model(TEST_IDS)).abs().max() > 0.1
    with peft_model.disable_adapter():
        actual = circuits.load_model(peft_model)(TEST_IDS)
    torch.testing.assert_close(actual, base_model(TEST_IDS), atol=1e-4, rtol=1e-4)


@pytest.mark.transformer_lens
@pytest.mark.parametrize("case", ADAPTER_CASES)
def test_adapter_matches_peft_as_object_and_directory(case, tmp_path):
    family, settings = ADAPTER_CASES[case]
    base_model = tiny.build_hugging_face_model(family)
    base_model.save_pretrained(tmp_path / "base")
    reloaded_model = type(base_model).from_pretrained(tmp_path / "base", attn_implementation="eager")
    peft_model = add_random_adapter(reloaded_model, **settings)
    peft_model.save_pretrained(tmp_path / "adapter")
    expected = peft_model(input_ids=TEST_IDS).logits
    assert (expected - base_model(TEST_IDS).logits).abs().max() > 0.05
    for source in (peft_model, tmp_path / "adapter"):
        torch.testing.assert_close(circuits.load_model(source)(TEST_IDS), expected, atol=2e-4, rtol=1e-4)


def test_text_model_adapter_loads_onto_multimodal_checkpoint(tmp_path):
    tiny.build_hugging_face_model("qwen3.5-multimodal").save_pretrained(tmp_path / "base")
    peft_model = add_random_adapter(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    peft_model.save_pretrained(tmp_path / "adapter")
    actual = circuits.load_model(tmp_path / "adapter")(TEST_IDS)
    torch.testing.assert_close(actual, peft_model(input_ids=TEST_IDS).logits, atol=2e-4, rtol=1e-4)


def test_small_bfloat16_lora_on_tied_lm_head_preserves_embeddings():
    base_model = tiny.build_hugging_face_model("gemma2").bfloat16()
    model = circuits.load_model(add_random_adapter(copy.deepcopy(base_model), scale=0.005, target_modules=["lm_head"]))
    assert model.embed.original_component.weight.equal(base_model.get_input_embeddings().weight)
    assert not model.unembed.original_component.weight.equal(base_model.lm_head.weight)


@pytest.mark.parametrize(("family", "added_count"), [("llama", 2), ("gemma2", 2), ("llama", -3)])
def test_adapter_directory_restores_resized_vocabulary(family, added_count, tmp_path):
    tiny.build_hugging_face_model(family).save_pretrained(tmp_path / "base")
    base_model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", attn_implementation="eager")
    base_model.resize_token_embeddings(tiny.VOCAB_SIZE + added_count, mean_resizing=False)
    peft_model = add_random_adapter(base_model)
    peft_model.save_pretrained(tmp_path / "adapter")
    ids = torch.tensor([[3, tiny.VOCAB_SIZE + added_count - 1, 5]])
    actual = circuits.load_model(tmp_path / "adapter")(ids)
    torch.testing.assert_close(actual, peft_model(input_ids=ids).logits, atol=2e-4, rtol=1e-4)


def test_adapter_without_output_rows_for_added_tokens_is_rejected(tmp_path):
    base_model = tiny.build_hugging_face_model("llama")
    base_model.resize_token_embeddings(tiny.VOCAB_SIZE + 2, mean_resizing=False)
    add_random_adapter(base_model).save_pretrained(tmp_path, save_embedding_layers=True)
    path = tmp_path / "adapter_model.safetensors"
    save_file({key: weight.clone() for key, weight in load_file(path).items() if "lm_head" not in key}, path)
    with pytest.raises(ValueError, match="stores no output embeddings"):
        circuits.load_model(tmp_path, base=tiny.build_hugging_face_model("llama"))


def test_adapter_without_base_name_or_with_missing_key_is_rejected(tmp_path):
    add_single_layer_lora(tiny.build_hugging_face_model("llama")).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="names no base model"):
        circuits.load_model(tmp_path)
    path = tmp_path / "adapter_model.safetensors"
    save_file({key: weight.clone() for key, weight in list(load_file(path).items())[1:]}, path)
    with pytest.raises(ValueError, match="does not match its base"), pytest.warns(UserWarning, match="missing"):
        circuits.load_model(tmp_path, base=tiny.build_hugging_face_model("llama"))


def test_prompt_tuning_adapter_is_rejected():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="PROMPT_TUNING"):
        circuits.load_model(peft.get_peft_model(tiny.build_hugging_face_model("llama"), config))


@pytest.mark.slow
def test_smollm2_lora_is_localised_and_equivalent_across_formats(pretrained, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    base_model = pretrained(name)
    task = circuits.tasks.ioi(base_model, 4)
    module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    peft_model = add_single_layer_lora(module, ["down_proj"], layer=17, scale=0.2)
    peft_model.save_pretrained(tmp_path, save_embedding_layers=False)  # the default queries the Hub

    tuned_model = circuits.load_model(peft_model)
    expected = circuits.summarize(tuned_model, task).clean
    assert np.abs(expected - circuits.summarize(base_model, task).clean).max() > 0.05
    effects = circuits.patch(base_model, task[:1], "mlp", source=tuned_model, layers=range(18))
    assert np.flatnonzero(np.abs(effects.per_prompt).max(1) > 1e-3).tolist() == [17]
    del tuned_model

    for source in (tmp_path, peft_model.merge_and_unload()):
        np.testing.assert_allclose(circuits.summarize(circuits.load_model(source), task).clean, expected, atol=1e-4)
