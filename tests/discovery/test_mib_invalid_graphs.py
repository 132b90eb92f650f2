"""Rejection of MIB graph files that have no usable edge scores."""

import json

import planted
import pytest

import circuits


def test_graph_with_zero_edge_scores_or_node_scores_is_rejected(tmp_path):
    model = planted.build_model()
    path = tmp_path / "a.json"
    circuits.write_graph(path, model)
    with pytest.raises(ValueError, match="Every edge scores 0"):
        circuits.mib_scores(model, planted.build_task(8), circuits.read_graph(path))
    graph = json.loads(path.read_text())
    graph["nodes"]["a0.h1"]["score"] = 2.0
    path.write_text(json.dumps(graph))
    with pytest.raises(ValueError, match="scores on nodes"):
        circuits.read_graph(path)
