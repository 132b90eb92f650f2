"""Selects, formats and places the tick labels of one axis, so that none overlap."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
from matplotlib.ticker import LogLocator, MaxNLocator

from ..labels import Label
from .canvas import Properties, get_property
from .panels import Subplot
from .traces import get_coordinates

TITLE_FONT_SIZE = 8  # in points
MAX_AUTOMATIC_INTERVALS = 6
MAX_WRAPPED_LABELS = 6  # an axis with more labels truncates them instead
HORIZONTAL_LABEL_GAP = 3  # in points
_NUMBER = re.compile(r"([-−+]?\d[\d,]*(?:\.\d+)?(?:e[-−+]?\d+)?)[%×]?")


@dataclass
class Axis:
    """The limits and the labels of one axis.

    Attributes:
        fractions: The position of each tick, from 0 at the left or bottom end to 1.
        priorities: The largest absolute data value at each tick. It ranks non-numeric labels that overlap.
        is_explicit: Whether the plot specifies the ticks.
        is_truncated: Whether a label was shortened.
    """

    limits: tuple[float, float]
    is_log: bool
    is_visible: bool
    settings: Properties
    title: Label
    labels: list[Label]
    fractions: np.ndarray
    priorities: np.ndarray
    is_explicit: bool
    is_truncated: bool

    @classmethod
    def from_subplot(cls, subplot: Subplot, dimension: str, limits: tuple[float, float], max_width: float) -> Axis:
        """Build the axis of `subplot` along `dimension`. Labels are truncated to `max_width` points."""
        settings = subplot.axis_settings[dimension]
        is_log = settings.get("type") == "log"
        is_visible = settings.get("visible", True)
        coordinates = [get_coordinates(trace, dimension) for trace in subplot.traces]
        is_integral = all((np.nan_to_num(values) % 1 == 0).all() for values in coordinates)
        is_explicit = "tickvals" in settings or (settings.get("dtick") == 1 and not is_log)
        if "tickvals" in settings:
            values = np.array(settings["tickvals"], dtype=float)
        elif is_explicit:
            values = np.arange(int(np.ceil(min(limits))), max(limits))
        else:
            values = locate_ticks(limits, is_log, is_integral)
        texts = settings.get("ticktext", [format_tick(value, settings) for value in values])
        fractions = compute_fractions(values, limits, is_log)
        is_shown = (abs(fractions - 0.5) <= 0.5 + 1e-9) & is_visible
        indices = [index for index in np.argsort(fractions) if is_shown[index]]
        full_labels = [Label.from_markup(texts[index]) for index in indices]
        if len(indices) <= MAX_WRAPPED_LABELS and all(label.width <= 2.5 * max_width for label in full_labels):
            full_labels = [label.wrap(max_width) for label in full_labels]
        labels = [label.truncate(max_width) for label in full_labels]
        title = Label.from_markup(get_property(settings, "title.text") if is_visible else None, TITLE_FONT_SIZE)
        priorities = _compute_priorities(subplot, dimension, values[indices])
        return cls(
            limits,
            is_log,
            is_visible,
            settings,
            title,
            labels,
            fractions[indices],
            priorities,
            is_explicit,
            labels != full_labels,
        )

    @cached_property
    def is_numeric(self) -> bool:
        """Whether the labels are sorted numbers, so that a reader can interpolate those that are omitted.

        The last of many labels may be text, such as the column "MLP" after the heads.
        """
        matches = [_NUMBER.fullmatch(label.text) for label in self.labels]
        if len(matches) > 8 and matches[-1] is None:
            matches.pop()
        steps = np.diff([float(match[1].replace(",", "").replace("−", "-")) for match in matches if match])
        return all(matches) and bool((steps > 0).all() or (steps < 0).all())

    def get_extents(self, is_parallel: bool) -> np.ndarray:
        """Return each label's extent along the axis in points: its padded width if `is_parallel`, or its height."""
        return np.array([label.width + HORIZONTAL_LABEL_GAP if is_parallel else label.height for label in self.labels])

    def compute_required_length(self, is_parallel: bool) -> float:
        """Return the minimum axis length in points at which no tick labels overlap."""
        extents = self.get_extents(is_parallel)
        spacings = np.maximum(np.diff(self.fractions), 1e-6)
        extent_sums = extents[1:] + extents[:-1]
        lengths = extent_sums / 2 / spacings
        return float(lengths.max(initial=0))

    def select_labels(self, centers: np.ndarray, is_parallel: bool) -> list[int]:
        """Return the indices of labels that do not overlap at the ascending page coordinates `centers`.

        Numbers are selected at a constant stride, and other labels by descending priority.
        """
        extents = self.get_extents(is_parallel)

        def do_labels_fit(indices: list[int]) -> bool:
            selected_centers, selected_extents = centers[indices], extents[indices]
            extent_sums = selected_extents[1:] + selected_extents[:-1]
            min_spacings = extent_sums / 2 - 1e-6
            spacings = np.diff(selected_centers)
            return bool((spacings >= min_spacings).all())

        indices = list(range(len(centers)))
        if do_labels_fit(indices):
            return indices
        if self.is_numeric:
            step = -1 if self.limits[0] > self.limits[1] else 1  # start at the smallest value
            strides = (stride for stride in count(2) if stride in (2, 4) or stride % 5 == 0)
            selected = next(filter(do_labels_fit, (sorted(indices[:: step * stride]) for stride in strides)))
            if not _NUMBER.fullmatch(self.labels[-1].text):
                selected = [index for index in selected if do_labels_fit([index, indices[-1]])] + indices[-1:]
            return selected
        selected = []
        for index in np.argsort(-self.priorities, kind="stable").tolist():
            if do_labels_fit(candidate := sorted([*selected, index])):
                selected = candidate
        return selected


def compute_fractions(values: Any, limits: tuple[float, float], is_log: bool) -> Any:
    """Return the positions of `values` on an axis, from 0 at `limits[0]` to 1 at `limits[1]`."""
    low, high = np.log10(limits) if is_log else limits
    if is_log:
        values = np.maximum(values, 1e-300)
        values = np.log10(values)
    return (np.asarray(values) - low) / (high - low)


def locate_ticks(limits: tuple[float, float], is_log: bool = False, is_integral: bool = False) -> np.ndarray:
    """Return automatic tick values within `limits`, on a logarithmic scale if `is_log`."""
    low, high = sorted(limits)
    locators: list[Any] = [MaxNLocator(MAX_AUTOMATIC_INTERVALS, steps=[1, 2, 5, 10], integer=is_integral)]
    if is_log:
        locators.insert(0, LogLocator(subs=(1, 2, 5) if high / low < 500 else (1,), numticks=8))
    for locator in locators:
        values = np.asarray(locator.tick_values(low, high))
        values = values[abs(values - (low + high) / 2) <= (high - low) / 2 * (1 + 1e-9)]
        if len(values) > 1:
            break
    return np.where(is_log or abs(values) > 1e-9 * (high - low), values, 0)


def format_tick(value: float, settings: Properties) -> str:
    """Format `value` as a tick label, as a percentage if `settings["tickformat"]` ends in `%`."""
    text = f"{100 * value:g}%" if settings.get("tickformat", "").endswith("%") else f"{value:,g}"
    return re.sub(r"e\+?(-?)0*", r"e\1", text).replace("-", "−")


def _compute_priorities(subplot: Subplot, dimension: str, tick_values: np.ndarray) -> np.ndarray:
    """Return the largest absolute value that a trace of `subplot` has at each of `tick_values`."""
    maxima: dict[float, float] = {}
    for trace in subplot.traces:
        if trace["type"] == "heatmap":
            magnitudes = np.nan_to_num(abs(np.array(trace["z"], dtype=float))).max(int(dimension == "y"))
        else:
            magnitudes = np.nan_to_num(abs(get_coordinates(trace, "y" if dimension == "x" else "x")))
        for coordinate, magnitude in zip(get_coordinates(trace, dimension).tolist(), magnitudes, strict=False):
            maxima[coordinate] = max(maxima.get(coordinate, 0), magnitude)
    return np.array([maxima.get(value, 0) for value in tick_values.tolist()])
