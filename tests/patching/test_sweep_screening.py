"""Tests of sweeps that skip components: gradient screening with `top`, and inactive features."""

import numpy as np
import pytest
import tiny
from invariance_cases import RARE_TOKEN, TokenDetector, get_model, get_task
from patching_checks import assert_nonzero_and_close

import circuits
from circuits.patching import sweep


@pytest.mark.parametrize("site", ["head", "v", "pattern", "neuron"])
def test_exact_rows_of_top_k_sweep_match_full_sweep(get_model_and_reference, backend, site):
    model, _ = get_model_and_reference()
    task = tiny.build_task(6)
    expected = circuits.patch(model, task, site, layers=[1, 2])
    actual = circuits.patch(model, task, site, top=3, layers=[1, 2])
    assert actual.exact.sum() >= 3
    assert actual.top(3)["exact"].all()
    assert_nonzero_and_close(actual.values[actual.exact], expected.values[actual.exact])
    assert actual.top(1).index[0] == expected.top(1).index[0]


@pytest.mark.parametrize(("top", "max_exact_count"), [(4, 9), (10, 20)])
def test_top_k_sweep_limits_exact_evaluations_when_gradients_overestimate(
    get_model_and_reference, monkeypatch, top, max_exact_count
):
    model, _ = get_model_and_reference()
    task = tiny.orient_pairs(model, tiny.build_task(6))
    expected = circuits.patch(model, task, "neuron")
    compute_node_gradients = sweep.compute_node_gradients
    monkeypatch.setattr(sweep, "compute_node_gradients", lambda *args: 50 * compute_node_gradients(*args))
    with pytest.warns(UserWarning, match="Gradients overestimate"):
        actual = circuits.patch(model, task, "neuron", top=top)
    assert actual.exact.sum() == max_exact_count
    assert actual.top(top)["exact"].all()
    np.testing.assert_allclose(actual.values[actual.exact], expected.values[actual.exact], atol=1e-5)
    assert 0.3 < np.linalg.norm(actual.values[~actual.exact]) / np.linalg.norm(expected.values[~actual.exact]) < 3


def test_feature_active_only_on_wrong_answer_tokens_is_measured(backend):
    model = get_model("llama")
    task = get_task("mixed", "llama")
    dictionaries = {"r0": TokenDetector([RARE_TOKEN])}
    expected = circuits.intervene(model, task, {"r0.f0": "zero"}, dictionaries=dictionaries).per_prompt
    actual = circuits.patch(model, task, "feature", ablation="zero", dictionaries=dictionaries).per_prompt[0]
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(actual, expected, atol=1e-5)
