"""Parses plotly's text markup into lines, and measures, wraps and truncates them with the metrics of real fonts."""

import html
import re
import unicodedata
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

lazy from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
lazy from matplotlib.textpath import text_to_path

from .print_size import FONT_SIZE, LINE_SPACING, POINTS_PER_PIXEL, get_print_width
from .theme import escape_text

PREFERRED_FONTS = ("Arial", "Liberation Sans", "DejaVu Sans")  # matplotlib includes the last one
MAX_LINE_LENGTH = 400  # in characters; bounds the time to measure a line


@dataclass(frozen=True)
class Line:
    """One line of literal text in one style."""

    text: str
    is_bold: bool = False
    is_italic: bool = False

    def get_font(self, size: float) -> FontProperties:
        """Return the font of this line at `size` points, with a fallback family for each character that needs one."""
        families = dict.fromkeys([_list_font_families()[0], *filter(None, map(_find_font_family, self.text))])
        weight = "bold" if self.is_bold else "normal"
        style: Any = "italic" if self.is_italic else "normal"
        return FontProperties(family=list(families), size=size, weight=weight, style=style)


@dataclass(frozen=True)
class Label:
    """A block of text. All lengths are in points."""

    lines: tuple[Line, ...]
    size: float = FONT_SIZE

    @classmethod
    def from_markup(cls, markup: Any, size: float = FONT_SIZE) -> Label:
        """Parse `<br>`, HTML entities, and `<b>` and `<i>`, which apply to entire lines. Other tags are removed."""
        lines = []
        is_open = {"b": False, "i": False}
        for source in re.split(r"<br\s*/?>", "" if markup is None else str(markup)):
            styles = [is_open[tag] or f"<{tag}>" in source for tag in "bi"]
            for slash, tag in re.findall(r"<(/?)([bi])>", source):
                is_open[tag] = not slash
            text = html.unescape(re.sub(r"</?[a-z][^<>]*>", "", source)).strip(" ") or " " * bool(source)
            if text:
                lines.append(Line("".join(map(_replace_missing_glyph, text[:MAX_LINE_LENGTH])), *styles))
        return cls(tuple(lines), size)

    def __bool__(self) -> bool:
        return bool(self.lines)

    @property
    def text(self) -> str:
        return " ".join(line.text for line in self.lines)

    @property
    def width(self) -> float:
        return max(map(self._measure, self.lines), default=0)

    @property
    def height(self) -> float:
        return len(self.lines) * self.size * LINE_SPACING

    def wrap(self, max_width: float) -> Label:
        """Break the lines to fit `max_width`: at spaces, or inside a word that is too wide by itself."""
        lines = []
        for line in self.lines:
            while self._measure(line) > max_width and len(line.text) > 1:
                length = max(self._count_fitting_characters(line, max_width), 1)
                length = space_index if (space_index := line.text.rfind(" ", 0, length + 1)) > 0 else length
                lines.append(replace(line, text=line.text[:length]))
                line = replace(line, text=line.text[length:].lstrip())
            lines.append(line)
        return replace(self, lines=tuple(lines))

    def truncate(self, max_width: float) -> Label:
        """Shorten each line that is wider than `max_width`, and end it with an ellipsis."""
        lines = (
            replace(line, text=line.text[: self._count_fitting_characters(line, max_width - self.size)] + "…")
            if self._measure(line) > max_width
            else line
            for line in self.lines
        )
        return replace(self, lines=tuple(lines))

    def _measure(self, line: Line) -> float:
        return _measure_line(line) * self.size

    def _count_fitting_characters(self, line: Line, max_width: float) -> int:
        length = min(len(line.text), int(len(line.text) * max_width / self._measure(line)) + 4)
        while length > 0 and self._measure(replace(line, text=line.text[:length])) > max_width:
            length -= 1
        return max(length, 0)


def measure_markup(markup: str) -> tuple[float, float]:
    """Return the width and the height in pixels of `markup`, in a drawing's font."""
    label = Label.from_markup(markup)
    return label.width / POINTS_PER_PIXEL, label.height / POINTS_PER_PIXEL


def wrap_markup(markup: str, max_width: float) -> str:
    """Return `markup` with line breaks at `max_width` pixels for an export, and unchanged for the screen."""
    if get_print_width() is None:
        return markup
    lines = []
    for line in Label.from_markup(markup).wrap(max_width * POINTS_PER_PIXEL).lines:
        text = f"<b>{escape_text(line.text)}</b>" if line.is_bold else escape_text(line.text)
        lines.append(f"<i>{text}</i>" if line.is_italic else text)
    return "<br>".join(lines)


@lru_cache(maxsize=10_000)
def _measure_line(line: Line) -> float:
    """Return the width of `line` at a font size of 1."""
    return text_to_path.get_text_width_height_descent(line.text, line.get_font(100), ismath=False)[0] / 100


@cache
def _list_font_families() -> list[str]:
    """Return the installed font families, with `PREFERRED_FONTS` first and then the other sans-serif ones."""
    installed = {font.name for font in fontManager.ttflist if font.style == "normal" and font.weight == 400}
    # The Last Resort font has a placeholder for every character, and TeX's fonts have nonstandard encodings.
    others = (name for name in installed if not name.startswith(("Last Resort", "cm", "STIXNonUni")))
    preferred = [name for name in PREFERRED_FONTS if name in installed]
    return list(dict.fromkeys([*preferred, *sorted(others, key=lambda name: ("Sans" not in name, name))]))


@cache
def _list_code_points(family: str) -> frozenset[int]:
    return frozenset(get_font(findfont(FontProperties(family=[family]))).get_charmap())


@cache
def _find_font_family(character: str) -> str | None:
    """Return the first installed font family that has a glyph for `character`."""
    return next((family for family in _list_font_families() if ord(character) in _list_code_points(family)), None)


def _replace_missing_glyph(character: str) -> str:
    """Return `character`, or its Python escape sequence if it is a control character or no installed font has it."""
    if unicodedata.category(character) not in ("Cc", "Cs") and _find_font_family(character):
        return character
    return character.encode("unicode_escape").decode()
