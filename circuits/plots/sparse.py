"""Plots attention density."""

import plotly.graph_objects as go

from .effects import build_head_heatmap
from .theme import SEQUENTIAL_SCALE, apply_theme
lazy from ..sparse.sparsity import Sparsity


def plot_sparsity(sparsity: Sparsity) -> go.Figure:
    """Plot the densities of `sparsity` as a layer-by-head heatmap."""
    figure, width, height = build_head_heatmap(sparsity.to_frame(), "density")
    figure.update_coloraxes(colorscale=SEQUENTIAL_SCALE, cmin=0, colorbar_tickformat=".0%")
    return apply_theme(figure, "Attention density of each head", sparsity.headline()[0], width=width, height=height)
