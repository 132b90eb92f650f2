"""An edge's parts by head and query token equal finite differences of an independent frozen model."""

import numpy as np
import pytest
import tiny
import torch
from attribution_graphs import TARGET_ID, TOKEN_IDS, build_cross_layer_transcoder
from frozen_reference import FrozenReference

import circuits
from circuits.attribution_graph.queries import QuerySplitter


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_query_parts_equal_finite_differences_with_one_link_open(get_model_and_reference, family):
    model, _ = get_model_and_reference(family)
    graph = circuits.explain_prediction(model, TOKEN_IDS, TARGET_ID, max_nodes=16)
    key = 2
    parts = QuerySplitter(graph, model, None).split_edge(f"input@{key}", "logit")

    reference = FrozenReference(tiny.build_hugging_face_model(family), TOKEN_IDS)
    row_count = parts.size
    is_open = torch.eye(row_count, dtype=torch.bool).view(row_count, 3, 4, len(TOKEN_IDS))  # [row, layer, head, query]

    def compute_blocked_output(pattern, values, layer):
        changes = (values - reference.replay.freeze(values))[:, :, key, None]
        return (pattern.tril(-1)[..., key] * ~is_open[:, layer])[..., None] * changes

    reference.replay._compute_blocked_output = compute_blocked_output
    activations = reference.run([{(-1, key): None}] * row_count)
    expected = reference.compute_logit_changes(activations, TARGET_ID).view(parts.shape)
    assert expected[:, :-1].abs().max() > 1e-3  # some paths are relayed by a later head
    np.testing.assert_allclose(parts.sort_index(), expected, atol=1e-5)


def test_query_parts_sum_to_head_parts_for_each_node_kind(tiny_model):
    transcoder = build_cross_layer_transcoder(has_skip=True)
    graph = circuits.explain_prediction(tiny_model, TOKEN_IDS, TARGET_ID, dictionaries=transcoder)
    splitter = QuerySplitter(graph, tiny_model, transcoder)
    kinds = graph.nodes["kind"]
    edges = graph.edges.dropna(subset="head").sort_values("influence")
    edges = edges.groupby([edges["source"].map(kinds), edges["target"].map(kinds)]).tail(1)
    assert len(edges) == 6
    for source, target in zip(edges["source"], edges["target"], strict=True):
        parts = splitter.split_edge(source, target)
        np.testing.assert_allclose(parts.sum(axis=1), graph.split_edge(source, target), atol=1e-5)
    with pytest.raises(ValueError, match="has a transcoder for m0"):
        QuerySplitter(graph, tiny_model, None)
