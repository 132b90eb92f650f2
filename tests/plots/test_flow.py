"""Tests the plot of a circuit by token position."""

from dataclasses import replace

import planted

import circuits
from circuits.components import parse_member
from circuits.results.figure_text import read_figure_text


def read_flow(figure):
    """Return the boxes and captions of `figure` by text, and the position name at each x."""
    axis = figure.layout.xaxis
    positions = {x: label.partition("<br>")[2] for x, label in zip(axis.tickvals, axis.ticktext, strict=True)}
    return {annotation.text: annotation for annotation in figure.layout.annotations}, positions


def list_edge_names(figure):
    return {trace.hovertext.partition("<br>")[0] for trace in figure.data if trace.hovertext}


def test_arrow_connects_key_position_to_query_position(results):
    figure = results["flow"].plot()
    annotations, positions = read_flow(figure)
    box = annotations["a1.h2"]
    (arrow,) = (trace for trace in figure.data if trace.mode == "lines+markers")
    assert (positions[arrow.x[0]], positions[box.x], arrow.y[0]) == ("changed", "end", box.y)
    assert box.y > annotations["a0.h1"].y
    assert "mover" in annotations
    assert figure.layout.width <= 600


def test_edges_end_at_answer_box_of_example_prompt(results):
    figure = results["flow"].plot()
    annotations, positions = read_flow(figure)
    answer = results["flow"].evidence.positions["changed"]  # the planted task repeats that token
    assert positions[annotations[f"answer<br><b>{answer}</b>"].x] == "end"
    assert list_edge_names(figure) == {"a0.h1 → a1.h2", f"a1.h2 → answer, {answer}"}


def test_unablated_mlps_are_drawn_at_their_positions_and_described_in_caption(results):
    circuit = results["flow"]
    assert "Gray box" not in read_figure_text(circuit.plot())[2]
    evidence = replace(circuit.evidence, mlp_effects={parse_member("m1@end"): 0.4})
    figure = replace(circuit, evidence=evidence).plot()
    annotations, positions = read_flow(figure)
    assert positions[annotations["m1"].x] == "end"
    assert annotations["m1"].y > annotations["a1.h2"].y
    assert "run intact" in read_figure_text(figure)[2]["Gray box"]


def test_circuit_without_stored_answer_shows_no_answer_of_another_prompt(results):
    evidence = replace(results["flow"].evidence, answer="", positions={"changed": "absent", "end": "absent"})
    assert "answer" in read_flow(replace(results["flow"], evidence=evidence).plot())[0]


def test_heads_with_equal_positions_are_grouped():
    model = planted.build_model(doubled=True)
    circuit = circuits.find_circuit(model, planted.build_task(32), by_position=True, method="gradient")
    assert {"a0.h1, a0.h3", "a1.h1, a1.h2"} <= read_flow(circuit.plot())[0].keys()


def test_flow_plot_draws_edges_of_positional_edge_circuit():
    figure = circuits.Circuit(["a0.h1->m1@end", "m1->logits@end"]).plot()
    assert list_edge_names(figure) == {"a0.h1 → m1", "m1 → answer"}


def test_caption_reports_omitted_groups(export_texts):
    texts, caption = export_texts(circuits.Circuit([f"a0.h1@{index}" for index in range(20)]))
    assert f"The {20 - texts.count('a0.h1')} weakest of 20 groups are not drawn" in caption
