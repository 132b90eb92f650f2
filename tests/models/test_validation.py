"""Test that model validation distinguishes an incorrect forward pass from rounding error."""

import copy
from dataclasses import replace

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from model_fixtures import compute_clean_logit_differences

import circuits
from circuits.engine import model_runtime
from circuits.models.bridges import build_bridge
from circuits.models.validation import compute_relative_error
from circuits.nn.upcasting import Float32Arithmetic


def inject_network_fault(monkeypatch, transform_network):
    """Apply `transform_network` to each network that the runtime builds, and clear the validation cache."""
    build_network = model_runtime.build_network
    monkeypatch.setattr(model_runtime, "build_network", lambda *args: transform_network(build_network(*args)))
    monkeypatch.setattr(model_runtime, "_validation_cache", {})


def build_unmerged_lora_model(family, target_modules, dtype=torch.float32):
    config = peft.LoraConfig(r=2, target_modules=target_modules, fan_in_fan_out=family == "gpt2")
    module = peft.inject_adapter_in_model(config, tiny.build_hugging_face_model(family))
    generator = torch.Generator().manual_seed(0)
    for name, weight in module.named_parameters():
        if "lora_" in name:
            weight.data = 0.25 * torch.randn(weight.shape, generator=generator)
    return module.to(dtype).eval()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["gpt2", "pythia", "gemma2", "mixtral"])
@torch.no_grad()
def test_float32_arithmetic_matches_float32_copy(family, dtype):
    module = tiny.build_hugging_face_model(family).to(dtype).eval()
    ids = torch.arange(3, 12)[None]
    with Float32Arithmetic():
        actual = module(ids).logits
    torch.testing.assert_close(actual, copy.deepcopy(module).float()(ids).logits, atol=1e-5, rtol=1e-5)
    assert {weight.dtype for weight in module.parameters()} == {dtype}


def test_relative_error_measures_constant_shift_against_raw_logits():
    expected = torch.randn(4, 1000, generator=torch.Generator().manual_seed(0)) - 100
    assert compute_relative_error(expected + 0.5, expected) == pytest.approx(0.005, rel=0.01)
    assert compute_relative_error(expected + 0.1 * (expected + 100), expected) == pytest.approx(0.1, rel=0.01)


def test_validation_detects_error_below_bfloat16_rounding(monkeypatch):
    def perturb_attention_scale(network):
        first_block, *other_blocks = network.blocks
        attention = replace(first_block.attention, scale=1.05 * first_block.attention.scale)
        return replace(network, blocks=(replace(first_block, attention=attention), *other_blocks))

    inject_network_fault(monkeypatch, perturb_attention_scale)
    model = build_bridge(tiny.build_hugging_face_model("llama").bfloat16(), "half")
    assert "logits differ" in circuits.summarize(model, tiny.build_task()).provenance.engine


def test_validation_input_includes_longest_prompt(monkeypatch):
    """A missing sliding window changes the logits only on prompts that exceed the window size."""

    def remove_sliding_windows(network):
        blocks = (replace(block, attention=replace(block.attention, sliding_window=None)) for block in network.blocks)
        return replace(network, blocks=tuple(blocks))

    inject_network_fault(monkeypatch, remove_sliding_windows)
    model = tiny.build_model("mistral")
    short_task = tiny.build_task(lengths=(4, 5))
    mixed_task = short_task.replace(pairs=[*short_task, *tiny.build_task(1, lengths=(12, 12)), *short_task])
    assert circuits.patch(model, short_task).provenance.engine == "fast"
    assert "logits differ" in circuits.patch(model, mixed_task).provenance.engine


def test_validation_accepts_large_logit_offset_in_bfloat16(backend):
    module = tiny.build_hugging_face_model("gpt2")
    module.lm_head.weight = torch.nn.Parameter(module.lm_head.weight.detach() + 1)
    module.transformer.ln_f.bias.data -= 8
    summary = circuits.summarize(build_bridge(module.bfloat16(), "shifted"), tiny.build_task())
    assert summary.provenance.engine == ("fast" if backend == "fast" else "hooks (asked for in settings)")


@pytest.mark.transformer_lens
def test_bfloat16_model_computes_metric_in_float32_and_reports_noise_floor(backend):
    observed_dtypes = set()

    def record_logit_dtype(logits, pairs):
        observed_dtypes.add(logits.dtype)
        return logits[:, 0, 7]

    bfloat16_model = build_bridge(tiny.build_hugging_face_model("llama").bfloat16(), "half")
    float32_model = tiny.build_model("llama")
    task = tiny.orient_pairs(float32_model, tiny.build_task(16))
    effects = circuits.patch(bfloat16_model, task)
    assert effects.provenance.dtype == "bfloat16"
    assert effects.provenance.engine.startswith(backend)
    np.testing.assert_allclose(effects.values, circuits.patch(float32_model, task).values, atol=0.03)
    assert 1e-3 < effects.provenance.noise_floor < 0.1
    assert np.isfinite(circuits.attribute(bfloat16_model, task.replace(metric=record_logit_dtype)).values).all()
    assert observed_dtypes == {torch.float32}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained_bfloat16_error_is_bounded_by_noise_floor(pretrained, name):
    float32_model = pretrained(name)
    task = circuits.tasks.ioi(float32_model, 2)
    effects = circuits.patch(circuits.load_model(name, device="cpu", dtype="bfloat16"), task, layers=[-3])
    error = np.abs(effects.values - circuits.patch(float32_model, task, layers=[-3]).values).max()
    assert effects.provenance.engine == "fast"
    assert 0 < error < 3 * effects.provenance.noise_floor


@pytest.mark.transformer_lens
def test_replaced_activation_module_falls_back_to_hooks():
    model = tiny.build_model()
    task = tiny.build_task()
    circuits.patch(model, task)
    model.blocks[0].mlp.original_component.act = torch.nn.Tanh()
    assert "logits differ" in circuits.patch(model, task).provenance.engine


@pytest.mark.transformer_lens
@pytest.mark.parametrize(
    ("family", "target_modules", "dtype"),
    [
        ("gpt2", ["c_attn"], torch.float32),
        ("pythia", ["query_key_value", "dense"], torch.float32),
        ("llama", ["v_proj", "o_proj"], torch.bfloat16),
    ],
)
def test_unmerged_lora_applies_only_while_enabled(family, target_modules, dtype):
    task = tiny.build_task()
    expected = {
        True: compute_clean_logit_differences(build_unmerged_lora_model(family, target_modules, dtype), task),
        False: compute_clean_logit_differences(tiny.build_hugging_face_model(family).to(dtype), task),
    }
    assert np.abs(expected[True] - expected[False]).max() > 0.3
    module = build_unmerged_lora_model(family, target_modules, dtype)
    lora_layers = [layer for layer in module.modules() if hasattr(layer, "lora_A")]
    model = build_bridge(module, "tuned")
    tolerance = 1e-4 if dtype == torch.float32 else 0.1
    for is_enabled in (True, False, True):
        for layer in lora_layers:
            layer.enable_adapters(is_enabled)
        np.testing.assert_allclose(circuits.summarize(model, task).clean, expected[is_enabled], atol=tolerance)


@pytest.mark.transformer_lens
def test_hook_backend_rejects_lora_on_fused_projection():
    model = build_bridge(build_unmerged_lora_model("gpt2", ["c_attn"]), "tuned")
    with circuits.settings(hooks=True), pytest.raises(ValueError, match="ignores the LoRA"):
        circuits.patch(model, tiny.build_task())


@pytest.mark.transformer_lens
def test_hugging_face_logits_take_precedence_over_bridge_logits():
    def build_unscaled_gpt2():
        config = tiny.CONFIGS["gpt2"]()
        config.scale_attn_weights = False
        return tiny.randomise_weights(transformers.GPT2LMHeadModel(config), 0)

    model = build_bridge(build_unscaled_gpt2(), "unscaled")
    task = tiny.build_task()
    expected = compute_clean_logit_differences(build_unscaled_gpt2(), task)
    np.testing.assert_allclose(circuits.summarize(model, task).clean, expected, atol=1e-4)
    with circuits.settings(hooks=True), pytest.raises(ValueError, match="bridge.*Hugging Face model.*logits differ"):
        circuits.summarize(model, task)


@pytest.mark.transformer_lens
def test_fused_projection_edit_after_bridging_is_rejected():
    module = tiny.build_hugging_face_model("pythia")
    fused_projection = module.gpt_neox.layers[1].attention.query_key_value
    model = build_bridge(module, "tiny")
    fused_projection.weight.data *= 2
    with pytest.raises(ValueError, match="Layer 1's fused query-key-value weights were edited"):
        circuits.patch(model, tiny.build_task())


@pytest.mark.transformer_lens
@pytest.mark.parametrize(("fault", "message"), [("uncalled", "never called its hook"), ("ignored", "ignores edits")])
def test_ineffective_hook_point_is_rejected(fault, message):
    model = tiny.build_model("gptj")
    for block in model.blocks:
        hook_point = block.attn.v.hook_out

        def discard_hook_output(value, call_hooks=hook_point._call_impl):
            if fault == "ignored":
                call_hooks(value)
            return value

        hook_point._call_impl = discard_hook_output
    with pytest.raises(ValueError, match=message):
        circuits.patch(model, tiny.build_task(), "v")


@pytest.mark.parametrize("function", [lambda model, task: circuits.patch(model, task, top=3), circuits.attribute])
def test_nan_gradient_is_rejected(get_model_and_reference, function):
    def compute_metric_with_nan_gradient(logits, pairs):
        return logits[:, 0, 5] + (0 * logits[:, 0, 6]).sqrt()

    model, _ = get_model_and_reference()
    with pytest.raises(ValueError, match="gradient is NaN"):
        function(model, tiny.build_task(metric=compute_metric_with_nan_gradient))
