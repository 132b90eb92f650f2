"""Plots the heads of two models against each other: their effects, and their attention and outputs."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from .theme import BLUE, GRAY, VERMILION, apply_theme, build_identity_line, escape_text, move_legend_below
lazy from ..comparison.head_result import HeadComparison, is_significant

LABEL_COUNT = 6


def plot_head_effects(comparison: HeadComparison) -> go.Figure:
    """Plot each head's effect in the second model against the first, with the paired interval of the difference.

    An error bar crosses the line y = x if and only if the interval of the difference contains 0.
    """
    first_label, second_label = comparison.effects
    frame = comparison.to_frame()
    effects = frame[[first_label, second_label]]
    figure = go.Figure(build_identity_line([min(0, effects.min(axis=None)), effects.max(axis=None)], "equal effect"))
    is_changed = is_significant(frame)
    for name, color, rows in (("no difference found", GRAY, frame[~is_changed]), ("differs", BLUE, frame[is_changed])):
        markers = _build_markers(rows, first_label, second_label, name, color)
        above, below = rows["high"] - rows["difference"], rows["difference"] - rows["low"]
        figure.add_trace(markers.update(error_y={"array": above, "arrayminus": below, "thickness": 1, "width": 0}))
    _label_heads(figure, frame, first_label, second_label, effects.abs().max(axis=1))
    figure.update_layout(
        xaxis_title=escape_text(f"effect in {first_label}"), yaxis_title=escape_text(f"effect in {second_label}")
    )
    provenance = comparison.provenance
    subtitle = f"{provenance.task}, {provenance.n_pairs} {provenance.unit}. {provenance.describe_measurement()}"
    subtitle += f" Unit of effects: {provenance.effect_unit}."
    marks = {"Error bars": "the paired 95% interval of the difference between the two effects"}
    apply_theme(figure, "Each head's effect in two models", subtitle, width=640, height=540, marks=marks)
    return move_legend_below(figure)


def plot_head_similarity(comparison: HeadComparison) -> go.Figure:
    """Plot each head's output cosine similarity against its attention distance, from `comparison`."""
    frame = comparison.to_frame()
    x_column, y_column = "attention_distance", "output_cosine"
    groups = ("not moved", BLUE, frame[~frame["moved"]]), ("moved", VERMILION, frame[frame["moved"]])
    figure = go.Figure([_build_markers(rows, x_column, y_column, name, color) for name, color, rows in groups])
    _label_heads(
        figure, frame, x_column, y_column, frame[list(comparison.effects)].abs().max(axis=1) * (1 - frame["similarity"])
    )
    figure.update_layout(xaxis_title="attention distance", yaxis_title="output cosine")
    provenance = comparison.provenance
    subtitle = (
        f"{' and '.join(comparison.effects)} on {provenance.task}, {provenance.n_pairs} {provenance.unit}. "
        "Labelled heads have a large effect and a low similarity."
    )
    title = "Each head's attention and output in two models"
    return move_legend_below(apply_theme(figure, title, subtitle, width=640, height=480))


def _build_markers(rows: pd.DataFrame, x_column: str, y_column: str, name: str, color: str) -> go.Scatter:
    hover_texts = [
        f"{head}<br>difference {row['difference']:+.3f}<br>best match {row['match']} ({row['match_similarity']:.2f})"
        for head, row in rows.iterrows()
    ]
    return go.Scatter(
        x=rows[x_column],
        y=rows[y_column],
        name=name,
        mode="markers",
        marker={"color": color, "size": 6, "opacity": 0.6},
        hovertext=hover_texts,
        hoverinfo="text",
    )


def _label_heads(figure: go.Figure, frame: pd.DataFrame, x_column: str, y_column: str, priorities: pd.Series) -> None:
    """Annotate the `LABEL_COUNT` rows of `frame` with the largest `priorities`, except those that would overlap."""
    points = frame[[x_column, y_column]]
    min_distances = (points.max() - points.min()).to_numpy() * (0.1, 0.04)
    labelled_points: list[np.ndarray] = []
    for head in priorities.nlargest(LABEL_COUNT).index:
        point = points.loc[head].to_numpy()
        if all((np.abs(point - other) > min_distances).any() for other in labelled_points):
            labelled_points.append(point)
            figure.add_annotation(x=point[0], y=point[1], text=head, showarrow=False, xanchor="left", xshift=4)
