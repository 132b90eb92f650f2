"""Plots sorted head importance scores, and the effect of ablating the top-ranked heads."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from ..results.display import format_interval
from .theme import (
    BLUE,
    ERROR_BAR_MARK,
    GRAY,
    VERMILION,
    apply_theme,
    build_ticks,
    escape_text,
    format_provenance,
    move_legend_below,
)
lazy from ..results.provenance import Provenance
lazy from ..studies.head_importance import Importance
lazy from ..studies.masking import Masking


def plot_importance(importance: Importance) -> go.Figure:
    """Plot the sorted scores of `importance`, their shuffled-label baseline and their elbow, one panel per function."""
    column_count = min(len(importance.functions), 4)
    row_count = -(-len(importance.functions) // column_count)
    elbows = importance.checks()["elbow"]
    titles = [f"{escape_text(name)} ({elbow})" for name, elbow in elbows.items()]
    figure = make_subplots(
        row_count, column_count, subplot_titles=titles, vertical_spacing=0.3 / row_count, horizontal_spacing=0.06
    )
    ranks = np.arange(1, len(importance.heads) + 1)
    panels = zip(importance.scores, importance.shuffled, elbows, strict=True)
    for index, (scores, shuffled_scores, elbow) in enumerate(panels):
        order = np.argsort(-scores, kind="stable")
        subplot = {"row": index // column_count + 1, "col": index % column_count + 1, "showlegend": index == 0}
        figure.add_scatter(
            x=ranks,
            y=scores[order],
            name="importance",
            legendgroup="a",
            mode="lines",
            line_color=BLUE,
            hovertext=[f"{importance.heads[head]}<br>{scores[head]:.3g}" for head in order],
            hoverinfo="text",
            **subplot,
        )
        figure.add_scatter(
            x=ranks,
            y=np.sort(shuffled_scores)[::-1],
            name="shuffled labels",
            legendgroup="b",
            mode="lines",
            line={"color": GRAY, "dash": "dot"},
            hoverinfo="skip",
            **subplot,
        )
        elbow_index = min(elbow, len(order) - 1)
        figure.add_scatter(
            x=[elbow_index + 1],
            y=[scores[order[elbow_index]]],
            name="elbow",
            legendgroup="c",
            mode="markers",
            marker={"color": VERMILION, "size": 9},
            hovertext=f"{elbow} heads before the elbow",
            hoverinfo="text",
            **subplot,
        )
    figure.update_xaxes(title="head rank", row=row_count).update_yaxes(title="importance", col=1)
    figure.update_yaxes(exponentformat="e").update_annotations(font_size=13)
    title = f"Head importance for each function: {importance.provenance.method}"
    sentences = [
        format_provenance(importance.provenance),
        "In parentheses: the number of heads before the elbow.",
        importance.findings()[0],
        *importance.collect_notes(),
    ]
    apply_theme(
        figure, title, " ".join(sentences), width=max(700, 60 + 250 * column_count), height=80 + 230 * row_count
    )
    return move_legend_below(figure)


def plot_head_ablations(ablations: Mapping[str, Masking], provenance: Provenance, description: str) -> go.Figure:
    """Plot the effect of each of `ablations` beside equal-sized random head sets. `description` names the heads."""
    frame = pd.DataFrame([ablation.compute_statistics(provenance.seed) for ablation in ablations.values()])
    controls = [(row, value) for row, ablation in enumerate(ablations.values()) for value in ablation.random.mean(1)]
    figure = go.Figure()
    figure.add_scatter(
        x=[value for _, value in controls],
        y=[row + 0.2 for row, _ in controls],
        name="random heads, same count",
        mode="markers",
        marker={"color": GRAY, "size": 6, "opacity": 0.6},
        hoverinfo="x",
    )
    effects = frame["masked"]
    figure.add_scatter(
        x=effects,
        y=frame.index,
        name="selected heads",
        mode="markers",
        marker={"color": VERMILION, "size": 9},
        error_x={"array": frame["high"] - effects, "arrayminus": effects - frame["low"], "thickness": 1},
        hovertext=[f"{row.masked:+.3f}<br>{format_interval(row.low, row.high, '+.3f')}" for row in frame.itertuples()],
        hoverinfo="text",
    )
    labels = [f"{name} ({len(ablation.heads)})" for name, ablation in ablations.items()]
    figure.update_layout(
        xaxis={"title": "change in the answer's log-probability", "zeroline": True},
        yaxis={**build_ticks(labels), "autorange": "reversed"},
    )
    subtitle = f"{provenance.model}. In parentheses: the number of heads ablated at the answer positions."
    apply_theme(
        figure,
        f"Zero ablation of {description}: logprob",
        subtitle,
        height=110 + 30 * len(labels),
        marks=ERROR_BAR_MARK,
    )
    return move_legend_below(figure)
