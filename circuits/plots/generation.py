"""Draws generated completions as wrapped lines of tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

import plotly.graph_objects as go

from ..prompts.sequences import count_common_prefix
from .labels import measure_markup
from .print_size import DRAWING_FONT_SIZE, get_print_width
from .theme import apply_theme, escape_text, format_provenance, format_token_labels
lazy from ..patching.generation_result import GeneratedText

MAX_RUNS = 9  # the baseline run and 8 variants
MAX_LINES_PER_RUN = 5
MAX_TOKEN_CHARACTERS = 24
MAX_LABEL_CHARACTERS = 40
MAX_PROMPT_CHARACTERS = 160
SCREEN_WIDTH = 700  # in pixels, as are the next two
LINE_HEIGHT = 22
TOKEN_PADDING = 9
SHARED_COLOR, CHANGED_COLOR = "#EBEBEB", "#F5C9A8"


def plot_generated_text(result: GeneratedText, prompt_index: int) -> go.Figure:
    """Draw each run's completion of prompt `prompt_index`, highlighted from where it diverges from the baseline."""
    width = get_print_width() or SCREEN_WIDTH
    run_labels = ["unedited", *result.describe_variants()]
    is_truncated = len(run_labels) > MAX_RUNS
    annotations = []
    y = LINE_HEIGHT / 2
    for label, run_ids, run_tokens in zip(run_labels[:MAX_RUNS], result.run_token_ids, result.run_tokens, strict=False):
        annotations.append(_build_annotation(f"<b>{_shorten(label, MAX_LABEL_CHARACTERS)}</b>", 0, y))
        shared_count = count_common_prefix(run_ids[prompt_index], result.baseline_token_ids[prompt_index])
        tokens = format_token_labels(run_tokens[prompt_index])
        texts = [_shorten(token.strip(" ") or "·", MAX_TOKEN_CHARACTERS) for token in tokens]
        offsets = [(x, line) for x, line in _wrap_tokens(texts, width) if line <= MAX_LINES_PER_RUN]
        for step, (x, line) in enumerate(offsets):
            color = SHARED_COLOR if step < shared_count else CHANGED_COLOR
            annotations.append(_build_annotation(texts[step], x, y + line * LINE_HEIGHT) | {"bgcolor": color})
        is_truncated |= len(offsets) < len(texts)
        y += (offsets[-1][1] + 1.3) * LINE_HEIGHT
    height = int(y - LINE_HEIGHT / 2)
    figure = go.Figure(layout={"annotations": annotations, "meta": {"drawing": True}})
    figure.update_xaxes(visible=False, range=[0, width]).update_yaxes(visible=False, range=[height, 0])

    prompt = result.prompts[prompt_index]
    subtitle = f"Prompt: {'…' * (len(prompt) > MAX_PROMPT_CHARACTERS)}{prompt[-MAX_PROMPT_CHARACTERS:]!r}. "
    subtitle += format_provenance(result.provenance) + " The complete replies are in to_frame()." * is_truncated
    marks = {"Orange": "a reply's tokens from its first difference from the unedited reply"} if result.edits else {}
    apply_theme(figure, "Generated replies", subtitle, width=int(width) + 30, height=height + 10, marks=marks)
    # With fixed margins, one axis unit equals one pixel.
    return figure.update_layout(margin={"l": 15, "r": 15, "b": 10, "autoexpand": False})


def _wrap_tokens(texts: Sequence[str], width: float) -> Iterator[tuple[float, int]]:
    """Yield the x offset and the line number, from 1, of each of `texts` in lines of `width` pixels."""
    x, line = 0.0, 1
    for text in texts:
        token_width = measure_markup(text)[0] + TOKEN_PADDING
        if x and x + token_width > width:
            x, line = 0.0, line + 1
        yield x, line
        x += token_width


def _build_annotation(text: str, x: float, y: float) -> dict[str, Any]:
    return {"text": text, "x": x, "y": y, "xanchor": "left", "showarrow": False, "font": {"size": DRAWING_FONT_SIZE}}


def _shorten(text: str, max_length: int) -> str:
    """Return `text`, escaped and truncated to `max_length` characters."""
    return escape_text(text if len(text) <= max_length else text[: max_length - 1] + "…")
