"""Computes the data that circuit diagrams require: the strongest edges, and the positions that heads attend to."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..components import Component, Edge, Member
from ..engine import Scope, TaskRunner, UnsupportedOperationError, list_hook_sites
from ..model_dimensions import ModelDimensions
from ..patching.attribution import estimate_effects
from ..patching.positions import compute_position_weights
from ..prompts.encoding import EncodedPair
from ..prompts.tokenization import Tokenizer
from ..sites import get_level_properties
from .scoring import CircuitScorer

PATH_PAIR_COUNT = 16
PATH_INTEGRATION_STEPS = 2
STRONG_PATH_THRESHOLD = 0.06  # an edge between two members with at least this absolute effect is always drawn
ATTENTION_THRESHOLD = 0.1  # a named position with at least this attention takes precedence over unnamed tokens
MLP_EFFECT_THRESHOLD = 0.1  # the minimum absolute effect at a position for which an unablated MLP is drawn
MAX_MLP_COUNT = 8
MAX_LABEL_LENGTH = 11  # in characters


def compute_connectivity(
    runner: TaskRunner, scope: Scope, circuits: Sequence[Collection[Member]]
) -> list[dict[str, Any]]:
    """Return the `Evidence` fields `positions`, `reads`, `answer`, `mlp_effects` and `paths` for each of `circuits`.

    Only diagrams use these fields, so a field is omitted if the model does not support its computation.
    """
    circuit_fields: list[dict[str, Any]] = [{} for _ in circuits]
    if scope.positions:
        with suppress(UnsupportedOperationError):
            circuit_fields = [_compute_position_fields(runner, scope.positions, members) for members in circuits]
    properties = get_level_properties(scope.level)
    gap = runner.gap if runner.ablation == "corrupt" else CircuitScorer(runner, scope).gaps.mean()
    if scope.positions and properties.ablates_only_attention:
        with suppress(UnsupportedOperationError):
            mlp_effects = _estimate_mlp_effects(runner, scope.positions, gap)
            circuit_fields = [fields | {"mlp_effects": mlp_effects} for fields in circuit_fields]
    if properties.has_node_members:
        with suppress(UnsupportedOperationError):
            effects = estimate_edge_effects(runner.build_runner(runner.task[:PATH_PAIR_COUNT])) / gap
            for fields, members in zip(circuit_fields, circuits, strict=True):
                nodes = {member.at(None) for member in members}
                paths = select_strongest_paths(runner.dimensions, effects, nodes, properties.ablates_only_attention)
                # Edges that are downstream of an internal metric have an effect of exactly 0.
                fields["paths"] = {
                    edge: effect for edge, effect in paths.items() if effect or runner.metric_reader is None
                }
    return circuit_fields


def estimate_edge_effects(runner: TaskRunner) -> Float[np.ndarray, " edge"]:
    """Return each edge's mean EAP-IG attribution with `PATH_INTEGRATION_STEPS` steps, in the metric's units."""
    return estimate_effects(runner, Scope("edge"), PATH_INTEGRATION_STEPS).mean(1)


def select_strongest_paths(
    dimensions: ModelDimensions, effects: Float[np.ndarray, " edge"], members: Collection[Member], through_mlps: bool
) -> dict[Edge, float]:
    """Return each member's strongest incoming and outgoing edge, and all strong edges between `members`.

    Args:
        dimensions: The model's dimensions.
        effects: The effect of each edge, as a fraction of the gap.
        members: The heads and MLPs of the circuit, without positions.
        through_mlps: Whether edges may also end at MLPs outside `members`. The strongest outgoing edge of each such
            MLP is then selected too.
    """
    is_edge = dimensions.valid_edge_mask
    effect_matrix = np.zeros(is_edge.shape)
    effect_matrix[is_edge] = effects
    sources = list(dimensions.source_indices)
    readers = list(dimensions.reader_indices)
    reader_nodes = dimensions.reader_node_indices
    is_member = np.array([source in members for source in sources] + [True])  # the last element is the logits
    is_intact = [node.site == "input" or (through_mlps and node.site != "head") for node in (*sources, readers[-1])]
    is_active = is_member | is_intact
    magnitudes = np.where(is_active[reader_nodes, None] & is_active[:-1] & is_edge, np.abs(effect_matrix), -1)

    is_strong = is_member[reader_nodes, None] & is_member[:-1] & (magnitudes >= STRONG_PATH_THRESHOLD)
    selected = {(int(reader), int(source)) for reader, source in np.argwhere(is_strong)}
    for node in np.flatnonzero(is_member[:-1]).tolist():
        incoming = np.where((reader_nodes == node)[:, None], magnitudes, -1)
        reader, source = np.unravel_index(incoming.argmax(), magnitudes.shape)
        selected.add((int(reader), int(source)))
    for node in range(1, len(sources)):
        if is_member[node] or any(reader_nodes[reader] == node for reader, _ in selected):
            selected.add((int(magnitudes[:, node].argmax()), node))
    return {
        Edge(sources[source], readers[reader]): float(effect_matrix[reader, source])
        for reader, source in sorted(selected)
    }


def _estimate_mlp_effects(runner: TaskRunner, position_names: Sequence[str], gap: float) -> dict[Component, float]:
    """Return the largest gradient estimates of the noising effect of an MLP at a position, as fractions of `gap`."""
    sample_runner = runner.build_runner(runner.task[:PATH_PAIR_COUNT])
    scope = Scope("node", None, tuple(position_names))
    effects = estimate_effects(sample_runner, scope, PATH_INTEGRATION_STEPS).mean(1) / gap
    nodes: Any = scope.list_members(runner.dimensions)
    mlp_effects = [
        (node, float(effect))
        for node, effect in zip(nodes, effects, strict=True)
        if node.site == "mlp" and abs(effect) >= MLP_EFFECT_THRESHOLD
    ]
    return dict(sorted(mlp_effects, key=lambda item: -abs(item[1]))[:MAX_MLP_COUNT])


def _compute_position_fields(
    runner: TaskRunner, position_names: Sequence[str], members: Collection[Member]
) -> dict[str, Any]:
    """Return each position's text in an example prompt, and the most attended position of each head in `members`."""
    pairs = runner.encoded_pairs
    example = next((pair for pair in pairs if _has_ordered_positions(pair, position_names)), pairs[0])
    remainder_name = example.remainder_name
    tokenizer = Tokenizer(runner.model)
    tokens = tokenizer.decode_incrementally(example.clean)
    labels = {}
    for name in position_names:
        token_indices = () if name == remainder_name else example.locate_position(name) or ()
        labels[name] = "".join(tokens[index] for index in token_indices).strip()[:MAX_LABEL_LENGTH]

    heads = [node for node in {member.source_component for member in members} if node.site == "head"]
    attention = _compute_mean_attention(runner, position_names, remainder_name, {head.layer for head in heads})
    attended_positions: dict[Component, str] = {}
    for head in heads:
        row = attention[head.layer, head.index, position_names.index(str(head.position))]
        weights = dict(zip(position_names, row.tolist(), strict=True))
        candidates = [name for name in weights if name != remainder_name and weights[name] >= ATTENTION_THRESHOLD]
        attended_positions[head] = max(candidates or weights, key=weights.__getitem__)
    answers = [tokenizer.decode_text(token_ids).strip() for token_ids in example.answers[:3]]
    answer = ", ".join(answers if len(example.answers) <= 2 else [*answers[:2], "…"])
    return {"positions": labels, "reads": attended_positions, "answer": answer}


def _compute_mean_attention(
    runner: TaskRunner, position_names: Sequence[str], remainder_name: str | None, layers: Collection[int | None]
) -> Float[Tensor, "layer head query key"]:
    """Return the mean attention between `position_names` on the clean prompts. It is 0 outside `layers`."""
    dimensions = runner.dimensions
    query_weights = compute_position_weights(runner, "clean", position_names)
    key_weights = (query_weights > 0).float()
    if remainder_name in position_names:
        key_weights[:, position_names.index(remainder_name), 0] = 0  # the first token is an attention sink
    hook_sites = [hook_site for hook_site in list_hook_sites(dimensions, ["pattern"]) if hook_site.layer in layers]
    attention = torch.zeros(dimensions.n_layers, dimensions.n_heads, len(position_names), len(position_names))
    for pair_indices, side, hook_site, pattern in runner.iterate_activations(hook_sites):
        if side == "clean":
            length = min(pattern.shape[1], query_weights.shape[2])
            attention[hook_site.layer] += torch.einsum(
                "pnq,pqhk,pmk->hnm",
                query_weights[pair_indices, :, :length],
                pattern[:, :length, :, :length].float().cpu(),
                key_weights[pair_indices, :, :length],
            )
    return attention / len(runner)


def _has_ordered_positions(pair: EncodedPair, position_names: Sequence[str]) -> bool:
    """Return whether `position_names` occur in that order in `pair`, so that axis labels follow the prompt's order."""
    start_indices = [pair.positions[name].start for name in position_names if name in pair.positions]
    return start_indices == sorted(start_indices)
