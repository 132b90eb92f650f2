"""Plots explained-effect curves, and scatter plots of per-pair metric values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import plotly.graph_objects as go

from ..components import parse_member
from ..metrics.circuit_statistics import compute_error_terms
from ..results.display import format_interval
from .theme import (
    BLUE,
    ERROR_BAR_MARK,
    GRAY,
    GREEN,
    INTERVAL_BAND_MARK,
    ORANGE,
    REFERENCE_LINE,
    TEXT_COLOR,
    VERMILION,
    apply_theme,
    build_identity_line,
    build_interval_band,
    format_provenance,
)
lazy from ..discovery.circuit import Circuit
lazy from ..discovery.curves import Curve
lazy from ..discovery.faithfulness import Faithfulness
lazy from ..discovery.mib import MIBScores
lazy from ..patching.summary import Summary


def build_curve_traces(
    curve: Curve, name: str, color: str, dash: str = "solid", column: str = "explained", **line_options: Any
) -> list[go.Scatter]:
    """Return the confidence band and the line of `curve`, without size 0, for a logarithmic x-axis.

    Args:
        curve: The curve to plot.
        name: The escaped legend label.
        color: The color of both traces.
        dash: The line style.
        column: `"explained"` or `"error"`.
        **line_options: Additional properties of the line trace.
    """
    frame = curve.to_frame().query("size > 0")
    hover_texts = [
        f"size {size}<br>explained {row.explained:.3f}<br>{format_interval(row.low, row.high)}<br>error {row.error:.3f}"
        for size, row in frame.iterrows()
    ]
    line = go.Scatter(x=frame.index, y=frame[column], name=name, mode="lines", line={"color": color, "dash": dash})
    line.update(hovertext=hover_texts, hoverinfo="text+name", **line_options)
    if column == "error":
        error_terms = compute_error_terms(curve.scores[curve.sizes > 0], curve.full, curve.empty)
        low, high = curve.provenance.compute_interval(*error_terms)
    else:
        low, high = frame[["low", "high"]].to_numpy().T
    return [build_interval_band(frame.index, low, high, color), line]


def build_log_axis(max_value: float) -> dict[str, Any]:
    """Return the settings of a logarithmic axis with integer ticks up to `max_value`."""
    mantissas = (1, 2, 5) if max_value <= 300 else (1,)
    candidates = (mantissa * 10**exponent for exponent in range(8) for mantissa in mantissas)
    values = [value for value in candidates if value <= max_value]
    return {"type": "log", "tickmode": "array", "tickvals": values, "ticktext": [f"{value:,}" for value in values]}


def plot_curve(curve: Curve, marks: Mapping[str, str] | None = None) -> go.Figure:
    """Plot the explained effect of `curve` against the circuit size. `marks` adds caption entries."""
    figure = go.Figure(build_curve_traces(curve, "ranking", BLUE))
    figure.add_hline(0.9, line=REFERENCE_LINE, opacity=1)
    figure.update_layout(
        xaxis={"title": f"{curve.size_unit} kept", **build_log_axis(curve.sizes[-1])},
        yaxis_title="explained effect",
        showlegend=False,
    )
    title = f"Explained effect of the top-ranked {curve.level}s, on {curve.sample} pairs"
    marks = {**INTERVAL_BAND_MARK, "Dotted line": "an explained effect of 0.9", **(marks or {})}
    return apply_theme(figure, title, format_provenance(curve.provenance), height=400, marks=marks)


def plot_search(circuit: Circuit) -> go.Figure:
    """Plot the search curve of `circuit`, and mark `circuit`, the random circuits and any published circuit."""
    evidence = circuit.evidence
    assert evidence is not None and circuit.faithfulness is not None
    curve = evidence.curve
    criterion = "explained effect" if evidence.max_error is None else "per-prompt error"
    figure = plot_curve(curve, ERROR_BAR_MARK | {"Green band": f"the target range of the {criterion}"})
    if evidence.max_error is None:
        target_range = (evidence.target, 2 - evidence.target)
    else:
        target_range = (0, evidence.max_error)
        line = {"color": ORANGE, "dash": "dash"}
        figure.add_scatter(x=curve.sizes[1:], y=curve.errors[1:], line=line, name="per-prompt error", mode="lines")
    figure.add_hrect(*target_range, fillcolor=GREEN, opacity=0.08, line_width=0)
    figure.add_scatter(
        x=[len(circuit)] * len(evidence.random),
        y=evidence.random,
        name="random circuits",
        mode="markers",
        marker={"color": GRAY, "size": 5},
    )
    # The curve counts a member once per position, as `len(circuit)` does.
    markers = [("this circuit", circuit.faithfulness, len(circuit), VERMILION, "circle")]
    if (published := evidence.published) is not None and circuit.level == "head":
        position_count = len({member.position for member in map(parse_member, curve.order)})
        name = "published heads" if position_count == 1 else "published heads, at all positions"
        markers.append((name, published, published.size * position_count, TEXT_COLOR, "diamond"))
    for name, faithfulness, size, color, symbol in markers:
        effect = faithfulness.explained
        figure.add_scatter(
            x=[size],
            y=[effect],
            name=name,
            mode="markers",
            marker={"color": color, "size": 10, "symbol": symbol},
            error_y={"array": [faithfulness.high - effect], "arrayminus": [effect - faithfulness.low], "thickness": 1},
        )
    return figure.update_layout(showlegend=True)


def plot_mib_scores(scores: MIBScores) -> go.Figure:
    """Plot the two curves of `scores`: edges ranked by magnitude (CMD) and by signed score (CPR)."""
    figure = plot_curve(scores.magnitude).update_traces(name=f"by magnitude (CMD {scores.cmd:.3f})")
    figure.add_traces(build_curve_traces(scores.signed, f"by signed score (CPR {scores.cpr:.3f})", VERMILION, "dash"))
    return figure.update_layout(showlegend=True)


def plot_faithfulness(faithfulness: Faithfulness) -> go.Figure:
    """Plot each pair's metric in `faithfulness`, for the circuit and the empty circuit against the full model."""
    series = {"circuit": (faithfulness.circuit, BLUE), "empty circuit": (faithfulness.empty, GRAY)}
    figure = _build_pair_scatter(faithfulness.full, series)
    figure.update_layout(xaxis_title="metric of the full model", yaxis_title="metric")
    subtitle = f"{faithfulness.sentence()} {faithfulness.provenance.describe_measurement()}"
    return apply_theme(figure, "Metric per pair: circuit against full model", subtitle, height=420)


def plot_summary(summary: Summary) -> go.Figure:
    """Plot each pair's corrupt metric in `summary` against its clean metric, or else each text's metric."""
    provenance = summary.provenance
    if not provenance.is_paired:
        figure = go.Figure(go.Scatter(y=summary.clean, mode="markers", marker={"color": BLUE, "opacity": 0.8}))
        figure.update_layout(xaxis_title="text", yaxis_title="metric")
        title = f"Metric per text: {provenance.model} on {provenance.task}"
        return apply_theme(figure, title, summary.sentence(), height=420)
    figure = _build_pair_scatter(summary.clean, {"pairs": (summary.corrupt, BLUE)})
    figure.update_layout(xaxis_title="clean metric", yaxis_title="corrupt metric", showlegend=False)
    title = f"Clean and corrupt metric per pair: {provenance.model} on {provenance.task}"
    return apply_theme(figure, title, summary.sentence(), height=420, marks={"Dotted line": "equal metric values"})


def _build_pair_scatter(x: np.ndarray, series: dict[str, tuple[np.ndarray, str]]) -> go.Figure:
    """Return a scatter plot against `x` with an identity line. `series` maps each name to y values and a color."""
    figure = go.Figure(build_identity_line([float(x.min()), float(x.max())], "y = x"))
    hover_texts = [f"pair {index}" for index in range(len(x))]
    for name, (y, color) in series.items():
        marker = {"color": color, "opacity": 0.8}
        figure.add_scatter(x=x, y=y, name=name, mode="markers", marker=marker, hovertext=hover_texts)
    return figure
