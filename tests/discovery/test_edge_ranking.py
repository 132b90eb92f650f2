"""Tests the balancing of low-ranked edges."""

import numpy as np
from circuit_tasks import build_oriented_task

from circuits.discovery import edge_ranking
from circuits.discovery.scoring import CircuitScorer
from circuits.engine import Scope, TaskRunner
from circuits.patching.attribution import estimate_effects


def test_interleaving_low_ranked_edges_reduces_deviation_and_preserves_prefix(tiny_model, monkeypatch):
    monkeypatch.setattr(edge_ranking, "TAIL_START", 60)
    scorer = CircuitScorer(TaskRunner(tiny_model, build_oriented_task(tiny_model, 8)), Scope("edge"))

    def compute_mean_deviation(order):
        metric_values = scorer.evaluate_subsets([order[:size] for size in range(140, 262, 10)])
        return np.abs(1 - scorer.compute_explained_effect(metric_values)).mean()

    effects = estimate_effects(scorer.runner, scorer.scope, 1).mean(1) / scorer.gaps.mean()
    biased_order = np.argsort(-np.abs(effects) * np.where(effects > 0, 3, 1))  # ranks positive edges too high
    balanced_order = edge_ranking.interleave_low_ranked_edges(scorer, biased_order)
    assert sorted(balanced_order) == sorted(biased_order)
    assert (balanced_order[:60] == biased_order[:60]).all()
    assert compute_mean_deviation(balanced_order) < 0.7 * compute_mean_deviation(biased_order)
