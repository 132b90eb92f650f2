"""Selects a figure of a result, and encodes it as PDF, SVG or PNG."""

import io
from html import escape
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any

import matplotlib.style
import plotly.graph_objects as go
lazy from IPython.display import HTML, Image, display

from ...io.storage import write_file_atomically
from ...results.figure_text import FigureText, read_figure_text
from ..print_size import POINTS_PER_INCH, use_print_width
from .page import render_figure

DEFAULT_WIDTH = 6.75  # in inches
MIN_WIDTH = 2.5
MAX_WIDTH = 20
FILE_DPI = 300
NOTEBOOK_DPI = 200
NOTEBOOK_PIXELS_PER_INCH = 120
METADATA = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}  # no dates, so files are reproducible
STYLE = {
    "pdf.fonttype": 42,  # TrueType, since publishers reject Type 3 fonts
    "svg.fonttype": "none",
    "svg.hashsalt": "circuits",
    "text.hinting": "none",
    "axes.xmargin": 0.04,
    "axes.ymargin": 0.04,
    "hatch.linewidth": 0.5,
}


def save_result_figure(result: Any, path: str | PathLike[str], width: float | None, figure: int | str) -> FigureText:
    """Implement `Result.save_figure`."""
    file_format = Path(path).suffix.lower().removeprefix(".")
    if file_format not in METADATA:
        raise ValueError(f"path is {str(path)!r}, but it must end in .pdf, .svg or .png.")
    content, text = _encode_result_figure(result, figure, _resolve_width(width), file_format, FILE_DPI)
    write_file_atomically(path, content)
    return text


def show_result_figure(result: Any, width: float | None, figure: int | str) -> None:
    """Implement `Result.show_figure`."""
    inches = _resolve_width(width)
    content, text = _encode_result_figure(result, figure, inches, "png", NOTEBOOK_DPI)
    display(Image(content, format="png", width=round(inches * NOTEBOOK_PIXELS_PER_INCH), alt=text.title))
    # Jupyter typesets the text between two dollar signs as math, unless they are in different elements.
    paragraph = f"<b>{escape(text.title)}.</b> {escape(text.caption)}".replace("$", "<span>$</span>")
    display(HTML(f'<p class="tex2jax_ignore mathjax_ignore">{paragraph}</p>'))


def encode_figure(figure: go.Figure, width: float, file_format: str, dpi: int = FILE_DPI) -> tuple[bytes, FigureText]:
    """Return `figure` encoded as `file_format` at `width` inches, and its title and caption.

    The caption reports any omitted or truncated labels.
    """
    buffer = io.BytesIO()
    with matplotlib.style.context(["default", STYLE]):  # the user's rcParams can enable TeX or change the page size
        canvas = render_figure(figure, width * POINTS_PER_INCH)
        canvas.figure.savefig(buffer, format=file_format, dpi=dpi, metadata=METADATA[file_format])
    title, caption, marks = read_figure_text(figure)
    sentences = [caption, *(f"{mark}: {meaning}." for mark, meaning in marks.items()), *dict.fromkeys(canvas.notes)]
    return buffer.getvalue(), FigureText(title, " ".join(filter(None, sentences)))


def _encode_result_figure(
    result: Any, selector: int | str, width: float, file_format: str, dpi: int
) -> tuple[bytes, FigureText]:
    with use_print_width(width):
        figure = _select_figure(result, selector)
    return encode_figure(figure, width, file_format, dpi)


def _select_figure(result: Any, selector: int | str) -> go.Figure:
    """Return the figure at the index `selector` of `result.figures()`, or that of the method `plot_<selector>`."""
    names = [name.removeprefix("plot_") for name in dir(type(result)) if name.startswith("plot_")]
    if isinstance(selector, str) and selector in names:
        return getattr(result, f"plot_{selector}")()
    is_index = isinstance(selector, Integral) and not isinstance(selector, bool)
    if is_index and selector == 0:
        return result.plot()
    figures = result.figures()
    if is_index and -len(figures) <= int(selector) < len(figures):
        return figures[int(selector)]
    options = [f"{index} ({read_figure_text(figure)[0]})" for index, figure in enumerate(figures)]
    raise ValueError(f"figure is {selector!r}, but it must be one of: {', '.join([*options, *map(repr, names)])}.")


def _resolve_width(width: float | None) -> float:
    if width is None:
        return DEFAULT_WIDTH
    if not isinstance(width, Real) or not MIN_WIDTH <= float(width) <= MAX_WIDTH:
        raise ValueError(
            f"width is {width!r}, but it must be from {MIN_WIDTH} to {MAX_WIDTH} inches. A paper's column is about 3.3."
        )
    return float(width)
