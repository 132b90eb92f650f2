"""Tests `explained_effect` and the sizes that a `Curve` reports."""

import numpy as np
import pytest
import tiny
from circuit_tasks import build_oriented_task
from hypothesis import given
from hypothesis import strategies as st

import circuits
from circuits import Circuit
from circuits.discovery import curves


@pytest.fixture(scope="module")
def edge_effects(tiny_model):
    return circuits.attribute(tiny_model, build_oriented_task(tiny_model, 8))


@pytest.fixture(scope="module")
def exhaustive_curve(tiny_model, edge_effects):
    return circuits.explained_effect(tiny_model, build_oriented_task(tiny_model, 8), edge_effects, held_out=False)


def test_curve_uses_disjoint_training_and_test_pairs(tiny_model):
    task = build_oriented_task(tiny_model, 16)
    effects = circuits.patch(tiny_model, task)
    curve = circuits.explained_effect(tiny_model, task, effects)
    ranking_task, evaluation_task = task.split((1, 1))
    order = circuits.patch(tiny_model, ranking_task).top(12).index
    expected = [circuits.evaluate(tiny_model, evaluation_task, Circuit(order[:size])).explained for size in range(13)]
    assert curve.sample == "held-out"
    assert curve.order == tuple(order)
    np.testing.assert_allclose(curve.explained, expected, atol=1e-4)

    is_above = np.array(expected) >= 0.5
    assert curve.size_at(0.5) == is_above.argmax()
    assert curve.size_at(9) is None
    assert curve.stable_size_at(0.5) == np.flatnonzero(~is_above).max() + 1
    assert circuits.explained_effect(tiny_model, task, effects, held_out=False).sample == "in-sample"


@pytest.mark.parametrize("level", ["head", "edge"])
def test_per_prompt_ranking_matches_separate_evaluations(get_model_and_reference, backend, level):
    model = get_model_and_reference("llama")[0]
    task = tiny.build_task(3)
    effects = circuits.attribute(model, task, level)
    size = len(effects) // 2
    curve = circuits.explained_effect(model, task, effects, ranking="prompt", sizes=[size])
    for index in range(len(task)):
        top_indices = np.argsort(-np.abs(effects.per_prompt[:, index]), kind="stable")[:size]
        circuit = Circuit(np.array(effects.names)[top_indices].tolist())
        expected = circuits.evaluate(model, task, circuit).circuit[index]
        assert curve.scores[0, index] == pytest.approx(expected, abs=1e-4)
    assert curve.sample == "in-sample"


@pytest.mark.parametrize(("max_exhaustive_size", "is_exact"), [(10, False), (100, True)])
def test_geometric_grid_is_refined_to_unit_width_at_threshold(
    tiny_model, edge_effects, exhaustive_curve, monkeypatch, max_exhaustive_size, is_exact
):
    monkeypatch.setattr(curves, "MAX_EXHAUSTIVE_SIZE", max_exhaustive_size)
    curve = circuits.explained_effect(tiny_model, build_oriented_task(tiny_model, 8), edge_effects, held_out=False)
    assert len(curve.sizes) < len(exhaustive_curve.sizes) == len(edge_effects) + 1
    assert curve.size_at() - 1 in curve.sizes
    assert curve.size_at() >= exhaustive_curve.size_at()
    if is_exact:
        assert curve.size_at() == exhaustive_curve.size_at()


def test_size_at_warns_if_previous_size_was_not_evaluated(tiny_model, edge_effects):
    task = build_oriented_task(tiny_model, 8)
    curve = circuits.explained_effect(tiny_model, task, edge_effects, held_out=False, sizes=[0, 262])
    with pytest.warns(UserWarning, match="upper bound"):
        curve.size_at()


@given(errors=st.lists(st.floats(0, 1), min_size=2, max_size=9), max_error=st.floats(0.01, 0.99))
def test_size_at_error_is_first_size_with_no_later_violation(errors, max_error):
    expected = next((size for size in range(len(errors)) if max(errors[size:]) <= max_error), np.nan)
    actual = curves.interpolate_sizes_at_error(np.arange(len(errors)), np.array([errors]), max_error)[0]
    np.testing.assert_equal(actual, expected)


def test_size_at_error_interpolates_linearly_in_log_size():
    assert curves.interpolate_sizes_at_error(np.array([0, 10, 1000]), np.array([[1, 0.3, 0.1]]), 0.2)[0] == 100
