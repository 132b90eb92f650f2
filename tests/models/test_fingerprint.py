"""Test that changes to a model's weights, config, hooks or code invalidate cached, saved and resumed results."""

from importlib import import_module

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from model_fixtures import TEST_IDS, compute_clean_logit_differences, save_tiny_llama

import circuits
from circuits.cli import main
from circuits.models.bridges import build_bridge
from circuits.models.fingerprint import compute_fingerprint

IN_PLACE_EDITS = {
    "negate": lambda weight: weight.view(-1)[: max(weight.numel() // 2, 1)].neg_(),
    "halve": lambda weight: weight.view(-1)[: max(weight.numel() // 2, 1)].div_(2),
    "flip": lambda weight: weight.copy_(weight.flip(0)),
    "roll": lambda weight: weight.copy_(weight.roll(1, -1)),
}


def negate_output_rows(model):
    model.blocks[0].attn.o.weight.data[:16] *= -1


def shrink_sliding_window(model):
    model.original_model.config.sliding_window = 3


@pytest.mark.slow
@given(
    family=st.sampled_from(["gpt2", "llama", "pythia"]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    tensor_index=st.integers(0, 999),
    edit_name=st.sampled_from(list(IN_PLACE_EDITS)),
)
def test_in_place_edit_invalidates_cache_or_is_rejected(family, dtype, tensor_index, edit_name):
    model = build_bridge(tiny.build_hugging_face_model(family).to(dtype), "tiny")
    task = tiny.build_task(3)
    circuits.summarize(model, task)
    all_tensors = (*model.parameters(), *model.buffers())
    tensors = [tensor for tensor in all_tensors if tensor.is_floating_point() and tensor.is_contiguous()]
    IN_PLACE_EDITS[edit_name](tensors[tensor_index % len(tensors)].data)
    try:
        actual = circuits.summarize(model, task).clean
    except ValueError as error:
        assert "fused query-key-value weights were edited" in str(error)
        return
    circuits.clear_cache()
    np.testing.assert_array_equal(actual, circuits.summarize(model, task).clean)
    expected = compute_clean_logit_differences(model, task)
    reference_rounding_error = np.abs(expected - compute_clean_logit_differences(model.float(), task)).max()
    tolerance = 1e-4 if dtype == torch.float32 else 0.15
    np.testing.assert_allclose(actual, expected, atol=tolerance + reference_rounding_error)


@pytest.mark.parametrize(
    "edit_weight",
    [
        lambda weight: weight.data[:6].zero_(),
        lambda weight: weight.data.copy_(weight.data.flip(0)),
        lambda weight: weight.data.copy_(weight.data.flip(1)),
        lambda weight: setattr(weight, "data", weight.data * 2),
    ],
)
def test_weight_change_invalidates_cache(edit_weight):
    cached_model = tiny.build_model()
    uncached_model = tiny.build_model()
    task = tiny.build_task()
    original_effects = circuits.patch(cached_model, task).values
    for model in (cached_model, uncached_model):
        edit_weight(model.blocks[1].attn.o.original_component.weight)
    actual = circuits.patch(cached_model, task).values
    assert np.abs(actual - original_effects).max() > 0.01
    np.testing.assert_allclose(actual, circuits.patch(uncached_model, task).values, atol=1e-5)


def test_sign_flip_invalidates_cache_in_bfloat16():
    cached_model, uncached_model = (
        build_bridge(tiny.build_hugging_face_model("llama").bfloat16(), "half") for _ in range(2)
    )
    task = tiny.build_task()
    circuits.patch(cached_model, task)
    negate_output_rows(cached_model)
    negate_output_rows(uncached_model)
    np.testing.assert_array_equal(
        circuits.patch(cached_model, task).values, circuits.patch(uncached_model, task).values
    )


def test_buffer_and_position_changes_invalidate_cache():
    model = tiny.build_model("llama")
    task = tiny.build_task()

    def compute_verified_effects():
        effects = circuits.patch(model, task, by_position="word").values
        circuits.clear_cache()
        np.testing.assert_allclose(effects, circuits.patch(model, task, by_position="word").values, atol=1e-6)
        return effects

    original_effects = compute_verified_effects()
    model.rotary_emb.original_component.inv_freq.data *= 3
    rescaled_effects = compute_verified_effects()
    assert np.abs(rescaled_effects - original_effects).max() > 0.01
    task[0].positions["word"] = -1
    assert np.abs(compute_verified_effects() - rescaled_effects).max() > 0.01


@pytest.mark.transformer_lens
@pytest.mark.parametrize(("family", "name", "value"), [("mistral", "sliding_window", 2), ("olmo", "clip_qkv", 0.3)])
def test_config_change_invalidates_cache(family, name, value):
    model = tiny.build_model(family)
    reference_module = tiny.build_hugging_face_model(family)
    task = tiny.build_task()
    original_metric = circuits.summarize(model, task).clean
    for config in (model.original_model.config, reference_module.config):
        setattr(config, name, value)
    expected = compute_clean_logit_differences(reference_module, task)
    assert np.abs(expected - original_metric).max() > 0.01
    np.testing.assert_allclose(circuits.summarize(model, task).clean, expected, atol=1e-4)


@pytest.mark.transformer_lens
def test_user_hook_is_applied_and_preserved():
    hook_name = "blocks.1.attn.hook_z"
    model = tiny.build_model()
    task = tiny.build_task()
    original_effects = circuits.patch(model, task)
    model.add_hook(hook_name, lambda z, hook: z / 2)
    equivalent_model = tiny.build_model()
    equivalent_model.blocks[1].attn.o.original_component.weight.data /= 2
    hooked_effects = circuits.patch(model, task)
    assert hooked_effects.provenance.engine == "hooks (the model has user-defined hooks)"
    np.testing.assert_allclose(hooked_effects.values, circuits.patch(equivalent_model, task).values, atol=1e-4)
    assert np.abs(hooked_effects.values - original_effects.values).max() > 0.01
    assert len(model.hook_dict[hook_name].fwd_hooks) == 1
    model.reset_hooks()
    assert circuits.patch(model, task).provenance.engine == "fast"


@pytest.mark.transformer_lens
def test_monkeypatched_forward_method_is_applied_without_caching(monkeypatch):
    model = tiny.build_model("llama")
    task = tiny.build_task()
    circuits.summarize(model, task)
    mlp_class = type(model.blocks[0].mlp.original_component)
    original_forward = mlp_class.forward
    closure_state = {}
    monkeypatch.setattr(mlp_class, "forward", lambda self, x: closure_state["gain"] * original_forward(self, x))
    for gain in (1.0, 0.5, 2.0):
        closure_state["gain"] = gain
        actual = circuits.summarize(model, task).clean
        np.testing.assert_allclose(actual, compute_clean_logit_differences(model, task), atol=1e-4)


@pytest.mark.parametrize("is_installed", [True, False])
def test_installer_record_identifies_library_outside_site_packages(tmp_path, monkeypatch, is_installed):
    package = f"external_{is_installed}"
    (tmp_path / f"{package}.py").write_text("def get_zero(self):\n    return 0\n")
    (tmp_path / f"{package}-1.dist-info").mkdir()
    (tmp_path / f"{package}-1.dist-info/RECORD").write_text(f"{package}.{'py' if is_installed else 'pth'},,\n")
    monkeypatch.syspath_prepend(tmp_path)
    model = tiny.build_model("llama")
    mlp_class = type(model.blocks[0].mlp.original_component)
    monkeypatch.setattr(mlp_class, "get_zero", import_module(package).get_zero, raising=False)
    assert (circuits.summarize(model, tiny.build_task()).provenance.engine == "fast") == is_installed


def test_fingerprint_ignores_methods_replaced_by_torch_compile(monkeypatch):
    model = tiny.build_model()
    expected = compute_fingerprint(model)
    for name in ("__init__", "__setstate__"):  # torch.compile replaces these once per process
        monkeypatch.setattr(torch.nn.Module, name, torch.nn.Module.extra_repr)
    assert compute_fingerprint(model) == expected


@pytest.mark.transformer_lens
@pytest.mark.parametrize(
    ("edit_model", "message"), [(negate_output_rows, "weights changed"), (shrink_sliding_window, "config")]
)
def test_save_model_rejects_modified_sparse_model(tmp_path, edit_model, message):
    sparse_model = circuits.add_gates(tiny.build_model("mistral"))
    sparse_model.run_with_cache(TEST_IDS)
    circuits.save_model(sparse_model, tmp_path / "unmodified")
    edit_model(sparse_model)
    with pytest.raises(ValueError, match=message):
        circuits.save_model(sparse_model, tmp_path / "modified")


@pytest.mark.slow
def test_resumed_command_detects_weight_change(tmp_path, monkeypatch):
    def negate_stored_rows(weights):
        weights["model.layers.0.self_attn.o_proj.weight"][:16] *= -1
        return weights

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    task = tiny.build_task(6)
    task.save(tmp_path / "task.json")
    model_directory = save_tiny_llama(tmp_path / "model")
    command = ["patch", str(model_directory), str(tmp_path / "task.json"), "--out", str(tmp_path / "out")]
    with monkeypatch.context() as patch:
        patch.setattr(circuits.Effects, "save", raise_interrupt)
        assert main(command) == 130
    assert list(tmp_path.glob("out/progress-*/part-*"))
    save_tiny_llama(model_directory, negate_stored_rows)
    assert main(command) == 0
    actual = circuits.load(tmp_path / "out" / "effects.safetensors")
    expected = circuits.patch(circuits.load_model(model_directory), task)
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-5)


def test_identical_gated_copies_have_equal_fingerprints():
    """Each gate stores a hook id from a process-wide counter, which must not enter the fingerprint."""
    model = tiny.build_model()
    first, second = (circuits.add_gates(model, bias=1.0) for _ in range(2))
    assert compute_fingerprint(first) == compute_fingerprint(second)
