"""Tests that the adaptive size grid of `compare` gives the values and sizes of the full grid."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mask_learning_runs import build_scorer

from circuits.comparison.size_ratios import ERROR_LEVELS
from circuits.comparison.split_curves import COARSE_STRIDE, _select_fine_sizes, compute_split_curves
from circuits.discovery.curves import build_size_grid, interpolate_sizes_at_error


@given(seed=st.integers(0, 999))
def test_adaptive_grid_gives_sizes_of_full_grid_for_decreasing_errors(seed):
    grid = build_size_grid(144, 6, 1.35)
    rng = np.random.default_rng(seed)
    errors = rng.uniform(0.5, 0.95, (4, len(grid))).cumprod(1) * (np.array(grid) < 144)
    errors_by_size = {size: errors[:, grid.index(size)] for size in [*grid[::COARSE_STRIDE], 144]}
    is_evaluated = np.isin(grid, [*errors_by_size, *_select_fine_sizes(grid, errors_by_size)])
    assert not is_evaluated.all()
    for level in ERROR_LEVELS:
        actual = interpolate_sizes_at_error(np.array(grid)[is_evaluated], errors[:, is_evaluated], level)
        np.testing.assert_array_equal(actual, interpolate_sizes_at_error(np.array(grid), errors, level))


@pytest.mark.parametrize("level", ["head", "edge"])
def test_split_curves_match_separate_evaluation_of_each_prefix(get_model_and_reference, level):
    scorer = build_scorer(get_model_and_reference()[0], level)
    member_count = len(scorer.masks)
    rng = np.random.default_rng(0)
    # All rankings have the same top three members, so that size is evaluated only once.
    orders = [np.append(rng.permutation(3), 3 + rng.permutation(member_count - 3)) for _ in range(4)]
    bipartitions = [([0, 1, 2], [3, 4, 5]), ([0, 2, 5], [1, 3, 4])]
    splits = compute_split_curves(scorer, bipartitions, orders, build_size_grid(member_count, 4, 2), seed=0)
    assert [indices.tolist() for indices in splits.scored] == [[3, 4, 5], [0, 1, 2], [1, 3, 4], [0, 2, 5]]
    for curve, order, pair_indices in zip(splits.curves, orders, splits.scored, strict=True):
        expected = scorer.evaluate_subsets([order[:size] for size in curve.sizes])[:, pair_indices]
        np.testing.assert_allclose(curve.scores, expected, atol=1e-4)
