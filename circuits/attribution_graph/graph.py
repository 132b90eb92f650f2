"""Defines `AttributionGraph`, the result of `explain_prediction`."""

from dataclasses import InitVar, dataclass, replace
from functools import cached_property
from numbers import Real
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
lazy from plotly.graph_objects import Figure
lazy from scipy.sparse import csr_array

from ..components import Component
from ..results.base import Result
from ..results.provenance import Provenance
from .adjacency import REMAINDER, UNIT_KINDS, Adjacency
from .neuronpedia import write_neuronpedia_graph
from .verification import GraphVerification
lazy from .ablation import verify_graph

HEAD_FRACTION = 0.8  # the fraction of the head shares for which the findings count heads
_NAME_FORMATS = {"input": "input", "neuron": "m{0}.n{1}", "feature": "m{0}.f{1}", "error": "m{0}.error"}


@dataclass(frozen=True, eq=False, repr=False)
class AttributionGraph(Result):
    """An exact linear decomposition of one logit on one prompt, with attention patterns and norm scales frozen.

    A node is named like a component at a position, such as `m3.n41@5`, `m3.f7@5`, `m3.error@5` or `input@5`. As in all
    names, positions count from the first token after BOS. `bias`, `remainder` and `logit` have no position.

    Attributes:
        adjacency: The arrays from which `nodes` and `edges` are built.
        prompt: The decoded prompt.
        tokens: The prompt's tokens, including any BOS.
        target: The explained token.
        versus: The token whose logit is subtracted, or None for the mean logit.
        probability: The model's probability of `target`.
        active_unit_count: The number of neurons and features with a non-zero activation, over all positions.
        thresholds: The node and edge thresholds of each call of `prune`.
        origin: The model and the dictionaries, for `verify`. They are not saved.
    """

    TERMS = (
        "head",
        "logit",
        (
            "attribution graph",
            "A linear decomposition of one logit on one prompt. An edge's weight is its source's contribution to its "
            "target's input, with attention patterns and norm scales frozen.",
        ),
        ("influence", "The sum over a node's paths to the logit of the product of absolute, normalized edge weights."),
    )

    adjacency: Adjacency
    prompt: str
    tokens: tuple[str, ...]
    token_ids: tuple[int, ...]
    target: str
    target_id: int
    versus: str | None
    versus_id: int | None
    probability: float
    active_unit_count: int
    provenance: Provenance
    thresholds: tuple[tuple[float, float], ...] = ()
    origin: InitVar[tuple[Any, Any] | None] = None

    def __post_init__(self, origin: tuple[Any, Any] | None) -> None:
        # `replace` copies an `InitVar` from the attribute of the same name, and `save` omits it.
        vars(self)["origin"] = origin

    @property
    def logit(self) -> float:
        """The target's logit minus the mean logit, or minus that of `versus`."""
        return float(self.adjacency.nodes.inputs[-1])

    @cached_property
    def nodes(self) -> pd.DataFrame:
        """One row per node, in topological order, indexed by name.

        `token_index` indexes `tokens`. `input` is the sum of the incoming edges. `influence` is unsigned, and is 1 for
        the logit. `effect` is the first-order decrease in the frozen model's logit if the node is removed, and does
        not depend on the graph's size. `path_effect` is the part that follows the graph's own edges.
        """
        nodes = self.adjacency.nodes
        labels = list(zip(nodes.kinds, nodes.layers, nodes.units, nodes.token_indices, strict=True))

        def mask_missing(values: np.ndarray) -> Any:
            return pd.arrays.IntegerArray(values, values < 0)

        columns = {
            "kind": nodes.kinds,
            "layer": mask_missing(nodes.layers),
            "unit": mask_missing(nodes.units),
            "token_index": mask_missing(nodes.token_indices),
            "token": [self.tokens[index] if index >= 0 else "" for index in nodes.token_indices],
            "activation": nodes.activations,
            "input": nodes.inputs,
            "influence": self.adjacency.node_influences,
            "effect": nodes.effects,
            "path_effect": self.adjacency.path_effects,
        }
        return pd.DataFrame(columns, pd.Index([self.format_node_name(*label) for label in labels], name="node"))

    @cached_property
    def edges(self) -> pd.DataFrame:
        """One row per edge, with its `source`, `target`, `weight` and `influence`.

        For an edge that crosses tokens, `head` is the head with the largest absolute contribution, and `head_weight` is
        that contribution.
        """
        adjacency = self.adjacency
        parts = self._flat_head_weights
        heads, head_weights = np.full(len(adjacency.weights), -1), np.full(len(adjacency.weights), np.nan)
        top_heads = heads[adjacency.crosses_tokens] = np.abs(parts).argmax(1)
        head_weights[adjacency.crosses_tokens] = parts[np.arange(len(parts)), top_heads]
        columns = {
            "source": self.nodes.index[adjacency.sources],
            "target": self.nodes.index[adjacency.targets],
            "weight": adjacency.weights.astype(float),
            "influence": adjacency.edge_influences,
            "head": self._head_names.array.take(heads, allow_fill=True),
            "head_weight": head_weights,
        }
        return pd.DataFrame(columns)

    @cached_property
    def head_shares(self) -> pd.Series:
        """Each head's fraction of the attribution that crosses tokens, in descending order.

        Each edge that crosses tokens is split among the heads through which its paths leave the source's token. A
        head's share is the magnitude of the net, signed influence of its parts. The shares sum to 1, or are all 0 if
        no edge crosses tokens.
        """
        totals = np.abs(self.adjacency.head_influences).ravel()
        shares = pd.Series(totals / (totals.sum() or 1), self._head_names, name="share")
        return shares.sort_values(ascending=False, kind="stable")

    def count_heads(self, fraction: float = HEAD_FRACTION) -> int:
        """Return the smallest number of heads whose `head_shares` sum to `fraction`.

        Example:
            >>> circuits.explain_prediction(text_model, "w3 w4 w5").count_heads(1.0)
            12
        """
        _check_fraction("fraction", fraction)
        shares = self.head_shares[self.head_shares > 0]
        return int((shares.cumsum() - shares < fraction).sum())

    def split_edge(self, source: str, target: str) -> pd.Series:
        """Return each head's signed contribution to the edge from `source` to `target`, by descending magnitude.

        Raises:
            ValueError: If the graph has no such edge that crosses tokens.

        Example:
            >>> graph = circuits.explain_prediction(text_model, "w3 w4 w5")
            >>> len(graph.split_edge("input@0", "logit"))
            12
        """
        edges = self.edges[self.adjacency.crosses_tokens]
        (rows,) = np.nonzero((edges["source"] == source) & (edges["target"] == target))
        if not len(rows):
            raise ValueError(
                f"The graph has no edge from {source!r} to {target!r} that crosses tokens. "
                "Use a row of edges that has a head."
            )
        parts = pd.Series(self._flat_head_weights[rows[0]], self._head_names, dtype=float, name="weight")
        return parts.sort_values(key=abs, ascending=False, kind="stable")

    def to_matrix(self) -> csr_array:
        """Return the edge weights as a SciPy sparse `[target, source]` matrix, in the order of `nodes`."""
        return self.adjacency.to_matrix(self.adjacency.weights)

    def prune(self, node_threshold: float = 0.8, edge_threshold: float = 0.98) -> AttributionGraph:
        """Return the most influential subgraph. Removed edge weights are added to the edges from `remainder`.

        Args:
            node_threshold: The fraction of the influence of the neurons, features and errors to keep.
            edge_threshold: The fraction of the influence of the edges among the kept nodes to keep.

        Returns:
            A graph whose influences, path effects and head shares are recomputed from its own edges.

        Raises:
            ValueError: If a threshold is not above 0 and at most 1.

        Example:
            >>> graph = circuits.explain_prediction(text_model, "w3 w4 w5")
            >>> len(graph.prune().edges) < len(graph.edges)
            True
        """
        _check_fraction("node_threshold", node_threshold)
        _check_fraction("edge_threshold", edge_threshold)
        thresholds = (*self.thresholds, (float(node_threshold), float(edge_threshold)))
        return replace(self, adjacency=self.adjacency.prune(*thresholds[-1]), thresholds=thresholds)

    def verify(self, model: Any = None, *, dictionaries: Any = None, k: int = 32, seed: int = 0) -> GraphVerification:
        """Ablate the most influential neurons or features one at a time in the unfrozen model.

        Each node has a random control from the same layer and position. A warning is emitted if verification fails.

        Args:
            model: The model that the graph explains. Only a graph that was loaded from a file needs it.
            dictionaries: The graph's transcoders, for a graph that was loaded from a file.
            k: The number of nodes to ablate.
            seed: The seed of the controls and of the intervals.

        Returns:
            The predicted and measured effects, their correlation, and whether the graph `passed`.

        Raises:
            ValueError: If the model or the transcoders are not those of the graph, or if it has too few units.

        Example:
            >>> verification = circuits.explain_prediction(text_model, "w3 w4 w5").verify(k=16)
            >>> list(verification.to_frame().columns)
            ['predicted', 'predicted_all_units', 'measured', 'control', 'control_measured']
        """
        original_model, original_dictionaries = vars(self)["origin"] or (None, None)
        model = original_model if model is None else model
        if model is None:
            raise ValueError("model is None, but a graph that was loaded from a file has no model. Call verify(model).")
        return verify_graph(self, model, original_dictionaries if dictionaries is None else dictionaries, k, seed)

    def write_neuronpedia(
        self,
        path: str | PathLike[str],
        *,
        slug: str | None = None,
        scan: str | None = None,
        source_set: str | None = None,
    ) -> None:
        """Write the graph as JSON in the format of Neuronpedia and circuit-tracer's viewer. Call `prune` first.

        The format has no node types for `bias` and `remainder`, so they are written as labelled error nodes.

        Args:
            path: The output file, which is replaced atomically.
            slug: The graph's identifier. The default is the stem of `path`.
            scan: Neuronpedia's identifier of the model. The default is the model's name.
            source_set: Neuronpedia's identifier of the transcoders, from which it shows each feature's examples.

        Raises:
            ValueError: If `path` is a directory.
            OSError: If the file cannot be written.

        Example:
            >>> circuits.explain_prediction(text_model, "w3 w4 w5").prune().write_neuronpedia("graph.json")
        """
        write_neuronpedia_graph(self, path, slug, scan, source_set)

    def format_node_name(self, kind: str, layer: int, unit: int, token_index: int) -> str:
        """Return the name of a node of `kind`, which need not be in the graph."""
        if kind not in _NAME_FORMATS:
            return kind
        position = token_index - self.provenance.bos
        return f"{_NAME_FORMATS[kind].format(layer, unit)}@{position if position >= 0 else 'bos'}"

    def describe_target(self) -> str:
        """Return a description of the explained logit, which names `target` and any `versus` token."""
        if self.versus is None:
            return f"centred logit of {self.target!r}"
        return f"logit of {self.target!r} minus that of {self.versus!r}"

    def to_frame(self) -> pd.DataFrame:
        """Return `nodes` in descending order of influence."""
        return self.nodes.sort_values("influence", ascending=False, kind="stable")

    def findings(self) -> list[str]:
        """Return sentences on the graph's size, its coverage of the logit, and its heads."""
        adjacency, nodes = self.adjacency, self.adjacency.nodes
        unit_noun = " and ".join(f"{kind}s" for kind in UNIT_KINDS if kind in nodes.kinds) or "units"
        logit_weights = self.to_matrix()[[-1]].toarray()[0]
        parts = {"bias": "biases", "remainder": "the remainder", "error": "transcoder errors", "input": "embeddings"}
        totals = {
            noun: logit_weights[nodes.has_kind(kind)].sum() for kind, noun in parts.items() if kind in nodes.kinds
        }
        totals[f"the graph's {unit_noun}"] = logit_weights[nodes.has_kind(*UNIT_KINDS)].sum()
        findings = [
            f"The {self.describe_target()} is {self.logit:.2f}, and the token's probability is {self.probability:.3f}. "
            f"The graph has {nodes.has_kind(*UNIT_KINDS).sum():,} of the {self.active_unit_count:,} active "
            f"{unit_noun}, and {len(adjacency.weights):,} edges.",
            f"Direct edges to the logit: {', '.join(f'{total:.2f} from {noun}' for noun, total in totals.items())}. "
            f"The remainder, which sums all that the graph omits, has {adjacency.node_influences[REMAINDER]:.0%} of "
            "the influence. That is a lower bound for the omitted nodes, whose edges cancel in the sum.",
        ]
        if head_count := self.count_heads():
            top_heads = ", ".join(f"{head} ({share:.2f})" for head, share in self.head_shares.head(3).items())
            findings.append(
                f"{head_count} of {len(self.head_shares)} heads carry {HEAD_FRACTION:.0%} of the attribution that "
                f"crosses tokens. The largest shares are those of {top_heads}."
            )
        caveat = "Attention patterns and norm scales are frozen, so the graph omits why heads attend where they do."
        return [*findings, f"{caveat} verify() tests it by ablation.", str(self.provenance)]

    def plot(self, node_count: int = 40, edge_count: int = 80) -> Figure:
        """Draw the `node_count` most influential nodes over the prompt's tokens, with `edge_count` of their edges."""
        from ..plots.attribution_graph import plot_attribution_graph

        return plot_attribution_graph(self, node_count, edge_count)

    def plot_head_shares(self, head_count: int = 20) -> Figure:
        """Draw the `head_count` largest head shares as bars."""
        from ..plots.attribution_graph import plot_head_shares

        return plot_head_shares(self, head_count)

    def figures(self) -> list[Figure]:
        """Return the figures from `plot` and `plot_head_shares`."""
        return [self.plot(), self.plot_head_shares()]

    @cached_property
    def _head_names(self) -> pd.Index:
        heads = np.ndindex(self.adjacency.head_weights.shape[1:])
        return pd.Index([str(Component("head", *head)) for head in heads], name="head")

    @property
    def _flat_head_weights(self) -> np.ndarray:
        return self.adjacency.head_weights.reshape(-1, len(self._head_names))


def _check_fraction(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= 1:
        raise ValueError(f"{name} is {value!r}, but it must be a fraction above 0 and at most 1.")
