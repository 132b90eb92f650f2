"""Tests interventions on features and reconstruction errors, against SAELens and against the host activation."""

import numpy as np
import planted
import pytest
import tiny
import torch
from assertions import assert_close
from saelens_coders import (
    FEATURE_COUNT,
    TASK,
    CoordinateCoder,
    build_sae,
    build_transcoder,
    list_dictionary_components,
    run_saelens,
    run_without_error,
)

import circuits

TOLERANCE = 2e-4
HOOK_NAMES = {
    "r1": "blocks.1.hook_resid_pre",
    "r3": "blocks.2.hook_resid_post",
    "m1": "blocks.1.hook_mlp_out",
    "a2": "blocks.2.hook_attn_out",
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:sae_lens")


@pytest.mark.parametrize(
    ("host", "architecture"), [("r1", "standard"), ("r3", "top_k"), ("m1", "jump_relu"), ("a2", "standard")]
)
def test_error_and_feature_ablations_match_saelens(get_model_and_reference, backend, host, architecture):
    model, _ = get_model_and_reference()
    saelens_model = tiny.build_model()
    task = tiny.build_task(3)
    coder = build_sae(HOOK_NAMES[host], architecture=architecture)
    without_error = run_without_error(model, host, coder, task)
    assert_close(without_error, run_saelens(saelens_model, coder, task), TOLERANCE)

    effects = circuits.patch(model, task, "feature", ablation="zero", dictionaries={host: coder})
    top_index = int(np.abs(effects.values[:-1]).argmax())
    keep_mask = torch.arange(FEATURE_COUNT) != top_index
    with coder.hook_sae_acts_post.register_forward_hook(lambda _, __, features: features * keep_mask):
        expected = run_saelens(saelens_model, coder, task)
    edits = {f"{host}.f{top_index}": "zero", f"{host}.error": "zero"}
    actual = circuits.intervene(model, task, edits, dictionaries={host: coder}).scores
    assert_close(actual, expected, TOLERANCE)
    assert (actual - without_error).abs().max() > 0.01


@pytest.mark.parametrize("ablation", ["corrupt", "mean"])
@pytest.mark.parametrize(("host", "is_transcoder"), [("r1", False), ("m1", False), ("m1", True)])
def test_ablating_all_features_and_error_equals_ablating_host_activation(
    get_model_and_reference, backend, host, is_transcoder, ablation
):
    model, _ = get_model_and_reference()
    task = tiny.build_task(4, lengths=(6, 6))
    coder = build_transcoder() if is_transcoder else build_sae(HOOK_NAMES[host])
    edits = {f"{name}@span": ablation for name in list_dictionary_components(host)}
    actual = circuits.intervene(model, task, edits, dictionaries={host: coder}).scores
    assert_close(actual, circuits.intervene(model, task, {f"{host}@span": ablation}).scores, TOLERANCE)


def test_feature_attributions_sum_to_host_attribution_and_correlate_with_exact_patching(
    get_model_and_reference, backend
):
    model, _ = get_model_and_reference()
    dictionaries = {host: build_sae(HOOK_NAMES[host]) for host in ("m1", "r3")}
    task = tiny.orient_pairs(model, tiny.build_task(6))
    attributions = circuits.attribute(model, task, "feature", dictionaries=dictionaries, check=2)
    assert attributions.names[29:32] == ("m1.f29", "m1.error", "r3.f0")
    host_attribution = circuits.attribute(model, task, "node")["m1"]
    assert attributions.estimates[:31].sum() == pytest.approx(host_attribution, abs=1e-3)
    effects = circuits.patch(model, task, "feature", direction="noise", dictionaries=dictionaries)
    assert_close(attributions.per_prompt[attributions.exact], effects.per_prompt[attributions.exact], TOLERANCE)
    assert np.corrcoef(attributions.estimates, effects.values)[0, 1] > 0.8
    assert all(weight.grad is None and weight.requires_grad for weight in dictionaries["m1"].parameters())


def test_dictionaries_at_all_sites_of_one_layer_match_finite_differences(get_model_and_reference):
    model, _ = get_model_and_reference("gemma2")
    hook_names = {"z1": "attn.hook_z", "a1": "attn.hook_out", "mid1": "hook_resid_mid", "m1": "mlp.hook_out"}
    dictionaries = {
        host: build_sae(f"blocks.1.{name}", 40 if host == "z1" else 24) for host, name in hook_names.items()
    }
    task = tiny.orient_pairs(model, tiny.build_task(4, lengths=(6, 6)))
    attributions = circuits.attribute(model, task, "feature", steps=1, check=0, dictionaries=dictionaries)
    assert attributions.plot().to_json()
    step = 0.01
    for host, estimates in zip(hook_names, attributions.estimates.reshape(4, FEATURE_COUNT + 1), strict=True):
        top_index = int(np.abs(estimates[:FEATURE_COUNT]).argmax())
        edits = [{f"{host}.f{top_index}": lambda x, other, size=size: x + size * (other - x)} for size in (step, -step)]
        forward, backward = circuits.intervene(model, task, edits, dictionaries=dictionaries).effect
        assert estimates[top_index] == pytest.approx(float(forward - backward) / (2 * step), rel=0.02)
    expected = circuits.intervene(model, task, ["a1"]).scores
    for host in ("z1", "a1"):
        actual = circuits.intervene(model, task, list_dictionary_components(host), dictionaries=dictionaries).scores
        assert_close(actual, expected, 3e-4)


def test_feature_and_head_edits_apply_in_insertion_order(get_model_and_reference):
    model, _ = get_model_and_reference()
    dictionaries = {"z1": build_sae("blocks.1.attn.hook_z")}
    steering = {"z1.f3": lambda value, _: value + 5}
    ablation = {f"a1.h{head}": "zero" for head in range(4)}
    variants = [ablation, steering | ablation, ablation | steering]
    ablated, ablated_last, steered_last = circuits.intervene(model, TASK, variants, dictionaries=dictionaries).scores
    assert_close(ablated_last, ablated, TOLERANCE)
    assert (steered_last - ablated).abs().max() > 0.01


@pytest.mark.parametrize(("host", "hook_name", "width"), [("z1", "attn.hook_z", 40), ("a1", "attn.hook_out", 24)])
def test_direct_effects_of_feature_and_error_sum_through_post_norm(get_model_and_reference, host, hook_name, width):
    """With one active feature and no decoder bias, that feature and the error sum to the layer's output."""
    model, _ = get_model_and_reference("gemma2")
    coder = build_sae(f"blocks.1.{hook_name}", width)
    coder.b_dec.data.zero_()
    coder.b_enc.data = torch.tensor([9.0] + [-1e3] * (FEATURE_COUNT - 1))

    def compute_direct_logits(name):
        tokens = circuits.top_tokens(model, TASK, name, k=tiny.VOCAB_SIZE, dictionaries={host: coder})
        return tokens.per_prompt[np.argsort(tokens.names)]

    actual = compute_direct_logits(f"{host}.f0") + compute_direct_logits(f"{host}.error")
    assert_close(actual, compute_direct_logits("a1"), 3e-4)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gradient", "mask"])
def test_feature_search_recovers_planted_circuit(method, tmp_path):
    model = planted.build_model()
    task = planted.build_task(96)
    dictionaries = {"r1": CoordinateCoder()}
    circuit = circuits.find_circuit(model, task, "feature", max_error=0.05, method=method, dictionaries=dictionaries)
    assert circuit == {f"r1.f{index}" for index in range(8, 16)}
    assert circuit.plot().to_json()
    circuit.save(tmp_path / "circuit.json")
    loaded_circuit = circuits.load(tmp_path / "circuit.json")
    extended = dictionaries | {"r2": CoordinateCoder()}  # r2 is outside the circuit's scope, so it has no effect
    assert circuits.evaluate(model, task, loaded_circuit, dictionaries=extended).error < 0.05
    with pytest.raises(ValueError, match="need dictionaries"):
        circuits.evaluate(model, task, circuit)
    assert circuits.top_tokens(model, task, "r2.f19", dictionaries=extended).top(1).index[0] == "3"


def test_large_reconstruction_error_adds_note(get_model_and_reference):
    model, _ = get_model_and_reference()
    attributions = circuits.attribute(model, TASK, "feature", dictionaries={"r1": build_sae(HOOK_NAMES["r1"])})
    assert "The dictionary for r1 leaves" in repr(attributions)
