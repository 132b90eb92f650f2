"""Tests the curve of a circuit search."""

from dataclasses import replace

import circuits
from circuits.plots.curves import plot_search


def test_search_by_position_uses_one_unit_for_axis_and_markers(results):
    searched_circuit = results["flow"]
    names = [*searched_circuit.names, "a0.h1@end"]  # one head at two positions
    faithfulness = replace(searched_circuit.faithfulness, size=2, placements=3)
    published = results["head_circuit"].evidence.published
    circuit = circuits.Circuit(names, "head", faithfulness, replace(searched_circuit.evidence, published=published))
    figure = plot_search(circuit)
    x_by_name = {trace.name: trace.x for trace in figure.data}
    assert figure.layout.xaxis.title.text == "head–position combinations kept"
    assert x_by_name["this circuit"] == (3,)
    assert set(x_by_name["random circuits"]) == {3}
    assert x_by_name["published heads, at all positions"] == (published.size * max(x_by_name["ranking"]) / 8,)
