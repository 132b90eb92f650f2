"""Ablates the most influential nodes of an attribution graph, and matched random controls, in the unfrozen model."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..config import emit_warning
from ..config.validation import check_count
from ..engine import FrozenModel, enforce_full_precision
from ..results.statistics import MIN_PAIRS
from .adjacency import UNIT_KINDS, GraphNodes
from .verification import GraphVerification

Unit = tuple[int, int]
"""A layer, and an index into that layer's active units."""
ACTIVATION_TOLERANCE = 0.05  # relative, and loose enough for half precision on another device


@enforce_full_precision
@torch.inference_mode(False)
@torch.no_grad()
def verify_graph(graph: Any, model: Any, dictionaries: Any, k: int, seed: int) -> GraphVerification:
    """Implement `AttributionGraph.verify`."""
    check_count("k", k, MIN_PAIRS)
    check_count("seed", seed, 0)
    adjacency = graph.adjacency
    (candidates,) = adjacency.nodes.has_kind(*UNIT_KINDS).nonzero()
    order = candidates[np.argsort(-adjacency.node_influences[candidates], kind="stable")]
    leading_nodes = order[: min(k, graph.active_unit_count // 2)]
    if len(leading_nodes) < MIN_PAIRS:
        raise ValueError(
            f"The graph has {len(candidates)} of {graph.active_unit_count} active neurons or features, but verify "
            f"needs {MIN_PAIRS}, and as many controls. Raise max_nodes or the thresholds of prune."
        )
    frozen = rebuild_frozen_model(graph, model, dictionaries)
    units = [find_unit(frozen, adjacency.nodes, node) for node in leading_nodes]
    controls = _sample_controls(frozen, units, seed)
    effects = frozen.measure_ablations([*units, *controls], graph.target_id, graph.versus_id).double().numpy()

    def format_name(layer: int, unit: int) -> str:
        unit_layer = frozen.unit_layers[layer]
        return graph.format_node_name(
            unit_layer.kind, layer, int(unit_layer.indices[unit]), int(unit_layer.positions[unit])
        )

    verification = GraphVerification(
        names=tuple(format_name(*unit) for unit in units),
        predicted=adjacency.path_effects[leading_nodes],
        predicted_all_units=adjacency.nodes.effects[leading_nodes],
        measured=effects[: len(units)],
        control_names=tuple(format_name(*unit) for unit in controls),
        control_measured=effects[len(units) :],
        provenance=replace(graph.provenance, seed=seed),
    )
    if not verification.passed:
        emit_warning(verification.describe_verdict())
    return verification


def rebuild_frozen_model(graph: Any, model: Any, dictionaries: Any) -> FrozenModel:
    """Freeze `model` at the prompt of `graph`. Raise `ValueError` if the graph was built from other weights."""
    frozen = FrozenModel(model, graph.token_ids, dictionaries, graph.provenance.bos)
    fingerprint = frozen.runner.runtime.fingerprint
    if fingerprint.weights + fingerprint.gates != graph.provenance.weights:
        raise ValueError(
            f"The weights of model differ from those of {graph.provenance.model} in {graph.provenance.dtype}, from "
            "which the graph was built. Pass that model, or call explain_prediction again."
        )
    return frozen


def find_unit(frozen: FrozenModel, nodes: GraphNodes, node: int) -> Unit:
    """Return the layer and the unit index in `frozen` of the graph node at index `node`.

    Raise `ValueError` if the unit is missing, or if its activation differs from `nodes.activations[node]` by more than
    the relative tolerance `ACTIVATION_TOLERANCE`.
    """
    layer, activation = int(nodes.layers[node]), float(nodes.activations[node])
    units = frozen.unit_layers[layer]
    is_match = (units.positions == int(nodes.token_indices[node])) & (units.indices == int(nodes.units[node]))
    matches = is_match.nonzero()[:, 0].tolist() if units.kind == nodes.kinds[node] else []
    if not matches or abs(float(units.activations[matches[0]]) - activation) > ACTIVATION_TOLERANCE * abs(activation):
        raise ValueError(
            f"The {nodes.kinds[node]} {nodes.units[node]} of m{layer} does not have the activation {activation:.3g} "
            "that the graph records. Pass the dictionaries from which the graph was built."
        )
    return layer, matches[0]


def _sample_controls(frozen: FrozenModel, units: list[Unit], seed: int) -> list[Unit]:
    """Sample one control unit for each of `units`, without replacement and excluding `units`.

    Each control is from the nearest layer with an available unit, and from the nearest position in that layer.
    """
    rng = np.random.default_rng(seed)
    is_free = {layer: np.ones(len(unit_layer), dtype=bool) for layer, unit_layer in frozen.unit_layers.items()}
    for layer, unit in units:
        is_free[layer][unit] = False
    controls = []
    for layer, unit in units:
        _, control_layer = min((abs(other - layer), other) for other, mask in is_free.items() if mask.any())
        (candidates,) = is_free[control_layer].nonzero()
        position = int(frozen.unit_layers[layer].positions[unit])
        distances = np.abs(frozen.unit_layers[control_layer].positions.numpy()[candidates] - position)
        control = int(rng.choice(candidates[distances == distances.min()]))
        is_free[control_layer][control] = False
        controls.append((control_layer, control))
    return controls
