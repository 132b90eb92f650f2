"""Draws the annotations and the text of traces, each at the nearest position where it overlaps no other label."""

import re
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np
from matplotlib.patches import FancyArrowPatch, Rectangle
from matplotlib.transforms import Bbox

from ..labels import Label
from ..print_size import POINTS_PER_PIXEL
from ..theme import TEXT_COLOR
from .canvas import Canvas, Properties, anchor_box, get_property, parse_color
from .panels import Subplot
from .ticks import Axis, compute_fractions
from .traces import STROKE_SCALE, get_cell_edges, get_coordinates, get_scatter_mode

OMITTED_LABEL_NOTE = "Labels that do not fit at this width are omitted."
TRUNCATED_LABEL_NOTE = "Long labels are truncated."
OFFSETS = sorted(product(range(-24, 25, 3), repeat=2), key=lambda offset: 1.5 * offset[0] ** 2 + offset[1] ** 2)
"""The displacements in points at which a label is tried, nearest first."""
MARKER_AVOIDANCE_OFFSETS = 40  # the number of `OFFSETS` that are tried with markers as obstacles
MARKER_TEXT_SHIFT = 5  # in pixels
OPPOSITE_ANCHORS = {"left": "right", "right": "left", "top": "bottom", "bottom": "top"}


def draw_annotations(canvas: Canvas, subplot: Subplot, x_axis: Axis, y_axis: Axis, box: Bbox, region: Bbox) -> None:
    """Draw the labels and arrows of `subplot`, whose axes occupy `box`. Each label stays within `region`."""

    def locate(dimension: str, value: Any, reference: str = "") -> Any:
        """Return the page coordinate of the data coordinate `value`, or of a fraction for a domain `reference`."""
        axis, start, length = (x_axis, box.x0, box.width) if dimension == "x" else (y_axis, box.y0, box.height)
        is_fraction = reference.endswith(("domain", "paper"))
        return start + length * (value if is_fraction else compute_fractions(value, axis.limits, axis.is_log))

    def locate_annotation(annotation: Properties, name: str) -> float:
        dimension = name[-1]
        reference = annotation.get(f"{name}ref", dimension)
        is_exponent = (x_axis if dimension == "x" else y_axis).is_log and not reference.endswith(("domain", "paper"))
        value = annotation.get(name, 0.5)
        return locate(dimension, 10**value if is_exponent else value, reference)

    for trace in subplot.traces:
        if trace["type"] not in ("bar", "heatmap") and "markers" in get_scatter_mode(trace) and y_axis.is_visible:
            canvas.add_markers(locate("x", get_coordinates(trace, "x")), locate("y", get_coordinates(trace, "y")))
    # Annotations with a border are graph nodes, so they are positioned before all other labels.
    for annotation in sorted(subplot.annotations, key=lambda annotation: "bordercolor" not in annotation):
        shifts = np.array([annotation.get(f"{dimension}shift", 0) for dimension in "xy"]) * POINTS_PER_PIXEL
        head = np.array([locate_annotation(annotation, dimension) for dimension in "xy"]) + shifts
        if not annotation.get("showarrow", True):
            _draw_annotation_text(canvas, annotation, head, region)
            continue
        tail = head + np.array([annotation.get("ax", -10), -annotation.get("ay", -30)]) * POINTS_PER_PIXEL
        for index, name in enumerate(("ax", "ay")):
            if annotation.get(f"{name}ref", "pixel") != "pixel":
                tail[index] = locate_annotation(annotation, name) + shifts[index]
        _draw_arrow(canvas, annotation, tail, head, _draw_annotation_text(canvas, annotation, tail, region))
    for trace in subplot.traces:
        if trace["type"] == "bar":
            _draw_bar_texts(canvas, trace, locate, region)
        elif trace["type"] == "heatmap":
            _draw_cell_texts(canvas, trace, locate)
        elif "text" in get_scatter_mode(trace):
            x, y = (locate(dimension, get_coordinates(trace, dimension)) for dimension in "xy")
            for index, text in _iterate_texts(trace, len(x)):
                position = _get_element(trace.get("textposition", "middle center"), index)
                color = _get_element(get_property(trace, "textfont.color", TEXT_COLOR), index)
                annotation = _build_adjacent_annotation(text, position) | {"font": {"color": color}}
                shift = np.array([annotation["xshift"], annotation["yshift"]]) * POINTS_PER_PIXEL
                if np.isfinite(point := np.array([x[index], y[index]]) + shift).all():
                    _draw_annotation_text(canvas, annotation, point, region)


def _draw_annotation_text(canvas: Canvas, annotation: Properties, point: np.ndarray, region: Bbox) -> Rectangle | None:
    """Draw the text of `annotation` near `point`. Return its frame, or None if the text is empty or omitted."""
    label = Label.from_markup(annotation.get("text")).wrap(region.width - 4)
    if not label:
        return None
    is_vertical = abs(annotation.get("textangle", 0)) == 90
    text_size = (label.height, label.width) if is_vertical else (label.width, label.height)
    has_border = "bordercolor" in annotation
    has_frame = has_border or "bgcolor" in annotation
    padding = 2 * POINTS_PER_PIXEL * (annotation.get("borderpad", 1) + has_border) if has_frame else 0
    width, height = (
        min(max(size, POINTS_PER_PIXEL * annotation.get(name, 0)) + padding, max(limit, size))
        for size, name, limit in zip(text_size, ("width", "height"), region.size, strict=True)
    )
    preferred = anchor_box(
        point[0], point[1], width, height, annotation.get("xanchor", ""), annotation.get("yanchor", "")
    )
    if annotation.get("xanchor") == "left" and preferred.x0 + width / 2 > region.x1:  # move to the point's other side
        preferred = preferred.translated(-width - 2 * POINTS_PER_PIXEL * annotation.get("xshift", 0), 0)
    if (box := _find_free_box(canvas, preferred, region)) is None:
        canvas.notes.append(OMITTED_LABEL_NOTE)
        return None
    opacity = annotation.get("opacity", 1)
    frame = Rectangle(
        (box.x0, box.y0),
        width,
        height,
        facecolor=parse_color(annotation.get("bgcolor", "none"), opacity),
        edgecolor=parse_color(annotation.get("bordercolor", "none"), opacity),
        linewidth=POINTS_PER_PIXEL * annotation.get("borderwidth", 1),
        zorder=5,
    )
    canvas.overlay.add_artist(frame)
    color = get_property(annotation, "font.color", TEXT_COLOR)
    canvas.draw_label(label, box, color=color, align=annotation.get("align", "center"), is_vertical=is_vertical)
    return frame


def _find_free_box(canvas: Canvas, box: Bbox, region: Bbox) -> Bbox | None:
    """Return `box` shifted by the nearest of `OFFSETS` that overlaps no label in `region`, or None if all do."""
    if box.width > region.width + 1e-6 or box.height > region.height + 1e-6:
        return None
    for avoid_markers, offsets in ((True, OFFSETS[:MARKER_AVOIDANCE_OFFSETS]), (False, OFFSETS)):
        for x_offset, y_offset in offsets:
            x = min(max(box.x0 + x_offset, region.x0), region.x1 - box.width)
            y = min(max(box.y0 + y_offset, region.y0), region.y1 - box.height)
            if canvas.is_free(candidate := Bbox.from_bounds(x, y, box.width, box.height), avoid_markers):
                return candidate
    return None


def _draw_arrow(canvas: Canvas, annotation: Properties, tail: Any, head: Any, frame: Rectangle | None) -> None:
    """Draw the arrow of `annotation` from `tail` to `head`, clipped at its text box `frame`."""
    sides = annotation.get("arrowside", "end")
    has_start_head = "start" in sides and annotation.get("startarrowhead", 1)
    has_end_head = "end" in sides and annotation.get("arrowhead", 1)
    line_width = STROKE_SCALE * annotation.get("arrowwidth", 1.5)
    arrow = FancyArrowPatch(
        tuple(tail),
        tuple(head),
        arrowstyle=f"{'<|' if has_start_head else ''}-{'|>' if has_end_head else ''}",
        mutation_scale=5 + 2 * line_width,
        patchA=frame,
        shrinkA=POINTS_PER_PIXEL * annotation.get("startstandoff", 0),
        shrinkB=POINTS_PER_PIXEL * annotation.get("standoff", 0),
        color=parse_color(annotation.get("arrowcolor", TEXT_COLOR), annotation.get("opacity", 1)),
        linewidth=line_width,
    )
    canvas.overlay.add_artist(arrow)


def _draw_bar_texts(canvas: Canvas, trace: Properties, locate: Callable[[str, Any], Any], region: Bbox) -> None:
    """Draw the label of each bar of `trace` inside the bar or at its end, according to `textposition`."""
    for index, text in _iterate_texts(trace, len(trace["boxes"])):
        position = _get_element(trace.get("textposition", "auto"), index)
        x0, x1 = locate("x", trace["boxes"][index, ::2])
        y0, y1 = locate("y", trace["boxes"][index, 1::2])
        label = Label.from_markup(text)
        box = anchor_box((x0 + x1) / 2, (y0 + y1) / 2, label.width, label.height)
        does_fit = box.width <= abs(x1 - x0) and box.height <= abs(y1 - y0) and canvas.is_free(box)
        if position in ("inside", "auto") and does_fit:
            bar_color = parse_color(_get_element(get_property(trace, "marker.color", trace["default_color"]), index))
            canvas.draw_label(label, box, color=_get_contrasting_color(bar_color))
        elif position in ("outside", "auto"):
            side, point = ("top" if y1 >= y0 else "bottom"), ((x0 + x1) / 2, y1)
            if trace.get("orientation") == "h":
                side, point = ("right" if x1 >= x0 else "left"), (x1 + np.copysign(2, x1 - x0), (y0 + y1) / 2)
            _draw_annotation_text(canvas, _build_adjacent_annotation(text, side), np.array(point), region)


def _draw_cell_texts(canvas: Canvas, trace: Properties, locate: Callable[[str, Any], Any]) -> None:
    """Draw the `texttemplate` of the heatmap `trace` in each cell that has a value, truncated to the cell."""
    if not (match := re.fullmatch(r"%\{(text|z)(?::(.*))?\}", trace.get("texttemplate", ""))):
        return
    x, y = (locate(dimension, get_cell_edges(trace, dimension)) for dimension in "xy")
    for row, column in np.argwhere(np.isfinite(np.array(trace["z"], dtype=float))):
        label = Label.from_markup(format(trace[match[1]][row][column], match[2] or ""))
        cell = Bbox([[x[column], y[row]], [x[column + 1], y[row + 1]]])
        width, height = abs(cell.width), abs(cell.height)
        shortened = label.truncate(width - 1)
        if shortened.width > width or label.height > height + 1e-6:
            canvas.notes.append(OMITTED_LABEL_NOTE)
            continue
        if shortened != label:
            canvas.notes.append(TRUNCATED_LABEL_NOTE)
        box = anchor_box((cell.x0 + cell.x1) / 2, (cell.y0 + cell.y1) / 2, shortened.width, shortened.height)
        canvas.draw_label(shortened, box, color=_get_contrasting_color(trace["cell_colors"][row, column]))


def _get_contrasting_color(background: Any) -> str:
    return "white" if np.dot(background[:3], (0.3, 0.59, 0.11)) < 0.52 else TEXT_COLOR


def _build_adjacent_annotation(text: str, position: str) -> Properties:
    """Return an annotation with `text`, offset from its point in the direction `position`, such as `"top left"`."""
    annotation: Properties = {"text": text, "xshift": 0, "yshift": 0}
    for side in position.split():
        if side in OPPOSITE_ANCHORS:
            dimension = "x" if side in ("left", "right") else "y"
            annotation[f"{dimension}anchor"] = OPPOSITE_ANCHORS[side]
            annotation[f"{dimension}shift"] = MARKER_TEXT_SHIFT * (1 if side in ("right", "top") else -1)
    return annotation


def _iterate_texts(trace: Properties, count: int) -> Iterator[tuple[int, str]]:
    """Yield the index and the text of each of the `count` points of `trace` that has text."""
    for index in range(count):
        if (text := _get_element(trace.get("text", ""), index)) not in (None, ""):
            yield index, str(text)


def _get_element(values: Any, index: int) -> Any:
    """Return the value at `index` of a plotly property that is either one string or a sequence."""
    return values if isinstance(values, str) else values[index]
