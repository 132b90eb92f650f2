"""Plots the results of readouts, custom interventions and completeness tests."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from .effects import build_bar_chart, build_head_heatmap, format_effect_unit, list_bar_marks
from .print_size import count_fitting_columns
from .theme import (
    BLUE,
    GRAY,
    INTERVAL_BAND_MARK,
    REFERENCE_LINE,
    SEQUENTIAL_SCALE,
    VERMILION,
    apply_theme,
    build_identity_line,
    build_interval_band,
    build_ticks,
    escape_text,
    format_provenance,
    move_legend_below,
)
lazy from ..discovery.validation import Completeness
lazy from ..patching.intervention_result import Intervened
lazy from ..patching.readings import Readings


def plot_readings(readings: Readings) -> go.Figure:
    """Plot `readings` as a line chart (logit lens), a bar chart (top tokens) or a head heatmap."""
    frame = readings.to_frame()
    subtitle = format_provenance(readings.provenance)
    if readings.kind == "logit_lens":
        figure = _build_logit_lens_chart(frame, readings.provenance.metric)
        return move_legend_below(
            apply_theme(figure, "Logit lens", f"{readings.title}. {subtitle}", height=400, marks=INTERVAL_BAND_MARK)
        )
    if readings.kind == "top_tokens":
        figure, width, height = build_bar_chart(frame.rename(index=repr), readings.column)
        return apply_theme(figure, readings.title, subtitle, width=width, height=height, marks=list_bar_marks(figure))
    grid_rows = frame[frame["head"].notna() | frame.index.str.startswith("m")]
    figure, width, height = build_head_heatmap(grid_rows, readings.column)
    if readings.kind == "attention_between":
        figure.update_coloraxes(colorscale=SEQUENTIAL_SCALE, cmin=0)
    elif len(omitted := frame[readings.column].drop(grid_rows.index)):
        subtitle += " Not shown: " + ", ".join(f"{name} {value:+.3f}" for name, value in omitted.items())
    return apply_theme(figure, readings.title, subtitle, width=width, height=height)


def plot_intervention(result: Intervened) -> go.Figure:
    """Plot the effect of each variant of `result`, as a line if the labels are numeric and otherwise as bars."""
    frame = result.to_frame()
    direction = "Noising" if result.provenance.direction == "noise" else "Denoising"
    title = f"{direction} effect of the edits, {format_effect_unit(result.provenance)}"
    subtitle = f"Edits: {result.edits[-1]}. {format_provenance(result.provenance)}"
    if len(frame) < 2 or any(isinstance(label, str) for label in result.labels):
        figure, width, height = build_bar_chart(frame, "effect")
        return apply_theme(figure, title, subtitle, width=width, height=height, marks=list_bar_marks(figure))
    frame = frame.sort_index()
    figure = go.Figure(_build_line_traces(frame.index, frame, "effect", "effect"))
    references = ("no change", "the full gap") if result.provenance.is_paired else ("no change",)
    for value in range(len(references)):
        figure.add_hline(value, line=REFERENCE_LINE, opacity=1)
    marks = INTERVAL_BAND_MARK | {f"Dotted line at {value}": meaning for value, meaning in enumerate(references)}
    figure.update_layout(xaxis_title="variant", yaxis_title="effect", showlegend=False)
    return apply_theme(figure, title, subtitle, height=400, marks=marks)


def plot_completeness(completeness: Completeness) -> go.Figure:
    """Plot the model's explained effect against the circuit's, for each ablated subset in `completeness`."""
    frame = completeness.to_frame()
    effects = frame[["model", "circuit"]]
    limits = [min(0, effects.min(axis=None)), max(1, effects.max(axis=None))]
    figure = go.Figure(build_identity_line(limits, "complete"))
    for kind, rows in frame.groupby("kind", sort=False):
        figure.add_scatter(
            x=rows["circuit"],
            y=rows["model"],
            name=escape_text(kind),
            mode="markers",
            marker={"color": GRAY, "size": 6} if kind == "random" else {"size": 10},
            hovertext=list(map(escape_text, rows["removed"])),
        )
    figure.update_layout(xaxis_title="explained effect of the circuit", yaxis_title="explained effect of the model")
    subtitle = " ".join([completeness.sentence(), *completeness.provenance.describe_scope()])
    title = "Completeness: model against circuit, with each subset ablated"
    marks = {
        "Dot": "one ablated subset, colored by how it was selected",
        "Dotted line": "the values of a complete circuit",
    }
    return apply_theme(figure, title, subtitle, height=420, marks=marks)


def _build_logit_lens_chart(frame: pd.DataFrame, metric: str) -> go.Figure:
    """Return a line chart of the clean and corrupt `metric` at each residual stream site in `frame`."""
    x = np.arange(len(frame))
    figure = go.Figure(_build_line_traces(x, frame, "score", "clean prompts"))
    if "corrupt" in frame:
        line = {"color": VERMILION, "dash": "dash"}
        figure.add_scatter(x=x, y=frame["corrupt"], name="corrupt prompts", line=line, mode="lines")
    xaxis = {"title": "residual stream", **build_ticks(frame.index, min(25, count_fitting_columns() * 2 // 3))}
    return figure.update_layout(xaxis=xaxis, yaxis_title=escape_text(metric))


def _build_line_traces(x: pd.Index | np.ndarray, frame: pd.DataFrame, column: str, name: str) -> list[go.Scatter]:
    """Return the confidence band and the line of `frame[column]`, with each row's top token in the hover text."""
    hover_texts = [
        f"{value:+.4f}<br>top token {escape_text(repr(token))}"
        for value, token in zip(frame[column], frame["top token"], strict=True)
    ]
    line = go.Scatter(
        x=list(x),
        y=frame[column],
        name=name,
        mode="lines+markers",
        line_color=BLUE,
        hovertext=hover_texts,
        hoverinfo="x+text",
    )
    return [build_interval_band(list(x), frame["low"].to_numpy(), frame["high"].to_numpy(), BLUE), line]
