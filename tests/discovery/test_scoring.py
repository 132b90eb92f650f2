"""Tests `CircuitScorer`."""

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from circuits.components import parse_member
from circuits.discovery.scoring import CircuitScorer
from circuits.engine import ActivationSource, Scope, TaskRunner


@pytest.fixture(scope="module")
def edge_scorer(tiny_model):
    return CircuitScorer(TaskRunner(tiny_model, tiny.build_task(2)), Scope("edge"))


def select_connected_edges(edges):
    """Remove edges without an upstream or downstream edge from `edges`, until a fixed point is reached."""
    reader_nodes = {parse_member("input"), *(edge.reader.node for edge in edges)}
    source_nodes = {parse_member("logits"), *(edge.source for edge in edges)}
    remaining = {edge for edge in edges if edge.source in reader_nodes and edge.reader.node in source_nodes}
    return edges if remaining == edges else select_connected_edges(remaining)


@given(seed=st.integers(0, 999))
def test_drop_dangling_edges_matches_reference_and_preserves_metric(edge_scorer, seed):
    members = edge_scorer.members
    subset = np.random.default_rng(seed).choice(len(members), 40, replace=False)
    actual = edge_scorer.drop_dangling_edges(subset)
    assert {members[index] for index in actual} == select_connected_edges({members[index] for index in subset})
    np.testing.assert_allclose(*edge_scorer.evaluate_subsets([subset, actual]), atol=1e-5)


@pytest.mark.parametrize("level", ["head", "edge", "link"])
def test_mask_gradients_match_finite_differences(tiny_model, level):
    runner = TaskRunner(tiny_model, tiny.build_task(3))
    scorer = CircuitScorer(runner, Scope(level, positions=("end", "other")))
    masks = scorer.masks
    subset = scorer.drop_dangling_edges(np.flatnonzero(np.random.default_rng(0).random(len(scorer.members)) < 0.6))
    gradients = scorer.compute_mask_gradients(subset)
    for index in np.argsort(-np.abs(gradients).sum(1))[:3]:
        weights = torch.zeros(2, len(masks))
        weights[:, subset] = 1
        weights[1, subset[index]] = 0.99
        keep_mask = masks.scatter_weights(weights)
        intervention = masks.build_intervention(keep_mask, ActivationSource.CORRUPT, masks.position_groups.table)
        unperturbed, perturbed = runner.run_intervention(intervention)
        expected = (unperturbed - perturbed) / 0.01
        np.testing.assert_allclose(gradients[index], expected, rtol=0.05, atol=0.02 * np.abs(gradients[index]).max())


def test_lazy_subset_evaluation_uses_chunks_of_lookahead_size(edge_scorer, monkeypatch):
    monkeypatch.setattr(CircuitScorer, "lookahead", 2)
    chunks = []

    def record_chunk(chunk):
        chunks.append(chunk)
        return map(len, chunk)

    sizes = edge_scorer.map_subsets_lazily(record_chunk, [[0], [0, 1], [0, 1, 2]])
    assert next(sizes) == 1
    assert chunks == [([0], [0, 1])]
    assert list(sizes) == [2, 3]
