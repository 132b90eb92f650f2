"""Build the JSON view that the widget renders. Each field is cached until its inputs change."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..components import Component, parse_member
from ..discovery.circuit import Circuit
from ..discovery.faithfulness import Faithfulness
from ..engine import AblationArgument
from ..metrics.circuit_statistics import compute_pair_errors
from ..plots.layout import compute_layout
from ..prompts.task import Task
from ..prompts.tokenization import Tokenizer
from .link_explanation import Link, LinkExplanation, explain_link
from .model_state import ModelState
from .pair_state import PairState, TopTokens

MAX_LABEL_LENGTH = 14  # the number of characters of a user's label that a graph node displays
DEFERRABLE_FIELDS: dict[str, Any] = {
    "effect": [],
    "head_type": None,
    "token_effects": [],
    "link_effects": [],
    "direct_logits": {},
    "prediction": [],
    "explanation": None,
}
"""The view fields that are slow to compute, each with the placeholder that is sent while it is deferred."""
METRIC_UNITS = {
    **dict.fromkeys(("logit_diff", "logit_margin"), "logits"),
    **dict.fromkeys(("logprob", "text_logprob", "kl"), "nats"),
    "prob_diff": "probability",
}


@dataclass(frozen=True)
class Selection:
    """The user's inputs to the explorer, in the order in which an edit assigns them.

    Attributes:
        node: The name of the selected head or MLP, "input" or "logits".
        members: The names of the heads in the circuit.
        prompt: The index of the displayed pair.
        custom_prompts: A clean prompt and a corrupt prompt (possibly "") that replace the pair, or an empty list.
        query: The index of the token whose attention is displayed. A negative index counts from the end.
        key: The index of the token for which the attention from `query` is explained, or None.
        versus: The token whose score that explanation subtracts, as in `Link`.
        exact_edges_node: The name of the node whose adjacent edges are measured exactly.
        labels: The user's label for each node name.
        layers: The layers in the circuit's scope, or None for all. Heads in other layers are not ablated.
        ablation: The ablation that applies to heads outside the circuit.
    """

    node: str
    members: Sequence[str]
    prompt: int
    custom_prompts: Sequence[str]
    query: int
    key: int | None
    versus: int | None
    exact_edges_node: str
    labels: Mapping[str, str]
    layers: Sequence[int] | None
    ablation: str

    def build_circuit(self) -> Circuit:
        """Return the head circuit that this selection defines."""
        return Circuit(self.members, "head", layers=self.layers, labels=self.labels, ablation=self.ablation)

    @property
    def component(self) -> Component:
        """`node` as a `Component`."""
        component = parse_member(self.node)
        assert isinstance(component, Component)
        return component

    @property
    def pair_key(self) -> object:
        """A cache key for the displayed prompts."""
        return tuple(self.custom_prompts) or self.prompt

    @property
    def uses_corrupt_means(self) -> bool:
        """Whether the circuit's prediction on a custom prompt ablates to means over the task's corrupt prompts."""
        if not self.custom_prompts:
            return False
        return self.ablation == "mean" or (self.ablation == "corrupt" and not self.custom_prompts[1])


class ViewBuilder:
    """Builds views of `models` on `task`, and caches the latest value of each field for each model."""

    def __init__(self, models: Mapping[str, Any], task: Task, ablation: AblationArgument, seed: int) -> None:
        self.model_states = {label: ModelState(model, task, ablation, seed) for label, model in models.items()}
        self._cache: dict[tuple[str, str], tuple[Any, Any]] = {}  # (model label, field name) -> (cache key, value)

    def refresh_stale_states(self) -> None:
        """Recompute the state of each model that was modified, for example by another notebook cell."""
        for label, state in self.model_states.items():
            if state.is_stale():
                self.model_states[label] = ModelState(state.model, state.task, state.ablation, state.seed)
                self._cache.clear()

    def evaluate_circuit(self, circuit: Circuit) -> dict[str, Faithfulness]:
        """Return the in-sample faithfulness of `circuit` in each model, keyed by model label."""
        return {
            label: self._get_or_compute_field(label, "faithfulness", circuit, partial(state.evaluate_circuit, circuit))
            for label, state in self.model_states.items()
        }

    def sort_pairs_by_error(self, circuit: Circuit) -> list[int]:
        """Return the pair indices by decreasing normalised error of `circuit`, using the maximum over the models."""
        errors = [
            compute_pair_errors(result.circuit, result.full, result.empty)
            for result in self.evaluate_circuit(circuit).values()
        ]
        return np.argsort(-np.max(errors, 0), kind="stable").tolist()

    def explain_links(self, selection: Selection, cached_only: bool = False) -> dict[str, LinkExplanation]:
        """Return the explanation of the selected link by model label, or {} if no link is selected."""
        explanations = {}
        versus = selection.versus
        for label, state in self.model_states.items() if _has_link(selection) else ():
            assert selection.key is not None
            pair_state, query = self._get_pair_state_and_query(label, selection)
            link = Link(selection.node, query, selection.key, versus)
            if cached_only and not self._is_cached(label, "explanation", (selection.pair_key, link)):
                break
            attention = pair_state.build_attention_rows(selection.component, query)[0]["attention"]
            compute = partial(explain_link, state.model, pair_state.pair.clean, link, attention, state.seed)
            explanations[label] = self._get_or_compute_field(label, "explanation", (selection.pair_key, link), compute)
            versus = explanations[label].view.get("versus", versus)  # later models subtract the same token's score
        return explanations

    def build_view(self, selection: Selection, deferred_fields: Collection[str] = ()) -> dict[str, Any]:
        """Return the view of `selection`. Each uncached field in `deferred_fields` holds its placeholder."""
        model_views = {label: self._build_model_view(label, selection, deferred_fields) for label in self.model_states}
        explanations = self.explain_links(selection, cached_only="explanation" in deferred_fields)
        for label, explanation in explanations.items():
            model_views[label]["explanation"] = explanation.view
        defers_explanation = _has_link(selection) and len(explanations) < len(model_views)
        return {
            "models": list(model_views.values()),
            "units": _describe_units(next(iter(self.model_states.values())).task, selection),
            "pair_order": self.sort_pairs_by_error(selection.build_circuit()),
            "is_partial": defers_explanation or any(model_view["is_partial"] for model_view in model_views.values()),
        }

    def _get_pair_state_and_query(self, label: str, selection: Selection) -> tuple[PairState, int]:
        """Return the state of the displayed pair, and `selection.query` as a valid index into its clean prompt."""
        build_state = partial(_build_pair_state, self.model_states[label], selection)
        pair_state = self._get_or_compute_field(label, "pair_state", selection.pair_key, build_state)
        token_count = len(pair_state.pair.clean)
        return pair_state, min(selection.query, token_count - 1) % token_count

    def _build_model_view(self, label: str, selection: Selection, deferred_fields: Collection[str]) -> dict[str, Any]:
        state = self.model_states[label]
        node, pair_key, circuit = selection.component, selection.pair_key, selection.build_circuit()
        skipped_fields = []

        def get_field(name: str, cache_key: Any, compute: Callable[..., Any], *args: Any) -> Any:
            if name in deferred_fields and not self._is_cached(label, name, cache_key):
                skipped_fields.append(name)
                return DEFERRABLE_FIELDS[name]
            return self._get_or_compute_field(label, name, cache_key, partial(compute, *args))

        pair_state, query = self._get_pair_state_and_query(label, selection)
        query_key = (pair_key, node, query)
        faithfulness = self.evaluate_circuit(circuit)[label]
        is_exact = selection.exact_edges_node == selection.node
        incoming, outgoing = get_field("adjacent_edges", (node, is_exact), state.find_adjacent_edges, node, is_exact)
        screened = state.screened_effects
        head_rows = zip(state.heads, screened.values.tolist(), screened.exact.tolist(), strict=True)
        is_patchable = node.site not in ("input", "logits")
        graph_nodes = frozenset([*circuit, node] if is_patchable else circuit)
        view = DEFERRABLE_FIELDS | {
            "name": label,
            "gap": state.effect_scale,
            "heatmap": [[component.layer, component.index, effect, exact] for component, effect, exact in head_rows],
            "faithfulness": {
                "size": faithfulness.size,
                "explained": faithfulness.explained,
                "low": faithfulness.low,
                "high": faithfulness.high,
                "error": faithfulness.error,
                "pair_count": len(faithfulness.full),
            },
            "notes": [(faithfulness.provenance.scope or circuit.scope).describe(), *state.notes],
            "uses_means": selection.uses_corrupt_means,
            "graph": get_field(
                "graph", (graph_nodes, dict(selection.labels)), _build_graph_view, state, graph_nodes, selection.labels
            ),
            "edge_error": state.edge_error,
            "is_patchable": is_patchable,
            "upstream": [[str(edge.source), edge.reader.site, effect] for edge, effect in incoming.items()],
            "downstream": [[str(edge.reader.node), edge.reader.site, effect] for edge, effect in outgoing.items()],
            "attention_rows": pair_state.build_attention_rows(node, query),
            "answer": "",
            "metric_values": {},
            "predictions": {},
        }
        if not selection.custom_prompts:
            view["answer"] = Tokenizer(state.model).format_answers(pair_state.pair.answers)
            metric_values = {"model": faithfulness.full, "circuit": faithfulness.circuit}
            view["metric_values"] = {name: float(values[selection.prompt]) for name, values in metric_values.items()}
        if pair_state.has_predictions:
            prediction = get_field("prediction", (pair_key, circuit), _predict_tokens, state, pair_state, selection)
            view["predictions"] = {"model": pair_state.model_prediction, "circuit": prediction}
        if is_patchable:
            view["effect"] = get_field("effect", node, state.compute_node_effect, node)
            view["token_effects"] = get_field("token_effects", (pair_key, node), pair_state.compute_token_effects, node)
            view["direct_logits"] = get_field(
                "direct_logits", query_key, lambda: pair_state.compute_direct_logits(state.direct_path, node, query)
            )
        if node.site == "head":
            view["head_type"] = get_field("head_type", node, state.classify_head, node)
            view["link_effects"] = get_field("link_effects", query_key, pair_state.compute_link_effects, node, query)
        return view | {"link_error": pair_state.link_error, "is_partial": bool(skipped_fields)}

    def _is_cached(self, label: str, name: str, cache_key: Any) -> bool:
        return (label, name) in self._cache and self._cache[label, name][0] == cache_key

    def _get_or_compute_field(self, label: str, name: str, cache_key: Any, compute: Callable[[], Any]) -> Any:
        """Return the field `name` of the model `label`. Call `compute` if `cache_key` differs from the cached key."""
        if not self._is_cached(label, name, cache_key):
            self._cache[label, name] = cache_key, compute()
        return self._cache[label, name][1]


def _has_link(selection: Selection) -> bool:
    return selection.key is not None and selection.component.site == "head"


def _describe_units(task: Task, selection: Selection) -> dict[str, Any]:
    """Return the metric's name, and phrases for the units of effects on `task` and on the displayed prompt."""
    metric_unit = METRIC_UNITS.get(task.metric) if isinstance(task.metric, str) else None
    task_unit = f"{metric_unit or 'units'} of {task.metric_name}"
    if task.is_paired:
        task_unit = f"fractions of the clean-to-corrupt gap in {task.metric_name}"
    prompt_unit = "nats of the model's top prediction" if selection.custom_prompts else task_unit
    return {"metric": task.metric_name, "task": task_unit, "prompt": prompt_unit, "is_paired": task.is_paired}


def _build_pair_state(state: ModelState, selection: Selection) -> PairState:
    if selection.custom_prompts:
        return state.build_custom_pair_state(*selection.custom_prompts)
    return state.build_pair_state(selection.prompt)


def _predict_tokens(state: ModelState, pair_state: PairState, selection: Selection) -> TopTokens:
    """Return the most probable next tokens of the circuit in `selection`, under its ablation."""
    circuit = selection.build_circuit()
    if selection.uses_corrupt_means:
        return state.predict_tokens_with_corrupt_means(circuit, pair_state.pair.clean)
    if selection.ablation == "mean":
        return state.predict_tokens_with_task_means(circuit, selection.prompt)
    return pair_state.predict_tokens_with_circuit(circuit)


def _build_graph_view(state: ModelState, members: Collection[Any], labels: Mapping[str, str]) -> dict[str, Any]:
    """Lay out `members` and their strongest edges as boxes and polylines, in SVG pixels (y increases downwards)."""
    paths = state.select_paths(list(members))
    endpoints = [(edge.source, edge.reader.node) for edge in paths]
    nodes = sorted({*members, *(node for pair in endpoints for node in pair)}, key=lambda node: node.sort_key)
    if not nodes:
        return {"width": 0, "height": 0, "boxes": [], "lines": []}
    captions = {node: _format_node_caption(node, labels) for node in nodes}
    sizes = {node: _estimate_box_size(caption) for node, caption in captions.items()}
    layout = compute_layout(sizes, {node: node.sort_key[:2] for node in nodes}, endpoints, gap=11)
    boxes = [
        [str(node), captions[node], x, layout.height - y, *sizes[node]] for node, (x, y) in layout.node_centers.items()
    ]
    lines = []
    for (edge, effect), points in zip(paths.items(), layout.edge_paths, strict=True):
        svg_points = ([0, layout.height] + points * [1, -1]).round(1).tolist()
        lines.append([str(edge.source), str(edge.reader.node), edge.reader.site, effect, svg_points])
    return {"width": layout.width, "height": layout.height, "boxes": boxes, "lines": lines}


def _format_node_caption(node: Component, labels: Mapping[str, str]) -> str:
    name = f"{node.layer}.{node.index}" if node.site == "head" else str(node)
    return f"{name} {labels.get(str(node), '')[:MAX_LABEL_LENGTH]}".strip()


def _estimate_box_size(caption: str) -> tuple[float, float]:
    """Estimate the width and height in pixels of a box around `caption`. CJK characters are about twice as wide."""
    wide_character_count = sum(ord(character) > 0x2E80 for character in caption)
    return 6.5 * len(caption) + 6 * wide_character_count + 10, 16
