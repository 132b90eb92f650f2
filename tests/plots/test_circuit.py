"""Tests the graph plots of circuits."""

import html
from contextlib import nullcontext

import numpy as np
import planted
import pytest

import circuits
from circuits.model_dimensions import ModelDimensions
from circuits.plots.print_size import use_print_width


@pytest.mark.parametrize("is_printed", [False, True])
@pytest.mark.parametrize("fraction", [0.1, 0.4])
def test_edge_paths_do_not_intersect_node_boxes(fraction, is_printed):
    edges = ModelDimensions(4, 4, 8, 2, 8, False).edges
    edge_indices = np.random.default_rng(0).choice(len(edges), int(fraction * len(edges)), replace=False)
    with use_print_width(3.3) if is_printed else nullcontext():
        figure = circuits.Circuit([edges[index] for index in edge_indices]).plot()
    paths = [np.array([trace.x, trace.y]).T for trace in figure.data if trace.hovertext]
    points = np.concatenate([np.linspace(path[:-1], path[1:], 8).reshape(-1, 2) for path in paths])
    assert len(paths) == len(edge_indices)
    for box in figure.layout.annotations:
        is_inside = (np.abs(points - [box.x, box.y]) < [box.width / 2, box.height / 2]).all(1)
        assert not is_inside.any(), box.text


def test_head_circuit_graph_includes_planted_edges(results):
    traces = results["head_circuit"].plot().data
    edge_names = {trace.hovertext.partition("<br>")[0] for trace in traces if trace.hovertext}
    assert {html.escape(edge, quote=False) for edge in planted.EDGES} <= edge_names


def test_positional_circuit_graph_includes_edges(results):
    hover_texts = [trace.hovertext or "" for trace in results["flow"].plot_wiring().data]
    assert any(text.startswith("a0.h1-&gt;a1.h2&lt;v&gt;") for text in hover_texts)


def test_derived_circuits_keep_their_edges(results):
    circuit = results["head_circuit"]
    for derived in (circuit.nodes, circuit | ["a1.h0"], circuit.select(slice(2)), results["flow"].nodes):
        assert any((trace.hovertext or "").startswith("a0.h1-&gt;a1.h2") for trace in derived.plot().data)
