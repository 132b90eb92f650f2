"""Tests that pruned circuits are locally minimal."""

import numpy as np
import pytest
from circuit_tasks import build_oriented_task

import circuits
from circuits import Circuit
from circuits.discovery import pruning
from circuits.discovery.criteria import Criterion, ScoredCircuit
from circuits.discovery.scoring import CircuitScorer
from circuits.engine import Scope, TaskRunner


@pytest.mark.parametrize("level", ["head", "edge"])
def test_every_single_removal_violates_acceptance_interval(tiny_model, level):
    task = build_oriented_task(tiny_model, 12)
    circuit = circuits.find_circuit(tiny_model, task, level, held_out=False, target=0.8, method="gradient")

    def is_accepted(members):
        result = circuits.evaluate(tiny_model, task, Circuit(members, level=level))
        gaps = result.full - result.empty
        residuals = result.circuit - result.empty - result.explained * gaps
        standard_error = np.std(residuals, ddof=1) / len(gaps) ** 0.5 / gaps.mean()
        low = 0.8 + min(max(standard_error, 3 * standard_error - 0.1), 0.26)
        high = 1.2 - min(standard_error, 0.02)
        return low <= result.explained <= high

    assert circuit.faithfulness.sample == "in-sample"
    assert is_accepted(circuit)
    assert not any(is_accepted(circuit - [member]) for member in circuit)


@pytest.mark.parametrize("settings", [{"target": 0.8}, {"max_error": 0.3}])
def test_edge_circuit_larger_than_removal_batch_is_locally_minimal(tiny_model, settings):
    task = build_oriented_task(tiny_model, 12)
    circuit = circuits.find_circuit(tiny_model, task, "edge", held_out=False, method="gradient", **settings)
    scorer = CircuitScorer(TaskRunner(tiny_model, task), Scope("edge"), list(circuit))
    criterion = Criterion(settings.get("target", 0.9), settings.get("max_error"))

    def compute_violation(subset):
        metric_values = scorer.evaluate_subsets([subset])[0]
        return ScoredCircuit(subset, metric_values, scorer, criterion, is_in_sample=True).violation

    all_indices = np.arange(len(circuit))
    assert len(circuit) > 2 * pruning.REMOVAL_BATCH_SIZE
    assert compute_violation(all_indices) <= 0
    assert min(compute_violation(np.delete(all_indices, index)) for index in all_indices) > 0
