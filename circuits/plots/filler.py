"""Plots attention profiles and first-layer MLP activations, with and without filler tokens."""

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from .print_size import get_print_width
from .theme import (
    BLUE,
    GRAY,
    GREEN,
    VERMILION,
    apply_theme,
    build_ticks,
    escape_text,
    format_provenance,
    format_token_labels,
    move_legend_below,
)
lazy from ..studies.filler import AttentionProfile

CONDITION_LINES = ({"color": BLUE}, {"color": VERMILION, "dash": "dash"}, {"color": GREEN, "dash": "dot"})


def plot_attention_profiles(result: AttentionProfile) -> go.Figure:
    """Plot the mean attention to each token, with one column per head of `result`.

    The top row omits the filler, so that tokens align across conditions. The bottom row shows the full prompt.
    """
    head_count = len(result.heads)
    filler_start, filler_stop = result.filler
    all_labels = format_token_labels(result.tokens)
    aligned_labels = all_labels[:filler_start] + all_labels[filler_stop:]
    width = max(720, 70 + 290 * head_count)
    figure = make_subplots(
        2,
        head_count,
        subplot_titles=[*result.heads, *(f"{head}, with the filler" for head in result.heads)],
        vertical_spacing=0.2,
        horizontal_spacing=45 / width,
    )
    for column in range(1, head_count + 1):
        for (condition, profile), line in zip(result.profiles.items(), CONDITION_LINES, strict=True):
            panels = [(result.get_aligned_profile(condition), aligned_labels)]
            if profile.shape[1] == len(all_labels) - 1:
                panels.append((profile, all_labels))
            for row, (values, labels) in enumerate(panels, 1):
                head_values = values[column - 1]
                figure.add_scatter(
                    y=head_values,
                    name=condition,
                    mode="lines",
                    line=line,
                    hovertext=[
                        f"{escape_text(label)}<br>{value:.4f}"
                        for label, value in zip(labels, head_values, strict=False)
                    ],
                    hoverinfo="text+name",
                    legendgroup=condition,
                    showlegend=row == column == 1,
                    row=row,
                    col=column,
                )
        left_edge = filler_start - 0.5
        figure.add_vline(left_edge, line={"color": GRAY, "width": 1}, opacity=1, row=1, col=column)
        figure.add_vrect(left_edge, filler_stop - 0.5, fillcolor=GRAY, opacity=0.15, line_width=0, row=2, col=column)
    # If tick labels overlap in an export, those of the tokens with the most attention are retained.
    ticks = build_ticks(aligned_labels[:-1], len(aligned_labels) if get_print_width() else width // head_count // 11)
    figure.update_xaxes(**ticks, tickangle=-90, tickfont_size=9, row=1)
    figure.update_xaxes(title="position", row=2).update_yaxes(title="mean attention", col=1)
    figure.update_yaxes(rangemode="tozero").update_annotations(font_size=13)
    subtitle = f"{format_provenance(result.provenance)} One prompt is shown. {result.headline()[0]}"
    marks = {"Vertical line": "where the filler is removed, so that the tokens align", "Gray area": "the filler"}
    apply_theme(
        figure, "Mean attention to each token from later tokens", subtitle, width=width, height=620, marks=marks
    )
    return move_legend_below(figure)


def plot_neuron_histograms(result: AttentionProfile) -> go.Figure:
    """Plot a histogram of the first MLP's activations for each condition of `result`."""
    bin_edges = result.edges
    bin_centers = np.arange(len(bin_edges) - 1) + 0.5
    hover_texts = [f"{low:.3g} to {high:.3g}" for low, high in zip(bin_edges, bin_edges[1:], strict=False)]
    figure = go.Figure()
    for condition, fractions, line in zip(result.profiles, result.histograms, CONDITION_LINES, strict=True):
        figure.add_scatter(
            x=bin_centers,
            y=fractions,
            name=condition,
            mode="lines",
            line={**line, "shape": "hvh"},
            hovertext=hover_texts,
            hoverinfo="text+y+name",
        )
    tick_labels = [-10, -1, -0.1, -0.01, 0, 0.01, 0.1, 1, 10]
    xaxis = {
        "title": "activation (symmetric log scale)",
        "tickmode": "array",
        "tickvals": np.interp(tick_labels, bin_edges, np.arange(len(bin_edges))),
        "ticktext": [f"{value:g}".replace("-", "−") for value in tick_labels],
    }
    figure.update_layout(xaxis=xaxis, yaxis={"title": "fraction", "tickformat": ".0%"})
    title = "Activations of the first MLP, from the question onward"
    return apply_theme(figure, title, format_provenance(result.provenance), height=340)
