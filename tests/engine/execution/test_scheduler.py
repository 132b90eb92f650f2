"""Tests that the GPU schedule, which packs many circuits into one pass, reproduces the default schedule."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mask_learning_runs import build_scorer

from circuits.discovery.criteria import Criterion
from circuits.discovery.evidence import sample_connected_edges
from circuits.discovery.pruning import find_minimal_circuit
from circuits.engine.backends.fast import FastBackend


def build_batched_scorer(*args, **kwargs):
    """Build a scorer on the CPU that uses the GPU schedule's pass sizes."""
    scorer = build_scorer(*args, **kwargs)
    scorer.runner.runtime.min_pass_tokens = 10_000
    return scorer


@pytest.fixture
def pass_log(monkeypatch):
    """A list that gains one entry per forward pass."""
    entries = []
    run_forward = FastBackend.run
    monkeypatch.setattr(FastBackend, "run", lambda *args: entries.append(None) or run_forward(*args))
    return entries


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "qwen3.5"])
@settings(max_examples=2)
@given(seed=st.integers(0, 999), ablation=st.sampled_from(["corrupt", "zero"]))
def test_edge_circuits_in_one_pass_match_separate_passes(get_model_and_reference, family, seed, ablation):
    model, _ = get_model_and_reference(family)
    rng = np.random.default_rng(seed)
    scorer = build_scorer(model, "edge", 3, ("end", "other"), ablation=ablation)
    batched_scorer = build_batched_scorer(model, "edge", 3, ("end", "other"), ablation=ablation)
    edge_subsets = [sample_connected_edges(scorer.runner.dimensions, size, rng) for size in (3, 20, 40)]
    # Each edge is a member at two positions, of which one is drawn.
    member_subsets = [2 * edges + rng.integers(0, 2, len(edges)) for edges in edge_subsets]
    subsets = [[], *member_subsets, np.arange(len(scorer.masks))]
    expected = [scorer.evaluate_subsets([subset])[0] for subset in subsets]
    np.testing.assert_allclose(batched_scorer.evaluate_subsets(subsets), expected, atol=1e-4)


@pytest.mark.parametrize("level", ["head", "edge"])
def test_gpu_schedule_evaluates_many_circuits_in_one_pass(get_model_and_reference, pass_log, level):
    model, _ = get_model_and_reference()
    batched_scorer = build_batched_scorer(model, level)
    subsets = [np.delete(np.arange(len(batched_scorer.masks)), index) for index in range(12)]
    expected = build_scorer(model, level).evaluate_subsets(subsets)
    batched_scorer.evaluate_subsets(subsets[:1])  # records the base runs
    pass_log.clear()
    np.testing.assert_allclose(batched_scorer.evaluate_subsets(subsets), expected, atol=1e-4)
    assert len(pass_log) == 1


@pytest.mark.slow
def test_speculative_pruning_finds_same_circuit_in_fewer_forward_passes(get_model_and_reference, pass_log):
    model, _ = get_model_and_reference()

    def prune_circuit(scorer):
        pass_log.clear()
        order = np.arange(len(scorer.masks))[::-1].copy()
        circuit, _ = find_minimal_circuit(scorer, order, Criterion(0.7, None), 1000, in_sample=True)
        return circuit.members.tolist(), len(pass_log)

    expected_members, default_pass_count = prune_circuit(build_scorer(model, "edge"))
    actual_members, batched_pass_count = prune_circuit(build_batched_scorer(model, "edge"))
    assert actual_members == expected_members
    assert 0 < len(actual_members) < 200
    assert batched_pass_count < default_pass_count
