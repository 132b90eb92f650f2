"""Build the JSON view of an attribution graph: its drawing, one node's edges, and the heads that carry one edge."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import pandas as pd
import torch

from ..attribution_graph.graph import AttributionGraph
from ..attribution_graph.queries import QuerySplitter
from ..components import parse_components
from ..engine import SequenceRunner, compute_fingerprint
from ..plots.attribution_graph import compute_token_layout
from ..prompts.tokenization import Tokenizer
from .link_explanation import Link, LinkExplanation, explain_link

LISTED_ROW_COUNT = 6  # the length of each list of edges, heads or query tokens
MIN_PART_FRACTION = 0.01  # the minimum listed part of an edge, as a fraction of the largest
EDGE_COLUMNS = ["source", "target", "weight", "influence", "head", "head_weight"]
NODE_COLUMNS = ["kind", "token_index", "activation", "input", "influence", "effect"]


@dataclass(frozen=True)
class GraphSelection:
    """The user's inputs to a `GraphExplorer`, which documents them. The order is that of assignment."""

    node_count: int
    edge_count: int
    node: str
    edge: tuple[str, str] | None
    head: str | None
    query: int | None
    versus: int | None


class GraphViewBuilder:
    """Builds views of `graph`, which was computed from `model` and `dictionaries`."""

    def __init__(self, model: Any, graph: AttributionGraph, dictionaries: Any, seed: int) -> None:
        self._model = model
        self._graph = graph
        self._seed = seed
        self._split_edge = lru_cache(1)(QuerySplitter(graph, model, dictionaries).split_edge)
        self._compute_layout = lru_cache(2)(lambda *args: compute_token_layout(graph, *args))
        self._explain_link = lru_cache(1)(self._compute_explanation)
        self._list_findings = cache(lambda: [*graph.findings(), *graph.collect_notes()])
        self._fingerprint = compute_fingerprint(model)
        self._tokens = Tokenizer(model).decode_incrementally(graph.token_ids)

    def check_model_is_unchanged(self) -> None:
        """Raise a `ValueError` if the model was modified, because an explanation would then not match the graph."""
        if compute_fingerprint(self._model) != self._fingerprint:
            raise ValueError("The model has changed since the graph was built. Call explain_prediction again.")

    def build_view(self, selection: GraphSelection, deferred_fields: Collection[str]) -> dict[str, Any]:
        """Return the view of `selection`. The only field that can be deferred is `"explanation"`."""
        nodes, edges = self._graph.nodes, self._graph.edges
        inputs, outputs = (
            edges[edges[column] == selection.node].nlargest(LISTED_ROW_COUNT, "influence")
            for column in ("target", "source")
        )
        highlighted_edges = [inputs, outputs]
        edge_view = None
        is_partial = selection.edge is not None and "explanation" in deferred_fields
        if selection.edge is not None:
            source, target = selection.edge
            highlighted_edges.append(edges[(edges["source"] == source) & (edges["target"] == target)])
            link = self._resolve_link(selection)
            edge_view = _list_records(highlighted_edges[-1], EDGE_COLUMNS)[0] | self._build_parts_view(selection, link)
            if not is_partial:
                attention, explanation = self._explain_link(link)
                edge_view |= {"attention": attention, "explanation": explanation.view}
        return {
            "title": f"Attribution graph of the {self._graph.describe_target()}",
            "tokens": self._tokens,
            "drawing": self._build_drawing(selection, highlighted_edges),
            "node": _list_records(nodes.loc[[selection.node]], NODE_COLUMNS)[0],
            "inputs": _list_records(inputs, EDGE_COLUMNS),
            "outputs": _list_records(outputs, EDGE_COLUMNS),
            "edge": edge_view,
            "notes": self._list_findings(),
            "is_partial": is_partial,
        }

    def explain_edge(self, selection: GraphSelection) -> LinkExplanation:
        """Return the explanation of the head and query token that `selection` selects on its edge."""
        return self._explain_link(self._resolve_link(selection))[1]

    def _resolve_link(self, selection: GraphSelection) -> Link:
        """Return the selected link. The defaults are the head with the largest part, and that head's largest query."""
        assert selection.edge is not None
        parts = self._split_edge(*selection.edge)
        head = selection.head or parts.index[0]
        key = int(self._graph.nodes["token_index"][selection.edge[0]])
        queries = parts.columns[key + 1 :]
        query = int(parts.loc[head, queries].abs().idxmax()) if selection.query is None else selection.query
        if query not in queries:
            raise ValueError(f"query is {query}, but the edge's query tokens are {queries[0]} to {queries[-1]}.")
        return Link(head, query, key, selection.versus)

    def _build_parts_view(self, selection: GraphSelection, link: Link) -> dict[str, Any]:
        """Return `link`, the largest parts of the selected edge by head, and those of `link.head` by query token."""
        assert selection.edge is not None
        parts = self._split_edge(*selection.edge)
        return {
            "link": vars(link),
            "head_parts": _list_largest_parts(parts.sum(axis=1), link.head),
            "query_parts": _list_largest_parts(parts.loc[link.head], link.query),
        }

    def _build_drawing(self, selection: GraphSelection, highlighted_edges: list[pd.DataFrame]) -> dict[str, Any]:
        """Return the figure's layout, plus the selected nodes, and those `highlighted_edges` whose ends are drawn."""
        layout = self._compute_layout(selection.node_count, selection.edge_count, ())
        if missing_nodes := {selection.node, *(selection.edge or ())}.difference(layout.nodes.index):
            layout = self._compute_layout(selection.node_count, selection.edge_count, tuple(sorted(missing_nodes)))
        edges = pd.concat([layout.edges, *highlighted_edges]).drop_duplicates(["source", "target"])
        edges = edges[edges["source"].isin(layout.nodes.index) & edges["target"].isin(layout.nodes.index)]
        nodes = layout.nodes.reset_index().sort_values(["y", "x"], ascending=[False, True])
        return {
            "nodes": _list_records(nodes, ["node", "kind", "influence", "x", "y"]),
            "edges": _list_records(edges.sort_values("influence", ascending=False, kind="stable"), EDGE_COLUMNS),
            "token_indices": list(map(int, layout.token_indices)),
            "column_bounds": layout.column_bounds.tolist(),
        }

    @torch.no_grad()
    def _compute_explanation(self, link: Link) -> tuple[list[float], LinkExplanation]:
        """Return the attention of `link.head` from `link.query` to each token, and the explanation of `link`."""
        token_ids = self._graph.token_ids
        heads = parse_components(link.head, ("head",), "explained")
        (patterns,) = SequenceRunner.from_model(self._model, [token_ids]).record_attention_patterns([token_ids], heads)
        attention = patterns[0, link.query].tolist()
        return attention, explain_link(self._model, token_ids, link, attention, self._seed)


def _list_records(frame: pd.DataFrame, columns: list[str]) -> list[dict[Any, Any]]:
    """Return the `columns` of each row of `frame` as JSON values. A missing value is None."""
    records = frame[columns].to_dict("records")
    return [{column: None if pd.isna(value) else value for column, value in record.items()} for record in records]


def _list_largest_parts(parts: pd.Series, selected_label: Any) -> list[tuple[Any, float]]:
    """Return the `parts` with the largest magnitudes and the part at `selected_label`, as `(label, part)`."""
    magnitudes = parts.abs().nlargest(LISTED_ROW_COUNT)
    labels = magnitudes.index[magnitudes > MIN_PART_FRACTION * magnitudes.max()].tolist()
    return [(label, float(parts[label])) for label in dict.fromkeys([*labels, selected_label])]
