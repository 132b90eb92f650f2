"""Plots head categories, as stacked bars by layer range or as one marker per head."""

from typing import Any

import plotly.graph_objects as go

from ..components import parse_member
from .theme import GRAY, SERIES_COLORS, TEXT_COLOR, apply_theme, escape_text, format_provenance
lazy from ..patching.roles import Roles
lazy from ..studies.depth import DepthChart

CATEGORY_COLORS = [color for color in SERIES_COLORS if color != GRAY]
BACKGROUND_CATEGORIES = ("none", "neither")
BACKGROUND_COLOR = "#E2E2E2"
FILL_PATTERNS = ("", "/", ".", "x")
MARKER_SYMBOLS = ("square", "circle", "diamond", "triangle-up", "x", "star")


def plot_depth_chart(chart: DepthChart) -> go.Figure:
    """Plot the head count of each category in `chart` as stacked bars, with one bar per layer range."""
    counts = chart.to_frame()
    fractions = counts.div(counts.sum(axis=1).clip(lower=1), axis=0)
    bar_indices = list(range(len(counts)))
    figure = go.Figure()
    for index, category in enumerate(sorted(counts, key=lambda name: name in BACKGROUND_CATEGORIES)):
        pattern_index, color_index = divmod(index, len(CATEGORY_COLORS))
        shape = FILL_PATTERNS[pattern_index % len(FILL_PATTERNS)]
        pattern = {"shape": shape, "fgcolor": "white", "fillmode": "overlay", "solidity": 0.12}
        is_background = category in BACKGROUND_CATEGORIES
        figure.add_bar(
            x=bar_indices,
            y=counts[category],
            name=escape_text(category),
            marker={
                "color": BACKGROUND_COLOR if is_background else CATEGORY_COLORS[color_index],
                "pattern": {} if is_background else pattern,
            },
            text=[f"{fraction:.0%}" if fraction >= 0.02 else "" for fraction in fractions[category]],
            hovertext=[
                f"{escape_text(category)}<br>{count} heads, {fraction:.1%}"
                for count, fraction in zip(counts[category], fractions[category], strict=True)
            ],
        )
    figure.update_traces(
        textposition="inside",
        insidetextanchor="middle",
        textangle=0,
        constraintext="none",
        textfont_size=10,
        hoverinfo="text",
    )
    xaxis = {"title": "layers", "tickmode": "array", "tickvals": bar_indices, "ticktext": list(counts.index)}
    figure.update_layout(barmode="stack", xaxis=xaxis, yaxis_title="heads", showlegend=True)
    subtitle = f"{chart.model}, {len(chart.categories)} heads."
    return apply_theme(
        figure,
        chart.title,
        subtitle,
        height=max(500, 20 * len(counts.columns)),
        marks={"Percentage": "a segment's fraction of its bar, if the label fits"},
    )


def plot_roles(roles: Roles) -> go.Figure:
    """Plot one marker per head by layer and index, styled by the head's primary role in `roles`."""
    categories = roles.categories()
    heads: dict[str, Any] = {name: parse_member(name) for name in categories}
    role_names = sorted(set(categories.values()), key=lambda role: (role in BACKGROUND_CATEGORIES, role))
    figure = go.Figure()
    for index, role in enumerate(role_names):
        names = [name for name, category in categories.items() if category == role]
        figure.add_scatter(
            x=[heads[name].index for name in names],
            y=[heads[name].layer for name in names],
            mode="markers",
            marker={
                "color": BACKGROUND_COLOR if role in BACKGROUND_CATEGORIES else CATEGORY_COLORS[index],
                "symbol": MARKER_SYMBOLS[index % len(MARKER_SYMBOLS)],
                "size": 12,
                "line": {"color": TEXT_COLOR, "width": 0.5},
            },
            name=role,
            hovertext=[f"{name}<br>{roles[name]}" for name in names],
            hoverinfo="text",
        )
    head_count = 1 + max(head.index for head in heads.values())
    layer_count = 1 + max(head.layer for head in heads.values())
    figure.update_layout(
        xaxis={"title": "head", "dtick": 1, "range": [-0.6, head_count - 0.4]},
        yaxis={"title": "layer", "dtick": 1, "range": [layer_count - 0.4, -0.6], "autorange": False},
        showlegend=True,
    )
    return apply_theme(
        figure,
        "Primary role of each head",
        format_provenance(roles.provenance),
        width=max(680, 260 + 24 * head_count),
        height=max(380, 60 + 17 * layer_count),
    )
