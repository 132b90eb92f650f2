"""The sparse adjacency of an attribution graph, with the influences and effects computed from its edges."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int
lazy from scipy.sparse import csr_array

BIAS, REMAINDER = 0, 1  # the first two node indices. The logit is the last node.
UNIT_KINDS = ("neuron", "feature")


@dataclass(frozen=True)
class GraphNodes:
    """The nodes in topological order. An integer field is -1, and a float field NaN, where it does not apply.

    Attributes:
        kinds: `"bias"`, `"remainder"`, `"input"`, `"neuron"`, `"feature"`, `"error"` or `"logit"`.
        layers: The layer of the node's MLP. It is the layer count for the logit.
        token_indices: The index into the prompt's tokens, including BOS.
        units: The index of the neuron or feature.
        activations: The activation of the neuron or feature.
        inputs: The value to which the node's incoming edges sum.
        slopes: The derivative of the activation with respect to the input.
        effects: The first-order decrease in the frozen model's logit if the node is removed. It includes the paths
            through the units that the graph omits.
    """

    kinds: tuple[str, ...]
    layers: Int[np.ndarray, " node"]
    token_indices: Int[np.ndarray, " node"]
    units: Int[np.ndarray, " node"]
    activations: Float[np.ndarray, " node"]
    inputs: Float[np.ndarray, " node"]
    slopes: Float[np.ndarray, " node"]
    effects: Float[np.ndarray, " node"]

    def __len__(self) -> int:
        return len(self.kinds)

    def has_kind(self, *kinds: str) -> Bool[np.ndarray, " node"]:
        """Return a boolean mask of the nodes whose kind is in `kinds`."""
        return np.isin(self.kinds, kinds)

    def select(self, is_kept: Bool[np.ndarray, " node"]) -> GraphNodes:
        """Return the nodes at which `is_kept` is true."""
        kinds, *arrays = (np.asarray(getattr(self, field.name))[is_kept] for field in fields(self))
        return GraphNodes(tuple(kinds.tolist()), *arrays)


@dataclass(frozen=True)
class Adjacency:
    """The nodes and the weighted edges of a graph, in coordinate format.

    Attributes:
        sources: The node index at which each edge starts.
        targets: The node index at which each edge ends.
        head_weights: For each edge that crosses tokens, in order, each head's contribution to its weight.
    """

    nodes: GraphNodes
    sources: Int[np.ndarray, " edge"]
    targets: Int[np.ndarray, " edge"]
    weights: Float[np.ndarray, " edge"]
    head_weights: Float[np.ndarray, "selected layer head"]

    @cached_property
    def crosses_tokens(self) -> Bool[np.ndarray, " edge"]:
        """A boolean mask of the edges whose source token precedes their target token."""
        token_indices = self.nodes.token_indices
        return (self.sources > REMAINDER) & (token_indices[self.sources] < token_indices[self.targets])

    @cached_property
    def node_influences(self) -> Float[np.ndarray, " node"]:
        """The sum over each node's paths to the logit of the product of absolute, row-normalised weights."""
        return self._sum_paths(np.abs(self.weights) / self._absolute_inputs[self.targets])

    @cached_property
    def edge_influences(self) -> Float[np.ndarray, " edge"]:
        """The influence of the paths that start with each edge."""
        return np.abs(self.weights) * (self.node_influences / self._absolute_inputs)[self.targets]

    @cached_property
    def head_influences(self) -> Float[np.ndarray, "layer head"]:
        """The signed influence of each head's edge contributions. Paths that decrease the logit are negative."""
        factors = np.sign(self._gains) / self._absolute_inputs
        factors = factors * self._sum_paths(self.weights * factors[self.targets])
        edge_factors = factors[self.targets[self.crosses_tokens]].astype(self.head_weights.dtype)
        return np.tensordot(edge_factors, self.head_weights, 1).astype(float)

    @cached_property
    def path_effects(self) -> Float[np.ndarray, " node"]:
        """The first-order decrease in the logit if each node is removed, through the graph's edges only."""
        return np.append(self._sum_paths(self.weights * self._gains[self.targets])[:-1], np.nan)

    def to_matrix(self, values: Float[np.ndarray, " edge"]) -> csr_array:
        """Return the sparse `[target, source]` matrix that holds one of `values` for each edge."""
        return csr_array((values, (self.targets, self.sources)), shape=(len(self.nodes),) * 2)

    def prune(self, node_threshold: float, edge_threshold: float) -> Adjacency:
        """Return the subgraph of the most influential nodes and edges.

        First retain the fewest neuron, feature and error nodes that account for the fraction `node_threshold` of their
        total influence. Then retain the fewest edges that account for the fraction `edge_threshold`.
        """
        is_kept = _select_top_fraction(self.node_influences, self.nodes.has_kind(*UNIT_KINDS, "error"), node_threshold)
        pruned = self.select_edges(is_kept[self.sources] & is_kept[self.targets])
        is_kept = _select_top_fraction(pruned.edge_influences, pruned.sources > REMAINDER, edge_threshold)
        return pruned.select_edges(is_kept)

    def select_edges(self, is_kept: Bool[np.ndarray, " edge"]) -> Adjacency:
        """Return the subgraph of the edges in `is_kept`, without the nodes that have no path to the logit.

        The bias, remainder and embedding nodes are always retained. The weight of each removed edge is added to the
        edge from the remainder to the same target, so each node's incoming weights still sum to its input.
        """
        has_path = self._sum_paths(is_kept.astype(float)) > 0
        is_kept = is_kept & has_path[self.targets] & (self.sources != REMAINDER)
        is_merged = ~is_kept & has_path[self.targets]
        remainders = np.bincount(self.targets[is_merged], self.weights[is_merged], len(self.nodes))
        (remainder_targets,) = remainders.nonzero()
        has_node = has_path | self.nodes.has_kind("bias", "remainder", "input")
        new_indices = (has_node.cumsum() - 1).astype(np.int32)
        is_cross_edge_kept = is_kept[self.crosses_tokens]
        return replace(
            self,
            nodes=self.nodes.select(has_node),
            sources=new_indices[np.append(self.sources[is_kept], np.full(len(remainder_targets), REMAINDER))],
            targets=new_indices[np.append(self.targets[is_kept], remainder_targets)],
            weights=np.append(self.weights[is_kept], remainders[remainder_targets].astype(self.weights.dtype)),
            head_weights=self.head_weights if is_cross_edge_kept.all() else self.head_weights[is_cross_edge_kept],
        )

    @cached_property
    def _gains(self) -> Float[np.ndarray, " node"]:
        """The derivative of each node's activation with respect to its input, divided by the activation.

        It is 1 for the logit.
        """
        return np.append((self.nodes.slopes / self.nodes.activations)[:-1], 1)

    @cached_property
    def _absolute_inputs(self) -> Float[np.ndarray, " node"]:
        """The sum of each node's absolute incoming weights, or 1 if that is 0."""
        sums = np.bincount(self.targets, np.abs(self.weights), len(self.nodes))
        return np.where(sums > 0, sums, 1.0)

    def _sum_paths(self, values: Float[np.ndarray, " edge"]) -> Float[np.ndarray, " node"]:
        """Sum the product of `values` over each node's paths to the logit. The logit has the empty path, of value 1."""
        matrix = self.to_matrix(values)
        term = np.zeros(len(self.nodes))
        term[-1] = 1
        total = term.copy()
        for _ in range(self.nodes.layers[-1] + 1):  # a path visits each layer at most once
            term = term @ matrix
            total += term
        return total


def _select_top_fraction(
    scores: Float[np.ndarray, " item"], is_candidate: Bool[np.ndarray, " item"], fraction: float
) -> Bool[np.ndarray, " item"]:
    """Return a mask of the fewest candidates whose `scores` sum to at least `fraction` of the candidates' total.

    The mask is also true wherever `is_candidate` is false.
    """
    (candidates,) = is_candidate.nonzero()
    order = candidates[np.argsort(-scores[candidates], kind="stable")]
    is_kept = np.ones(len(scores), dtype=bool)
    if fraction < 1:
        is_kept[order] = scores[order].cumsum() - scores[order] < fraction * scores[order].sum()
    return is_kept
