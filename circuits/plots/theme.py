"""Defines the colors, layout and text escaping of all figures. Plotly's global defaults are never modified."""

import html
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from ..results.completion import STOP_DESCRIPTIONS
from ..results.display import format_interval
from .print_size import MAX_SCREEN_LABELS

# The colorblind-safe palette of Okabe and Ito.
BLUE = "#0072B2"
VERMILION = "#D55E00"
GREEN = "#009E73"
ORANGE = "#E69F00"
SKY_BLUE = "#56B4E9"
PURPLE = "#CC79A7"
YELLOW = "#F0E442"
GRAY = "#8A8A8A"
TEXT_COLOR = "#222222"
INTACT_COLOR = "#EFEFEF"  # the background of a component that is not ablated
SERIES_COLORS = (BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY_BLUE, GRAY, YELLOW)
DIVERGING_SCALE = [[0, "#8A3500"], [0.25, "#E8935A"], [0.5, "#FAFAFA"], [0.75, "#62A6D0"], [1, "#00456E"]]
SEQUENTIAL_SCALE = [[0, "#FAFAFA"], [0.5, "#62A6D0"], [1, "#00456E"]]
REFERENCE_LINE = {"color": GRAY, "dash": "dot", "width": 1}
MAX_TICKS = MAX_SCREEN_LABELS
INTERVAL_BAND_MARK = {"Shaded band around a line": "95% confidence interval"}
ERROR_BAR_MARK = {"Error bar": "95% confidence interval"}


def escape_text(value: Any) -> str:
    """Escape HTML tags, TeX delimiters and newlines in `value`, so that Plotly displays it literally."""
    return html.escape(str(value), quote=False).replace("$", "&#36;").replace("\n", "↵")


def apply_theme(
    figure: go.Figure,
    title: str,
    subtitle: str = "",
    *,
    width: int = 760,
    height: int = 480,
    marks: Mapping[str, str] | None = None,
) -> go.Figure:
    """Set the template, titles, size and margins of `figure` in place, and return it.

    Args:
        figure: The figure.
        title: The unescaped title.
        subtitle: The unescaped caption.
        width: The width on screen, in pixels.
        height: The height on screen, in pixels, without the titles.
        marks: The meaning of each band, line style or color that the legend does not explain, as unescaped phrases.
            Captions end with them, and a report lists them below the figure.
    """
    marks = marks or {}
    caption = " ".join([subtitle, *(f"{mark}: {meaning}." for mark, meaning in marks.items())])
    lines = textwrap.wrap(caption.strip(), int(width / 6.1), break_on_hyphens=False)
    subtitle_lines = list(map(escape_text, lines))
    meta = {"caption": escape_text(subtitle), "marks": [list(map(escape_text, item)) for item in marks.items()]}
    figure.layout.meta = (figure.layout.meta or {}) | meta
    has_subplot_titles = figure.layout.annotations and len(list(figure.select_xaxes())) > 1
    top_margin = 62 + 16 * len(subtitle_lines) + (22 if has_subplot_titles else 0)
    figure.update_layout(
        template="simple_white",
        title={
            "text": escape_text(title),
            "subtitle": {"text": "<br>".join(subtitle_lines), "font": {"size": 12, "color": "#555555"}},
            "font": {"size": 16},
            "x": 0.02,
            "y": 1 - 28 / (height + top_margin),
            "yref": "container",
            "yanchor": "bottom",
        },
        font={"family": "Helvetica, Arial, sans-serif", "size": 12, "color": TEXT_COLOR},
        colorway=SERIES_COLORS,
        width=width,
        height=height + top_margin,
        margin={"l": 60, "r": 30, "t": top_margin, "b": 50},
    )
    return figure.update_xaxes(automargin=True).update_yaxes(automargin=True)


def move_legend_below(figure: go.Figure, entry_count: int = 3) -> go.Figure:
    """Move the legend below the axes of `figure`, with a margin for `entry_count` entries. Call `apply_theme` first."""
    legend = {"orientation": "h", "x": 0.5, "xanchor": "center", "y": 0, "yref": "container", "yanchor": "bottom"}
    return figure.update_layout(legend=legend, margin_b=65 + 20 * -(-entry_count // 3))


def format_token_labels(tokens: Sequence[str]) -> list[str]:
    """Return a label for each of `tokens`. A token with an incomplete character is shown as an ellipsis."""
    return [token.replace("<|endoftext|>", "<EOT>") or "…" for token in tokens]


def build_ticks(labels: Sequence[Any], max_ticks: int = MAX_TICKS) -> dict[str, Any]:
    """Return axis settings that show at most `max_ticks` of `labels`, always including the last.

    The axis is numeric, since a categorical axis would merge duplicate labels.
    """
    stride = max(-(-len(labels) // max_ticks), 1)
    indices = range(len(labels) - 1, -1, -stride)[::-1]
    return {"tickmode": "array", "tickvals": list(indices), "ticktext": [escape_text(labels[i]) for i in indices]}


def build_diverging_color_axis(values: np.ndarray, title: str) -> dict[str, Any]:
    """Return a color axis that is centered on zero and spans `values`."""
    max_magnitude = float(np.nanmax(np.abs(values), initial=0)) or 1.0
    return {
        "colorscale": DIVERGING_SCALE,
        "cmin": -max_magnitude,
        "cmax": max_magnitude,
        "colorbar": {"title": title, "thickness": 14, "exponentformat": "e"},
    }


def build_interval_band(x: Any, low: Any, high: Any, color: str) -> go.Scatter:
    """Return a trace that shades the area between `low` and `high` along `x`."""
    return go.Scatter(
        x=[*x, *x[::-1]],
        y=[*high, *low[::-1]],
        mode="lines",
        fill="toself",
        fillcolor=color,
        opacity=0.15,
        line_width=0,
        hoverinfo="skip",
        showlegend=False,
    )


def build_identity_line(limits: Sequence[float], name: str) -> go.Scatter:
    """Return a dotted trace of y = x between the two `limits`."""
    return go.Scatter(x=limits, y=limits, mode="lines", name=name, line=REFERENCE_LINE | {"color": TEXT_COLOR})


def format_provenance(provenance: Any) -> str:
    """Return a subtitle with the model, task, sample size, settings and measurement in `provenance`."""
    settings = "".join(f"; {name}: {value}" for name, value in provenance.settings.items())
    sample = f"{provenance.model} on {provenance.task}, {provenance.n_pairs} {provenance.unit}{settings}."
    return f"{sample} {provenance.describe_measurement()}".strip()


def format_circuit_subtitle(circuit: Any) -> str:
    """Return a subtitle with the explained effect and the scope of `circuit`, or "" if it was not evaluated."""
    faithfulness = circuit.faithfulness
    if faithfulness is None:
        return ""
    provenance = faithfulness.provenance
    interval = format_interval(faithfulness.low, faithfulness.high, ".2f")
    sample = f"{len(faithfulness.full)} {faithfulness.sample} {provenance.unit}"
    score = f"Explained effect: {faithfulness.explained:.2f} ({interval}), on {sample}."
    sentences = [f"{provenance.model} on {provenance.task}.", score, *provenance.describe_scope()]
    return mark_unfinished(circuit, " ".join(sentences))


def mark_unfinished(result: Any, subtitle: str) -> str:
    """Prefix `subtitle` with a warning if a timeout or an interrupt stopped the search that produced `result`."""
    reason = getattr(result, "stop_reason", None)
    return (
        f"UNFINISHED: the search was stopped by {STOP_DESCRIPTIONS.get(reason, reason)}. {subtitle}"
        if reason
        else subtitle
    )
