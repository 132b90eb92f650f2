"""Splits a plotly figure into its subplots, each with its axes, traces, shapes and annotations."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import plotly.graph_objects as go

from ..theme import SERIES_COLORS
from .canvas import Properties, get_property

TRACE_TYPES = ("scatter", "scattergl", "bar", "heatmap")


@dataclass(eq=False)
class Subplot:
    """The contents of one pair of axes.

    Attributes:
        names: Plotly's names of the axes, such as `("x2", "y2")`.
        axis_settings: The layout properties of the axes, by `"x"` and `"y"`.
        title: The markup above the axes.
    """

    names: tuple[str, str]
    axis_settings: dict[str, Properties]
    traces: list[Properties] = field(default_factory=list)
    shapes: list[Properties] = field(default_factory=list)
    annotations: list[Properties] = field(default_factory=list)
    title: str = ""

    def get_domain(self, dimension: str) -> Sequence[float]:
        """Return the interval of the plotly figure that the subplot occupies along `dimension`."""
        return self.axis_settings[dimension].get("domain", (0, 1))


def split_subplots(figure: go.Figure, layout: Properties) -> list[Subplot]:
    """Return the subplots of `figure` that are non-empty, in row-major order. `layout` is `figure.layout` as a dict."""
    subplots: dict[tuple[str, str], Subplot] = {}

    def get_subplot(x_name: str, y_name: str) -> Subplot:
        settings = {name[0]: dict(layout.get(f"{name[0]}axis{name[1:]}", {})) for name in (x_name, y_name)}
        return subplots.setdefault((x_name, y_name), Subplot((x_name, y_name), settings))

    colors = layout.get("colorway", SERIES_COLORS)
    for index, trace in enumerate(trace.to_plotly_json() for trace in figure.data):
        if trace["type"] not in TRACE_TYPES:
            raise ValueError(f"A {trace['type']} trace cannot be exported. Use only {', '.join(TRACE_TYPES)}.")
        if trace.get("visible", True) is True:
            trace["default_color"] = colors[index % len(colors)]
            get_subplot(trace.get("xaxis", "x"), trace.get("yaxis", "y")).traces.append(trace)
    for item in layout.get("annotations", ()):
        if not _is_subplot_title(item):
            for x_name in (name for name in layout if name.startswith("xaxis")):  # a subplot may have only annotations
                if x_name.replace("axis", "") == _get_axis_name(item, "x"):
                    get_subplot(_get_axis_name(item, "x"), layout[x_name].get("anchor", "y"))
    if not subplots:
        get_subplot("x", "y")

    ordered = sorted(subplots.values(), key=lambda subplot: (-subplot.get_domain("y")[1], subplot.get_domain("x")[0]))
    for kind in ("shapes", "annotations"):
        for item in layout.get(kind, ()):
            if not _is_subplot_title(item):
                matches = (subplot for subplot in ordered if subplot.names[0] == _get_axis_name(item, "x"))
                getattr(next(matches, ordered[0]), kind).append(item)
                continue
            for subplot in ordered:
                top_center = (np.mean(subplot.get_domain("x")), subplot.get_domain("y")[1])
                if np.allclose(top_center, (item["x"], item["y"])):
                    subplot.title = item["text"]
    for subplot in ordered:
        for dimension in "xy":
            _convert_categories(subplot, dimension)
    return ordered


def _get_axis_name(item: Properties, dimension: str) -> str:
    return item.get(f"{dimension}ref", dimension).removesuffix(" domain")


def _is_subplot_title(item: Properties) -> bool:
    """Return whether `item` is an annotation of the form that `make_subplots` creates for a title."""
    return (item.get("xref"), item.get("yref"), item.get("yanchor")) == ("paper", "paper", "bottom")


def _convert_categories(subplot: Subplot, dimension: str) -> None:
    """Replace the strings on a categorical axis of `subplot` with indices, and make them its tick labels."""
    traces = [trace for trace in subplot.traces if dimension in trace]
    values: list[Any] = [value for trace in traces for value in trace[dimension] if value is not None]
    settings = subplot.axis_settings[dimension]
    if not any(isinstance(value, str) for value in values) and settings.get("type") != "category":
        return
    categories = dict.fromkeys([*get_property(settings, "categoryarray", ()), *values])
    indices = {category: index for index, category in enumerate(categories)}
    for trace in traces:
        trace[dimension] = [indices.get(value) for value in trace[dimension]]
    for annotation in subplot.annotations:
        if isinstance(annotation.get(dimension), str):
            annotation[dimension] = indices[annotation[dimension]]
    settings.update(tickvals=list(indices.values()), ticktext=list(map(str, indices)))
