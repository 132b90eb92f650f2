"""Tests that searches in one batch are independent, and tests the minibatches and the top-k relaxation."""

import numpy as np
import planted
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from mask_learning_runs import build_scorer, learn_mask_logits

import circuits
from circuits.discovery.mask_learner import _relax_top_k
from circuits.discovery.minibatches import draw_minibatches

pytest_plugins = ["fake_gpu"]


@pytest.mark.slow
@pytest.mark.parametrize("level", ["head", "edge"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_batched_searches_match_separate_searches(request, device, level):
    if device == "cuda":
        model = request.getfixturevalue("fake_gpu").move_model(tiny.build_model())
    else:
        model = tiny.build_model()
    scorer = build_scorer(model, level, 12)
    searches = [(0, [0, 1, 2, 3, 4, 5, 6, 7, 8]), (1, [3, 9, 10, 11])]
    actual = learn_mask_logits(scorer, *searches)
    expected = [learn_mask_logits(scorer, search)[0] for search in searches]
    np.testing.assert_allclose(actual, expected, atol=2e-3)
    assert np.abs(actual[0] - actual[1]).max() > 0.1


@pytest.mark.slow
def test_additional_stability_seeds_do_not_change_returned_circuit():
    model = planted.build_model(doubled=True)
    task = planted.build_task(32)
    expected = circuits.find_circuit(model, task, stability=0)
    actual = circuits.find_circuit(model, task, stability=3)
    assert actual == expected
    assert actual.evidence.curve.order[:4] == expected.evidence.curve.order[:4]


@given(pair_count=st.integers(1, 700), row_count=st.sampled_from([8, 40, 256]), step_count=st.integers(1, 60))
def test_minibatches_cover_exactly_selected_pairs(pair_count, row_count, step_count):
    pair_indices = list(range(0, 2 * pair_count, 2))
    pools = [list(range(start, min(start + 64, 2 * pair_count))) for start in range(0, 2 * pair_count, 64)]
    minibatches = draw_minibatches(pair_indices, pools, row_count, step_count, np.random.default_rng(0))
    assert {index for minibatch in minibatches for index in minibatch.pairs} == set(pair_indices)
    for minibatch in minibatches:
        assert len(minibatch.pairs) <= row_count
        assert set(minibatch.pairs) <= set(minibatch.pool)


@given(seed=st.integers(0, 999))
def test_relaxed_top_k_sums_to_k(seed):
    logits = 20 * torch.randn(50, generator=torch.Generator().manual_seed(seed))
    sizes = torch.tensor([1.0, 7.0, 49.0])
    torch.testing.assert_close(_relax_top_k(logits, sizes).sum(1), sizes, atol=0.06, rtol=0)
