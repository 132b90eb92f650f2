"""Test each cell of the family table in docs/models.md.

A "yes" must agree with the reference model. A "no" must be rejected with the reason for that feature.
"""

from functools import cache

import family_checks
import numpy as np
import pytest
import tiny
from family_checks import TOLERANCES
from reference_model import ReferenceModel, memoize_baseline_runs
from repository_paths import ROOT

import circuits
from circuits import Circuit

pytestmark = pytest.mark.slow
TASK = tiny.build_task(3, lengths=(7, 11))  # the prompts differ in length, and exceed every sliding window
DOCUMENTED_FAMILIES = [family for family in tiny.CONFIGS if family not in tiny.HOOKS_ONLY_FAMILIES]
FEATURE_CHECKS = {
    "Fast path": family_checks.assert_uses_fast_path,
    "Sweeps": family_checks.assert_sweeps_match,
    "Hooks": family_checks.assert_hook_sweeps_match,
    "Paths": family_checks.assert_path_effects_match,
    "Edges": family_checks.assert_edge_circuits_match,
    "Links": family_checks.assert_link_circuit_matches,
    "Neurons": family_checks.assert_neuron_effects_match,
    "Experts": family_checks.assert_expert_effects_match,
    "Gates": family_checks.assert_gated_model_matches,
    "Read-outs": family_checks.assert_readouts_match,
}
REJECTION_PATTERNS = {
    "Edges": "does not expose",
    "Links": "has no links",
    "Neurons": "mixture of experts has no single neuron layer",
    "Experts": "has no .*expert.* MLPs of 37 neurons",
}
FEATURES = [
    pytest.param(feature, marks=[pytest.mark.transformer_lens] if feature in ("Fast path", "Hooks", "Gates") else [])
    for feature in FEATURE_CHECKS
]


@cache
def build_test_case(family):
    """Return the tiny model of `family`, its reference model, and `TASK` oriented for it."""
    model = tiny.build_model(family)
    reference = memoize_baseline_runs(ReferenceModel(tiny.build_hugging_face_model(family)))
    return model, reference, tiny.orient_pairs(model, TASK)


def read_table_cell(family, feature):
    lines = (ROOT / "docs" / "models.md").read_text().splitlines()
    header, row = (
        next(line for line in lines if line.startswith(f"| {key} |")).split("|") for key in ("Family", family)
    )
    return row[header.index(f" {feature} ")].strip()


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("family", DOCUMENTED_FAMILIES)
def test_feature_support_matches_documented_table(family, feature):
    model, reference, task = build_test_case(family)
    documented_support = read_table_cell(family, feature)
    assert documented_support in ("yes", "no")
    if documented_support == "yes":
        FEATURE_CHECKS[feature](model, reference, task)
    elif feature == "Fast path":
        assert circuits.summarize(model, task).provenance.engine.startswith("hooks (the fast path does not support")
    else:
        with pytest.raises(ValueError, match=REJECTION_PATTERNS[feature]):
            FEATURE_CHECKS[feature](model, reference, task)


@pytest.mark.transformer_lens
def test_linear_attention_layer_is_single_node(backend):
    model, reference, task = build_test_case("qwen3.5")
    assert circuits.patch(model, task).names == tuple(f"a1.h{head}" for head in range(4))
    assert circuits.attribute(model, task, "node").names[:2] == ("a0", "m0")
    actual = circuits.evaluate(model, task, Circuit(["a0", "m0", "a1.h1", "m1", "m2"], "node")).circuit
    ablated_targets = [("attn", 2, None, None), *(("head", 1, head, None) for head in (0, 2, 3))]
    expected = reference.compute_metric_values(
        task, lambda _, clean_ids, corrupt_ids: reference.run_patched(clean_ids, corrupt_ids, ablated_targets)
    )
    np.testing.assert_allclose(actual, expected, **TOLERANCES)
    with pytest.raises(ValueError, match="linear attention, which has no heads"):
        circuits.evaluate(model, task, ["a0.h1"])


@pytest.mark.transformer_lens
@pytest.mark.parametrize("family", ["gemma3", "granite"])
def test_hook_backend_edges_match_reference_with_post_norm_or_residual_scale(family):
    with circuits.settings(hooks=True):
        family_checks.assert_edge_circuits_match(*build_test_case(family))


@pytest.mark.parametrize("family", ["qwen3-next", "gpt-oss", "gemma3"])
def test_circuit_search_plot_and_head_roles_support_model_family(family):
    model, _, _ = build_test_case(family)
    task = tiny.orient_pairs(model, tiny.build_task(32))
    circuit = circuits.find_circuit(model, task, "node", method="gradient", held_out=False)
    assert circuit.faithfulness.explained == pytest.approx(1, abs=0.1)
    assert circuit.plot().to_json()
    assert circuits.head_roles(model).heads == circuits.patch(model, task[:2]).names
