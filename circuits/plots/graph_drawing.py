"""Draws components as boxes in rows by layer, and edges as lines, within the printed width if there is one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float

from ..components import Component, Edge, Member
from .labels import measure_markup, wrap_markup
from .layout import GraphLayout, compress_layout, compute_layout
from .print_size import DRAWING_FONT_SIZE, MAX_DRAWING_HEIGHT, get_print_width
from .theme import BLUE, GRAY, GREEN, INTACT_COLOR, TEXT_COLOR, VERMILION, apply_theme, escape_text

MAX_EDGES = 300
EDGE_STYLES = {"q": (BLUE, "query input"), "k": (VERMILION, "key input"), "v": (GREEN, "value input")}
"""The color and the legend label of an edge, by the site of its reader."""
DEFAULT_EDGE_STYLE = (GRAY, "MLP or logits input")
MAX_CAPTION_FRACTION = 0.21  # of the printed width
RETAINED_EDGE_FRACTION = 0.75  # in each attempt to fit a drawing to the page
NARROW_X_SCALE = 0.5  # keeps edges smoother than `compress_layout` alone
# All lengths are in pixels.
BOX_PADDING = 4
MIN_BOX_GAP = 4
PRINTED_ROW_GAP = 13
Size = tuple[float, float]


def draw_graph(
    weights: Mapping[Member, float],
    captions: Mapping[Component, str],
    title: str,
    subtitle: str,
    is_weighted: bool,
    marks: Mapping[str, str] | None = None,
) -> go.Figure:
    """Draw a box for each component and each edge endpoint in `weights`, and a line for each edge.

    If the drawing is taller than a printed page, the lowest-magnitude edges are omitted with a note in the subtitle.

    Args:
        weights: The components and edges. An edge with a negative weight is dotted.
        captions: The escaped text below each component's name.
        title: The unescaped title.
        subtitle: The unescaped subtitle.
        is_weighted: Whether line widths and hover texts show the weights.
        marks: The meaning of the line widths and the captions, as for `apply_theme`.
    """
    all_edges = sorted((member for member in weights if isinstance(member, Edge)), key=lambda edge: -abs(weights[edge]))
    components = [member for member in weights if isinstance(member, Component)]
    labels = {}
    for node in dict.fromkeys([*components, *(node for edge in all_edges for node in (edge.source, edge.reader.node))]):
        caption = captions.get(node) and wrap_markup(captions[node], MAX_CAPTION_FRACTION * (get_print_width() or 0))
        labels[node] = "<br>".join(filter(None, [f"<b>{escape_text(node)}</b>", caption]))
    sizes = {node: _measure_box(label) for node, label in labels.items()}
    edges, layout = _fit_layout(components, all_edges[:MAX_EDGES], sizes)
    if len(edges) < len(all_edges):
        subtitle += f" Only {'the strongest ' * is_weighted}{len(edges)} of {len(all_edges):,} edges are drawn."

    figure = go.Figure()
    max_weight = max((abs(weights[edge]) for edge in edges), default=1) or 1
    traces = []
    for edge, points in zip(edges, layout.edge_paths, strict=True):
        strength = (abs(weights[edge]) / max_weight) ** 0.5 if is_weighted else 0.25
        traces.append(_build_edge_trace(edge, points, strength, weights[edge] if is_weighted else None))
    figure.add_traces(traces[::-1])  # the strongest edge is on top
    edges_by_site = sorted(edges, key=lambda edge: edge.reader.sort_key[1])
    for color, name in dict.fromkeys(EDGE_STYLES.get(edge.reader.site, DEFAULT_EDGE_STYLE) for edge in edges_by_site):
        figure.add_scatter(x=[None], y=[None], mode="lines", line={"color": color, "width": 3}, name=name)
    if any(weights[edge] < 0 for edge in edges):
        line = {"color": TEXT_COLOR, "dash": "dot"}
        figure.add_scatter(x=[None], y=[None], mode="lines", line=line, name="negative effect")
    box_style = {"showarrow": False, "bordercolor": TEXT_COLOR, "borderpad": 1, "font": {"size": DRAWING_FONT_SIZE}}
    boxes = [
        {"x": x, "y": y, "text": labels[node], "width": sizes[node][0] - 4, "height": sizes[node][1] - 4}
        | {"bgcolor": "white" if node.site == "head" or node in weights else INTACT_COLOR, **box_style}
        for node, (x, y) in layout.node_centers.items()
    ]
    width = max(layout.width, get_print_width() or max(layout.width + 20, 640))
    height = layout.height + 6
    figure.update_layout(annotations=boxes, meta={"drawing": True})
    figure.update_xaxes(visible=False, range=[(layout.width - width) / 2, (layout.width + width) / 2])
    figure.update_yaxes(visible=False, range=[-3, height - 3])
    figure.update_layout(legend={"orientation": "h", "y": 0, "x": 0.5, "xanchor": "center", "yanchor": "top"})
    apply_theme(figure, title, subtitle.strip(), width=round(width) + 20, height=round(height) + 56, marks=marks)
    # With fixed margins, one axis unit equals one pixel.
    return figure.update_layout(margin={"l": 10, "r": 10, "b": 56, "autoexpand": False})


def _measure_box(label: str) -> Size:
    width, height = measure_markup(label)
    return width + 2 * BOX_PADDING, height + BOX_PADDING + 1


def _fit_layout(
    components: Sequence[Component], edges: Sequence[Edge], sizes: Mapping[Component, Size]
) -> tuple[Sequence[Edge], GraphLayout]:
    """Return the retained prefix of `edges`, and the layout of those edges and `components`.

    When exporting without `components`, trailing edges are dropped until the height is at most `MAX_DRAWING_HEIGHT`.
    """
    print_width = get_print_width()
    while True:
        endpoints = [(edge.source, edge.reader.node) for edge in edges]
        nodes = dict.fromkeys([*components, *(node for pair in endpoints for node in pair)])
        node_sizes = {node: sizes[node] for node in nodes}
        if print_width is None:
            return edges, compute_layout(node_sizes, {node: node.sort_key[:2] for node in nodes}, endpoints, gap=20)
        max_width = print_width - 10
        padded_sizes = {node: (width + MIN_BOX_GAP, height) for node, (width, height) in node_sizes.items()}
        rows = _wrap_rows(node_sizes, max_width)
        layout = compute_layout(padded_sizes, rows, endpoints, gap=PRINTED_ROW_GAP)
        if layout.width > max_width:
            layout = compute_layout(padded_sizes, rows, endpoints, gap=PRINTED_ROW_GAP, x_scale=NARROW_X_SCALE)
        if components or layout.height <= MAX_DRAWING_HEIGHT:  # omitting edges does not remove a component's row
            return edges, compress_layout(layout, padded_sizes, max_width)
        edges = edges[: int(RETAINED_EDGE_FRACTION * len(edges))]


def _wrap_rows(sizes: Mapping[Component, Size], max_width: float) -> dict[Component, Any]:
    """Return a row sort key for each node in `sizes`. A layer wider than `max_width` wraps onto several rows."""
    rows = {}
    row_counts = Counter[Any]()
    used_widths: dict[Any, float] = {}
    for node in sorted(sizes, key=lambda node: node.sort_key):
        layer = node.sort_key[:2]
        width = sizes[node][0] + 3 * MIN_BOX_GAP
        if used_widths.get(layer, 0) + width > max_width:
            row_counts[layer] += 1
            used_widths[layer] = 0
        used_widths[layer] = used_widths.get(layer, 0) + width
        rows[node] = (*layer, row_counts[layer])
    return rows


def _build_edge_trace(
    edge: Edge, points: Float[np.ndarray, "_ 2"], strength: float, weight: float | None
) -> go.Scatter:
    """Return a line through `points`, whose width and opacity increase with `strength`, from 0 to 1."""
    color, _ = EDGE_STYLES.get(edge.reader.site, DEFAULT_EDGE_STYLE)
    x, y = points.round(1).T.tolist()
    return go.Scatter(
        x=x,
        y=y,
        mode="lines",
        line={"color": color, "width": 0.7 + 4.5 * strength, "dash": "dot" if weight and weight < 0 else "solid"},
        opacity=0.45 + 0.5 * strength,
        hovertext=escape_text(edge) + ("" if weight is None else f"<br>{weight:+.4f}"),
        hoverinfo="text",
        showlegend=False,
    )
