"""Plots per-component values as heatmaps, or as bar charts if the components do not form a grid."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from ..components import Component, parse_member
from ..results.display import format_interval
from ..sites import get_member_noun
from .links import plot_link_effects
from .print_size import count_fitting_columns, count_fitting_rows, get_print_width
from .theme import (
    BLUE,
    ERROR_BAR_MARK,
    SEQUENTIAL_SCALE,
    VERMILION,
    apply_theme,
    build_diverging_color_axis,
    build_ticks,
    escape_text,
    format_provenance,
    format_token_labels,
)
lazy from ..patching.activations import Activations
lazy from ..patching.effects import Effects
lazy from ..results.provenance import Provenance

MAX_BARS = 30
MAX_PRINTED_BARS = 20
MAX_HEATMAP_ROWS = 30
PER_LAYER_SITES = ("resid", "attn", "mlp")  # these have one component per layer, so all are shown in layer order

SizedFigure = tuple[go.Figure, int, int]
"""A figure with its recommended width and height in pixels."""


def plot_effects(effects: Effects) -> go.Figure:
    """Plot `effects` as a heatmap by position or by head, as arrows between tokens, or otherwise as a bar chart."""
    provenance = effects.provenance
    direction = "Denoising" if provenance.direction == "denoise" else "Noising"
    title = f"{direction} effect of each {get_member_noun(effects.site)}, {format_effect_unit(provenance)}"
    subtitle = " ".join([format_provenance(provenance), *provenance.describe_positions(effects.positions)])
    if effects.estimates is not None:
        subtitle += f" {effects.exact.sum()} of {len(effects):,} are exact, and the others are gradient estimates."
    if effects.site == "link":
        return plot_link_effects(effects, title, subtitle)
    if effects.positions:
        (figure, width, height), crop_note = _build_position_heatmap(effects)
        subtitle += crop_note
    elif _is_head_grid(effects):
        figure, width, height = build_head_heatmap(effects.to_frame(), "effect")
    else:
        max_count = MAX_BARS if get_print_width() is None else MAX_PRINTED_BARS
        frame = effects.to_frame() if effects.site in PER_LAYER_SITES else effects.top(max_count)
        figure, width, height = build_bar_chart(frame, "effect")
        if len(frame) < len(effects):
            subtitle += f" The {len(frame)} largest of {len(effects):,} are shown."
    return apply_theme(figure, title, subtitle, width=width, height=height, marks=list_bar_marks(figure))


def plot_activations(activations: Activations) -> go.Figure:
    """Plot the norm of each component's clean-minus-corrupt difference in `activations`, relative to its clean norm.

    Without corrupt prompts, plot the clean norm.
    """
    frame = activations.to_frame()
    column, description, values = "norm", "norm", frame["clean"]
    if "difference" in frame:
        column, description = "ratio", "norm of clean − corrupt, relative to clean"
        values = (frame["difference"] / frame["clean"]).fillna(0)
    if ".h" in frame.index[0]:
        figure, width, height = build_head_heatmap(values.to_frame(column), column)
        figure.update_coloraxes(colorscale=SEQUENTIAL_SCALE, cmin=0)
    else:
        figure, width, height = build_bar_chart(values.to_frame(column), column)
    title = f"{activations.site} activations: {description}"
    return apply_theme(figure, title, format_provenance(activations.provenance), width=width, height=height)


def format_effect_unit(provenance: Provenance) -> str:
    """Return a phrase with the unit of the effects that `provenance` describes, for a title."""
    return "as a fraction of the gap" if provenance.is_paired else f"in {provenance.effect_unit}"


def list_bar_marks(figure: go.Figure) -> dict[str, str]:
    """Return `ERROR_BAR_MARK` if `figure` is a bar chart with error bars, and an empty dict otherwise."""
    bars = figure.data[0]
    has_error_bars = bars.type == "bar" and bars.error_x.array is not None and np.isfinite(bars.error_x.array).any()
    return ERROR_BAR_MARK if has_error_bars else {}


def build_head_heatmap(frame: pd.DataFrame, column: str) -> SizedFigure:
    """Return a layer-by-head heatmap of `frame[column]`, indexed by component name. MLPs occupy the last column."""
    nodes: list[Any] = [parse_member(name) for name in frame.index]
    layers = sorted({node.layer for node in nodes})
    head_count = 1 + max((node.index for node in nodes if node.site == "head"), default=-1)
    column_labels: list[int | str] = list(range(head_count))
    if any(node.site == "mlp" for node in nodes):
        column_labels.append("MLP")
    cells = [(layers.index(node.layer), head_count if node.site == "mlp" else node.index) for node in nodes]
    figure = _build_heatmap(frame, column, cells, layers, column_labels)
    figure.update_layout(xaxis_title="head", yaxis_title="layer")
    return figure, max(640, 180 + 22 * len(column_labels)), max(420, 60 + 15 * len(layers))


def build_bar_chart(frame: pd.DataFrame, column: str) -> SizedFigure:
    """Return a horizontal bar chart of `frame[column]`, with error bars if `frame` has `low` and `high` columns."""
    values = frame[column].to_numpy()
    bars = go.Bar(
        orientation="h",
        x=values,
        y=list(range(len(frame))),
        marker={"color": [BLUE if value >= 0 else VERMILION for value in values]},
        hovertext=_format_hover_texts(frame, column),
        hoverinfo="text",
    )
    if "low" in frame:
        low, high = frame[["low", "high"]].to_numpy().T
        bars.error_x = {"array": high - values, "arrayminus": values - low, "thickness": 1}
    figure = go.Figure(bars)
    figure.update_layout(
        xaxis={"title": column, "zeroline": True}, yaxis={**build_ticks(frame.index), "autorange": "reversed"}
    )
    return figure, 720, max(220, 70 + 17 * len(frame))


def _format_hover_texts(frame: pd.DataFrame, column: str) -> list[str]:
    """Return each row's name and `column` value, with its interval and exactness if `frame` has those columns."""
    texts = [f"{escape_text(name)}<br>{column} {value:+.4f}" for name, value in frame[column].items()]
    if "low" in frame:
        texts = [
            f"{text}<br>{format_interval(low, high, '+.4f')}"
            for text, low, high in zip(texts, frame["low"], frame["high"], strict=True)
        ]
    if "exact" in frame:
        texts = [
            f"{text}<br>{'exact' if is_exact else 'gradient estimate'}"
            for text, is_exact in zip(texts, frame["exact"], strict=True)
        ]
    return texts


def _is_head_grid(effects: Effects) -> bool:
    """Return whether `effects` has at least `n_heads` rows, all of them heads or MLPs without positions."""
    if effects.site in ("edge", "link", "neuron", "expert", "feature") or len(effects) < effects.shape.n_heads:
        return False
    try:
        members = effects.members
    except ValueError:  # the rows are sets of senders
        return False
    nodes = [member for member in members if isinstance(member, Component) and member.position is None]
    return len(nodes) == len(members) and {node.site for node in nodes} in ({"head"}, {"head", "mlp"})


def _build_position_heatmap(effects: Effects) -> tuple[SizedFigure, str]:
    """Return a component-by-position heatmap of `effects`, and a caption note on any omitted rows or columns.

    The heatmap is transposed if the position labels exceed the print width.
    """
    position_labels = [re.sub(" +", " ", label) for label in effects.positions.values()]
    magnitudes = np.nan_to_num(np.abs(effects.values)).reshape(-1, len(position_labels))
    position_count = min(len(position_labels), count_fitting_rows())
    if effects.provenance.settings.get("chat"):  # omit the tokens without any effect, such as a system prompt
        position_count = min(position_count, int(np.count_nonzero(magnitudes.max(0))) or position_count)
    is_transposed = get_print_width() is not None and position_count > count_fitting_columns()
    max_component_count = min(MAX_HEATMAP_ROWS, count_fitting_columns() - 2) if is_transposed else MAX_HEATMAP_ROWS
    is_per_layer = effects.site in PER_LAYER_SITES
    component_indices = _select_largest(magnitudes.max(1), len(magnitudes) if is_per_layer else max_component_count)
    position_indices = _select_largest(magnitudes.max(0), position_count)
    frame = effects.build_row_frame((component_indices[:, None] * len(position_labels) + position_indices).flatten())
    component_labels: list[Any] = [name.rpartition("@")[0] for name in frame.index[:: len(position_indices)]]
    if is_transposed and is_per_layer:  # numeric tick labels can be subsampled, so all layers fit
        component_labels = [parse_member(name).source_component.layer for name in component_labels]
    axes = [
        ("layer" if is_transposed and is_per_layer else "component", component_labels),
        ("position", format_token_labels([position_labels[index] for index in position_indices])),
    ]
    step = -1 if is_transposed else 1
    (y_title, row_labels), (x_title, column_labels) = axes[::step]
    cells = [divmod(index, len(position_indices))[::step] for index in range(len(frame))]
    figure = _build_heatmap(frame, "effect", cells, row_labels, column_labels)
    figure.update_layout(xaxis_title=x_title, xaxis_tickangle=-90 if len(column_labels) > 8 else 0, yaxis_title=y_title)
    counts = zip(("components", "positions"), (component_indices, position_indices), magnitudes.shape, strict=True)
    note = "".join(
        f" Of {count:,} {noun}, the {len(indices)} with the largest effects are shown."
        for noun, indices, count in counts
        if len(indices) < count
    )
    width = max(640, 220 + (24 if len(column_labels) <= 36 else 15) * len(column_labels))
    return (figure, width, max(400, 150 + 15 * len(row_labels))), note


def _select_largest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` largest `values`, in ascending order."""
    return np.sort(np.argsort(-values, kind="stable")[:count])


def _build_heatmap(
    frame: pd.DataFrame,
    column: str,
    cells: Sequence[tuple[int, ...]],
    row_labels: Sequence[Any],
    column_labels: Sequence[Any],
) -> go.Figure:
    """Return a heatmap with the values of `frame[column]` at the (row, column) indices `cells`."""
    shape = (len(row_labels), len(column_labels))
    indices = tuple(np.array(cells).T)
    values = np.full(shape, np.nan)
    values[indices] = frame[column].to_numpy()
    hover_texts = np.full(shape, "", dtype=object)
    hover_texts[indices] = _format_hover_texts(frame, column)
    spacing = 1 if len(column_labels) <= 64 else 0
    heatmap = go.Heatmap(
        z=values.tolist(),
        text=hover_texts.tolist(),
        hoverinfo="text",
        coloraxis="coloraxis",
        xgap=spacing,
        ygap=spacing,
    )
    layout = {
        "coloraxis": build_diverging_color_axis(values, column),
        "xaxis": build_ticks(column_labels),
        "yaxis": {**build_ticks(row_labels), "autorange": "reversed"},
    }
    return go.Figure(heatmap, layout)
