"""Plots the distributions of saliency scores."""

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from ..studies.saliency_result import SALIENCY_LABELS
from .theme import SERIES_COLORS, apply_theme, escape_text, move_legend_below
lazy from ..studies.saliency_result import Saliency


def plot_saliency(saliency: Saliency) -> go.Figure:
    """Plot the densities of `saliency`, with one panel per model, color per dataset and line style per score."""
    models = list(dict.fromkeys(run.model for run in saliency.runs))
    datasets = list(dict.fromkeys(run.data for run in saliency.runs if not run.problem))
    column_count = min(len(models), 3)
    row_count = -(-len(models) // column_count)
    titles = list(map(escape_text, models))
    figure = make_subplots(row_count, column_count, subplot_titles=titles, horizontal_spacing=0.08)
    legend_names = set()
    for index, model in enumerate(models):
        for (dataset, score), density in saliency.densities(model).items():
            name = f"{SALIENCY_LABELS[score]}, {escape_text(dataset)}"
            color = SERIES_COLORS[datasets.index(dataset) % len(SERIES_COLORS)]
            figure.add_scatter(
                x=density.index,
                y=density,
                name=name,
                mode="lines",
                line={"color": color, "dash": "solid" if score == "to_answer" else "dash"},
                legendgroup=name,
                showlegend=name not in legend_names,
                row=index // column_count + 1,
                col=index % column_count + 1,
            )
            legend_names.add(name)
    figure.update_xaxes(title="saliency", exponentformat="e").update_yaxes(rangemode="tozero")
    figure.update_yaxes(title="density", col=1).update_annotations(font_size=13)
    title = f"Saliency from the key words, on held-out questions: {saliency.provenance.metric}"
    subtitle = " ".join(run.format_summary() for run in saliency.runs)
    apply_theme(figure, title, subtitle, width=300 + 400 * column_count, height=60 + 340 * row_count)
    return move_legend_below(figure, len(legend_names))
