"""Draws components on the tokens of a prompt: one column per position, and one row per box and attention arrow."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go

from .labels import measure_markup, wrap_markup
from .print_size import DRAWING_FONT_SIZE, get_print_width
from .theme import BLUE, GRAY, INTACT_COLOR, TEXT_COLOR, VERMILION, apply_theme, escape_text

# All lengths are in pixels.
MIN_COLUMN_WIDTH = 38
MAX_COLUMN_WIDTH = 160
MAX_SCREEN_WIDTH = 1100
MIN_ARROW_LENGTH = 17
MAX_BOX_WIDTH = 100
MAX_CAPTION_WIDTH = 110
SIDE_MARGIN = 42  # an estimate, for choosing the column count
ROW_GAP = 11
EDGE_OFFSET = 6  # of a curved edge from the boxes that it passes
STREAM_COLOR = "#E9E9E9"
EDGE_COLOR = "#555555"
MAX_BOX_NAMES = 9


@dataclass(frozen=True)
class FlowRow:
    """A box at the position `query`, with an arrow from the position `key` if it has one.

    Attributes:
        names: The unescaped names in the box.
        caption: The escaped text beside the arrow or the box.
        strength: From 0 to 1. It sets the width of the arrow.
        kind: `"positive"`, `"negative"`, `"intact"` or `"answer"`.
        hover_text: The escaped text on hover.
    """

    names: Sequence[str]
    query: str
    key: str | None = None
    caption: str = ""
    strength: float = 1
    kind: str = "positive"
    hover_text: str | None = None


class FlowEdge(NamedTuple):
    """A residual edge between two rows. It ends at the reader's key position if `ends_at_key`, or at its box."""

    source_index: int
    reader_index: int
    ends_at_key: bool
    weight: float


class _Box(NamedTuple):
    text: str
    x: float
    y: float
    width: float
    height: float


def count_flow_columns() -> int:
    """Return the maximum number of positions in a flow drawing."""
    return int(((get_print_width() or MAX_SCREEN_WIDTH) - 2 * SIDE_MARGIN) / MIN_COLUMN_WIDTH) + 1


def select_fitting_rows(positions_by_row: Sequence[Collection[str]], max_row_count: int) -> list[int]:
    """Greedily select up to `max_row_count` rows, in order, and return their indices in `positions_by_row`.

    A row is skipped if it would increase the number of distinct positions above `count_flow_columns()`.
    """
    indices: list[int] = []
    used_positions: set[str] = set()
    for index, positions in enumerate(positions_by_row):
        if len(indices) < max_row_count and len(used_positions.union(positions)) <= count_flow_columns():
            used_positions.update(positions)
            indices.append(index)
    return indices


def draw_flow(
    rows: Sequence[FlowRow],
    edges: Sequence[FlowEdge],
    position_labels: Mapping[str, tuple[str, str]],
    title: str,
    subtitle: str,
    marks: Mapping[str, str],
) -> go.Figure:
    """Draw `rows` from bottom to top, each at a separate y coordinate so that no arrow crosses a box.

    Args:
        rows: The boxes and arrows. Their positions must fit in `count_flow_columns()`.
        edges: The edges between the rows.
        position_labels: The unescaped token and name of each position, in prompt order. If they do not all fit, only
            the positions of `rows` are drawn.
        title: The unescaped title.
        subtitle: The unescaped subtitle.
        marks: A description of each mark type, as for `apply_theme`.
    """
    positions = list(position_labels)
    if len(positions) > count_flow_columns():
        positions = [name for name in positions if any(name in (row.key, row.query) for row in rows)]
        subtitle += f" Only {len(positions)} of the {len(position_labels)} positions are shown."
    width = get_print_width() or min(max(100 * len(positions) + SIDE_MARGIN, 560), MAX_SCREEN_WIDTH)
    gap_count = max(len(positions) - 1, 1)
    max_box_width = min(2 * ((width - 2 * SIDE_MARGIN) / gap_count - MIN_ARROW_LENGTH), MAX_BOX_WIDTH)
    texts = [_format_box_text(row, max_box_width) for row in rows]
    sizes = np.array(list(map(measure_markup, texts))) + (9, 6)
    left, right = (
        max([24, *(size[0] / 2 + 4 for row, size in zip(rows, sizes, strict=True) if row.query == name)])
        for name in (positions[0], positions[-1])
    )
    right += 3 * EDGE_OFFSET if edges else 0
    column_width = min((width - left - right) / gap_count, MAX_COLUMN_WIDTH)
    start = left + (width - left - right - column_width * (len(positions) - 1)) / 2
    x_by_position = {name: start + index * column_width for index, name in enumerate(positions)}

    boxes = []
    annotations = []
    traces = []
    bottom = float(ROW_GAP)
    detour_indices = {edge.reader_index for edge in edges if edge.ends_at_key and _list_passed_rows(edge, rows)}
    for index, (row, text, size) in enumerate(zip(rows, texts, sizes.tolist(), strict=True)):
        bottom += ROW_GAP * (index in detour_indices)
        box = _Box(text, x_by_position[row.query], bottom + size[1] / 2, *size)
        key_x = x_by_position[row.key or row.query]
        boxes.append(box)
        annotations.append(_build_box_annotation(row, box))
        if key_x != box.x:
            traces += _build_arrow_traces(row, box, key_x)
        bottom += box.height + ROW_GAP
        if row.caption:
            caption, caption_top = _build_caption_annotation(row.caption, box, key_x, width)
            annotations.append(caption)
            bottom = max(bottom, caption_top + 3)
    height = bottom - ROW_GAP + 4
    max_weight = max((abs(edge.weight) for edge in edges), default=1) or 1
    edge_traces = [_build_edge_trace(edge, rows, boxes, max_weight) for edge in edges]
    stream = {"type": "line", "y0": 0, "y1": height - 6, "line": {"color": STREAM_COLOR, "width": 7}, "opacity": 1}
    layout = {
        "annotations": annotations,
        "shapes": [stream | {"x0": x, "x1": x, "layer": "below"} for x in x_by_position.values()],
        "xaxis": _build_position_axis(position_labels, x_by_position, column_width) | {"range": [0, width]},
        "yaxis": {"visible": False, "range": [0, height]},
        "showlegend": False,
        "meta": {"drawing": True},
    }
    figure = go.Figure([*edge_traces, *traces], layout)
    label_height = 90 if figure.layout.xaxis.tickangle else 45
    apply_theme(
        figure, title, subtitle.strip(), width=round(width) + 20, height=round(height) + label_height, marks=marks
    )
    # With fixed margins, one axis unit equals one pixel.
    return figure.update_layout(margin={"l": 10, "r": 10, "b": label_height, "autoexpand": False})


def _format_box_text(row: FlowRow, max_width: float) -> str:
    """Return the escaped names of `row`, on as many lines as `max_width` requires."""
    names = list(map(escape_text, row.names))
    if row.kind == "answer":
        return "<br>".join([names[0], *(wrap_markup(f"<b>{name}</b>", MAX_BOX_WIDTH) for name in names[1:])])
    if len(names) > MAX_BOX_NAMES:
        names[MAX_BOX_NAMES - 1 :] = [f"+{len(names) - MAX_BOX_NAMES + 1} more"]
    lines = names[:1]
    for name in names[1:]:
        if measure_markup(extended_line := f"{lines[-1]}, {name}")[0] + 9 <= max_width:
            lines[-1] = extended_line
        else:
            lines.append(name)
    return "<br>".join(lines)


def _get_color(row: FlowRow) -> str:
    return {"positive": BLUE, "negative": VERMILION, "intact": GRAY, "answer": TEXT_COLOR}[row.kind]


def _build_box_annotation(row: FlowRow, box: _Box) -> dict[str, Any]:
    return {
        "x": box.x,
        "y": box.y,
        "text": box.text,
        "hovertext": row.hover_text,
        "width": box.width - 4,
        "height": box.height - 4,
        "showarrow": False,
        "font": {"size": DRAWING_FONT_SIZE},
        "bgcolor": INTACT_COLOR if row.kind == "intact" else "white",
        "bordercolor": _get_color(row),
        "borderpad": 1,
    }


def _build_arrow_traces(row: FlowRow, box: _Box, key_x: float) -> list[go.Scatter]:
    """Return a line with a dot at `key_x`, and an arrowhead at the side of `box`."""
    direction = 1 if key_x < box.x else -1
    head_size = 8 + 3 * row.strength
    head_x = box.x - direction * (box.width / 2 + 0.45 * head_size)
    points = {"x": [key_x, head_x], "y": [box.y] * 2, "hoverinfo": "skip"}
    symbols = ["circle", "triangle-right" if direction > 0 else "triangle-left"]
    marker = {"color": _get_color(row), "symbol": symbols, "size": [8, head_size], "opacity": 1, "line": {"width": 0}}
    line = {"color": _get_color(row), "width": 1 + 2.6 * row.strength}
    return [go.Scatter(points, mode="lines+markers", line=line, marker=marker)]


def _build_caption_annotation(text: str, box: _Box, key_x: float, page_width: float) -> tuple[dict[str, Any], float]:
    """Return an annotation with the caption `text` for `box`, and the y coordinate of its upper edge.

    It is placed above the arrow if there is space, otherwise beside the row, and otherwise above `box`.
    """
    text = wrap_markup(text, MAX_CAPTION_WIDTH)
    width, height = measure_markup(text)
    box_left, box_right = box.x - box.width / 2, box.x + box.width / 2
    row_left, row_right = min(key_x - 3, box_left), max(key_x + 3, box_right)
    x, bottom = min(max(box.x, width / 2 + 2), page_width - width / 2 - 4), box.y + box.height / 2 + 1
    if key_x + width + 18 <= box_left:
        x, bottom = key_x + 7 + width / 2, box.y + 2.5
    elif height <= box.height + ROW_GAP and width + 7 <= row_left:
        x, bottom = row_left - 5 - width / 2, box.y - height / 2
    elif height <= box.height + ROW_GAP and row_right + width + 9 <= page_width:
        x, bottom = row_right + 5 + width / 2, box.y - height / 2
    style = {
        "showarrow": False,
        "font": {"size": DRAWING_FONT_SIZE},
        "bgcolor": "rgba(255,255,255,0.8)",
        "borderpad": 0,
    }
    return {"x": x, "y": bottom + height / 2, "text": text, **style}, bottom + height


def _list_passed_rows(edge: FlowEdge, rows: Sequence[FlowRow]) -> list[int]:
    """Return the indices of the `rows` between the ends of `edge` whose query or key is at its source position."""
    position = rows[edge.source_index].query
    indices = range(edge.source_index + 1, edge.reader_index)
    return [index for index in indices if position in (rows[index].query, rows[index].key)]


def _build_edge_trace(edge: FlowEdge, rows: Sequence[FlowRow], boxes: Sequence[_Box], max_weight: float) -> go.Scatter:
    """Return the line trace of `edge`: vertical from its source box, and curved around any intermediate rows."""
    source, reader = boxes[edge.source_index], boxes[edge.reader_index]
    position = rows[edge.source_index].query
    x, y = np.array([source.x, source.x]), np.array([source.y, reader.y])
    if passed_indices := _list_passed_rows(edge, rows):
        ends = [edge.source_index] if edge.ends_at_key else edge[:2]
        half_widths = (boxes[index].width / 2 for index in (*passed_indices, *ends) if rows[index].query == position)
        offset = max(half_widths) + EDGE_OFFSET * min(len(passed_indices), 4) ** 0.7
        # A superellipse leaves and enters horizontally, and is nearly vertical beside the boxes.
        angles = np.linspace(0, np.pi, 61)
        end_y = reader.y - (reader.height / 2 + 4 if edge.ends_at_key else 3)
        x = source.x + offset * abs(np.sin(angles)) ** 0.25
        y = source.y + 3 + (end_y - source.y - 3) * (1 - np.cos(angles)) / 2
        if edge.ends_at_key:  # turn upward into the dot, below the reader's box and arrow
            turn = np.linspace(0, np.pi / 2, 8)
            is_outside = (x > source.x + 10) | (angles < np.pi / 2)
            x = np.r_[x[is_outside], source.x + 10 * (1 - np.sin(turn)), source.x]
            y = np.r_[y[is_outside], end_y + 10 * (1 - np.cos(turn)), reader.y]
    names = (", ".join(rows[index].names) for index in edge[:2])
    width = 0.8 + 1.8 * (abs(edge.weight) / max_weight) ** 0.5
    return go.Scatter(
        x=x.round(1).tolist(),
        y=y.round(1).tolist(),
        mode="lines",
        line={"color": EDGE_COLOR, "width": width, "dash": "dot" if edge.weight < 0 else "solid"},
        hovertext=f"{escape_text(' → '.join(names))}<br>{edge.weight:+.3f}",
        hoverinfo="text",
    )


def _build_position_axis(
    position_labels: Mapping[str, tuple[str, str]], x_by_position: Mapping[str, float], column_width: float
) -> dict[str, Any]:
    """Return x-axis settings with each position's token and name as a tick label, rotated if labels overlap."""
    labels = []
    for token, name in map(position_labels.__getitem__, x_by_position):
        labels.append(f"<b>{escape_text(token) or ' '}</b><br>{escape_text(name)}")
    widths = np.array([measure_markup(label)[0] for label in labels])
    is_vertical = ((widths[1:] + widths[:-1]) / 2 + 5 > column_width).any()
    ticks = {"tickvals": list(x_by_position.values()), "ticktext": labels, "tickangle": -90 if is_vertical else 0}
    return ticks | {"showline": False, "ticks": "", "tickfont": {"size": DRAWING_FONT_SIZE}}
