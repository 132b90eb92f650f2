"""Computes the edges among the selected units, and assembles them into an `Adjacency`.

1. Propagate each source's vector forwards at its own position, which gives its value at each head.
2. Visit the targets from the last layer, so that each target's influence is complete when it is reached. A backward
   pass gives its edges from all sources, and from the sum of the unselected units, which is the remainder.
3. Retain the `max_edges` edges with the most influence so far, and split those that cross tokens among the heads.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..config import create_progress_bar
from ..engine import FrozenModel, Sources, Targets, split_edges_by_head
from .adjacency import BIAS, REMAINDER, Adjacency, GraphNodes

FIRST_SOURCE = REMAINDER + 1  # the node index of the first embedding


@dataclass(frozen=True)
class _NodeGroup:
    """Consecutive nodes of one `kind` and `layer`. `units` indexes the layer's units, for neurons and features."""

    kind: str
    layer: int
    sources: Sources
    units: Tensor | None = None


@dataclass(frozen=True)
class _Edges:
    """A batch of edges on the CPU. `head_weights` has a row for each edge at which `crosses_tokens` is true."""

    sources: Int[Tensor, " edge"]
    targets: Int[Tensor, " edge"]
    weights: Float[Tensor, " edge"]
    influences: Float[Tensor, " edge"]
    crosses_tokens: Tensor
    head_weights: Float[Tensor, "selected layer head"]

    def select(self, is_kept: Tensor) -> _Edges:
        *columns, head_weights = vars(self).values()
        return _Edges(*(column[is_kept] for column in columns), head_weights[is_kept[self.crosses_tokens]])  # type: ignore[call-arg]


class _EdgeBuffer:
    """Retains the `max_edges` most influential edges, and adds the others to each target's entry of `remainders`."""

    def __init__(self, max_edges: int, node_count: int) -> None:
        self.batches: list[_Edges] = []
        self.remainders = torch.zeros(node_count, dtype=torch.float64)
        self.threshold = 0.0  # an edge with at most this influence cannot be among the most influential
        self._max_edges = max_edges

    def append(self, edges: _Edges) -> None:
        self.batches.append(edges)
        if sum(len(batch.weights) for batch in self.batches) > 1.5 * self._max_edges:
            self.evict_edges()

    def evict_edges(self) -> None:
        """Reduce the buffer to `max_edges` edges."""
        influences = torch.cat([batch.influences for batch in self.batches])
        if len(influences) <= self._max_edges:
            return
        self.threshold = float(influences.kthvalue(len(influences) - self._max_edges).values)
        for index, batch in enumerate(self.batches):
            is_kept = batch.influences > self.threshold
            self.remainders.index_add_(0, batch.targets[~is_kept], batch.weights[~is_kept].double())
            self.batches[index] = batch.select(is_kept)


def build_adjacency(
    frozen: FrozenModel, logit: Targets, selected_units: dict[int, Tensor], is_complete: bool, max_edges: int
) -> Adjacency:
    """Return the adjacency of `selected_units`. `is_complete` means that no other unit has a path to `logit`."""
    groups = _build_groups(frozen, selected_units)
    remainder = None if is_complete else _sum_unselected_units(frozen, groups)
    source_values = frozen.blocks.compute_source_values([group.sources for group in groups])
    positions = torch.cat([group.sources.positions for group in groups])
    # In this function, nodes are numbered from the first embedding, and the logit follows the sources.
    node_count = len(positions) + 1
    influences, biases = torch.zeros(2, node_count, dtype=torch.float64)
    inputs, slopes, effects = torch.full((3, node_count), torch.nan, dtype=torch.float64)
    total_gradients = frozen.backpropagate_through_units(logit)
    effects[:-1] = torch.cat([group.sources.compute_edges(total_gradients)[0] for group in groups]).cpu()
    influences[-1] = 1
    buffer = _EdgeBuffer(max_edges, node_count)
    for targets, nodes in _iterate_targets(frozen, logit, groups, node_count):
        gradients = frozen.backpropagate(targets)
        earlier_sources = (group.sources for group in groups if group.layer < targets.layer)
        weights = torch.cat([sources.compute_edges(gradients) for sources in earlier_sources], 1).cpu()
        values = torch.stack([targets.inputs, targets.slopes, frozen.compute_bias_edges(targets)]).cpu().double()
        inputs[nodes], slopes[nodes], biases[nodes] = values
        if remainder is not None:
            buffer.remainders[nodes] = remainder.compute_edges(gradients).sum(1).cpu().double()

        magnitudes = weights.abs().double()
        totals = magnitudes.sum(1) + biases[nodes].abs() + buffer.remainders[nodes].abs()
        edge_influences = magnitudes * (influences[nodes] / totals.clamp_min(1e-30))[:, None]
        influences[: weights.shape[1]] += edge_influences.sum(0)
        is_kept = edge_influences > buffer.threshold
        buffer.remainders[nodes] += weights.masked_fill(is_kept, 0).sum(1).double()

        rows, sources = is_kept.nonzero().T
        crosses_tokens = positions[sources] < targets.positions[rows]
        cross_sources, cross_rows = sources[crosses_tokens], rows[crosses_tokens]
        parts = split_edges_by_head(gradients, source_values, cross_sources, positions[cross_sources], cross_rows)
        buffer.append(_Edges(sources, nodes[rows], weights[is_kept], edge_influences[is_kept], crosses_tokens, parts))
    buffer.evict_edges()

    batches = buffer.batches
    all_nodes = torch.arange(node_count)
    constant_sources = torch.tensor([BIAS, REMAINDER]).repeat_interleave(node_count)
    edge_weights = torch.cat([*(batch.weights for batch in batches), biases, buffer.remainders]).to(logit.inputs.dtype)
    is_nonzero = edge_weights != 0
    adjacency = Adjacency(
        _build_nodes(frozen, groups, logit, inputs.numpy(), slopes.numpy(), effects.numpy()),
        torch.cat([*(batch.sources + FIRST_SOURCE for batch in batches), constant_sources])[is_nonzero].numpy(),
        (torch.cat([*(batch.targets for batch in batches), all_nodes, all_nodes])[is_nonzero] + FIRST_SOURCE).numpy(),
        edge_weights[is_nonzero].numpy(),
        torch.cat([batch.head_weights for batch in batches]).numpy(),
    )
    return adjacency.select_edges(np.ones(len(adjacency.weights), dtype=bool))  # removes nodes with no path


def _build_groups(frozen: FrozenModel, selected_units: dict[int, Tensor]) -> list[_NodeGroup]:
    """Return the embeddings, selected units and errors, in topological order."""
    groups = [_NodeGroup("input", -1, frozen.embeddings)]
    for layer, units in selected_units.items():
        if len(units):
            unit_layer = frozen.unit_layers[layer]
            groups.append(_NodeGroup(unit_layer.kind, layer, unit_layer.build_sources(units), units))
        if layer in frozen.errors:
            groups.append(_NodeGroup("error", layer, frozen.errors[layer]))
    return groups


def _sum_unselected_units(frozen: FrozenModel, groups: list[_NodeGroup]) -> Sources:
    """Return one source per position, whose vectors are the summed outputs of the units not in `groups`."""
    vectors = frozen.unit_totals.clone()
    for sources in (group.sources for group in groups if group.units is not None):
        points = vectors[:, sources.first_point : sources.first_point + sources.vectors.shape[1]]
        points.index_add_(0, sources.positions.to(vectors.device), sources.vectors, alpha=-1)
    return Sources(0, torch.arange(len(vectors)), vectors)


def _iterate_targets(
    frozen: FrozenModel, logit: Targets, groups: list[_NodeGroup], node_count: int
) -> Iterator[tuple[Targets, Tensor]]:
    """Yield the logit and then chunks of units from the last layer to the first, each with its node indices."""
    first_node = node_count - 1
    yield logit, torch.tensor([first_node])
    dimensions = frozen.runner.dimensions
    with create_progress_bar("Computing edges", first_node) as progress_bar:
        for group in reversed(groups):
            first_node -= len(group.sources.positions)
            if group.units is not None:
                element_count = first_node * (2 * dimensions.n_layers * dimensions.n_heads + 16)
                for chunk in frozen.split_units(group.layer, torch.arange(len(group.units)), element_count):
                    yield frozen.unit_layers[group.layer].build_targets(group.units[chunk]), first_node + chunk
            progress_bar.update(len(group.sources.positions))


def _build_nodes(frozen: FrozenModel, groups: list[_NodeGroup], logit: Targets, *values: np.ndarray) -> GraphNodes:
    """Return the `GraphNodes` of `groups` and `logit`. `values` are their inputs, slopes and effects."""
    rows = [("bias", -1, -1, -1, np.nan), ("remainder", -1, -1, -1, np.nan)]
    for group in groups:
        positions = group.sources.positions.tolist()
        indices, activations = [-1] * len(positions), [np.nan] * len(positions)
        if group.units is not None:
            units = frozen.unit_layers[group.layer]
            indices, activations = units.indices[group.units].tolist(), units.activations[group.units].tolist()
        rows += [(group.kind, group.layer, *row) for row in zip(positions, indices, activations, strict=True)]
    rows.append(("logit", logit.layer, int(logit.positions), -1, np.nan))
    kinds, *columns = zip(*rows, strict=True)
    padding = np.full(FIRST_SOURCE, np.nan)
    return GraphNodes(kinds, *map(np.array, columns), *(np.append(padding, column) for column in values))
