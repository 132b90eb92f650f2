"""Plots circuits, traces and rankings as layered graphs, with the input at the bottom and the logits at the top."""

from collections import defaultdict

import pandas as pd
import plotly.graph_objects as go

from ..components import Component, Member, parse_member
from ..sites import get_level_properties
from .effects import MAX_BARS, build_bar_chart, build_head_heatmap, list_bar_marks
from .flow import UNMEASURED_EDGES_NOTE, plot_token_flow
from .graph_drawing import draw_graph
from .print_size import count_fitting_columns
from .theme import (
    SEQUENTIAL_SCALE,
    apply_theme,
    build_ticks,
    escape_text,
    format_circuit_subtitle,
    format_provenance,
    mark_unfinished,
)
lazy from ..discovery.circuit import Circuit
lazy from ..discovery.mib import Graph
lazy from ..discovery.ranking import Ranking
lazy from ..discovery.trace import Trace

RANKED_EDGE_COUNT = 60
RANKED_COMPONENT_COUNT = 30


def plot_circuit(circuit: Circuit) -> go.Figure:
    """Plot `circuit` by token position if its members have positions, and otherwise as a graph."""
    has_positions = any(member.position for member in circuit)
    has_block_sources = any(member.source_component.site != "input" for member in circuit)
    return plot_token_flow(circuit) if has_positions and has_block_sources else plot_circuit_graph(circuit)


def plot_circuit_graph(circuit: Circuit) -> go.Figure:
    """Plot a head, node or edge `circuit` as a graph, and a circuit of any other level as a bar chart."""
    evidence = circuit.evidence
    level = get_level_properties(circuit.level)
    title = f"A circuit of {circuit.size_description}"
    subtitle = format_circuit_subtitle(circuit)
    if not (level.has_node_members or level.has_edge_members):
        return _plot_member_bars(circuit, title, subtitle)
    roles = {} if evidence is None else evidence.roles
    captions = {
        node: escape_text(circuit.get_label(node)) or (f"<i>{escape_text(roles[node])}</i>" if node in roles else "")
        for node in circuit.nodes
        if isinstance(node, Component)
    }
    marks = {"Italic label": "the role in the published circuit"} if any(node in roles for node in captions) else {}
    if level.has_edge_members:
        weights = defaultdict[Member, float](float)
        for edge in circuit:
            weights[edge.at(None)] += 1.0 if evidence is None else evidence.costs[edge][0]
        if evidence is not None:
            marks["Line width"] = "increases with the edge's removal effect, summed over any positions"
        return draw_graph(weights, captions, title, subtitle, evidence is not None, marks)
    if paths := circuit.get_paths():
        marks["Line"] = "a strong direct path, with a width that increases with its effect as estimated by gradients"
        marks["Gray box"] = "a node that runs intact"
    elif len(circuit):
        subtitle += UNMEASURED_EDGES_NOTE
    node_weights = dict[Member, float]([*dict.fromkeys(captions, 1.0).items(), *paths.items()])
    return draw_graph(node_weights, captions, title, subtitle, True, marks)


def plot_trace(trace: Trace) -> go.Figure:
    """Plot the paths of `trace` as a graph, with each head labeled by its head type."""
    weights: dict[Member, float] = dict(zip(trace.edges, trace.paths.values, strict=True))
    captions = {
        node: f"type: {escape_text(head_type)}"
        for node, head_type in trace.behaviour.items()
        if isinstance(node, Component)
    }
    subtitle = f"{format_provenance(trace.provenance)} Paths may include MLPs."
    if captions:
        subtitle += " Head types are measured on random tokens, not on this task."
    return draw_graph(
        weights,
        captions,
        "The strongest paths to the logits",
        subtitle,
        True,
        {"Line width": "increases with the effect"},
    )


def plot_ranking(ranking: Ranking) -> go.Figure:
    """Plot the top edges of `ranking` as a graph, and other members as a grid or a list of ranks."""
    level = get_level_properties(ranking.level)
    names = ranking.names[: RANKED_EDGE_COUNT if level.has_edge_members else RANKED_COMPONENT_COUNT]
    members = list(map(parse_member, names))
    title = f"The top {len(names)} {ranking.level}s of a learned ranking"
    subtitle = mark_unfinished(ranking, format_provenance(ranking.provenance))
    if level.has_edge_members:
        weights = dict(zip(members, ranking.values[: len(names)] ** 0.5, strict=True))
        return draw_graph(weights, {}, title, subtitle, True, {"Line width": "greater for a higher rank"})
    is_grid = level.has_node_members and all(
        not member.position and member.source_component.site != "attn" for member in members
    )
    if not is_grid:
        rows = list(range(len(names)))
        layout = {"xaxis_title": "rank", "yaxis": {**build_ticks(names), "autorange": "reversed"}}
        figure = go.Figure(go.Scatter(x=[row + 1 for row in rows], y=rows, mode="markers"), layout)
        return apply_theme(figure, title, subtitle, height=max(220, 70 + 17 * len(names)))
    ranks = pd.DataFrame({"rank": range(1, len(ranking) + 1)}, index=list(map(str, ranking.names)))
    figure, width, height = build_head_heatmap(ranks.where(ranks <= len(names)), "rank")
    has_cell_text = len(figure.data[0].z[0]) <= count_fitting_columns() * 0.85
    figure.update_traces(texttemplate="%{z:.0f}" if has_cell_text else None, hoverongaps=False)
    figure.update_coloraxes(
        colorscale=SEQUENTIAL_SCALE, reversescale=True, cmin=1, cmax=1.2 * len(names), showscale=not has_cell_text
    )
    return apply_theme(
        figure, title, subtitle, width=width, height=height, marks={"Cell": "the rank, darker for a higher one"}
    )


def plot_mib_graph(graph: Graph) -> go.Figure:
    """Plot the circuit of `graph`, or its top 100 edges by absolute score if the circuit is empty."""
    frame = graph.to_frame()
    selection = frame["in_graph"] if len(graph.circuit) else frame["score"].abs().nlargest(100).index
    weights = {parse_member(name): abs(score) for name, score in frame.loc[selection, "score"].items()}
    title = f"{len(weights):,} edges of a MIB graph"
    return draw_graph(weights, {}, title, "", True, {"Line width": "increases with the absolute score"})


def _plot_member_bars(circuit: Circuit, title: str, subtitle: str) -> go.Figure:
    """Plot the largest removal effects in `circuit`, or its member count per layer if it has no evidence."""
    frame = circuit.to_frame()
    if circuit.evidence is None:
        counts = frame.groupby("layer").size().rename(lambda layer: f"layer {layer}").to_frame("members")
        figure, width, height = build_bar_chart(counts, "members")
    else:
        top_rows = frame.sort_values("cost", key=abs, ascending=False).head(MAX_BARS)
        figure, width, height = build_bar_chart(top_rows, "cost")
        subtitle += f" Bars show the {len(top_rows)} largest removal effects."
    return apply_theme(figure, title, subtitle, width=width, height=height, marks=list_bar_marks(figure))
