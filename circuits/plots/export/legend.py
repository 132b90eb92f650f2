"""Draws the color bars and the legend of a figure, below its subplots."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..labels import Label
from ..print_size import LABEL_PITCH
from .canvas import Canvas, Properties, anchor_box, get_property
from .panels import Subplot
from .ticks import HORIZONTAL_LABEL_GAP, compute_fractions, format_tick, locate_ticks
from .traces import draw_bars, draw_scatter, get_color_scale, get_scatter_mode

# All lengths are in points.
SIDE_MARGIN = 4
SAMPLE_WIDTH = 16
ENTRY_GAP = 9
COLOR_BAR_WIDTH = 115
COLOR_BAR_HEIGHT = 5
COLOR_BAR_STEPS = 128


def draw_color_bars(canvas: Canvas, subplots: Sequence[Subplot], layout: Properties, top: float) -> float:
    """Draw a horizontal bar for each visible color scale below `top`, and return the y of their lower edge."""
    scales = [get_color_scale(trace, layout) for subplot in subplots for trace in subplot.traces]
    unique_scales = {id(scale[1]): scale for scale in scales if scale and scale[1]["showscale"]}
    for mapping, settings in unique_scales.values():
        bar_settings = settings.get("colorbar", {})
        width = min(COLOR_BAR_WIDTH, canvas.width / 2)
        title = Label.from_markup(get_property(bar_settings, "title.text")).wrap(canvas.width - width - 32)
        title_width = title.width + 12 if title else 0
        left = (canvas.width - width + title_width) / 2
        title_box = anchor_box(left - 12, top, title.width, title.height, "right", "top")
        canvas.draw_label(title, title_box, align="right")
        limits: Any = (mapping.norm.vmin, mapping.norm.vmax)
        bottom = top - (LABEL_PITCH + COLOR_BAR_HEIGHT) / 2
        x = np.linspace(left, left + width, COLOR_BAR_STEPS + 1)
        y = [bottom, bottom + COLOR_BAR_HEIGHT]
        gradient = np.linspace(limits[0], limits[1], COLOR_BAR_STEPS)[None]
        canvas.overlay.pcolormesh(x, y, gradient, cmap=mapping.cmap, norm=mapping.norm, edgecolors="face", lw=0.1)
        canvas.draw_rule(x[[0, -1, -1, 0, 0]], np.array(y)[[0, 0, 1, 1, 0]])
        values = np.array(bar_settings.get("tickvals", locate_ticks(limits)))
        texts = bar_settings.get("ticktext", [format_tick(value, bar_settings) for value in values])
        labels = list(map(Label.from_markup, texts))
        centers = left + width * compute_fractions(values, limits, False)
        for index in np.argsort(abs(values), kind="stable"):  # zero has priority
            label = labels[index]
            box = anchor_box(centers[index], bottom - 2.5, label.width + HORIZONTAL_LABEL_GAP, label.height, "", "top")
            if canvas.is_free(box) and box.x0 >= 0 and box.x1 <= canvas.width:
                canvas.draw_label(label, box)
                canvas.draw_rule([centers[index]] * 2, [bottom, bottom - 1.5])
        top = min(bottom - 2.5 - LABEL_PITCH, title_box.y0) - 2
    return top


def draw_legend(canvas: Canvas, subplots: Sequence[Subplot], layout: Properties, top: float) -> float:
    """Draw the legend below `top` in centered rows, and return the y of its lower edge."""
    traces = [trace for subplot in subplots for trace in subplot.traces if trace["type"] != "heatmap"]
    traces = [trace for trace in traces if trace.get("showlegend", True) and trace.get("name")]
    if not layout.get("showlegend", len(traces) > 1 or any(trace.get("showlegend") for trace in traces)):
        return top
    max_width = canvas.width - 2 * SIDE_MARGIN
    rows: list[list[tuple[Properties, Label, float]]] = []
    for trace in traces:
        label = Label.from_markup(trace["name"]).wrap(max_width - SAMPLE_WIDTH - 3)
        width = SAMPLE_WIDTH + 3 + label.width
        if not rows or sum(entry[2] + ENTRY_GAP for entry in rows[-1]) + width > max_width:
            rows.append([])
        rows[-1].append((trace, label, width))
    for row in rows:
        left = (canvas.width - sum(width + ENTRY_GAP for _, _, width in row) + ENTRY_GAP) / 2
        for trace, label, width in row:
            _draw_sample(canvas, trace, left, top - LABEL_PITCH / 2)
            box = anchor_box(left + width, top, label.width, label.height, "right", "top")
            canvas.draw_label(label, box, align="left")
            left += width + ENTRY_GAP
        top -= max(label.height for _, label, _ in row) + 1.5
    return top


def _draw_sample(canvas: Canvas, trace: Properties, left: float, y: float) -> None:
    """Draw the legend symbol of `trace` at (`left`, `y`), in the style of its first data point."""
    sample: Properties = {name: trace[name] for name in ("type", "line", "opacity", "default_color") if name in trace}
    sample["marker"] = {
        name: value if isinstance(value, dict) or np.ndim(value) == 0 else value[0]
        for name, value in trace.get("marker", {}).items()
        if name != "color" or np.asarray(value).dtype.kind not in "fiu" and np.size(value)
    }
    right = left + SAMPLE_WIDTH
    if trace["type"] == "bar":
        draw_bars(canvas.overlay, sample | {"boxes": np.array([[right - 9, y - 3, right, y + 3]])})
        return
    mode = get_scatter_mode(trace)
    if "fillcolor" in trace:
        outline = {"x": [left, right, right, left], "y": [y - 3, y - 3, y + 3, y + 3], "mode": "none"}
        draw_scatter(canvas.overlay, sample | outline | {"fill": "toself", "fillcolor": trace["fillcolor"]}, {})
    if "lines" in mode:
        draw_scatter(canvas.overlay, sample | {"x": [left, right], "y": [y, y], "mode": "lines"}, {})
    if "markers" in mode:
        x = (left + right) / 2 if "lines" in mode else right - 4
        draw_scatter(canvas.overlay, sample | {"x": [x], "y": [y], "mode": "markers"}, {})
