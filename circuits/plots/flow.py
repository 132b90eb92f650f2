"""Plots a circuit by token position, with an arrow from each head group's key position to its query position."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import plotly.graph_objects as go

from ..components import Component, Edge
from ..sites import get_site_properties
from .flow_drawing import FlowEdge, FlowRow, draw_flow, select_fitting_rows
from .theme import escape_text, format_circuit_subtitle
lazy from ..discovery.circuit import Circuit

MAX_LAYER_GAP = 3  # between consecutive heads of one group; MLPs must be in adjacent layers
NEGATIVE_EFFECT_THRESHOLD = -0.02
MAX_GROUPS = 18
MAX_EDGES = 12
MIN_RELATIVE_EDGE_EFFECT = 0.08  # as a fraction of the strongest edge's
UNMEASURED_EDGES_NOTE = " No edges were measured: find_circuit and trace_paths measure them."
ALL_POSITIONS = "all positions"
ANSWER_POSITIONS = ("answer", "end")  # in order of preference


@dataclass
class NodeGroup:
    """Nodes in nearby layers with the same key position, query position, site, label and sign of effect."""

    key_position: str | None
    query_position: str
    nodes: list[Component]
    weight: float  # the summed removal effect, or the member count if the circuit has no evidence
    is_intact: bool  # whether the nodes are MLPs outside the circuit's scope

    @property
    def is_negative(self) -> bool:
        """Whether the group's weight is below `NEGATIVE_EFFECT_THRESHOLD`."""
        return self.weight < NEGATIVE_EFFECT_THRESHOLD

    @property
    def depth(self) -> float:
        """The mean layer of the nodes. An MLP lies half a layer above its layer's heads."""
        return sum(node.layer + 0.5 * (node.node.site == "mlp") for node in self.nodes) / len(self.nodes)

    def contains(self, node: Component) -> bool:
        """Return whether the head or MLP `node` is in the group, at any position."""
        return any(member.node == node for member in self.nodes)


def plot_token_flow(circuit: Circuit) -> go.Figure:
    """Plot `circuit` with one column per position and one row per node group, below the answer."""
    evidence = circuit.evidence
    position_texts = {} if evidence is None else evidence.positions
    all_groups = sorted(_group_nodes(circuit), key=lambda group: -abs(group.weight))
    known_positions = {*position_texts, *(group.query_position for group in all_groups)}
    answer_position = next((name for name in ANSWER_POSITIONS if name in known_positions), None)
    if answer_position is None and evidence is not None:  # positions are token indices
        answer_position = next((name for name in reversed(position_texts) if name.isdecimal()), None)
    answer_position = answer_position or "end"
    positions_by_row = [{answer_position}] + [
        {group.query_position, group.key_position or group.query_position} for group in all_groups
    ]
    selected_indices = select_fitting_rows(positions_by_row, MAX_GROUPS + 1)[1:]
    groups = sorted((all_groups[index - 1] for index in selected_indices), key=lambda group: group.depth)

    max_weight = max((abs(group.weight) for group in groups if not group.is_intact), default=1) or 1
    rows = [_build_row(circuit, group, min(abs(group.weight) / max_weight, 1) ** 0.5) for group in groups]
    edges = _build_edges(circuit, groups, answer_position)
    subtitle = format_circuit_subtitle(circuit)
    if evidence is not None or edges:
        rows.append(FlowRow(["answer", *filter(None, [_get_answer(circuit)])], answer_position, kind="answer"))
    elif circuit.level != "link":
        subtitle += UNMEASURED_EDGES_NOTE
    if omitted_count := len(all_groups) - len(groups):
        subtitle += f" The {omitted_count} weakest of {len(all_groups)} groups are not drawn."
    title = f"A circuit of {circuit.size_description}, by position"
    labels = _list_position_labels(position_texts, rows, answer_position)
    return draw_flow(rows, edges, labels, title, subtitle, _list_marks(circuit, rows, edges))


def _list_position_labels(
    position_texts: Mapping[str, str], rows: Sequence[FlowRow], answer_position: str
) -> dict[str, tuple[str, str]]:
    """Return the text and the name of each position to draw, with the answer's position last."""
    used_positions = dict.fromkeys(name for row in rows for name in (row.key, row.query) if name is not None)
    names = [*position_texts, *sorted(used_positions, key=lambda name: int(name) if name.isdecimal() else -1)]
    names = [name for name in dict.fromkeys(names) if name in used_positions or name not in ("other", "unnamed")]
    return {name: (position_texts.get(name, ""), name) for name in sorted(names, key=answer_position.__eq__)}


def _list_marks(circuit: Circuit, rows: Sequence[FlowRow], edges: Sequence[FlowEdge]) -> dict[str, str]:
    """Return a caption description of each mark type that `rows` and `edges` use."""
    arrow = "from the key position of a link to its query position"
    if circuit.level != "link":
        arrow = "from the position that the heads attend to most, to the position at which they write"
    if circuit.evidence is not None:
        arrow += ", with a width that increases with the removal effect"
    edge = (
        "one of the circuit's strongest edges"
        if circuit.level == "edge"
        else "a strong direct path, estimated by gradients"
    )
    candidates = [
        (
            "Column",
            "the residual stream at one position, labeled from one example prompt",
            circuit.evidence is not None,
        ),
        ("Arrow", arrow, any(row.key not in (None, row.query) for row in rows)),
        ("Orange", "a negative effect", any(row.kind == "negative" for row in rows)),
        (
            "Gray box",
            "MLPs that run intact and have a large effect at that position, estimated by gradients",
            any(row.kind == "intact" for row in rows),
        ),
        ("Dark line", f"{edge}, upward into a box's query or MLP input, or into a dot's key or value", bool(edges)),
        ("Dotted line", "an edge with a negative effect", any(edge.weight < 0 for edge in edges)),
        ("Italic label", "the role in the published circuit", any("<i>" in row.caption for row in rows)),
    ]
    return {mark: meaning for mark, meaning, is_used in candidates if is_used}


def _get_answer(circuit: Circuit) -> str:
    """Return the answer of the example prompt in `circuit.evidence`, or `""` if it is unknown."""
    if circuit.evidence is None or circuit.provenance is None:
        return ""
    if circuit.evidence.answer:
        return circuit.evidence.answer
    # Older files store only the answers of the first pairs, which may include that prompt.
    texts = circuit.evidence.positions.values()
    answers = {answer for clean, _, answer, _ in circuit.provenance.examples if all(text in clean for text in texts)}
    return answers.pop() if len(answers) == 1 else ""


def _group_nodes(circuit: Circuit) -> list[NodeGroup]:
    """Group the nodes of `circuit` and its unablated MLPs. An edge's weight is added to its source node."""
    evidence = circuit.evidence
    intact_weights = {} if evidence is None else evidence.mlp_effects
    weights = defaultdict[Component, float](float, intact_weights)
    for member in circuit:
        weights[member.source_component] += 1.0 if evidence is None else evidence.costs[member][0]
    groups: list[NodeGroup] = []
    for node in sorted((node for node in weights if node.site != "input"), key=lambda node: node.sort_key):
        key_position = node.key or (None if evidence is None else evidence.reads.get(node))
        candidate = NodeGroup(
            key_position, node.position or ALL_POSITIONS, [node], weights[node], node in intact_weights
        )
        group = next((group for group in groups if _can_merge_groups(group, candidate, circuit)), None)
        if group is None:
            groups.append(candidate)
        else:
            group.nodes.append(node)
            group.weight += candidate.weight
    return groups


def _can_merge_groups(group: NodeGroup, candidate: NodeGroup, circuit: Circuit) -> bool:
    """Return whether the single-node `candidate` matches `group` and is in a layer near that of its last node."""

    def get_merge_key(group: NodeGroup) -> tuple[object, ...]:
        node = group.nodes[-1]
        return group.key_position, group.query_position, group.is_negative, node.site, circuit.get_label(node)

    layer_gap = candidate.nodes[0].layer - group.nodes[-1].layer
    max_gap = 1 if candidate.nodes[0].site == "mlp" else MAX_LAYER_GAP
    return get_merge_key(group) == get_merge_key(candidate) and layer_gap <= max_gap


def _build_row(circuit: Circuit, group: NodeGroup, strength: float) -> FlowRow:
    names = [str(node.node if node.site == "link" else node.at(None)) for node in group.nodes]
    caption = _format_caption(circuit, group)
    if group.key_position == group.query_position and not caption:
        caption = "unnamed tokens" if group.key_position == "other" else "same token"
    kind = "intact" if group.is_intact else "negative" if group.is_negative else "positive"
    hover_text = "<br>".join(map(escape_text, group.nodes))
    return FlowRow(names, group.query_position, group.key_position, caption, strength, kind, hover_text)


def _build_edges(circuit: Circuit, groups: Sequence[NodeGroup], answer_position: str) -> list[FlowEdge]:
    """Return up to `MAX_EDGES` edges between `groups`, by descending absolute sum of their members' effects.

    The row index `len(groups)` denotes the answer. Key and value inputs connect at the reader's key position, and all
    other inputs at its query position.
    """
    evidence = circuit.evidence
    effects = dict(circuit.get_paths())
    for member in circuit:
        if isinstance(member, Edge):
            effects[member] = 1.0 if evidence is None else evidence.costs[member][0]
    weights = defaultdict[tuple[int, int, bool], float](float)
    for (edge, effect), (source_index, source) in product(effects.items(), enumerate(groups)):
        position = source.query_position
        if edge.position not in (None, position) or not source.contains(edge.source):
            continue
        if edge.reader.site == "logits" and position == answer_position:
            weights[source_index, len(groups), False] += effect
        ends_at_key = get_site_properties(edge.reader.site).reads_across_tokens
        for reader_index, reader in enumerate(groups[source_index + 1 :], source_index + 1):
            reader_position = reader.key_position if ends_at_key else reader.query_position
            if reader_position == position and reader.contains(edge.reader.node):
                weights[source_index, reader_index, ends_at_key and reader.query_position != position] += effect
    min_weight = MIN_RELATIVE_EDGE_EFFECT * max(map(abs, weights.values()), default=0)
    edges = [FlowEdge(*indices, weight) for indices, weight in weights.items() if abs(weight) >= min_weight]
    return sorted(edges, key=lambda edge: -abs(edge.weight))[:MAX_EDGES]


def _format_caption(circuit: Circuit, group: NodeGroup) -> str:
    """Return the user's label for `group`, or otherwise a published role that at least half of its nodes have."""
    if label := circuit.get_label(group.nodes[0]):
        return escape_text(label)
    roles = {} if circuit.evidence is None else circuit.evidence.roles
    role, count = Counter(roles.get(node.node, "").removeprefix("backup ") for node in group.nodes).most_common(1)[0]
    return f"<i>{escape_text(role)}</i>" if role and 2 * count >= len(group.nodes) else ""
