"""Arranges the subplots of a figure on a page of fixed width, with margins for their measured labels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

import numpy as np
import plotly.graph_objects as go
from matplotlib.transforms import Bbox

from ..labels import Label
from ..print_size import LABEL_PITCH, MAX_PRINTED_ROWS, POINTS_PER_PIXEL
from .annotations import TRUNCATED_LABEL_NOTE, draw_annotations
from .canvas import Canvas, Properties, anchor_box, get_property
from .legend import draw_color_bars, draw_legend
from .panels import Subplot, split_subplots
from .ticks import TITLE_FONT_SIZE, Axis
from .traces import draw_subplot_data, get_scatter_mode

# All lengths are in points.
PAGE_PADDING = 2
PANEL_GAP = 8
TICK_LENGTH = 2
LABEL_OFFSET = 4  # from an axis to its tick labels
MIN_PLOT_WIDTH = 78
MAX_PLOT_HEIGHT = MAX_PRINTED_ROWS * (LABEL_PITCH + 0.1)
MAX_VERTICAL_LABEL_WIDTH = 75
ROW_HEIGHT_SCALE = 0.55  # per screen pixel, for labeled rows that are joined by lines
MAX_SQUARE_CELL_SIZE = 10


@dataclass(eq=False)
class Panel:
    """A subplot with its matplotlib axes, and the size and axis titles that `_size_panels` sets."""

    subplot: Subplot
    axes: Any
    x_axis: Axis
    y_axis: Axis
    drawing_height: float | None  # the height of a drawing in pixel coordinates, in points
    screen_height: float  # the height in the plotly figure, in pixels
    x_title: Label = field(init=False)
    y_title: Label = field(init=False)
    width: float = 0
    height: float = 0

    @property
    def left_margin(self) -> float:
        label_width = max((label.width + LABEL_OFFSET for label in self.y_axis.labels), default=0)
        return label_width + (self.y_title.height + 2 if self.y_title else 0)

    @property
    def has_vertical_labels(self) -> bool:
        return not self.x_axis.is_numeric and self.x_axis.compute_required_length(True) > self.width

    @property
    def x_label_height(self) -> float:
        is_vertical = self.has_vertical_labels
        sizes = (label.width if is_vertical else label.height for label in self.x_axis.labels)
        return max((size + LABEL_OFFSET for size in sizes), default=0)

    @property
    def min_width(self) -> float:
        """The minimum width in points. For a heatmap or bar chart, it includes all non-numeric x tick labels."""
        has_cells = any(trace["type"] in ("heatmap", "bar") for trace in self.subplot.traces)
        needs_labels = has_cells and not self.x_axis.is_numeric
        return max(MIN_PLOT_WIDTH, self.x_axis.compute_required_length(False) if needs_labels else 0)

    def set_size(self, max_width: float) -> None:
        """Set `width` to at most `max_width`, and `height` to fit the tick labels of the y-axis."""
        column_count, row_count = (abs(axis.limits[1] - axis.limits[0]) for axis in (self.x_axis, self.y_axis))
        y_axis = self.y_axis
        required_height = y_axis.compute_required_length(False) + 0.01
        heatmaps = [trace for trace in self.subplot.traces if trace["type"] == "heatmap"]
        self.width = max_width
        if self.drawing_height is not None:
            self.height = self.drawing_height
            return
        if "scaleanchor" in y_axis.settings and y_axis.is_explicit:
            self.width = min(max_width, max(MAX_SQUARE_CELL_SIZE * column_count, MIN_PLOT_WIDTH))
            height = self.width * row_count / column_count
        elif any("texttemplate" in trace for trace in heatmaps):
            height = max(len(trace["z"]) for trace in heatmaps) * (LABEL_PITCH + 3)
        elif heatmaps and y_axis.is_explicit:
            height = row_count * np.clip(max_width / column_count, 0, 15 if row_count <= 24 else LABEL_PITCH)
        elif y_axis.is_explicit and y_axis.settings.get("type") != "log":
            height = required_height * (1.4 if row_count <= 15 else 1.1)
            if any(trace["type"] != "bar" and "lines" in get_scatter_mode(trace) for trace in self.subplot.traces):
                height = max(height, ROW_HEIGHT_SCALE * self.screen_height)
        else:
            height = np.clip(0.68 * max_width, 75, 160)
        title_width = y_axis.title.width
        self.height = min(max(height, required_height, 30, min(title_width, 0.55 * title_width + 40)), MAX_PLOT_HEIGHT)


def render_figure(figure: go.Figure, width: float) -> Canvas:
    """Return a canvas of `width` points with `figure` drawn on it, excluding the title and caption."""
    layout = figure.layout.to_plotly_json()
    canvas = Canvas(width)
    subplots = split_subplots(figure, layout)
    panels = _build_panels(canvas, subplots, layout)
    original_column_count = len({tuple(subplot.get_domain("x")) for subplot in subplots})
    for column_count in range(original_column_count, 0, -1):
        # A divisor of the original count keeps related subplots in the same rows and columns.
        if original_column_count % column_count == 0 or len(panels) == original_column_count:
            left_margins = _size_panels(panels, column_count, width)
            if all(panel.width >= panel.min_width for panel in panels):
                break

    top: float = -PAGE_PADDING
    for row in batched(panels, column_count, strict=False):
        top = _draw_row(canvas, row, left_margins, top) - PANEL_GAP
    top = draw_color_bars(canvas, subplots, layout, top + PANEL_GAP / 2)
    top = draw_legend(canvas, subplots, layout, top)
    canvas.set_height(PAGE_PADDING - top)
    if any(panel.x_axis.is_truncated or panel.y_axis.is_truncated for panel in panels):
        canvas.notes.append(TRUNCATED_LABEL_NOTE)
    return canvas


def _build_panels(canvas: Canvas, subplots: Sequence[Subplot], layout: Properties) -> list[Panel]:
    """Draw the data of `subplots` and return one `Panel` each. Axes linked by plotly's `matches` share limits."""
    all_axes = [canvas.add_axes() for _ in subplots]
    limits_by_group: dict[str, list[float]] = {}

    def get_group(subplot: Subplot, index: int) -> str:
        return subplot.axis_settings["xy"[index]].get("matches", subplot.names[index])

    for subplot, axes in zip(subplots, all_axes, strict=True):
        draw_subplot_data(axes, subplot, layout)
        for index, limits in enumerate((axes.get_xlim(), axes.get_ylim())):
            limits_by_group.setdefault(get_group(subplot, index), []).extend(limits)
    panels = []
    for subplot, axes in zip(subplots, all_axes, strict=True):
        x_limits, y_limits = (
            (min(values), max(values)) if values[0] < values[1] else (max(values), min(values))
            for values in (limits_by_group[get_group(subplot, index)] for index in range(2))
        )
        axes.set(xlim=x_limits, ylim=y_limits)
        x_axis = Axis.from_subplot(subplot, "x", x_limits, MAX_VERTICAL_LABEL_WIDTH)
        y_axis = Axis.from_subplot(subplot, "y", y_limits, 0.42 * canvas.width)
        is_drawing = get_property(layout, "meta.drawing") and not y_axis.is_visible
        drawing_height = POINTS_PER_PIXEL * abs(y_limits[1] - y_limits[0]) if is_drawing else None
        plot_height = layout.get("height", 450) - sum(get_property(layout, f"margin.{side}", 0) for side in "tb")
        screen_height = plot_height * np.ptp(subplot.get_domain("y"))
        panels.append(Panel(subplot, axes, x_axis, y_axis, drawing_height, screen_height))
    return panels


def _size_panels(panels: Sequence[Panel], column_count: int, page_width: float) -> list[float]:
    """Set the sizes and axis titles of `panels` in `column_count` columns, and return each column's left margin.

    If all y-axis titles are equal, only the first column shows the title. If all x-axis titles are equal and all x tick
    labels are numeric, only the last panel of each column shows the title.
    """
    x_titles = {panel.x_axis.title for panel in panels if panel.x_axis.title}
    y_titles = {panel.y_axis.title for panel in panels if panel.y_axis.title}
    for index, panel in enumerate(panels):
        panel.x_title, panel.y_title = panel.x_axis.title, panel.y_axis.title
        if len(x_titles) == 1 and not any(panel.x_axis.labels and not panel.x_axis.is_numeric for panel in panels):
            panel.x_title = next(iter(x_titles)) if index + column_count >= len(panels) else Label(())
        if len(y_titles) == 1:
            panel.y_title = Label(()) if index % column_count else next(iter(y_titles))
    y_titles_by_panel = {panel: panel.y_title for panel in panels}
    for iteration in range(2):  # wrapping a title to the height changes the margin, and so the width
        margins = [max(panel.left_margin for panel in panels[column::column_count]) for column in range(column_count)]
        has_axes = any(panel.drawing_height is None for panel in panels)
        free_width = page_width - sum(margins) - (PANEL_GAP * column_count + PAGE_PADDING if has_axes else 0)
        for panel in panels:
            height = panel.height
            panel.set_size(max(free_width / column_count, 1))
            if iteration:
                panel.height = max(height, panel.height)
            else:
                panel.y_title = y_titles_by_panel[panel].wrap(panel.height + 0.01)
    return [margin + PAGE_PADDING * has_axes for margin in margins[:1]] + margins[1:]


def _draw_row(canvas: Canvas, panels: Sequence[Panel], left_margins: Sequence[float], top: float) -> float:
    """Place one row of `panels` below `top`, draw their labels, and return the y of the row's lower edge."""
    slot_width = (canvas.width - sum(left_margins)) / len(left_margins)
    edges = np.cumsum([0, *(margin + slot_width for margin in left_margins)])
    cell_widths = np.diff(edges) - 2 * PAGE_PADDING
    titles = [
        Label.from_markup(panel.subplot.title, TITLE_FONT_SIZE).wrap(cell_width)
        for panel, cell_width in zip(panels, cell_widths, strict=False)
    ]
    title_height = max(title.height for title in titles)
    plot_top = top - title_height - LABEL_PITCH / 2  # a tick label can be centered on the upper edge
    bottom = plot_top
    for column, (panel, title) in enumerate(zip(panels, titles, strict=True)):
        slack = max(slot_width - PANEL_GAP - panel.width, 0) / 2
        left = edges[column] + left_margins[column] + slack
        box = Bbox.from_bounds(left, plot_top - panel.height, panel.width, panel.height)
        bounds = (edges[column] + PAGE_PADDING, edges[column + 1] - PAGE_PADDING)
        canvas.place_axes(panel.axes, box)
        _draw_centered(canvas, title, box, bounds, top - title_height + title.height)
        _draw_y_axis(canvas, panel, box, left - left_margins[column] + PAGE_PADDING * (column == 0))
        _draw_x_axis(canvas, panel, box, bounds)
        x_title = panel.x_title.wrap(cell_widths[column])
        title_top = box.y0 - max(panel.x_label_height, LABEL_PITCH / 2) - 1
        _draw_centered(canvas, x_title, box, bounds, title_top)
        bottom = min(bottom, title_top - x_title.height)
        region = Bbox.from_extents(max(box.x0, 1), box.y0, bounds[1], box.y1 + LABEL_PITCH / 2)
        draw_annotations(canvas, panel.subplot, panel.x_axis, panel.y_axis, box, region)
    return bottom


def _draw_centered(canvas: Canvas, label: Label, box: Bbox, bounds: tuple[float, float], top: float) -> None:
    """Draw `label` below `top`, as close to the horizontal center of `box` as `bounds` allow."""
    if label:
        x = np.clip((box.x0 + box.x1) / 2, bounds[0] + label.width / 2, bounds[1] - label.width / 2)
        canvas.draw_label(label, anchor_box(x, top, label.width, label.height, y_anchor="top"))


def _draw_x_axis(canvas: Canvas, panel: Panel, box: Bbox, bounds: tuple[float, float]) -> None:
    axis = panel.x_axis
    is_vertical = panel.has_vertical_labels
    positions = box.x0 + axis.fractions * box.width
    half_extents = np.array([label.height if is_vertical else label.width for label in axis.labels]) / 2
    centers = np.clip(positions, bounds[0] + half_extents, bounds[1] - half_extents)
    indices = _select_labels(canvas, axis, centers, not is_vertical)
    for index in indices:
        label = axis.labels[index]
        size = (label.height, label.width) if is_vertical else (label.width, label.height)
        label_box = anchor_box(centers[index], box.y0 - LABEL_OFFSET - 0.2, *size, y_anchor="top")
        canvas.draw_label(label, label_box, align="right" if is_vertical else "center", is_vertical=is_vertical)
    canvas.draw_rule(*_build_axis_line(axis, (box.x0, box.x1), box.y0, positions[indices]))


def _draw_y_axis(canvas: Canvas, panel: Panel, box: Bbox, left: float) -> None:
    axis = panel.y_axis
    positions = box.y0 + axis.fractions * box.height
    indices = _select_labels(canvas, axis, positions, False)
    for index in indices:
        label = axis.labels[index]
        label_box = anchor_box(box.x0 - LABEL_OFFSET, positions[index], label.width, label.height, "right")
        canvas.draw_label(label, label_box, align="right")
    canvas.draw_rule(*_build_axis_line(axis, (box.y0, box.y1), box.x0, positions[indices])[::-1])
    if title := panel.y_title:
        title_box = anchor_box(left, (box.y0 + box.y1) / 2, title.height, title.width, "left")
        canvas.draw_label(title, title_box, is_vertical=True)


def _select_labels(canvas: Canvas, axis: Axis, centers: np.ndarray, is_parallel: bool) -> list[int]:
    """Return the indices of the non-overlapping tick labels of `axis`.

    Append to `canvas.notes` if a non-numeric label is omitted.
    """
    indices = axis.select_labels(centers, is_parallel)
    if len(indices) < len(axis.labels) and not axis.is_numeric:
        canvas.notes.append("Where the tick labels do not all fit, those with the largest values are shown.")
    return indices


def _build_axis_line(
    axis: Axis, ends: tuple[float, float], offset: float, positions: np.ndarray
) -> tuple[list[float], list[float]]:
    """Return the polyline of `axis` and its ticks at `positions`, as parallel and perpendicular coordinates."""
    along, across = ([*ends], [offset] * 2) if axis.is_visible and axis.settings.get("showline", True) else ([], [])
    for position in positions if axis.settings.get("ticks") != "" else ():
        along += [np.nan, position, position]
        across += [np.nan, offset, offset - TICK_LENGTH]
    return along, across
