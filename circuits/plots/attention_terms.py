"""Plots the terms of an attention score: by writer with the measured ablations, and by pair of writers."""

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from .theme import (
    BLUE,
    ERROR_BAR_MARK,
    GRAY,
    VERMILION,
    apply_theme,
    build_diverging_color_axis,
    build_ticks,
    escape_text,
    format_provenance,
    move_legend_below,
)
lazy from ..attention_analysis.explanation import AttentionExplanation

BAR_COUNT = 8  # per side, in addition to the ablated writers
TABLE_SIZE = 12
ABLATION_STYLES = {"leading": ("ablation, measured", VERMILION), "random": ("ablation of a random writer", GRAY)}


def plot_attention_terms(explanation: AttentionExplanation) -> go.Figure:
    """Plot the largest query and key terms of `explanation` as bars, and ablation score changes as markers."""
    figure = make_subplots(1, 2, subplot_titles=["query side", "key side"], horizontal_spacing=0.16)
    terms, ablations = explanation.to_frame(), explanation.ablations.reset_index("side")
    largest_terms = explanation.top(BAR_COUNT)
    row_count = 0
    for column, side in enumerate(("query", "key"), 1):
        side_ablations = ablations[ablations["side"] == side]
        names = list(dict.fromkeys([*largest_terms.loc[side].index, *side_ablations.index]))
        rows = terms.loc[side].loc[names]
        row_count = max(row_count, len(rows))
        bars = go.Bar(
            orientation="h",
            x=rows["term"],
            y=list(range(len(rows))),
            name="term",
            marker_color=BLUE,
            error_x=_build_error_bars(rows["term"], rows["low"], rows["high"]),
            hovertext=[f"{name}<br>term {term:+.3f}" for name, term in rows["term"].items()],
            hoverinfo="text",
            showlegend=column == 1,
        )
        figure.add_trace(bars, 1, column)
        for kind, measured in side_ablations.groupby("kind"):
            label, color = ABLATION_STYLES[str(kind)]
            markers = go.Scatter(
                x=measured["score_change"],
                y=[names.index(name) + 0.2 for name in measured.index],
                name=label,
                mode="markers",
                marker={"color": color, "symbol": "diamond", "size": 8},
                error_x=_build_error_bars(measured["score_change"], measured["low"], measured["high"]),
                hovertext=[f"{name}<br>decrease {change:+.3f}" for name, change in measured["score_change"].items()],
                hoverinfo="text",
                showlegend=column == 1,
            )
            figure.add_trace(markers, 1, column)
        figure.update_yaxes(**build_ticks(names), autorange="reversed", col=column)
    figure.update_xaxes(title="contribution to the score", zeroline=True).update_annotations(font_size=13)
    subtitle = f"Each side sums to {explanation.score:.2f}. {format_provenance(explanation.provenance)}"
    marks = (
        {"Diamonds": "the decrease in the score when the writer is zeroed at that side's tokens"}
        if len(ablations)
        else {}
    )
    apply_theme(
        figure, explanation.describe_score(), subtitle, height=150 + 22 * row_count, marks=marks | ERROR_BAR_MARK
    )
    return move_legend_below(figure)


def plot_pair_terms(explanation: AttentionExplanation) -> go.Figure:
    """Plot the rows and columns of `explanation.pair_terms` that contain the largest absolute terms."""
    table = explanation.pair_terms
    row_indices, column_indices = (
        np.sort(np.argsort(-table.abs().max(axis=axis).to_numpy(), kind="stable")[:TABLE_SIZE]) for axis in (1, 0)
    )
    table = table.iloc[row_indices, column_indices]
    heatmap = go.Heatmap(
        z=table.to_numpy().tolist(),
        text=[[escape_text(f"{query} × {key}") for key in table.columns] for query in table.index],
        hovertemplate="%{text}: %{z:+.3f}<extra></extra>",
        coloraxis="coloraxis",
        xgap=1,
        ygap=1,
    )
    layout = {
        "coloraxis": build_diverging_color_axis(table.to_numpy(), "term"),
        "xaxis": {"title": "key writer", **build_ticks(table.columns)},
        "yaxis": {"title": "query writer", "autorange": "reversed", **build_ticks(table.index)},
    }
    subtitle = (
        f"These pairs of writers sum to {table.to_numpy().sum():.2f}, and all pairs to {explanation.score:.2f}. "
        + format_provenance(explanation.provenance)
    )
    return apply_theme(go.Figure(heatmap, layout), explanation.describe_score(), subtitle)


def _build_error_bars(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> dict[str, object]:
    return {"array": list(high - values), "arrayminus": list(values - low), "thickness": 1, "width": 2}
