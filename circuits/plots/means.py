"""Plots the mean activations of a corpus."""

from typing import Any

import plotly.graph_objects as go

from .theme import apply_theme, format_provenance


def plot_means(means: Any) -> go.Figure:
    """Plot the Euclidean norm of each site's mean in `means` against the layer."""
    figure = go.Figure()
    for site, rows in means.to_frame().reset_index().groupby("site", sort=False):
        figure.add_scatter(x=rows["layer"], y=rows["norm"], name=site, mode="lines+markers")
    figure.update_xaxes(title="layer", dtick=max(means.shape.n_layers // 12, 1))
    figure.update_yaxes(title="norm of the mean", type="log")
    return apply_theme(
        figure, f"Mean activations over {means.token_count:,} tokens", format_provenance(means.provenance)
    )
