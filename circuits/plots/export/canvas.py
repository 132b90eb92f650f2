"""A matplotlib figure that is addressed in points, and that records the area which each label occupies."""

import re
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from ..labels import Label
from ..print_size import LINE_SPACING, POINTS_PER_INCH
from ..theme import TEXT_COLOR

BASELINE_DEPTH = 0.94  # from the top of a line to its baseline, as a multiple of the font size
RULE_WIDTH = 0.5  # of axis lines, tick marks and borders
MARKER_RADIUS = 2.5
ANCHOR_FRACTIONS = {"left": 0.0, "bottom": 0.0, "right": 1.0, "top": 1.0}
Properties = dict[str, Any]
"""The properties of a plotly object, from `to_plotly_json`."""


class Canvas:
    """A page of `width` points. Its origin is the top left corner and y points up, so all content has a negative y.

    Attributes:
        overlay: Axes in page coordinates, above all subplots.
        notes: Caption sentences that report omitted or truncated labels.
    """

    def __init__(self, width: float) -> None:
        self.width = width
        self.figure = Figure(dpi=POINTS_PER_INCH)
        FigureCanvasAgg(self.figure)
        self.overlay = self.add_axes()
        self.overlay.set_zorder(1)
        self.overlay.set_autoscale_on(False)
        self.notes: list[str] = []
        self._axes_boxes: dict[Any, Bbox] = {}
        self._label_boxes = np.empty((0, 4))
        self._marker_boxes = np.empty((0, 4))

    def add_axes(self) -> Any:
        """Return new axes without ticks or a frame."""
        axes = self.figure.add_axes((0, 0, 1, 1))
        axes.set_axis_off()
        return axes

    def place_axes(self, axes: Any, box: Bbox) -> None:
        """Set the page area of `axes`, which takes effect in `set_height`."""
        self._axes_boxes[axes] = box

    def set_height(self, height: float) -> None:
        """Set the size of the page, and the positions of all axes on it."""
        self.figure.set_size_inches(self.width / POINTS_PER_INCH, height / POINTS_PER_INCH)
        self.overlay.set(xlim=(0, self.width), ylim=(-height, 0))
        for axes, box in self._axes_boxes.items():
            axes.set_position((box.x0 / self.width, 1 + box.y0 / height, box.width / self.width, box.height / height))

    def add_markers(self, x: np.ndarray, y: np.ndarray) -> None:
        """Record the centers of markers, at `x` and `y`, for the overlap test in `is_free`."""
        self._marker_boxes = np.vstack(
            [self._marker_boxes, np.c_[x, y, x, y] + MARKER_RADIUS * np.array([-1, -1, 1, 1])]
        )

    def is_free(self, box: Bbox, avoid_markers: bool = False) -> bool:
        """Return whether `box` overlaps no label and, if `avoid_markers`, no marker."""
        x0, y0, x1, y1 = (np.vstack([self._label_boxes, self._marker_boxes]) if avoid_markers else self._label_boxes).T
        return not ((x0 < box.x1) & (box.x0 < x1) & (y0 < box.y1) & (box.y0 < y1)).any()

    def draw_label(
        self, label: Label, box: Bbox, *, color: Any = TEXT_COLOR, align: str = "center", is_vertical: bool = False
    ) -> None:
        """Draw `label` in `box`, with its lines aligned by `align`. A vertical label reads from bottom to top."""
        self._label_boxes = np.vstack([self._label_boxes, box.extents])
        fraction = ANCHOR_FRACTIONS.get(align, 0.5)
        padding = ((box.width if is_vertical else box.height) - label.height) / 2
        for index, line in enumerate(label.lines):
            depth = padding + label.size * (BASELINE_DEPTH + index * LINE_SPACING)
            x, y = box.x0 + fraction * box.width, box.y1 - depth
            if is_vertical:
                x, y = box.x0 + depth, box.y0 + fraction * box.height
            self.overlay.text(
                x,
                y,
                line.text,
                fontproperties=line.get_font(label.size),
                color=parse_color(color),
                horizontalalignment=align,
                rotation=90 * is_vertical,
                rotation_mode="anchor",
                parse_math=False,
                zorder=10,
            )

    def draw_rule(self, x: Any, y: Any) -> None:
        """Draw a thin polyline. A NaN separates its segments."""
        self.overlay.plot(x, y, color=TEXT_COLOR, linewidth=RULE_WIDTH, solid_capstyle="projecting")


def anchor_box(x: float, y: float, width: float, height: float, x_anchor: str = "", y_anchor: str = "") -> Bbox:
    """Return the box whose sides `x_anchor` and `y_anchor` are at `x` and `y`. Any other anchor means its center."""
    x_fraction, y_fraction = (ANCHOR_FRACTIONS.get(anchor, 0.5) for anchor in (x_anchor, y_anchor))
    return Bbox.from_bounds(x - x_fraction * width, y - y_fraction * height, width, height)


def parse_color(color: Any, opacity: float = 1.0) -> tuple[float, float, float, float]:
    """Convert a CSS or matplotlib `color` to RGBA, with its alpha multiplied by `opacity`."""
    if isinstance(color, str) and (match := re.fullmatch(r"rgba?\((.*)\)", color.strip())):
        values = [float(value) for value in match[1].split(",")]
        color = (*(value / 255 for value in values[:3]), *values[3:])
    red, green, blue, alpha = to_rgba(color)
    return red, green, blue, alpha * opacity


def get_property(properties: Properties, path: str, default: Any = None) -> Any:
    """Return the nested property at the dotted `path`, or `default` if it is not set."""
    value: Any = properties
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return default if value is None else value
