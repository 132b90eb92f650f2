"""The title, caption and marks of a figure, as plain text."""

from html import unescape
from typing import Any, NamedTuple


class FigureText(NamedTuple):
    """The text that `save_figure` omits from the file, for the document's own caption. Neither field is LaTeX-escaped.

    Attributes:
        title: One line that states what the figure shows.
        caption: The model, data and method, the meaning of each mark, and anything that was cropped.
    """

    title: str
    caption: str


def read_figure_text(figure: Any) -> tuple[str, str, dict[str, str]]:
    """Return the unescaped title, caption and marks that `apply_theme` stored in the plotly `figure`."""
    layout = figure.layout
    meta = layout.meta or {}
    caption = meta.get("caption", (layout.title.subtitle.text or "").replace("<br>", " "))
    marks = {unescape(mark): unescape(meaning) for mark, meaning in meta.get("marks", ())}
    return unescape(layout.title.text or ""), unescape(caption), marks
