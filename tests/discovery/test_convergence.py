"""Tests early stopping in mask learning, and the mask logits that it returns."""

from collections import defaultdict
from dataclasses import replace

import mask_learning_runs
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from mask_learning_runs import build_scorer, learn_mask_logits

from circuits.discovery import convergence
from circuits.discovery.convergence import ConvergenceMonitor, compute_top_k_overlap
from circuits.discovery.mask_learner import MaskLearner, _get_stop_steps
from circuits.discovery.minibatches import draw_minibatches

pytest_plugins = ["fake_gpu"]


@pytest.fixture
def logit_histories(monkeypatch):
    """Each learner's logits after each of its steps, under a schedule of 50 steps that can stop after 24."""
    schedule = replace(mask_learning_runs.SCHEDULE, step_count=50, can_stop_early=True)
    monkeypatch.setattr(mask_learning_runs, "SCHEDULE", schedule)
    histories = defaultdict(list)
    check_convergence = MaskLearner.check_convergence

    def record_logits(learner):
        histories[learner].append(learner.logits.cpu().numpy().copy())
        check_convergence(learner)

    monkeypatch.setattr(MaskLearner, "check_convergence", record_logits)
    return histories


@given(seed=st.integers(0, 999), sizes=st.lists(st.integers(1, 20), min_size=1))
def test_top_k_overlap_matches_set_intersection(seed, sizes):
    first, second = np.random.default_rng(seed).normal(size=(2, 20))
    expected = np.mean([len(set(np.argsort(-first)[:k]) & set(np.argsort(-second)[:k])) / k for k in sizes])
    assert compute_top_k_overlap(first, second, sizes) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("reversed_steps", "expected_steps"),
    [(range(0), [24, 32, 40, 48]), (range(17, 25), [40, 48]), (range(81), [])],
    ids=["constant", "transient", "far from initial order"],
)
def test_convergence_requires_stable_ranking_similar_to_initial_ranking(reversed_steps, expected_steps):
    logits = torch.zeros(40)
    monitor = ConvergenceMonitor(logits, (2, 20), range(24, 49))
    converged_steps = []
    for step in range(1, 81):
        logits.copy_(torch.arange(40) * (1 if step in reversed_steps else -1))
        monitor.accumulate_logits()
        if monitor.finish_step() is not None:
            converged_steps.append(step)
    assert converged_steps == expected_steps


@pytest.mark.parametrize(
    ("pair_count", "row_count", "expected"),
    [(64, 8, range(24, 49)), (320, 8, range(40, 49)), (640, 8, range(0)), (64, 256, range(0))],
)
def test_stop_steps_follow_one_epoch_and_precede_learning_rate_decay(pair_count, row_count, expected):
    pools = [list(range(start, start + 64)) for start in range(0, pair_count, 64)]
    minibatches = draw_minibatches(list(range(pair_count)), pools, row_count, 80, np.random.default_rng(0))
    assert _get_stop_steps(minibatches) == expected


def test_converged_learner_returns_mean_logits_without_affecting_others(logit_histories, monkeypatch):
    scorer = build_scorer(tiny.build_model(), "head")
    overlaps = iter([1.0, 1.0])
    monkeypatch.setattr(convergence, "compute_top_k_overlap", lambda *_: next(overlaps, 0.0))
    converged, unconverged = learn_mask_logits(scorer, (0, None), (1, None))
    (expected,) = learn_mask_logits(scorer, (1, None))
    histories = list(logit_histories.values())
    assert list(map(len, histories)) == [24, 50, 50]
    np.testing.assert_allclose(converged, np.mean(histories[0][8:], 0), atol=1e-5)
    np.testing.assert_allclose(unconverged, expected, atol=2e-3)


@pytest.mark.slow
def test_replayed_steps_accumulate_logits_without_synchronization(fake_gpu, logit_histories, monkeypatch):
    monkeypatch.setattr(mask_learning_runs, "SCHEDULE", replace(mask_learning_runs.SCHEDULE, step_count=80))
    monkeypatch.setattr(convergence, "compute_top_k_overlap", lambda *_: 1.0)
    (actual,) = learn_mask_logits(build_scorer(fake_gpu.move_model(tiny.build_model()), "head", 4), (0, None))
    (history,) = logit_histories.values()
    assert [graph.replay_count for graph in fake_gpu.graphs] == [23]
    np.testing.assert_allclose(actual, np.mean(history[8:], 0), atol=1e-5)
