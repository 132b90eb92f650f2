"""Draws an attribution graph over its prompt's tokens, its head shares, and its verification."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from ..config.validation import check_count
from .print_size import count_fitting_columns, get_print_width
from .theme import (
    BLUE,
    GRAY,
    TEXT_COLOR,
    VERMILION,
    apply_theme,
    build_identity_line,
    escape_text,
    format_token_labels,
    move_legend_below,
)

NODE_SYMBOLS = {"input": "square", "neuron": "circle", "feature": "circle", "error": "x", "logit": "diamond"}
NODE_SPACING = 0.35  # the distance between nodes of one layer and token, in minimum column widths
LABEL_COUNT = 3
HEADS_PER_LABEL = 3
LABEL_TOKEN_CHARACTERS = 8
MIN_COLUMN_PIXELS = 24
MIN_EXTRA_WIDTH = 2  # the columns that are reserved for spacing nodes apart
LABEL_PIXELS = 66  # the width of a label
LABEL_HEIGHT_FRACTION = 0.25  # the height of a label, relative to the axes
SEPARATOR = {"color": "#EAEAEA", "width": 1}


class TokenLayout(NamedTuple):
    """The drawn part of an attribution graph, with one column per token and one row per layer.

    Attributes:
        nodes: Rows of `graph.nodes`, with `x` in minimum column widths and `y` in layers. The embeddings are at -1.
        edges: Rows of `graph.edges`, in descending order of influence.
        token_indices: The token of each column.
        column_bounds: The x coordinates of the columns' boundaries.
    """

    nodes: pd.DataFrame
    edges: pd.DataFrame
    token_indices: list[int]
    column_bounds: np.ndarray


def compute_token_layout(
    graph: Any, node_count: int, edge_count: int, required_nodes: Collection[str] = ()
) -> TokenLayout:
    """Lay out the embeddings, the logit, the `node_count` most influential other nodes, and `required_nodes`."""
    check_count("node_count", node_count)
    check_count("edge_count", edge_count)
    nodes = graph.nodes
    required = nodes.loc[[*required_nodes, "logit"]].dropna(subset="token_index")
    token_influences = nodes.groupby("token_index")["influence"].sum()
    top_tokens = token_influences.nlargest(max(count_fitting_columns() - MIN_EXTRA_WIDTH, 2)).index
    token_indices = sorted({*top_tokens, *required["token_index"]})
    nodes = nodes[nodes["token_index"].isin(token_indices)]
    top_nodes = nodes[nodes["kind"].isin(["neuron", "feature", "error"])].nlargest(node_count, "influence")
    nodes = pd.concat([nodes[nodes["kind"] == "input"], top_nodes, required])
    nodes, column_bounds = _compute_layout(nodes[~nodes.index.duplicated()], token_indices)
    edges = graph.edges[graph.edges["source"].isin(nodes.index) & graph.edges["target"].isin(nodes.index)]
    return TokenLayout(nodes, edges.nlargest(edge_count, "influence"), token_indices, column_bounds)


def plot_attribution_graph(graph: Any, node_count: int, edge_count: int) -> go.Figure:
    """Draw the most influential nodes of `graph` by token and layer, with their most influential edges."""
    nodes, edges, token_indices, column_bounds = compute_token_layout(graph, node_count, edge_count)
    figure = go.Figure([*_build_edge_traces(nodes, edges), *_build_node_traces(nodes)])
    layer_count = int(nodes.loc["logit", "layer"])
    bottom, top = -1.5, layer_count + 0.5
    for bound in column_bounds[1:-1]:
        figure.add_shape(type="line", x0=bound, x1=bound, y0=bottom, y1=top, line=SEPARATOR, opacity=1, layer="below")
    width = max(760, int(MIN_COLUMN_PIXELS * column_bounds[-1]) + 120)
    labels = format_token_labels(graph.tokens)
    figure.update_xaxes(
        tickvals=(column_bounds[1:] + column_bounds[:-1]) / 2,
        ticktext=[escape_text(labels[index]) for index in token_indices],
        tickangle=-90,
        range=[0, column_bounds[-1]],
    )
    figure.update_yaxes(
        tickvals=list(range(-1, layer_count + 1)),
        ticktext=["input", *(f"m{layer}" for layer in range(layer_count)), "logit"],
        range=[bottom, top],
    )
    _label_heads(figure, graph, nodes, edges, (get_print_width() or width) - 110)
    tokens = "" if len(token_indices) == len(labels) else f", at {len(token_indices)} of {len(labels)} tokens"
    top_node_count = (~nodes["kind"].isin(["input", "logit"])).sum()
    subtitle = (
        f"{graph.provenance.model}: the {top_node_count} most influential nodes{tokens}, with the embeddings and "
        f"{len(edges)} edges. The bias and the remainder are not drawn."
    )
    marks = {"Size and width": "influence", "Box": "an edge's source token, and its leading heads with signs"}
    title = f"Attribution graph of the {graph.describe_target()}"
    figure = apply_theme(figure, title, subtitle, width=width, height=260 + 28 * layer_count, marks=marks)
    return move_legend_below(figure, 6)


def _compute_layout(nodes: pd.DataFrame, token_indices: list[int]) -> tuple[pd.DataFrame, np.ndarray]:
    """Return `nodes` with the columns `x` and `y`, and the x coordinates of the boundaries between tokens."""
    columns = np.searchsorted(token_indices, nodes["token_index"].to_numpy(int))
    nodes = nodes.assign(y=nodes["layer"].fillna(-1).astype(int), column=columns)
    cells = nodes.groupby(["column", "y"])["kind"]
    sizes = cells.transform("size")
    gap_counts = sizes.groupby(columns).max().to_numpy() - 1
    extra_width = max(count_fitting_columns() - len(token_indices), 1)
    spacing = min(NODE_SPACING, extra_width / max(gap_counts.sum(), 1))
    widths = 1 + spacing * gap_counts
    bounds = np.append(0, widths.cumsum())
    return nodes.assign(x=(bounds[1:] - widths / 2)[columns] + spacing * (cells.cumcount() - (sizes - 1) / 2)), bounds


def _build_edge_traces(nodes: pd.DataFrame, edges: pd.DataFrame) -> list[go.Scatter]:
    """Return one trace for each sign and each of four line widths."""
    width_levels = np.ceil(4 * np.sqrt(edges["influence"] / edges["influence"].max()))
    traces: list[go.Scatter] = []
    for (is_positive, width), group in edges.groupby([edges["weight"] > 0, width_levels]):
        name = "positive edge" if is_positive else "negative edge"
        start, stop = (nodes.loc[group[end], ["x", "y"]].to_numpy(float) for end in ("source", "target"))
        x, y = np.stack([start, stop, np.full_like(start, np.nan)], 1).reshape(-1, 2).T
        line = {"color": BLUE if is_positive else VERMILION, "width": 0.7 * width}
        is_first = all(trace.name != name for trace in traces)
        settings = {"name": name, "legendgroup": name, "showlegend": is_first, "hoverinfo": "skip"}
        traces.append(go.Scatter(x=x, y=y, mode="lines", line=line, opacity=0.25 + 0.12 * width, **settings))
    return traces


def _build_node_traces(nodes: pd.DataFrame) -> list[go.Scatter]:
    max_influence = nodes["influence"].drop("logit").max() or 1
    traces = []
    for kind, group in nodes.groupby("kind", sort=False):
        sizes = 5 + 8 * np.sqrt((group["influence"] / max_influence).clip(upper=1))
        color = TEXT_COLOR if kind in ("neuron", "feature", "logit") else GRAY
        marker = {"symbol": NODE_SYMBOLS[str(kind)], "size": sizes.tolist(), "color": color, "opacity": 1}
        labels = [
            "<br>".join([str(name), *(f"{column}: {value:.3g}" for column, value in row.dropna().items())])
            for name, row in group[["activation", "input", "influence", "effect"]].iterrows()
        ]
        settings = {"name": "embedding" if kind == "input" else kind, "hovertext": labels, "hoverinfo": "text"}
        traces.append(go.Scatter(x=group["x"], y=group["y"], mode="markers", marker=marker, **settings))
    return traces


def _label_heads(figure: go.Figure, graph: Any, nodes: pd.DataFrame, edges: pd.DataFrame, plot_pixels: float) -> None:
    """Annotate up to `LABEL_COUNT` of `edges` with the attention heads that contribute most to their weights.

    Only the most influential edge from each source token is eligible. A label that would overlap another is omitted.
    """
    x_limit = figure.layout.xaxis.range[1]
    label_width = LABEL_PIXELS * x_limit / plot_pixels
    label_height = LABEL_HEIGHT_FRACTION * np.ptp(figure.layout.yaxis.range)
    edges = edges.dropna(subset="head").join(nodes["column"], on="source").drop_duplicates("column")
    token_labels = format_token_labels(graph.tokens)
    points: list[tuple[float, float]] = []
    for source, target in edges[["source", "target"]].head(LABEL_COUNT).to_numpy():
        parts = graph.split_edge(source, target).head(HEADS_PER_LABEL)
        token = escape_text(token_labels[nodes.loc[source, "token_index"]][:LABEL_TOKEN_CHARACTERS])
        text = "<br>".join([token, *(f"{'+' if part > 0 else '−'}{head}" for head, part in parts.items() if part)])
        (x0, y0), (x1, y1) = nodes.loc[[source, target], ["x", "y"]].to_numpy(float)
        for fraction in (0.35, 0.5, 0.65, 0.8):
            x, y = x0 + fraction * (x1 - x0), y0 + fraction * (y1 - y0)
            overlaps = any(abs(x - x2) < label_width and abs(y - y2) < label_height for x2, y2 in points)
            if not overlaps and label_width / 2 < x < x_limit - label_width / 2 and y + 1.5 > label_height / 2:
                figure.add_annotation(
                    x=x, y=y, text=text, showarrow=False, bgcolor="white", bordercolor=GRAY, font_size=11
                )
                points.append((x, y))
                break


def plot_head_shares(graph: Any, head_count: int) -> go.Figure:
    """Draw the `head_count` largest head shares of `graph`."""
    check_count("head_count", head_count)
    shares = graph.head_shares.head(min(head_count, count_fitting_columns()))
    figure = go.Figure(go.Bar(x=shares.index.tolist(), y=shares.to_numpy(), marker_color=BLUE))
    figure.update_yaxes(title="head share").update_xaxes(tickangle=-90)
    subtitle = (
        f"{graph.provenance.model}, for the {graph.describe_target()}. {graph.count_heads()} of "
        f"{len(graph.head_shares)} heads carry 80% of the attribution that crosses tokens."
    )
    return apply_theme(figure, "Heads that carry the graph's edges", subtitle, height=380)


def plot_verification(verification: Any) -> go.Figure:
    """Plot the measured against the predicted ablation effect of each node in `verification`.

    Each random control is plotted at the predicted effect of the node that it is paired with.
    """
    predicted, measured = verification.predicted, verification.measured
    values = np.concatenate([predicted, verification.predicted_all_units, measured])
    figure = go.Figure(build_identity_line([float(values.min()), float(values.max())], "measured = predicted"))
    series = (
        ("random control", predicted, verification.control_measured, verification.control_names, GRAY, "x"),
        ("leading node", predicted, measured, verification.names, BLUE, "circle"),
        (
            "with omitted units",
            verification.predicted_all_units,
            measured,
            verification.names,
            VERMILION,
            "circle-open",
        ),
    )
    for name, x, y, labels, color, symbol in series:
        marker = {"color": color, "symbol": symbol, "size": 7}
        figure.add_scatter(x=x, y=y, mode="markers", name=name, marker=marker, hovertext=list(labels))
    figure.update_xaxes(title="predicted effect of the leading node (logits)")
    figure.update_yaxes(title="measured effect (logits)")
    title = f"The attribution graph {'passes' if verification.passed else 'fails'} verification"
    subtitle = f"{verification.provenance.model}. {' '.join(verification.findings()[1:4])}"
    return move_legend_below(apply_theme(figure, title, subtitle, width=620))
