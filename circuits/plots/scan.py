"""Plots the top-activating tokens of a corpus scan in context, with the loss change under ablation."""

import numpy as np
import plotly.graph_objects as go

from .labels import measure_markup
from .print_size import get_print_width
from .theme import TEXT_COLOR, apply_theme, build_ticks, escape_text, format_token_labels
lazy from ..patching.scan_result import TextScan

MAX_HITS = 30
SCREEN_WIDTH = 900  # pixels
COLUMN_WIDTH = 76  # pixels
_HIGHLIGHT_SCALE = [[0, "#E8935A"], [0.5, "#FAFAFA"], [1, "#62A6D0"]]  # light enough for dark text
_OUTLINE = {"type": "rect", "line": {"color": TEXT_COLOR, "width": 1}, "fillcolor": "rgba(0,0,0,0)", "opacity": 1}


def plot_scan(scan: TextScan) -> go.Figure:
    """Plot one row per entry of `scan.hits`, with its context tokens and its loss change under ablation.

    If the scanned component is a head, the first column shows the source token.
    """
    hits = scan.hits[:MAX_HITS]
    is_head = scan.component.site == "head"
    column_count = int((get_print_width() or SCREEN_WIDTH - 60) / COLUMN_WIDTH)
    offsets = range(min(3 + is_head - column_count, 0), 2)
    offset_names = [{0: "hit", 1: "next"}.get(offset, f"−{-offset}") for offset in offsets]
    column_names = [*["source"] * is_head, *offset_names, "Δ loss"]
    highlights = np.zeros((len(hits), len(column_names)))
    cell_texts = {}
    for row, hit in enumerate(hits):
        values = hit.compute_highlights(abs(hits[0].activations[-1]))
        labels = format_token_labels(hit.token_texts)
        indices = ([hit.source.position] if hit.source else []) + [hit.position + offset for offset in offsets]
        for column, index in enumerate(indices):
            if index >= 0:
                highlights[row, column] = values[index]
                cell_texts[column, row] = _fit_label(labels[index])
        cell_texts[len(indices), row] = f"{hit.loss_change:+.2f}"

    heatmap = go.Heatmap(z=highlights, zmin=-1, zmax=1, colorscale=_HIGHLIGHT_SCALE, showscale=False, xgap=1, ygap=1)
    annotations = [
        {"x": x, "y": y, "text": text, "showarrow": False, "font": {"size": 11}} for (x, y), text in cell_texts.items()
    ]
    figure = go.Figure(heatmap, {"annotations": annotations})
    for column, name in enumerate(column_names):
        if name in ("source", "hit"):
            figure.add_shape(x0=column - 0.5, x1=column + 0.5, y0=-0.5, y1=len(hits) - 0.5, **_OUTLINE)
    figure.update_xaxes(build_ticks(column_names))
    figure.update_yaxes(build_ticks(range(len(hits))), range=[len(hits) - 0.5, -0.5])
    subtitle = (
        f"{scan.provenance.model} on {scan.provenance.task}: the top {len(hits)} of {scan.token_count:,} tokens. "
        f"{scan.describe_loss_change()}"
    )
    marks = {
        "Shading": "each token's fraction of the head's output" if is_head else "the activation, in orange if negative",
        "Δ loss": "that change at each hit",
    }
    title = f"Where {scan.component} is most active"
    return apply_theme(figure, title, subtitle, width=SCREEN_WIDTH, height=70 + 21 * len(hits), marks=marks)


def _fit_label(label: str) -> str:
    """Escape `label`, after truncating it to the width of a column."""
    text = label.strip(" ") or "␣"
    candidates = (escape_text(text[:length] + "…" * (length < len(text))) for length in range(len(text), 0, -1))
    return next((markup for markup in candidates if measure_markup(markup)[0] <= COLUMN_WIDTH - 10), "…")
