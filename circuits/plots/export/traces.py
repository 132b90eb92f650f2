"""Draws plotly's scatter, bar and heatmap traces, and its lines and rectangles, on matplotlib axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.transforms import blended_transform_factory

from ..theme import GRAY, SEQUENTIAL_SCALE, TEXT_COLOR
from .canvas import RULE_WIDTH, Properties, get_property, parse_color
from .panels import Subplot

STROKE_SCALE = 0.55  # points per pixel of a line width or a marker size
MAX_VECTOR_CELLS = 5000  # a larger heatmap is embedded as an image
DASHES = {"dot": (0, (1, 1.5)), "dash": (0, (4, 2)), "longdash": (0, (7, 2)), "dashdot": (0, (4, 1.5, 1, 1.5))}
STEP_STYLES = {"hv": "steps-post", "vh": "steps-pre", "hvh": "steps-mid"}
MARKERS = {"square": "s", "diamond": "D", "x": "X", "cross": "P", "star": "*", "line-ns": "|", "line-ew": "_"} | {
    f"triangle-{direction}": marker for direction, marker in {"up": "^", "down": "v", "left": "<", "right": ">"}.items()
}


def draw_subplot_data(axes: Any, subplot: Subplot, layout: Properties) -> None:
    """Draw the traces and the shapes of `subplot` on `axes`, and set the axis scales and limits."""
    for dimension, settings in subplot.axis_settings.items():
        if settings.get("type") == "log":
            axes.set(**{f"{dimension}scale": "log"})
    _arrange_bars([trace for trace in subplot.traces if trace["type"] == "bar"], layout.get("barmode", "group"))
    for trace in subplot.traces:
        match trace["type"]:
            case "heatmap":
                _draw_heatmap(axes, trace, layout)
            case "bar":
                draw_bars(axes, trace)
            case _:
                draw_scatter(axes, trace, layout)
    for shape in subplot.shapes:
        _draw_shape(axes, shape)
    for dimension, settings in subplot.axis_settings.items():
        _set_limits(axes, dimension, settings)


def get_coordinates(trace: Properties, dimension: str) -> np.ndarray:
    """Return the coordinates of `trace` along `dimension`, by default their indices. A missing value is NaN."""
    if dimension in trace:
        return np.array(trace[dimension], dtype=float)
    if trace["type"] == "heatmap":
        return np.arange(np.shape(trace["z"])[dimension == "x"], dtype=float)
    return np.arange(len(trace.get("y" if dimension == "x" else "x", ())), dtype=float)


def get_color_scale(trace: Properties, layout: Properties) -> tuple[ScalarMappable, Properties] | None:
    """Return the value-to-color mapping of `trace` and its plotly settings, or None if it has no color scale."""
    owner = trace if trace["type"] == "heatmap" else trace.get("marker", {})
    values = np.asarray(owner.get("z", owner.get("color", "")))
    if trace["type"] != "heatmap" and (values.ndim != 1 or values.dtype.kind not in "fiu"):
        return None
    if "coloraxis" in owner:
        settings = layout.setdefault(owner["coloraxis"], {})
        settings.setdefault("showscale", True)
    else:
        settings = {"showscale": trace["type"] == "heatmap"} | owner
    finite_values = np.ma.masked_invalid(values.astype(float)).compressed()
    low, high = (finite_values.min(), finite_values.max()) if len(finite_values) else (0, 1)
    if (middle := settings.get("cmid", settings.get("zmid"))) is not None:
        radius = max(high - middle, middle - low)
        low, high = middle - radius, middle + radius
    # `setdefault` makes all traces on one color axis use the same limits.
    low = settings.setdefault("cmin", settings.get("zmin", low))
    high = settings.setdefault("cmax", settings.get("zmax", high))
    stops = [(stop, parse_color(color)) for stop, color in settings.get("colorscale", SEQUENTIAL_SCALE)]
    colormap = LinearSegmentedColormap.from_list("", stops)
    colormap = colormap.reversed() if settings.get("reversescale") else colormap
    return ScalarMappable(Normalize(low, high if high > low else low + 1), colormap), settings


def get_scatter_mode(trace: Properties) -> str:
    """Return `trace["mode"]`, or plotly's default mode if it is unset."""
    return trace.get("mode") or ("lines+markers" if len(get_coordinates(trace, "x")) < 20 else "lines")


def draw_scatter(axes: Any, trace: Properties, layout: Properties) -> None:
    """Draw the fill, the line, the error bars and the markers of `trace`."""
    x, y = (get_coordinates(trace, dimension) for dimension in "xy")
    mode = get_scatter_mode(trace)
    opacity = trace.get("opacity", 1)
    layer = trace.get("zorder", 0) / 100
    marker = trace.get("marker", {})
    marker_color = marker.get("color", get_property(trace, "line.color", trace["default_color"]))
    color = get_property(trace, "line.color", marker_color if isinstance(marker_color, str) else trace["default_color"])
    if (fill := trace.get("fill", "none")) != "none":
        fill_color = parse_color(trace.get("fillcolor", parse_color(color, 0.5)), opacity)
        (axes.fill if fill == "toself" else axes.fill_between)(x, y, facecolor=fill_color, linewidth=0)
    if "lines" in mode:
        step_style = STEP_STYLES.get(get_property(trace, "line.shape"), "default")
        axes.plot(
            x, y, drawstyle=step_style, zorder=2 + layer, **_get_line_style(trace.get("line", {}), color, opacity)
        )
    _draw_error_bars(axes, trace, x, y, color)
    if "markers" not in mode:
        axes.update_datalim(np.ma.compress_rows(np.ma.masked_invalid(np.c_[x, y])))
        return
    if color_scale := get_color_scale(trace, layout):
        colors = color_scale[0].to_rgba(np.asarray(marker_color, float))
    else:
        colors = _parse_colors(marker_color, len(x))
    colors[:, 3] *= opacity * np.asarray(marker.get("opacity", 1))
    border_colors = _parse_colors(get_property(marker, "line.color", TEXT_COLOR), len(x))
    border_widths = STROKE_SCALE * np.broadcast_to(get_property(marker, "line.width", 0), len(x))
    areas = np.broadcast_to(STROKE_SCALE * np.asarray(marker.get("size", 6)), len(x)) ** 2
    symbols = np.broadcast_to(marker.get("symbol", "circle"), len(x))
    for symbol in dict.fromkeys(symbols.tolist()):
        mask = symbols == symbol
        style = {"facecolors": colors[mask], "edgecolors": border_colors[mask], "linewidths": border_widths[mask]}
        if symbol.endswith("-open"):
            style = {"facecolors": "none", "edgecolors": colors[mask], "linewidths": 0.8}
        if symbol.startswith("line-"):
            style = {"facecolors": colors[mask], "linewidths": 0.8}
        shape = MARKERS.get(symbol.removesuffix("-open"), "o")
        axes.scatter(x[mask], y[mask], areas[mask], marker=shape, zorder=3 + layer, **style)


def draw_bars(axes: Any, trace: Properties) -> None:
    """Draw the rectangles in `trace["boxes"]`, and any error bars."""
    x0, y0, x1, y1 = trace["boxes"].T
    opacity = trace.get("opacity", 1) * get_property(trace, "marker.opacity", 1)
    colors = _parse_colors(get_property(trace, "marker.color", trace["default_color"]), len(x0))
    colors[:, 3] *= opacity
    corners = np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]]).transpose(2, 0, 1)
    hatch = 4 * get_property(trace, "marker.pattern.shape", "") or None
    bars = PolyCollection(list(corners), facecolors=colors, linewidths=0, hatch=hatch, hatchcolor=(1, 1, 1, 0.6))
    is_horizontal = trace.get("orientation") == "h"
    (bars.sticky_edges.x if is_horizontal else bars.sticky_edges.y).append(0)
    axes.add_collection(bars)
    ends = (x1, (y0 + y1) / 2) if is_horizontal else ((x0 + x1) / 2, y1)
    _draw_error_bars(axes, trace, *ends, TEXT_COLOR)


def _arrange_bars(traces: Sequence[Properties], mode: str) -> None:
    """Set `boxes` in each of `traces` to the rows (x0, y0, x1, y1) of its bars, grouped or stacked by `mode`."""
    stack_heights: dict[tuple[float, bool], float] = {}
    for index, trace in enumerate(traces):
        is_horizontal = trace.get("orientation") == "h"
        centers, lengths = (get_coordinates(trace, dimension) for dimension in ("yx" if is_horizontal else "xy"))
        lengths = np.nan_to_num(lengths)
        spacings = np.diff(np.unique(centers))
        width: Any = 0.8 * (spacings.min() if len(spacings) else 1)
        if mode == "group":
            width /= len(traces)
            centers = centers + width * (index - (len(traces) - 1) / 2)
        width = np.asarray(trace.get("width", width))
        bases = np.zeros(len(centers)) + trace.get("base", 0)
        if mode in ("stack", "relative"):
            for bar_index, (center, length) in enumerate(zip(centers, lengths, strict=True)):
                key = (center, mode == "relative" and length < 0)
                bases[bar_index] = stack_heights.get(key, 0)
                stack_heights[key] = bases[bar_index] + length
        boxes = np.c_[centers - width / 2, bases, centers + width / 2, bases + lengths]
        trace["boxes"] = boxes[:, [1, 0, 3, 2]] if is_horizontal else boxes


def get_cell_edges(trace: Properties, dimension: str) -> np.ndarray:
    """Return the boundaries of the cells of the heatmap `trace` along `dimension`."""
    centers = get_coordinates(trace, dimension)
    steps = np.diff(centers) if len(centers) > 1 else np.ones(1)
    return np.r_[centers[0] - steps[0] / 2, centers + np.r_[steps, steps[-1]][: len(centers)] / 2]


def _draw_heatmap(axes: Any, trace: Properties, layout: Properties) -> None:
    """Draw the cells of `trace`, and store their colors in `trace["cell_colors"]`."""
    values = np.ma.masked_invalid(np.array(trace["z"], dtype=float))
    color_scale = get_color_scale(trace, layout)
    assert color_scale is not None
    edges = [get_cell_edges(trace, dimension) for dimension in "xy"]
    is_rasterized = values.size > MAX_VECTOR_CELLS
    borders = {"edgecolors": "white", "linewidth": 0.3} if trace.get("xgap") and not is_rasterized else {}
    mapping = color_scale[0]
    trace["cell_colors"] = mapping.to_rgba(values)
    axes.pcolormesh(*edges, values, cmap=mapping.cmap, norm=mapping.norm, rasterized=is_rasterized, **borders)


def _draw_error_bars(axes: Any, trace: Properties, x: np.ndarray, y: np.ndarray, color: Any) -> None:
    for dimension in "xy":
        if (upper := get_property(trace, f"error_{dimension}.array")) is None:
            continue
        lower = get_property(trace, f"error_{dimension}.arrayminus", upper)
        centers, positions = (x, y) if dimension == "x" else (y, x)
        bar_color = parse_color(get_property(trace, f"error_{dimension}.color", color))
        lower, upper = np.array(lower, dtype=float), np.array(upper, dtype=float)
        bounds = centers - lower, centers + upper
        (axes.hlines if dimension == "x" else axes.vlines)(positions, *bounds, colors=[bar_color], linewidth=0.7)


def _draw_shape(axes: Any, shape: Properties) -> None:
    """Draw the line or rectangle `shape`. A coordinate that refers to the domain or the paper is a fraction."""
    is_data = [not shape.get(f"{dimension}ref", "").endswith(("domain", "paper")) for dimension in "xy"]
    transform = blended_transform_factory(*(axes.transData if flag else axes.transAxes for flag in is_data))
    x, y = ([shape[f"{dimension}0"], shape[f"{dimension}1"]] for dimension in "xy")
    opacity = shape.get("opacity", 1)
    style: Properties = _get_line_style(shape.get("line", {}), GRAY, opacity) | {"transform": transform}
    style["zorder"] = 0.5 if shape.get("layer") == "below" else 1.5
    if shape.get("type") == "line":
        axes.add_artist(Line2D(x, y, solid_capstyle="butt", **style))
    else:
        colors: Properties = {
            "edgecolor": style.pop("color"),
            "facecolor": parse_color(shape.get("fillcolor", "none"), opacity),
        }
        axes.add_artist(Rectangle((x[0], y[0]), x[1] - x[0], y[1] - y[0], **colors, **style))
    axes.update_datalim(np.c_[x, y], updatex=is_data[0], updatey=is_data[1])


def _set_limits(axes: Any, dimension: str, settings: Properties) -> None:
    """Set the limits of one axis from its plotly `settings`, or from the data, and draw any zero line."""
    axes.autoscale_view(scalex=dimension == "x", scaley=dimension == "y")
    low, high = getattr(axes, f"get_{dimension}lim")()
    rows = list(settings.get("tickvals", ()))
    if dimension == "y" and rows and rows == list(range(len(rows))):  # a margin of half a row suffices
        low, high = min(axes.dataLim.ymin, -0.5), max(axes.dataLim.ymax, len(rows) - 0.5)
    if settings.get("rangemode") == "tozero":
        low = 0 if getattr(axes.dataLim, f"{dimension}min") >= 0 else low
    if settings.get("autorange") == "reversed":
        low, high = high, low
    elif "range" in settings:
        bounds = (10.0**bound if settings.get("type") == "log" else bound for bound in settings["range"])
        low, high = bounds
    axes.set(**{f"{dimension}lim": (low, high)})
    if settings.get("zeroline") and low * high < 0:
        (axes.axvline if dimension == "x" else axes.axhline)(0, color=TEXT_COLOR, linewidth=RULE_WIDTH, zorder=1.5)


def _get_line_style(line: Properties, default_color: Any, opacity: float) -> dict[str, Any]:
    width = STROKE_SCALE * line.get("width", 2)
    return {
        "color": parse_color(line.get("color", default_color), opacity),
        "linewidth": width,
        "linestyle": DASHES.get(line.get("dash", ""), "-") if width else "-",
    }


def _parse_colors(colors: Any, count: int) -> np.ndarray:
    """Return `count` rows of RGBA values, from one color or a sequence of colors."""
    rows = [parse_color(color) for color in ([colors] if isinstance(colors, str) else colors)]
    return np.resize(np.array(rows), (count, 4))
