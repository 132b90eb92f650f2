"""Finds the query tokens through which each head carries an edge of an attribution graph.

A path that crosses tokens leaves the source's token, which is the key, through one head at one query token. That query
is the target's token only if no later head relays the path. A graph stores the sum over queries, so the split by query
requires the model and one backward pass.
"""

from typing import Any

import numpy as np
import pandas as pd
import torch

from ..engine import Sources, Targets
from .ablation import find_unit, rebuild_frozen_model
from .adjacency import UNIT_KINDS
from .graph import AttributionGraph

MAX_RELATIVE_ERROR = 0.05  # of the recomputed head parts, loose enough for half precision on another device


class QuerySplitter:
    """Splits the edges of `graph` by head and query token.

    Raises:
        ValueError: If `model` or `dictionaries` differ from those from which `graph` was built.
    """

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(self, graph: AttributionGraph, model: Any, dictionaries: Any) -> None:
        self._graph = graph
        self._frozen = rebuild_frozen_model(graph, model, dictionaries)
        nodes = graph.adjacency.nodes
        if missing_layers := set(nodes.layers[nodes.has_kind("feature", "error")]) - self._frozen.errors.keys():
            raise ValueError(
                f"The graph has a transcoder for m{min(missing_layers)}, but dictionaries has none. Pass the "
                "dictionaries from which the graph was built."
            )

    @torch.inference_mode(False)
    @torch.no_grad()
    def split_edge(self, source: str, target: str) -> pd.DataFrame:
        """Return the edge's weight by head (row) and query token index (column), which includes BOS.

        The rows are in the order of `graph.split_edge(source, target)`, and sum to its values.

        Raises:
            ValueError: If the graph has no such edge that crosses tokens, or the recomputed parts differ from its own.
        """
        head_parts = self._graph.split_edge(source, target)
        source_index, target_index = self._graph.nodes.index.get_indexer(pd.Index([source, target])).tolist()
        blocks = self._frozen.blocks
        parts = blocks.split_edge_by_query(self._build_source(source_index), self._build_target(target_index))
        heads = self._frozen.runner.dimensions.list_components("head")
        rows = parts[[head.layer for head in heads], [head.index for head in heads]].double().numpy()
        frame = pd.DataFrame(rows, list(map(str, heads)))
        frame = frame.reindex(head_parts.index, fill_value=0.0).rename_axis(columns="query")
        if np.abs(frame.sum(axis=1) - head_parts).sum() > MAX_RELATIVE_ERROR * np.abs(rows).sum():
            raise ValueError(
                f"The recomputed edge from {source} to {target} differs from the graph's. Pass the dictionaries from "
                "which the graph was built."
            )
        return frame

    def _build_source(self, node_index: int) -> Sources:
        nodes, frozen = self._graph.adjacency.nodes, self._frozen
        if nodes.kinds[node_index] in UNIT_KINDS:
            layer, unit = find_unit(frozen, nodes, node_index)
            return frozen.unit_layers[layer].build_sources(torch.tensor([unit]))
        is_embedding = nodes.kinds[node_index] == "input"
        sources = frozen.embeddings if is_embedding else frozen.errors[int(nodes.layers[node_index])]
        is_selected = sources.positions == int(nodes.token_indices[node_index])
        return Sources(sources.first_point, sources.positions[is_selected], sources.vectors[is_selected])

    def _build_target(self, node_index: int) -> Targets:
        nodes, frozen = self._graph.adjacency.nodes, self._frozen
        if nodes.kinds[node_index] == "logit":
            return frozen.build_logit_target(self._graph.target_id, self._graph.versus_id)
        layer, unit = find_unit(frozen, nodes, node_index)
        return frozen.unit_layers[layer].build_targets(torch.tensor([unit]))
