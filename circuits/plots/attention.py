"""Plots attention patterns as heatmaps with token labels. Chats and long prompts are cropped."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float, Int
from plotly.subplots import make_subplots

from .print_size import count_fitting_columns, get_print_width
from .theme import SEQUENTIAL_SCALE, apply_theme, build_ticks, escape_text, format_token_labels
lazy from ..patching.attention import AttentionPatterns

CELL_SIZE = 13  # in pixels
PANEL_SPACING = 130  # in pixels
MIN_PRINTED_TOKENS = 16  # panels are printed side by side only if each can label this many tokens
ELLIPSIS_PREFIX = "… "  # marks an example prompt of `Provenance` whose chat preamble was removed


def plot_attention_patterns(result: AttentionPatterns) -> go.Figure:
    """Plot one heatmap per head (rows) and run (columns) of `result`, with queries on the y-axis."""
    runs = list(result.patterns)
    starts = {run: _count_preamble_tokens(result, run) for run in runs}
    indices_by_run = _select_tokens(result, starts)
    patterns = {run: result.patterns[run][:, indices][:, :, indices] for run, indices in indices_by_run.items()}
    panel_size = max(300, CELL_SIZE * max(map(len, indices_by_run.values())))
    width = len(runs) * (panel_size + PANEL_SPACING) + 60
    height = len(result.heads) * (panel_size + PANEL_SPACING)
    figure = make_subplots(
        len(result.heads),
        len(runs),
        subplot_titles=[f"{head}, {escape_text(run)}" for head in result.heads for run in runs],
        horizontal_spacing=PANEL_SPACING / width,
        vertical_spacing=PANEL_SPACING / height,
    )
    sentences = [f"{result.provenance.model} on one prompt of {result.provenance.task}."]
    for column, (run, indices) in enumerate(indices_by_run.items(), 1):
        tokens = format_token_labels(result.tokens[run])
        labels = [tokens[index] for index in indices]
        if len(indices) < len(tokens) - starts[run]:
            labels = [f"{label.strip(' ')} ({index})" for index, label in zip(indices, labels, strict=True)]
            sentences.append(
                f"Of {len(tokens)} tokens, the {len(indices)} with the largest weights are shown, with their indices."
            )
        if starts[run]:
            omitted_weight = result.patterns[run][:, starts[run] :, : starts[run]].sum(2).mean()
            sentences.append(
                f"The chat's first {starts[run]} tokens, which include any system prompt and the attention sink, are "
                f"not shown. They receive {omitted_weight:.0%} of the attention ({run})."
            )
        for row, pattern in enumerate(patterns[run], 1):
            figure.add_trace(_build_pattern_trace(labels, pattern), row=row, col=column)
        figure.update_xaxes(**build_ticks(labels), tickfont_size=10, tickangle=-90, col=column)
        figure.update_yaxes(**build_ticks(labels), tickfont_size=10, autorange="reversed", col=column)
    if get_print_width() is not None:
        figure.for_each_yaxis(lambda axis: axis.update(scaleanchor=axis.anchor))
    max_weight = max(float(pattern.max()) for pattern in patterns.values()) if any(starts.values()) else 1
    colorbar = {"title": "attention weight", "thickness": 14, "len": 240, "lenmode": "pixels", "y": 1, "yanchor": "top"}
    coloraxis = {"colorscale": SEQUENTIAL_SCALE, "cmin": 0, "cmax": max_weight or 1, "colorbar": colorbar}
    figure.update_layout(coloraxis=coloraxis).update_annotations(font_size=13)
    title = "Attention patterns: queries (rows) by keys (columns)"
    return apply_theme(figure, title, " ".join(dict.fromkeys(sentences)), width=width, height=height)


def _count_preamble_tokens(result: AttentionPatterns, run: str) -> int:
    """Return the number of chat preamble tokens, such as a system prompt, in `run`, or 0 if none is detected."""
    examples = result.provenance.examples
    prompt = examples[0][run == "corrupt"] if examples else ""
    if not prompt.startswith(ELLIPSIS_PREFIX):
        return 0
    # Tokenizers differ in the whitespace that they decode at a boundary, so whitespace is ignored.
    text = "".join(prompt.removeprefix(ELLIPSIS_PREFIX).split())
    tokens = result.tokens[run]
    suffix = ""
    for start in range(len(tokens) - 1, 0, -1):
        suffix = "".join(tokens[start].split()) + suffix
        if suffix == text:
            return start
    return 0


def _select_tokens(result: AttentionPatterns, starts: dict[str, int]) -> dict[str, Int[np.ndarray, " _"]]:
    """Return the indices of the tokens to draw for each run. Runs of equal length show the same indices."""
    panel_count = len(result.patterns)
    while panel_count > 1 and count_fitting_columns(panel_count) < MIN_PRINTED_TOKENS:
        panel_count -= 1
    indices_by_run = {}
    for run, start in starts.items():
        shape = result.patterns[run].shape
        patterns = np.concatenate([pattern for pattern in result.patterns.values() if pattern.shape == shape])
        scores = _score_tokens(patterns.max(0))[start:]
        indices_by_run[run] = start + np.sort(np.argsort(-scores, kind="stable")[: count_fitting_columns(panel_count)])
    return indices_by_run


def _score_tokens(pattern: Float[np.ndarray, "query key"]) -> Float[np.ndarray, " key"]:
    """Return each token's display priority: its maximum attention weight in `pattern` as a query or a key.

    Weights on the first key, often an attention sink, are ignored, and those of the last query are doubled. The first
    and last tokens have infinite priority.
    """
    weights = pattern.astype(float)
    weights[:, 0] = 0
    weights[-1] *= 2
    scores = np.maximum(weights.max(0), weights.max(1))
    scores[[0, -1]] = np.inf
    return scores


def _build_pattern_trace(labels: Sequence[str], pattern: np.ndarray) -> dict[str, Any]:
    """Return a heatmap trace of the lower triangle of `pattern`, with the tokens' `labels` in the hover text."""
    labels = list(map(escape_text, labels))
    return {
        "type": "heatmap",
        "z": np.where(np.tri(len(labels), dtype=bool), pattern, np.nan).astype(float).round(4).tolist(),
        "text": [[f"{query} → {key}" for key in labels[: index + 1]] for index, query in enumerate(labels)],
        "hovertemplate": "%{text}: %{z:.3f}<extra></extra>",
        "hoverongaps": False,
        "coloraxis": "coloraxis",
    }
