"""Plots comparisons of circuit sizes between models. A marker on each model's curve shows its circuit size."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from ..comparison.size_ratios import EFFECT_THRESHOLD, ERROR_LEVELS
from ..components import parse_member
from ..results.display import format_interval
from .curves import build_curve_traces, build_log_axis
from .print_size import get_print_width
from .theme import (
    ERROR_BAR_MARK,
    GRAY,
    INTERVAL_BAND_MARK,
    REFERENCE_LINE,
    SERIES_COLORS,
    TEXT_COLOR,
    apply_theme,
    build_ticks,
    escape_text,
    mark_unfinished,
    move_legend_below,
)
lazy from ..comparison.result import Comparison, Panel

DASH_STYLES = ("dash", "dot", "dashdot")
AXIS_TITLES = {"explained": "explained effect", "error": "per-prompt error"}
MAX_RATIOS_PER_PANEL = 3  # `plot_size_ratio_series` has no such limit
MIN_LABELED_SEGMENT = 0.2  # as a fraction of the x-axis; a shorter segment has its label beside it
RATIO_LABEL_WIDTH = 0.22  # as a fraction of the x-axis
MIN_WIDE_PRINT_WIDTH = 700  # in pixels; a page of this width has up to four panels in a row
MAX_NARROW_PRINT_WIDTH = 450  # in pixels; a narrower page has up to three panels in one column
Point = tuple[float, float]


def plot_comparison(comparison: Comparison, column: str) -> go.Figure:
    """Plot `column`, `"explained"` or `"error"`, against the circuit size, with one panel per task of `comparison`."""
    panels = comparison.panels
    is_size_curve = panels[0].by_error == (column == "error")
    column_count = 3 if len(panels) % 3 == 0 else min(len(panels), 2)
    if (get_print_width() or 0) >= MIN_WIDE_PRINT_WIDTH and len(panels) > 6:
        column_count = 4
    elif (get_print_width() or math.inf) < MAX_NARROW_PRINT_WIDTH and len(panels) <= 3:
        column_count = 1
    row_count = -(-len(panels) // column_count)
    height = 330 * row_count + 40
    titles = [escape_text(panel.task) for panel in panels]
    figure = make_subplots(
        row_count, column_count, subplot_titles=titles, horizontal_spacing=0.07, vertical_spacing=95 / height
    )
    figure.update_annotations(font_size=13)
    for panel_index, panel in enumerate(panels):
        subplot = {"row": panel_index // column_count + 1, "col": panel_index % column_count + 1}
        points = _add_curves(figure, comparison, panel, column, subplot)
        max_size = max((int(curve.sizes[-1]) for curve in panel.curves.values()), default=2)
        if len(panel.summaries) <= MAX_RATIOS_PER_PANEL + 1 and panel.baseline in points:
            for model in [model for model in points if model != panel.baseline and not panel.withheld(model)]:
                ends = (points[panel.baseline], points[model])
                text = f"{ends[0][0] / ends[1][0]:.1f}×"
                if is_size_curve and panel.multiplier(model)[1] <= 1 <= panel.multiplier(model)[2]:
                    text += " n.s."
                color = _get_line_style(comparison, model)[0]
                _add_ratio_segment(figure, ends, text, color, max_size, column, subplot)
        max_exponent = math.log10(max(max_size, 2))
        label_ends = (math.log10(size) + RATIO_LABEL_WIDTH * max_exponent for size, _ in points.values())
        x_range = [-0.03 * max_exponent, max([1.03 * max_exponent, *label_ends])]
        figure.update_xaxes(title=f"{comparison.level}s kept", range=x_range, **build_log_axis(max_size), **subplot)
        figure.update_yaxes(title=AXIS_TITLES[column] if subplot["col"] == 1 else None, rangemode="tozero", **subplot)

    figure.update_yaxes(matches="y")
    figure.data = sorted(figure.data, key=lambda trace: trace.mode == "markers")  # markers are drawn on top
    marks = dict(INTERVAL_BAND_MARK)
    if column == "error" and is_size_curve:
        figure.add_hrect(ERROR_LEVELS[0], ERROR_LEVELS[-1], fillcolor=GRAY, opacity=0.13, line_width=0, layer="below")
        marks["Gray band"] = f"the errors from {ERROR_LEVELS[0]} to {ERROR_LEVELS[-1]}, over which sizes are averaged"
    elif column == "explained":
        figure.add_hline(EFFECT_THRESHOLD, line=REFERENCE_LINE, opacity=1)
        marks["Dotted gray line"] = f"an explained effect of {EFFECT_THRESHOLD}"
    marks |= _list_ratio_marks(figure, comparison, is_size_curve)
    title = f"{AXIS_TITLES[column].capitalize()} against {comparison.level}s kept"
    subtitle = _format_subtitle(comparison, is_size_curve)
    if not is_size_curve:
        subtitle += " The table's sizes are not read from this figure."
    apply_theme(figure, title, subtitle, width=max(120 + 350 * column_count, 680), height=height, marks=marks)
    return move_legend_below(figure.update_layout(showlegend=True), len(_list_models(comparison)))


def plot_link_comparison(comparison: Comparison) -> go.Figure:
    """Plot the cumulative attribution and the explained effect of the top links, one row per task of `comparison`."""
    panels = comparison.panels
    titles = [f"{escape_text(panel.task)}: {name}" for panel in panels for name in ("attribution", "link circuit")]
    height = 330 * len(panels)
    figure = make_subplots(len(panels), 2, subplot_titles=titles, horizontal_spacing=0.1, vertical_spacing=110 / height)
    figure.update_annotations(font_size=13)
    for row, panel in enumerate(panels, 1):
        max_link_count = 1
        points_by_column: list[dict[str, Point]] = [
            {},
            _add_curves(figure, comparison, panel, "explained", {"row": row, "col": 2}),
        ]
        for model, splits in panel.splits.items():
            assert splits.attribution is not None
            fractions = splits.attribution.mean(1, dtype=float).round(6)
            max_link_count = max(max_link_count, len(fractions))
            size = min(splits.count_links_for_fraction(EFFECT_THRESHOLD) or 1, len(fractions))
            sizes = np.union1d(np.geomspace(1, len(fractions), 120).round().astype(int), [size])
            color, dash = _get_line_style(comparison, model)
            line = {"color": color, "dash": dash}
            style = {"name": escape_text(model), "mode": "lines", "line": line, "showlegend": False}
            figure.add_scatter(x=sizes, y=fractions[sizes - 1], **style, row=row, col=1)
            points_by_column[0][model] = (size, float(fractions[size - 1]))
            _add_size_marker(figure, points_by_column[0][model], color, model, {"row": row, "col": 1})
        for column, points in enumerate(points_by_column, 1):
            for rank, (model, (count, y)) in enumerate(sorted(points.items(), key=lambda item: item[1])):
                font = {"color": _get_line_style(comparison, model)[0]}
                text = {"text": [f"<b>{count:,.0f}</b>"], "textposition": "bottom right" if rank else "top left"}
                figure.add_scatter(
                    x=[count], y=[y], mode="text", **text, textfont=font, showlegend=False, row=row, col=column
                )
        log_range = np.array([-0.03, 1.03]) * math.log10(max_link_count + 1)
        figure.update_xaxes(title="links kept", range=log_range, row=row, **build_log_axis(max_link_count))
    figure.update_yaxes(title="fraction of attribution", col=1).update_yaxes(title=AXIS_TITLES["explained"], col=2)
    figure.add_hline(EFFECT_THRESHOLD, line=REFERENCE_LINE, opacity=1)
    title = "Links required for 90% of the attribution, and for a faithful circuit"
    marks = INTERVAL_BAND_MARK | {
        "Dotted gray line": f"the threshold of {EFFECT_THRESHOLD}",
        "Dot": "the number of links at which a curve first reaches the threshold",
    }
    apply_theme(figure, title, _format_subtitle(comparison, True), width=900, height=height, marks=marks)
    return move_legend_below(figure.update_layout(showlegend=True))


def plot_size_ratio_series(comparison: Comparison) -> go.Figure:
    """Plot the size ratio of each model in `comparison`, with one line per task. Unreported ratios are omitted."""
    models = _list_models(comparison)
    figure = go.Figure()
    for index, panel in enumerate(comparison.panels):
        estimates = (panel.multiplier(model) if model in panel.summaries else (np.nan,) * 3 for model in models[1:])
        ratios, low, high = np.array([(1, 1, 1), *estimates]).T
        offset = 0.06 * (index - (len(comparison.panels) - 1) / 2)  # prevents overlapping error bars
        figure.add_scatter(
            x=np.arange(len(models)) + offset,
            y=ratios,
            error_y={"array": high - ratios, "arrayminus": ratios - low, "thickness": 1},
            name=escape_text(panel.task),
            mode="lines+markers",
        )
    figure.add_hline(1, line=REFERENCE_LINE, opacity=1)
    figure.update_xaxes(**build_ticks(list(map(comparison.format_label, models))), range=[-0.5, len(models) - 0.5])
    figure.update_yaxes(title="size ratio", type="log").update_layout(showlegend=True)
    title = f"Size ratio in {comparison.level}s: {models[0]} over each model"
    marks = ERROR_BAR_MARK | {"Dotted line": "equal sizes"}
    return apply_theme(figure, title, _format_subtitle(comparison, False), height=400, marks=marks)


def plot_shared_heads(comparison: Comparison) -> go.Figure:
    """Plot which models' circuits contain each head, with one panel per task of `comparison`."""
    categories_by_task = {panel.task: comparison.shared(panel.task) for panel in comparison.panels}
    categories_by_task = {task: categories for task, categories in categories_by_task.items() if categories}
    all_categories = sorted({name for categories in categories_by_task.values() for name in categories.values()})
    titles = list(map(escape_text, categories_by_task))
    figure = make_subplots(1, len(titles), subplot_titles=titles, shared_yaxes=True, shared_xaxes="all")
    legend_categories = set()
    for column, categories in enumerate(categories_by_task.values(), 1):
        for category in all_categories:
            heads: list[Any] = [parse_member(name) for name in categories if categories[name] == category]
            figure.add_scatter(
                x=[head.index for head in heads],
                y=[head.layer for head in heads],
                name="in all circuits" if category == "all" else escape_text(category),
                mode="markers",
                marker=_get_category_marker(comparison, category),
                hovertext=list(map(str, heads)),
                hoverinfo="text",
                legendgroup=escape_text(category),
                showlegend=bool(heads) and category not in legend_categories,
                row=1,
                col=column,
            )
            if heads:
                legend_categories.add(category)
    figure.update_xaxes(title="head").update_yaxes(autorange="reversed").update_yaxes(title="layer", col=1)
    figure.update_annotations(font_size=13).update_layout(showlegend=True)
    criterion = "error 0.2" if comparison.panels[0].by_error else "explained effect 0.9"
    subtitle = "A difference is marked only where the 95% interval of the difference in a head's effect excludes 0."
    return apply_theme(
        figure, f"Heads in each circuit, at {criterion}", subtitle, width=360 + 210 * len(titles), height=300
    )


def merge_similar_sentences(sentences: Iterable[str], names: Sequence[str]) -> list[str]:
    """Merge `sentences` that contain one of `names` and are identical except for those names and numbers.

    A merged sentence lists the differing values, as in "a, b and c".
    """
    alternatives = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    variable = re.compile(rf"(?<![\w.-])({alternatives}|\d+(?:\.\d+)?)(?![\w-])")
    groups: dict[tuple[str, ...], list[list[str]]] = {}
    for sentence in dict.fromkeys(sentences):
        parts = variable.split(sentence)
        has_name = not set(names).isdisjoint(parts[1::2])
        groups.setdefault(tuple(parts[::2] if has_name else parts), []).append(parts)
    merged_sentences = []
    for group in groups.values():
        columns = zip(*group, strict=True)
        parts = [
            values[0] if len(set(values)) == 1 else f"{', '.join(values[:-1])} and {values[-1]}" for values in columns
        ]
        merged_sentences.append("".join(parts))
    return merged_sentences


def _list_models(comparison: Comparison) -> list[str]:
    return list(dict.fromkeys(model for panel in comparison.panels for model in panel.summaries))


def _get_line_style(comparison: Comparison, model: str) -> tuple[str, str]:
    """Return the color and the dash style of `model`. Only the baseline is solid."""
    index = _list_models(comparison).index(model)
    dash = DASH_STYLES[(index - 1) % len(DASH_STYLES)] if index else "solid"
    return SERIES_COLORS[index % len(SERIES_COLORS)], dash


def _get_category_marker(comparison: Comparison, category: str) -> dict[str, Any]:
    """Return the marker style of `category` from `Comparison.shared`. The color identifies the models."""
    for prefix, symbol in (("only ", "circle"), ("stronger in ", "triangle-up")):
        if category.startswith(prefix):
            model = category.removeprefix(prefix)
            models = _list_models(comparison)
            # A category with two of three models uses color index 3 plus the index of the excluded model.
            index = (
                models.index(model)
                if model in models
                else 3 + np.argmin([label in model.split(" and ") for label in models])
            )
            return {"color": SERIES_COLORS[index], "symbol": symbol, "size": 9}
    symbol = {"all": "square", "not tested": "x"}.get(category, "circle-open")
    return {"color": TEXT_COLOR if category == "all" else GRAY, "symbol": symbol, "size": 8}


def _add_curves(
    figure: go.Figure, comparison: Comparison, panel: Panel, column: str, subplot: Mapping[str, int]
) -> dict[str, Point]:
    """Add each model's curve of `column` with a marker at its circuit size, and return the markers' coordinates."""
    points = {}
    for model in (model for model in panel.summaries if model in panel.curves):
        curve = panel.curve(model)
        color, dash = _get_line_style(comparison, model)
        is_first = next(other for other in comparison.panels if model in other.curves) is panel
        name = escape_text(comparison.format_label(model))
        traces = build_curve_traces(curve, name, color, dash, column, legendgroup=name, showlegend=is_first)
        figure.add_traces(traces, rows=subplot["row"], cols=subplot["col"])
        # The line is straight between the evaluated sizes, on a logarithmic axis.
        log_sizes, values = np.log(np.array(traces[-1].x)), np.array(traces[-1].y)
        size = panel.size(model) if panel.by_error == (column == "error") else None
        if panel.by_error and column == "explained" and len(indices := np.flatnonzero(values >= EFFECT_THRESHOLD)):
            crossing = slice(max(indices[0] - 1, 0), indices[0] + 1)
            log_size = np.interp(EFFECT_THRESHOLD, values[crossing], log_sizes[crossing])
            size = math.ceil(math.exp(log_size) - 1e-9)
        if size:
            points[model] = (size, float(np.interp(np.log(size), log_sizes, values)))
            _add_size_marker(figure, points[model], color, model, subplot)
    return points


def _add_size_marker(figure: go.Figure, point: Point, color: str, model: str, subplot: Mapping[str, int]) -> None:
    # The baseline's marker is larger, so that it remains visible below another marker at the same size.
    marker = {"color": color, "size": 13 if color == SERIES_COLORS[0] else 9, "line": {"color": "white", "width": 1}}
    hover = {"hovertext": f"{escape_text(model)}: size {point[0]:.4g}", "hoverinfo": "text"}
    figure.add_scatter(x=point[:1], y=point[1:], mode="markers", marker=marker, showlegend=False, **hover, **subplot)


def _add_ratio_segment(
    figure: go.Figure,
    ends: tuple[Point, Point],
    text: str,
    color: str,
    max_size: int,
    column: str,
    subplot: Mapping[str, int],
) -> None:
    """Add a line segment between the two size markers at `ends`, labeled with the size ratio `text`."""
    sizes, y = np.array(ends, dtype=float).T
    line = {"color": TEXT_COLOR, "width": 1.5}
    figure.add_scatter(x=sizes, y=y, mode="lines", line=line, showlegend=False, hoverinfo="skip", **subplot)
    exponents = np.log10(sizes)
    # Error curves decrease and explained-effect curves increase, so the label offset that avoids the curve differs.
    upward = 1 if column == "error" else -1
    placement = {"x": exponents.mean(), "y": y.mean(), "yshift": 11}
    if column != "error" or np.ptp(exponents) < MIN_LABELED_SEGMENT * math.log10(max(max_size, 2)):
        side = 1 if sizes[1] > 0.8 * sizes[0] else -1
        index = exponents.argmax() if side > 0 else exponents.argmin()
        placement = {"x": exponents[index], "y": y[index], "xanchor": "left" if side > 0 else "right"}
        placement |= {"xshift": 6 * side, "yshift": 7 * side * upward}
    figure.add_annotation(text=f"<b>{text}</b>", showarrow=False, font_color=color, **placement, **subplot)


def _list_ratio_marks(figure: go.Figure, comparison: Comparison, is_size_curve: bool) -> dict[str, str]:
    """Return a description of each mark type in `figure`: size markers, ratio segments and "n.s." labels."""
    marks = {}
    if any(trace.mode == "markers" for trace in figure.data):
        marks["Dot"] = f"the integer size at which the curve first reaches {EFFECT_THRESHOLD}"
        if is_size_curve and comparison.panels[0].by_error:
            marks["Dot"] = "the circuit size, on the curve of all splits"
    ratio_labels = [annotation.text for annotation in figure.layout.annotations if annotation.yref != "paper"]
    if ratio_labels:
        marks["Black segment"] = f"the size of {comparison.panels[0].baseline} divided by the other size"
        if not is_size_curve:
            marks["Black segment"] += ", read from this curve alone, with no interval"
    if any("n.s." in label for label in ratio_labels):
        marks["n.s."] = "the ratio's 95% interval includes 1"
    return marks


def _format_subtitle(comparison: Comparison, has_ratios: bool) -> str:
    """Return the protocol and the notes of `comparison`, with each ratio's interval if `has_ratios`."""
    sentences = [mark_unfinished(comparison, comparison.describe_protocol())]
    notes = comparison.collect_notes()
    for model in _list_models(comparison)[1 : MAX_RATIOS_PER_PANEL + 1]:
        estimates = []
        for panel in (panel for panel in comparison.panels if model in panel.summaries):
            if reason := panel.withheld(model):
                notes.append(f"No size ratio on {panel.task}: {reason}.")
            elif has_ratios:
                ratio, low, high = panel.multiplier(model)
                estimates.append(f"{panel.task} {ratio:.2f} ({format_interval(low, high, '.2f')})")
        if estimates:
            sentences.append(f"Size ratios of {model}: {', '.join(estimates)}.")
    return " ".join([*sentences, *merge_similar_sentences(notes, [panel.task for panel in comparison.panels])])
