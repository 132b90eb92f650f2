"""Exports an attribution graph in the JSON format of Neuronpedia and of circuit-tracer's viewer."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..io.storage import write_file_atomically
from .adjacency import UNIT_KINDS

_ERROR_TYPE = "mlp reconstruction error"
_CONSTANT_FEATURES = {"bias": -2, "remainder": -3}  # an error node has the feature index -1


def write_neuronpedia_graph(
    graph: Any, path: str | PathLike[str], slug: str | None, scan: str | None, source_set: str | None
) -> None:
    """Implement `AttributionGraph.write_neuronpedia`."""
    for name, value in {"slug": slug, "scan": scan, "source_set": source_set}.items():
        if not isinstance(value, str | None):
            raise ValueError(f"{name} is {value!r}, but it must be a string.")
    adjacency = graph.adjacency
    # The viewer hides the nodes whose cumulative fraction of the influence exceeds its slider's value.
    influences = adjacency.node_influences[:-1]
    order = np.argsort(-influences, kind="stable")
    cumulative_influences = np.zeros(len(adjacency.nodes))
    cumulative_influences[order] = influences[order].cumsum() / (influences.sum() or 1)
    nodes = [
        _build_node(graph, node) | {"influence": None if name == "logit" else float(cumulative_influences[node])}
        for node, name in enumerate(graph.nodes.index)
    ]
    metadata = {
        "slug": slug or Path(path).stem,
        "scan": scan or graph.provenance.model,
        "prompt_tokens": graph.tokens,
        "prompt": graph.prompt,
        "schema_version": 1,
        "info": {
            "description": " ".join(graph.headline()),
            "generator": {"name": "lens-circuits", "version": graph.provenance.versions["lens-circuits"]},
        },
        "generation_settings": {"max_n_logits": 1, "max_feature_nodes": int(graph.provenance.settings["max_nodes"])},
    }
    if graph.thresholds:
        metadata["pruning_settings"] = dict(
            zip(("node_threshold", "edge_threshold"), graph.thresholds[-1], strict=True)
        )
    if source_set is not None:
        metadata["feature_details"] = {"neuronpedia_source_set": source_set}
    edges = zip(adjacency.sources.tolist(), adjacency.targets.tolist(), adjacency.weights.tolist(), strict=True)
    document = {
        "metadata": metadata,
        "qParams": {"pinnedIds": [], "supernodes": [], "linkType": "both", "clickedId": "", "sg_pos": ""},
        "nodes": nodes,
        "links": [
            {"source": nodes[source]["node_id"], "target": nodes[target]["node_id"], "weight": weight}
            for source, target, weight in edges
        ],
    }
    write_file_atomically(path, json.dumps(document, allow_nan=False).encode())


def _build_node(graph: Any, node: int) -> dict[str, Any]:
    """Return the fields of `node`, with circuit-tracer's identifiers."""
    nodes = graph.adjacency.nodes
    kind = nodes.kinds[node]
    layer, unit, position = (int(values[node]) for values in (nodes.layers, nodes.units, nodes.token_indices))

    def build_fields(layer: int | str, index: int, feature: int, feature_type: str, js_id: str) -> dict[str, Any]:
        return {
            "node_id": f"{layer}_{index}_{max(position, 0)}",
            "feature": feature,
            "layer": str(layer),
            "ctx_idx": max(position, 0),
            "feature_type": feature_type,
            "jsNodeId": js_id,
            "clerp": graph.nodes.index[node].partition("@")[0] if kind in ("neuron", *_CONSTANT_FEATURES) else "",
        }

    if kind in UNIT_KINDS:
        feature = (layer + unit) * (layer + unit + 1) // 2 + unit  # Cantor's pairing function
        fields = build_fields(layer, unit, feature, "cross layer transcoder", f"{layer}_{unit}-0")
        return fields | {"activation": float(nodes.activations[node])}
    if kind == "input":
        token_id = graph.token_ids[position]
        return build_fields("E", token_id, position, "embedding", f"E_{token_id}-{position}")
    if kind == "logit":
        fields = build_fields(layer + 1, graph.target_id, graph.target_id, "logit", f"L_{graph.target_id}-{position}")
        label = f'Output "{graph.target}" (p={graph.probability:.3f})'
        return fields | {"clerp": label, "token_prob": graph.probability, "is_target_logit": True}
    layer, feature = max(layer, 0), _CONSTANT_FEATURES.get(kind, -1)
    return build_fields(layer, feature, feature, _ERROR_TYPE, f"{layer}_{feature}-{max(position, 0)}")
