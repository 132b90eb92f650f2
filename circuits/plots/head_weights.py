"""Plots the analyses of one head's weights: its QK and OV tables, and its composition scores."""

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from ..components import parse_components
from .print_size import count_fitting_columns
from .theme import (
    BLUE,
    GRAY,
    apply_theme,
    build_diverging_color_axis,
    build_interval_band,
    build_ticks,
    escape_text,
    format_provenance,
    format_token_labels,
)
lazy from ..attention_analysis.composition import Composition
lazy from ..attention_analysis.tables import HeadTables

MAX_PLOTTED_WORDS = 24  # per axis, so that each word has a label


def plot_head_tables(tables: HeadTables) -> go.Figure:
    """Plot the QK table of `tables`, with each row's mean subtracted as the softmax does, and its OV table."""
    figure = make_subplots(1, 2, subplot_titles=["QK, centred in each row", "OV"], horizontal_spacing=0.27)
    word_count = min(MAX_PLOTTED_WORDS, max(count_fitting_columns(2), count_fitting_columns() // 2))
    panels = [(tables.qk.sub(tables.qk.mean(axis=1).to_numpy(), axis=0), "score", 0.375), (tables.ov, "logit", 1.01)]
    for column, (table, unit, colorbar_x) in enumerate(panels, 1):
        table = table.iloc[:word_count, :word_count]
        axis_name = "coloraxis" if column == 1 else "coloraxis2"
        row_labels, column_labels = (format_token_labels(list(axis)) for axis in table.axes)
        heatmap = go.Heatmap(
            z=table.to_numpy().tolist(),
            text=[[escape_text(f"{row} → {label}") for label in column_labels] for row in row_labels],
            hovertemplate="%{text}: %{z:+.3f}<extra></extra>",
            coloraxis=axis_name,
        )
        color_axis = build_diverging_color_axis(table.to_numpy(), unit)
        color_axis["colorbar"]["x"] = colorbar_x
        figure.add_trace(heatmap, 1, column).update_layout({axis_name: color_axis})
        figure.update_xaxes(title=table.columns.name, tickangle=-90, **build_ticks(column_labels), col=column)
        figure.update_yaxes(title=table.index.name, autorange="reversed", **build_ticks(row_labels), col=column)
    subtitle = format_provenance(tables.provenance)
    if max(tables.scores.shape) > word_count:
        subtitle += f" The first {word_count} words are shown."
    figure.update_annotations(font_size=13)
    return apply_theme(figure, f"QK and OV tables of {tables.head}", subtitle, width=960, height=420)


def plot_composition(composition: Composition) -> go.Figure:
    """Plot each earlier head's score in `composition`, with one panel per input and a band for the baseline."""
    titles = [f"{name.upper()}-composition" for name in composition.scores]
    figure = make_subplots(1, len(titles), subplot_titles=titles, shared_yaxes=True, horizontal_spacing=0.03)
    heads = parse_components(composition.names, ("head",), "plotted")
    head_count = 1 + max(head.index for head in heads)
    x = np.array([head.layer + 0.7 * ((head.index + 0.5) / head_count - 0.5) for head in heads])
    for index, scores in enumerate(composition.values):
        _, low, high = composition.baseline[:, index]
        markers = go.Scatter(
            x=x,
            y=scores,
            mode="markers",
            marker={"color": BLUE, "size": 5},
            hovertext=[f"{name}<br>{score:.3f}" for name, score in zip(composition.names, scores, strict=True)],
            hoverinfo="text",
        )
        figure.add_traces([build_interval_band(x, low, high, GRAY).update(opacity=0.35), markers], 1, index + 1)
        best = scores.argmax()
        anchor = "right" if x[best] > x.mean() else "left"
        label = {"text": composition.names[best], "showarrow": False, "yshift": 11, "xanchor": anchor}
        figure.add_annotation(x=x[best], y=scores[best], **label, row=1, col=index + 1)
    figure.update_xaxes(title="layer of the earlier head", tick0=0, dtick=1 + heads[-1].layer // 8)
    figure.update_yaxes(range=[0, 1.15 * float(max(composition.values.max(), composition.baseline.max()))])
    figure.update_layout(yaxis_title="composition score", showlegend=False)
    figure.update_annotations(font_size=12)
    title = f"Composition of {composition.head} with earlier heads"
    marks = {"Band": "the 95% range of the score when the earlier head's output is rotated at random"}
    return apply_theme(figure, title, format_provenance(composition.provenance), height=360, marks=marks)
