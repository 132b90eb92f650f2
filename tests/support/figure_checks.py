"""Measures the text of an exported SVG file with Pillow, independently of the exporter's layout code."""

import re
from dataclasses import dataclass
from functools import cache
from xml.etree import ElementTree

import numpy as np
from matplotlib.font_manager import FontProperties, findfont
from PIL import ImageFont

TOLERANCE = 0.15  # in points
REFERENCE_SIZE = 1000


@dataclass(frozen=True)
class RenderedText:
    text: str
    size: float
    box: tuple[float, float, float, float]  # left, top, right and bottom, in points


@cache
def _load_font(family, is_bold, is_italic):
    properties = FontProperties([family], "italic" if is_italic else "normal", weight="bold" if is_bold else "normal")
    return ImageFont.truetype(str(findfont(properties)), REFERENCE_SIZE)


def _measure_element(element):
    style = dict(map(str.strip, item.split(":", 1)) for item in element.get("style").split(";"))
    size = float(style["font-size"].removesuffix("px"))
    family = style["font-family"].split(",")[0].strip("' ")
    font = _load_font(family, style.get("font-weight") == "700", style.get("font-style") == "italic")
    width, ascent, descent = np.array([font.getlength(element.text), *font.getmetrics()]) * size / REFERENCE_SIZE
    start = -width * {"start": 0, "middle": 0.5, "end": 1}[style.get("text-anchor", "start")]
    x, y = float(element.get("x")), float(element.get("y"))
    angle = float(re.fullmatch(r"rotate\((\S+) \S+ \S+\)", element.get("transform"))[1])
    assert angle in (0, -90)
    if angle:
        return RenderedText(element.text, size, (x - ascent, y - start - width, x + descent, y - start))
    return RenderedText(element.text, size, (x + start, y - ascent, x + start + width, y + descent))


def read_svg(content):
    """Return the width and the height in points of the SVG `content`, and each of its texts."""
    root = ElementTree.fromstring(content)
    width, height = map(float, root.get("viewBox").split()[2:])
    assert (root.get("width"), root.get("height")) == (f"{width:.10g}pt", f"{height:.10g}pt")
    return width, height, [_measure_element(element) for element in root.iterfind(".//{*}text") if element.text.strip()]


def find_text_faults(content):
    """Return a description of each text in the SVG `content` that is under 7 points, cut off or overlapping."""
    width, height, texts = read_svg(content)
    boxes = np.array([text.box for text in texts]).reshape(-1, 4) + TOLERANCE * np.array([1, 1, -1, -1])
    is_outside = (boxes[:, :2] < 0).any(1) | (boxes[:, 2:] > [width, height]).any(1)
    does_start_before_end = (boxes[:, None, :2] < boxes[:, 2:]).all(2)
    overlaps = np.argwhere(np.triu(does_start_before_end & does_start_before_end.T, 1))
    return [
        *(f"{text.text!r} is {text.size} pt" for text in texts if text.size < 7),
        *(f"{texts[index].text!r} is cut off" for index in np.flatnonzero(is_outside)),
        *(f"{texts[first].text!r} overlaps {texts[second].text!r}" for first, second in overlaps),
    ]
