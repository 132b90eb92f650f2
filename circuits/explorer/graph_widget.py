"""Define the widget for an attribution graph."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from typing import Any, ClassVar

import traitlets

from .. import config
from ..attention_analysis.arguments import parse_head
from ..attention_analysis.explanation import AttentionExplanation
from ..attribution_graph.graph import AttributionGraph
from ..config.validation import check_count
from ..engine import enforce_full_precision
from .graph_view import GraphSelection, GraphViewBuilder
from .link_explanation import check_token_index
from .synced_widget import SyncedWidget, bundle_modules


class GraphExplorer(SyncedWidget):
    """A Jupyter widget that draws an attribution graph over its prompt's tokens. `explore` creates it.

    Setting an attribute updates the display, and an invalid value raises a `ValueError`. Token indices include BOS, as
    in `graph.nodes["token_index"]`.

    Attributes:
        graph: The `AttributionGraph`.
        node: The name of the node whose edges are listed.
        edge: The `(source, target)` names of the selected edge, which must cross tokens, or None.
        head: The head whose attention to the source's token is explained. None selects the largest part of `edge`.
        query: The index of that head's query token. None selects the largest part of `head`.
        versus: The index of the token whose score is subtracted, or -1 for none. None selects the most attended token
            other than the key.
        node_count: The number of drawn neurons, features and errors, by influence.
        edge_count: The number of drawn edges, by influence.

    Example:
        >>> explorer = circuits.explore(text_model, circuits.explain_prediction(text_model, "w3 w4 w5", max_nodes=32))
        >>> explorer.edge = ("input@0", "logit")
        >>> explorer.explanation.key
        '0'
    """

    INPUT_TRAITS = tuple(field.name for field in fields(GraphSelection))
    DEPENDENT_TRAITS: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "edge": ("head", "query", "versus"),
        "head": ("query", "versus"),
        "query": ("versus",),
    }
    SLOW_FIELDS = ("explanation",)
    _esm = bundle_modules("graph_widget.js")
    node_count = traitlets.Any(40)
    edge_count = traitlets.Any(80)
    node = traitlets.Any("logit")
    edge = traitlets.Any(None)
    head = traitlets.Any(None)
    query = traitlets.Any(None)
    versus = traitlets.Any(None)

    def __init__(self, model: Any, graph: AttributionGraph, dictionaries: Any, seed: int) -> None:
        self.graph = graph
        self._model = model
        self._view_builder = GraphViewBuilder(model, graph, dictionaries, seed)
        super().__init__()
        self._connect()

    @property
    @config.settings(progress=False, distributed=False)
    @enforce_full_precision
    def explanation(self) -> AttentionExplanation | None:
        """The displayed result of `explain_attention`, or None if no edge is selected. Its positions exclude BOS.

        Raises:
            ValueError: If the head's score has no exact decomposition, or the model has changed.

        Example:
            >>> circuits.explore(text_model, circuits.explain_prediction(text_model, "w3 w4", max_nodes=8)).explanation
        """
        self._wait_for_pending_edits()
        with self._lock:
            if self.edge is None:
                return None
            self._refresh_measurements()
            return self._view_builder.explain_edge(GraphSelection(**self._get_inputs())).get_result()

    @traitlets.validate("node_count", "edge_count")
    def _validate_count(self, proposal: Any) -> int:
        check_count(proposal.trait.name, proposal.value)
        return int(proposal.value)

    @traitlets.validate("node")
    def _validate_node(self, proposal: Any) -> str:
        if str(proposal.value) not in self.graph.nodes.index:
            raise ValueError(f"node is {proposal.value!r}, which is not in the graph. Use a name in graph.nodes.index.")
        return str(proposal.value)

    @traitlets.validate("edge")
    def _validate_edge(self, proposal: Any) -> tuple[str, str] | None:
        if (edge := proposal.value) is None:
            return None
        if isinstance(edge, str) or not isinstance(edge, Sequence) or len(edge) != 2:
            raise ValueError(f'edge is {edge!r}, but it must be None or two node names, as in ("input@0", "logit").')
        source, target = map(str, edge)
        self.graph.split_edge(source, target)  # raises unless the edge crosses tokens
        return source, target

    @traitlets.validate("head")
    def _validate_head(self, proposal: Any) -> str | None:
        return None if proposal.value is None else str(parse_head(self._model, proposal.value))

    @traitlets.validate("query", "versus")
    def _validate_token_index(self, proposal: Any) -> int | None:
        return check_token_index(proposal.trait.name, proposal.value)

    def _refresh_measurements(self) -> None:
        if self.edge is not None:  # only an edge's details are computed from the model
            self._view_builder.check_model_is_unchanged()

    def _build_view(self, deferred_fields: Collection[str]) -> dict[str, Any]:
        return self._view_builder.build_view(GraphSelection(**self._get_inputs()), deferred_fields)
