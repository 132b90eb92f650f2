"""Tests that the exporter draws the data of a plotly figure at the positions that its tick labels state."""

import io

import numpy as np
import plotly.graph_objects as go
import pytest
from figure_checks import find_text_faults, read_svg
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from plotly.subplots import make_subplots

from circuits.plots.export.files import encode_figure
from circuits.plots.theme import apply_theme, build_ticks, escape_text

DPI = 144


def locate_labels_and_color(figure):
    """Return the center of each label by text, and the x and y coordinates of the red pixels, all in points."""
    texts = read_svg(encode_figure(figure, 3.3, "svg")[0])[2]
    pixels = np.array(Image.open(io.BytesIO(encode_figure(figure, 3.3, "png", DPI)[0])).convert("RGB"))
    y, x = (np.argwhere((pixels == (255, 0, 0)).all(2)).T + 0.5) * 72 / DPI
    return {text.text: np.reshape(text.box, (2, 2)).mean(0) for text in texts}, x, y


def test_marker_is_at_its_tick_labels_on_log_and_reversed_axes():
    figure = go.Figure([go.Scatter(x=[1, 100], y=[0.1, 0.9]), go.Scatter(x=[20], y=[0.6], marker_color="red")])
    figure.update_layout(xaxis_type="log", yaxis_autorange="reversed", showlegend=False)
    centers, x, y = locate_labels_and_color(figure)
    assert (x.mean(), y.mean()) == pytest.approx((centers["20"][0], centers["0.6"][1]), abs=0.7)
    assert centers["0.2"][1] < centers["0.8"][1]


def test_heatmap_cell_is_at_its_row_and_column_labels():
    heatmap = go.Heatmap(z=[[0, 0, 1], [0, 0, 0]], colorscale=[[0, "white"], [1, "red"]], showscale=False)
    layout = {"xaxis": build_ticks("abc"), "yaxis": build_ticks("de") | {"autorange": "reversed"}}
    centers, x, y = locate_labels_and_color(go.Figure(heatmap, layout))
    assert (x.mean(), y.mean()) == pytest.approx((centers["c"][0], centers["d"][1]), abs=0.7)


def test_stacked_bar_spans_its_values():
    bars = [go.Bar(x=["a", "b"], y=[2, 1]), go.Bar(x=["a", "b"], y=[3, 0], marker_color="red")]
    centers, x, y = locate_labels_and_color(go.Figure(bars, {"barmode": "stack", "showlegend": False}))
    assert (x.mean(), y.max(), y.min()) == pytest.approx((centers["a"][0], centers["2"][1], centers["5"][1]), abs=0.8)


def test_tick_labels_of_smallest_values_are_omitted_with_caption_note():
    values = np.ones(100)
    values[37] = 5
    figure = go.Figure(go.Scatter(y=values), {"xaxis": build_ticks([f"w{index}" for index in range(100)])})
    content, text = encode_figure(apply_theme(figure, "Title"), 3.3, "svg")
    labels = {text.text for text in read_svg(content)[2]}
    assert "w37" in labels and "w38" not in labels
    assert "those with the largest values are shown" in text.caption


def test_unsupported_trace_is_rejected():
    with pytest.raises(ValueError, match="A pie trace cannot be exported"):
        encode_figure(go.Figure(go.Pie(values=[1])), 3.3, "svg")


@settings(max_examples=12)
@given(
    st.lists(st.text("aW$<& _1", min_size=1, max_size=70), min_size=1, max_size=25),
    st.integers(1, 3),
    st.sampled_from([2.5, 3.3, 6.75]),
    st.sampled_from(["bar", "heatmap", "scatter"]),
)
def test_arbitrary_labels_are_never_cut_off_or_overlapping(labels, panel_count, width, trace_type):
    texts = list(map(escape_text, labels))
    values = np.arange(len(labels))
    figure = make_subplots(1, panel_count, subplot_titles=[texts[0]] * panel_count)
    trace = {
        "bar": go.Bar(x=values - 2, y=values, orientation="h", name=texts[-1], text=texts),
        "heatmap": go.Heatmap(z=np.outer(values, values), colorbar_title=texts[-1]),
        "scatter": go.Scatter(x=values, y=values, mode="markers+text", text=texts, name=texts[-1]),
    }[trace_type]
    figure.add_traces([trace] * panel_count, rows=1, cols=list(range(1, panel_count + 1)))
    figure.update_xaxes(title=texts[-1], **build_ticks(labels)).update_yaxes(title=texts[0], **build_ticks(labels))
    assert find_text_faults(encode_figure(figure, width, "svg")[0]) == []
