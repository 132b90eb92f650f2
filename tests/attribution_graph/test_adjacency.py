"""Influence, predicted effects, head shares and pruning."""

import numpy as np
import planted
import pytest
from attribution_graphs import assert_sums_hold
from hypothesis import given, settings
from hypothesis import strategies as st

import circuits
from circuits.attribution_graph.adjacency import Adjacency, GraphNodes


def test_path_sums_equal_values_computed_by_hand():
    """The embedding reaches the logit directly through head 0, and through head 1 and a neuron that lowers it."""
    nodes = GraphNodes(
        kinds=("bias", "remainder", "input", "neuron", "logit"),
        layers=np.array([-1, -1, -1, 0, 1]),
        token_indices=np.array([-1, -1, 0, 1, 1]),
        units=np.array([-1, -1, -1, 0, -1]),
        activations=np.array([np.nan, np.nan, np.nan, 4, np.nan]),
        inputs=np.array([np.nan, np.nan, np.nan, 2, 4]),
        slopes=np.array([np.nan, np.nan, np.nan, 0.5, 1]),
        effects=np.full(5, np.nan),
    )
    sources, targets, weights = np.array([0, 2, 2, 3]), np.array([3, 3, 4, 4]), np.array([-1.0, 3, 6, -2])
    adjacency = Adjacency(nodes, sources, targets, weights, np.array([[[0.0, 3]], [[6, 0]]]))
    np.testing.assert_allclose(adjacency.node_influences, [1 / 16, 0, 15 / 16, 1 / 4, 1])
    np.testing.assert_allclose(adjacency.edge_influences, [1 / 16, 3 / 16, 3 / 4, 1 / 4])
    np.testing.assert_allclose(adjacency.path_effects, [1 / 4, 0, 6 - 3 / 4, -2, np.nan])
    np.testing.assert_allclose(adjacency.head_influences, [[3 / 4, -3 / 16]])


def test_influence_equals_inverse_of_dense_normalised_matrix(graph):
    matrix = abs(graph.to_matrix().toarray().astype(float))
    matrix /= matrix.sum(1, keepdims=True).clip(1e-30)
    np.testing.assert_allclose(graph.nodes["influence"], np.linalg.inv(np.eye(len(matrix)) - matrix)[-1], atol=1e-9)
    assert graph.nodes.query("kind in ('bias', 'remainder', 'input')")["influence"].sum() == pytest.approx(1)


def test_head_shares_find_planted_heads_that_cross_tokens():
    """Head 1.2 and its negative duplicate read position 0, so the path through head 0.1 stays at that position."""
    graph = circuits.explain_prediction(planted.build_model(), planted.build_task(4)[0].clean)
    parts = graph.split_edge("input@0", "logit")
    assert graph.head_shares.index[:2].tolist() == ["a1.h2", planted.NEGATIVE_HEAD] and graph.count_heads() == 1
    assert parts[planted.NEGATIVE_HEAD] / parts["a1.h2"] == pytest.approx(-0.05, abs=0.005)


def test_prune_keeps_fewest_nodes_and_edges_that_reach_thresholds(graph):
    influences = graph.nodes.query("kind == 'neuron'")["influence"]
    retained = graph.prune(0.8, 1).nodes.query("kind == 'neuron'").index
    assert set(retained) == set(influences.nlargest(len(retained)).index)
    assert (
        influences[retained].sum() - influences[retained].min() < 0.8 * influences.sum() <= influences[retained].sum()
    )
    edges = graph.edges.query("source not in ('bias', 'remainder')").set_index(["source", "target"])["influence"]
    retained = (
        graph.prune(1, 0.98).edges.query("source not in ('bias', 'remainder')").set_index(["source", "target"]).index
    )
    assert edges[retained].sum() / edges.sum() == pytest.approx(0.98, abs=1e-3)
    assert edges[retained].min() >= edges.drop(retained).max()


@settings(max_examples=10)
@given(node_threshold=st.floats(1e-3, 1), edge_threshold=st.floats(1e-3, 1))
def test_prune_preserves_sums_and_weights(graph, node_threshold, edge_threshold):
    pruned = graph.prune(node_threshold, edge_threshold)
    assert_sums_hold(pruned)
    edges = pruned.edges.query("source != 'remainder'").drop(columns="influence")
    assert len(edges.merge(graph.edges)) == len(edges) > 0
    assert (pruned.nodes.query("kind == 'neuron'")["influence"] > 0).all()
    assert pruned.head_shares.sum() == pytest.approx(float(pruned.adjacency.crosses_tokens.any()))


@pytest.mark.parametrize("threshold", [0, 80, -0.1, float("nan"), "0.8", True])
def test_invalid_threshold_is_rejected(graph, threshold):
    with pytest.raises(ValueError, match="node_threshold is .* fraction"):
        graph.prune(threshold)
