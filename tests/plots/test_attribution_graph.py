"""The figure of an attribution graph."""

from dataclasses import replace

import numpy as np
import pytest
from attribution_graphs import TARGET_ID, TOKEN_IDS

import circuits
from circuits.plots.print_size import use_print_width


def test_nodes_are_drawn_at_their_tokens_and_layers_with_escaped_labels(tiny_model):
    graph = circuits.explain_prediction(tiny_model, TOKEN_IDS, TARGET_ID, max_nodes=60)
    figure = replace(graph, tokens=("<b>", *graph.tokens[1:]), target="<i>").plot(node_count=10, edge_count=15)
    assert figure.layout.xaxis.ticktext[0] == "&lt;b&gt;" and "&lt;i&gt;" in figure.layout.title.text
    (trace,) = figure.select_traces({"name": "neuron"})
    expected = graph.to_frame().query("kind == 'neuron'").head(10)
    assert [text.partition("<br>")[0] for text in trace.hovertext] == expected.index.tolist()
    assert list(trace.y) == expected["layer"].tolist()
    boundaries = [shape.x0 for shape in figure.layout.shapes]
    assert np.searchsorted(boundaries, trace.x).tolist() == expected["token_index"].tolist()
    assert sum(len(trace.x) for trace in figure.select_traces({"mode": "lines"})) == 3 * 15
    with pytest.raises(ValueError, match="node_count is 0"):
        graph.plot(node_count=0)


def test_long_prompt_is_cropped_to_the_printed_width(tiny_model):
    graph = circuits.explain_prediction(tiny_model, range(3, 43), max_nodes=60)
    with use_print_width(3.3):
        figure = graph.plot()
    labels = figure.layout.xaxis.ticktext
    assert len(labels) < 20 and labels[-1] == "42"
    assert f"at {len(labels)} of 40 tokens" in figure.layout.title.subtitle.text.replace("<br>", " ")


def test_head_label_names_escaped_source_token(tiny_model):
    graph = circuits.explain_prediction(tiny_model, TOKEN_IDS, TARGET_ID, max_nodes=60)
    annotations = replace(graph, tokens=("<b>",) * len(TOKEN_IDS)).plot().layout.annotations
    labels = [annotation.text.split("<br>") for annotation in annotations if annotation.bgcolor == "white"]
    assert labels and all(label[0] == "&lt;b&gt;" and label[1][0] in "+−" for label in labels)
