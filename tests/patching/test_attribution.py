"""Tests of `attribute` for neurons and links."""

import numpy as np
import planted
import pytest
import tiny
from patching_checks import TOLERANCE

import circuits
from circuits import Circuit
from circuits.components import parse_member


def test_neuron_estimates_sum_to_mlp_estimate(get_model_and_reference, backend):
    model, _ = get_model_and_reference()
    task = tiny.build_task(3)
    neuron_effects = circuits.attribute(model, task, "neuron", layers=1)
    node_effects = circuits.attribute(model, task, "node", layers=1)
    assert len(neuron_effects) == 37
    assert neuron_effects.values.sum() == pytest.approx(node_effects["m1"], abs=1e-3)


def test_link_estimates_match_finite_differences(get_model_and_reference, backend):
    model, reference = get_model_and_reference("llama")
    task = tiny.build_task(3)[2:]
    effects = circuits.attribute(model, task, "link", steps=2, by_position="tokens")
    step = 0.01

    def compute_metric(name, keep_weight, offset):
        weights = dict.fromkeys(effects.members, keep_weight) | {parse_member(name): keep_weight + offset}
        return reference.compute_metric_values(
            task, lambda _, clean_ids, corrupt_ids: reference.run_with_link_weights(clean_ids, corrupt_ids, weights)
        )[0]

    for name in effects.top(3).index:
        derivatives = [
            (compute_metric(name, keep_weight, step) - compute_metric(name, keep_weight, -step)) / (2 * step)
            for keep_weight in (0.25, 0.75)
        ]
        assert effects[name] == pytest.approx(np.mean(derivatives) / (effects.clean - effects.corrupt)[0], rel=0.01)


def test_exact_link_effect_matches_circuit_evaluation(get_model_and_reference, backend):
    model, _ = get_model_and_reference()
    task = tiny.build_task(4)
    effects = circuits.attribute(model, task, "link", check=1)
    all_links = circuits.evaluate(model, task, effects.names)
    np.testing.assert_allclose(all_links.circuit, effects.clean, **TOLERANCE)
    np.testing.assert_allclose(all_links.empty, circuits.evaluate(model, task, []).empty, **TOLERANCE)

    (exact_row,) = np.flatnonzero(effects.exact)
    without_link = circuits.evaluate(model, task, Circuit(effects.names) - [effects.names[exact_row]])
    gap = (effects.clean - effects.corrupt).mean()
    np.testing.assert_allclose(effects.per_prompt[exact_row] * gap, effects.clean - without_link.circuit, **TOLERANCE)


def test_link_attribution_and_comparison_recover_planted_links():
    model = planted.build_model()
    task = planted.build_task(16)
    task = task.replace(pairs=[pair.replace(positions={"first": 0}) for pair in task])
    assert "a1.h2@end<-first" in circuits.attribute(model, task, "link", by_position=True).top(2).index
    frame = circuits.compare({"two": planted.build_model(doubled=True), "one": model}, task, level="link").to_frame()
    assert frame["size"].tolist() == [4, 2]
    assert frame["holding_90%"].tolist() == [4, 2]
