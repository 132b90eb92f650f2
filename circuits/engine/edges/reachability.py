"""Computes graph reachability over a set of edges, to determine which nodes a forward pass must compute."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from ...model_dimensions import ModelDimensions
from ...sites import get_site_properties

EdgeMask = Bool[np.ndarray, "reader source"]
SourceMask = Bool[np.ndarray, " source"]
_INPUT_NODE = 0


class Reachability:
    """Reachability queries on the computation graph of a model with `dimensions`.

    A node's index is its source index, and the logits follow the last source. If `couples_heads`, a norm after
    attention makes a layer's heads interdependent, so they are merged into the node of the layer's first head.
    """

    def __init__(self, dimensions: ModelDimensions, couples_heads: bool) -> None:
        self._logits_node = len(dimensions.source_indices)
        self._source_nodes = np.array(
            [index - source.index if couples_heads else index for source, index in dimensions.source_indices.items()]
        )
        self._reader_nodes = np.append(self._source_nodes, self._logits_node)[dimensions.reader_node_indices]
        self._reads_other_tokens = np.array(
            [get_site_properties(reader.site).reads_across_tokens for reader in dimensions.reader_indices]
        )

    def find_active_nodes(self, edge_mask: EdgeMask, requires_input_path: bool) -> SourceMask:
        """Return the sources with a path to the logits and, if `requires_input_path`, a path from the input.

        The input node is always active.
        """
        _, sources, targets = self._get_endpoints(np.flatnonzero(edge_mask))
        is_active = self._find_reachable_nodes([_INPUT_NODE, self._logits_node], targets, sources)
        if requires_input_path:
            is_active &= self._find_reachable_nodes([_INPUT_NODE], sources, targets)
        return is_active[self._source_nodes]

    def find_connected_edges(self, edge_indices: Int[np.ndarray, " edge"]) -> Bool[np.ndarray, " edge"]:
        """Return a boolean mask of the `edge_indices` that lie on a path from the input to the logits.

        `edge_indices` are flat indices into a `[reader, source]` edge mask.
        """
        _, sources, targets = self._get_endpoints(edge_indices)
        is_input_descendant = self._find_reachable_nodes([_INPUT_NODE], sources, targets)
        is_logits_ancestor = self._find_reachable_nodes([self._logits_node], targets, sources)
        return is_input_descendant[sources] & is_logits_ancestor[targets]

    def find_key_value_ancestors(self, edge_mask: EdgeMask, is_active: SourceMask) -> SourceMask:
        """Return the sources with a path to an active node's keys or values.

        All other sources affect the logits only through their values at the output tokens.
        """
        readers, sources, targets = self._get_endpoints(np.flatnonzero(edge_mask))
        has_active_target = np.append(is_active, True)[targets]
        parents = sources[has_active_target & self._reads_other_tokens[readers]]
        return self._find_reachable_nodes(parents, targets[has_active_target], sources[has_active_target])[
            self._source_nodes
        ]

    def find_downstream_nodes(self, edge_mask: EdgeMask, changed_readers: Bool[np.ndarray, " reader"]) -> SourceMask:
        """Return the sources whose output depends on the inputs of `changed_readers`."""
        _, sources, targets = self._get_endpoints(np.flatnonzero(edge_mask))
        return self._find_reachable_nodes(self._reader_nodes[changed_readers], sources, targets)[self._source_nodes]

    def _get_endpoints(self, edge_indices: Int[np.ndarray, " edge"]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the reader index, source node and target node of each of `edge_indices`."""
        readers, sources = np.divmod(edge_indices, self._logits_node)
        return readers, self._source_nodes[sources], self._reader_nodes[readers]

    def _find_reachable_nodes(
        self, start_nodes: Any, from_nodes: np.ndarray, to_nodes: np.ndarray
    ) -> Bool[np.ndarray, " _"]:
        """Return a mask of the nodes reachable from `start_nodes` along the edges `from_nodes[i] -> to_nodes[i]`."""
        is_reached = np.zeros(self._logits_node + 1, bool)
        is_reached[start_nodes] = True
        while (is_frontier := is_reached[from_nodes] & ~is_reached[to_nodes]).any():
            is_reached[to_nodes[is_frontier]] = True
        return is_reached
