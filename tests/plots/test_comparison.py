"""Tests that the sizes and ratios of a comparison match its plotted curves."""

from dataclasses import replace

import numpy as np
import pytest
from figure_inputs import MODEL_LABELS, build_large_comparison

from circuits.plots.comparison import merge_similar_sentences
from circuits.results.figure_text import read_figure_text


@pytest.fixture(scope="module")
def comparison(results):
    return build_large_comparison(results["comparison"])


def split_traces(figure, axis_name):
    """Return the curves, the size markers and the ratio segments in one subplot of `figure`."""
    traces = [trace for trace in figure.data if trace.xaxis == axis_name and trace.fill is None]
    return (
        [trace for trace in traces if trace.name],
        [(trace.x[0], trace.y[0]) for trace in traces if trace.mode == "markers"],
        [list(zip(trace.x, trace.y, strict=True)) for trace in traces if trace.mode == "lines" and not trace.name],
    )


@pytest.mark.parametrize(("name", "column"), [("comparison", "errors"), ("paper_comparison", "explained")])
def test_ratio_segments_connect_reported_circuit_sizes_on_curves(results, name, column):
    comparison = build_large_comparison(results[name])
    figure = comparison.plot()
    for axis_name, panel in zip(("x", "x2", "x3", "x4"), comparison.panels, strict=True):
        curves, points, segments = split_traces(figure, axis_name)
        for model, curve, (size, y) in zip(MODEL_LABELS, curves, points, strict=True):
            np.testing.assert_allclose(curve.y, getattr(panel.curve(model), column)[1:])
            assert size == panel.size(model)
            assert y == pytest.approx(np.interp(np.log(size), np.log(curve.x), curve.y))
        assert segments == [[points[0], point] for point in points[1:]]
        labels = [item.text.replace(" n.s.", "") for item in figure.layout.annotations if item.xref == axis_name]
        assert labels == [f"<b>{panel.multiplier(model)[0]:.1f}×</b>" for model in MODEL_LABELS[1:]]


def test_explained_effect_plot_marks_first_integer_size_at_threshold(comparison):
    figure = comparison.plot_explained()
    curves, points, segments = split_traces(figure, "x2")
    np.testing.assert_allclose(curves[0].y, comparison.panels[1].curve("gpt2").explained[1:])
    for curve, (size, y) in zip(curves, points, strict=True):
        assert np.interp(np.log(size - 1), np.log(curve.x), curve.y) < 0.9 <= y
        assert size == int(size)
    assert segments == [[points[0], point] for point in points[1:]]
    assert "The table's sizes are not read from this figure" in read_figure_text(figure)[1]


def test_panel_titles_are_task_names_and_statistics_are_in_table(comparison):
    figure = comparison.plot()
    titles = [item.text for item in figure.layout.annotations if item.yref == "paper"]
    assert titles == [panel.task for panel in comparison.panels]
    assert {"gap", "accuracy", "size", "multiplier", "low", "high"} <= set(comparison.to_preview_frame())
    caption = read_figure_text(figure)[1]
    assert caption.count("unseen pairs") == 1
    assert "rehearsed greater_than, ioi, docstring and ioi_long in training" in caption


def test_sentences_merge_only_if_they_differ_in_a_name():
    sentences = ["On a, 3 pairs.", "On a b, 4 pairs.", "Seed 1 failed.", "Seed 2 failed."]
    assert merge_similar_sentences(sentences, ["a", "a b"]) == ["On a and a b, 3 and 4 pairs.", *sentences[2:]]


def test_unfinished_comparison_with_missing_models_is_exported(comparison, export_texts):
    first, second = comparison.panels[:2]
    empty_panel = replace(second, summaries={"gpt2": second.summaries["gpt2"]}, curves={}, splits={})
    for panels in ((first, empty_panel), (empty_panel,)):
        for figure in (0, "explained", "series"):
            _, caption = export_texts(replace(comparison, panels=panels, stop_reason="timeout"), figure=figure)
            assert caption.startswith("UNFINISHED")
