"""The width for which figures are currently built, and the conversion from screen pixels to printed points."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

POINTS_PER_INCH = 72
FONT_SIZE = 7  # in points; no exported text is smaller
DRAWING_FONT_SIZE = 11  # in pixels; a drawing is exported at the scale that makes this FONT_SIZE
POINTS_PER_PIXEL = FONT_SIZE / DRAWING_FONT_SIZE
LINE_SPACING = 1.2  # as a multiple of the font size
LABEL_PITCH = FONT_SIZE * LINE_SPACING  # in points, between adjacent tick labels
AXIS_MARGIN = 70  # in points, for the tick labels and the title of a y-axis
MAX_PRINTED_ROWS = 68  # labeled rows that fit on a page
MAX_DRAWING_HEIGHT = 900  # in pixels; 8 inches in print
MAX_SCREEN_LABELS = 120

_print_width: ContextVar[float | None] = ContextVar("print_width", default=None)


@contextmanager
def use_print_width(inches: float) -> Iterator[None]:
    """Make the plot functions that are called in this context lay out their figures for a width of `inches`."""
    token = _print_width.set(inches * POINTS_PER_INCH / POINTS_PER_PIXEL)
    try:
        yield
    finally:
        _print_width.reset(token)


def get_print_width() -> float | None:
    """Return the width in pixels that `use_print_width` set, or None outside that context."""
    return _print_width.get()


def count_fitting_columns(panel_count: int = 1) -> int:
    """Return the number of vertical tick labels that fit on the x-axis of each of `panel_count` adjacent panels."""
    if (width := get_print_width()) is None:
        return MAX_SCREEN_LABELS
    return int((width * POINTS_PER_PIXEL / panel_count - AXIS_MARGIN) / LABEL_PITCH)


def count_fitting_rows() -> int:
    """Return the maximum number of tick labels on a y-axis."""
    return MAX_SCREEN_LABELS if get_print_width() is None else MAX_PRINTED_ROWS
