"""Define the widget for a head circuit on a task."""

from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from typing import Any, ClassVar

import traitlets

from .. import config
from ..attention_analysis.explanation import AttentionExplanation
from ..components import Component, convert_to_name_list, parse_components, parse_member
from ..discovery.circuit import Circuit
from ..discovery.faithfulness import Faithfulness
from ..engine import AblationArgument, CorpusMeans, enforce_full_precision, resolve_ablation
from ..model_dimensions import ModelDimensions
from ..patching.component_selection import resolve_layers
from ..patching.effects import Effects
from ..prompts.task import Task
from .link_explanation import check_token_index
from .model_state import ModelState
from .synced_widget import SyncedWidget, bundle_modules
from .view import DEFERRABLE_FIELDS, Selection, ViewBuilder

PAIRED_ABLATIONS = ("corrupt", "mean", "zero")  # those that the explorer can apply to a single pair


class Explorer(SyncedWidget):
    """A Jupyter widget for inspecting attention heads and editing a head circuit. `explore` creates it.

    Python holds the authoritative state, so setting an attribute updates the display. An invalid value raises a
    `ValueError`.

    Attributes:
        node: The name of the selected head or MLP, `"input"` or `"logits"`.
        head: `node` if it is a head, and otherwise None.
        prompt: The index of the displayed pair.
        query: The index of the token whose attention is displayed, including BOS. It is -1 for the last token.
        key: The index of the token for which that attention is explained, or None.
        labels: The user's label for each node name.
        circuit: The current `Circuit`. It can be set to a circuit or to a list of head names.
        faithfulness: The in-sample `Faithfulness` of `circuit`, keyed by model label. Read-only.
        effects: The exact `Effects` of all heads, keyed by model label. Read-only.
        explanation: The `AttentionExplanation` from `query` to `key`, keyed by model label. Read-only.

    Example:
        >>> explorer = circuits.explore(model, task[:4], ["a0.h1"])
        >>> explorer.head = (1, 2)
        >>> explorer.head
        'a1.h2'
    """

    INPUT_TRAITS = tuple(field.name for field in fields(Selection))
    DEPENDENT_TRAITS: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "node": ("versus",),
        "prompt": ("custom_prompts", "key"),
        "custom_prompts": ("key",),
        "query": ("key",),
        "key": ("versus",),
    }
    SLOW_FIELDS = tuple(DEFERRABLE_FIELDS)
    _esm = bundle_modules("widget.js")
    # `Selection` documents the input traits.
    node = traitlets.Any("")
    members = traitlets.List[str]()
    prompt = traitlets.Int(0)
    custom_prompts = traitlets.List[str]()
    query = traitlets.Int(-1)
    key = traitlets.Any(None)
    versus = traitlets.Any(None)
    exact_edges_node = traitlets.Unicode("")
    labels = traitlets.Dict()
    layers = traitlets.Tuple(default_value=None, allow_none=True)
    ablation = traitlets.Unicode("corrupt")

    def __init__(
        self, models: Mapping[str, Any], task: Task, circuit: Any, task_ablation: AblationArgument, seed: int
    ) -> None:
        self._task = task
        self._task_ablation = resolve_ablation(task, task_ablation)
        self._means = task_ablation if isinstance(task_ablation, CorpusMeans) else None
        self._dimensions = ModelDimensions.from_model(next(iter(models.values())))
        inputs = self._get_circuit_inputs([] if circuit is None else circuit)
        self._view_builder = ViewBuilder(models, task, task_ablation, seed)
        if circuit is None:
            inputs["members"] = list(map(str, self._get_first_state().select_initial_heads()))
        super().__init__(node=self._get_first_state().screened_effects.top(1).index[0], **inputs)
        self.prompt = self._view_builder.sort_pairs_by_error(self._get_selection().build_circuit())[0]
        self._connect(["head_type"])

    @property
    def head(self) -> str | None:
        """The name of the selected head, or None if `node` is not a head. Assigning a head selects it.

        Raises:
            ValueError: If the assigned name is not a head of the model.

        Example:
            >>> explorer = circuits.explore(model, task[:4], ["a0.h1"])
            >>> explorer.node = "m0"
            >>> explorer.head is None
            True
        """
        return self.node if self._get_selection().component.site == "head" else None

    @head.setter
    def head(self, name: Any) -> None:
        (self.node,) = self._parse_head_names([name])

    @property
    def circuit(self) -> Circuit:
        """The current circuit, with the user's labels and the first model's strongest paths.

        Assigning a circuit also sets the layers and the ablation, and merges its labels into `labels`.

        Raises:
            ValueError: If an assigned member is not a head of the model, has a position, or is outside the layers.

        Example:
            >>> explorer = circuits.explore(model, task[:4], ["a0.h1"])
            >>> explorer.circuit |= ["a1.h2"]
            >>> [str(head) for head in explorer.circuit]
            ['a0.h1', 'a1.h2']
        """
        self._wait_for_pending_edits()
        with self._lock:
            circuit = self._get_selection().build_circuit()
            state = self._get_first_state()
            paths = {edge: effect / state.path_scale for edge, effect in state.select_paths(list(circuit)).items()}
            return replace(circuit, paths=paths, ablation=self._means or circuit.ablation)

    @circuit.setter
    def circuit(self, circuit: Any) -> None:
        self._wait_for_pending_edits()
        inputs = self._get_circuit_inputs(circuit)
        with self._lock:
            inputs["labels"] = self.labels | inputs["labels"]
            with self._defer_updates():
                for name, value in inputs.items():
                    setattr(self, name, value)
            self._publish_update()

    @property
    @config.settings(distributed=False)
    @enforce_full_precision
    def effects(self) -> dict[str, Effects]:
        """The exact effect of every head, keyed by model label. The first access runs a full sweep for each model.

        On pairs it is the denoising effect, as a fraction of the gap. On an unpaired task it is the decrease in the
        metric under the ablation.

        Example:
            >>> circuits.explore({"dense": model}, task[:4], ["a0.h1"]).effects["dense"].names[:2]
            ('a0.h0', 'a0.h1')
        """
        with self._lock:
            self._refresh_measurements()
            return {label: state.exact_effects for label, state in self._view_builder.model_states.items()}

    @property
    @config.settings(distributed=False)
    @enforce_full_precision
    def faithfulness(self) -> dict[str, Faithfulness]:
        """The faithfulness of the current circuit, keyed by model label.

        It is in-sample, because the circuit was selected on these pairs. Use `evaluate` on held-out pairs to check it.

        Example:
            >>> circuits.explore({"dense": model}, task[:4], ["a0.h1", "a1.h2"]).faithfulness["dense"].size
            2
        """
        self._wait_for_pending_edits()
        with self._lock:
            self._refresh_measurements()
            return self._view_builder.evaluate_circuit(self._get_selection().build_circuit())

    @property
    @config.settings(progress=False, distributed=False)
    @enforce_full_precision
    def explanation(self) -> dict[str, AttentionExplanation]:
        """The displayed results of `explain_attention`, keyed by model label. Their positions exclude BOS.

        The dictionary is empty if `key` or `head` is None.

        Raises:
            ValueError: If `key` comes after `query`, or the head's score has no exact decomposition.

        Example:
            >>> explorer = circuits.explore({"dense": model}, task[:4], ["a0.h1"])
            >>> explorer.head, explorer.key = "a1.h2", 0
            >>> explorer.explanation["dense"].key_terms.idxmax()
            'input'
        """
        self._wait_for_pending_edits()
        with self._lock:
            self._refresh_measurements()
            explanations = self._view_builder.explain_links(self._get_selection())
            return {label: explanation.get_result() for label, explanation in explanations.items()}

    @traitlets.validate("node")
    def _validate_node(self, proposal: Any) -> str:
        node = parse_member(proposal.value)
        self._dimensions.check_members([node])
        if node != Component("logits") and node not in self._dimensions.source_indices:
            raise ValueError(f'node is {node}, but it must be a head, an MLP, "input" or "logits", with no position.')
        return str(node)

    @traitlets.validate("key", "versus")
    def _validate_token_index(self, proposal: Any) -> int | None:
        return check_token_index(proposal.trait.name, proposal.value)

    @traitlets.validate("custom_prompts")
    def _validate_custom_prompts(self, proposal: Any) -> list[str]:
        if len(proposal.value) not in (0, 2):
            raise ValueError(f"custom_prompts is {proposal.value!r}, but it must be [clean, corrupt] or empty.")
        if any(proposal.value[1:]) and not self._task.is_paired:
            raise ValueError('custom_prompts has a corrupt prompt, but the task is unpaired. Use [prompt, ""].')
        return proposal.value

    @traitlets.validate("prompt")
    def _validate_prompt(self, proposal: Any) -> int:
        if not 0 <= proposal.value < len(self._task):
            raise ValueError(f"prompt is {proposal.value}, but the pair indices are 0 to {len(self._task) - 1}.")
        return proposal.value

    @traitlets.validate("labels")
    def _validate_labels(self, proposal: Any) -> dict[str, str]:
        labels = {parse_member(name): str(label) for name, label in proposal.value.items() if label}
        self._dimensions.check_members(labels)
        return {str(node): label for node, label in labels.items()}

    @traitlets.validate("ablation")
    def _validate_ablation(self, proposal: Any) -> str:
        self._check_ablation(proposal.value)
        return proposal.value

    @traitlets.validate("members")
    def _validate_members(self, proposal: Any) -> list[str]:
        return self._parse_head_names(proposal.value, self.layers)

    def _get_first_state(self) -> ModelState:
        return next(iter(self._view_builder.model_states.values()))

    def _get_selection(self) -> Selection:
        return Selection(**self._get_inputs())

    def _get_circuit_inputs(self, names: Any) -> dict[str, Any]:
        """Return the trait values for `names`, a `Circuit` or head names, in a valid assignment order."""
        names = names if isinstance(names, Circuit) else convert_to_name_list(names)
        self._parse_head_names(names)
        circuit = names if isinstance(names, Circuit) else Circuit(names)
        ablation = circuit.ablation
        if not self._task.is_paired:  # "corrupt" is the default of a `Circuit`, which `evaluate` replaces too
            ablation = self._task_ablation if ablation == "corrupt" else resolve_ablation(self._task, ablation)
        self._check_ablation(ablation)
        if circuit.means_digest and circuit.means_digest != (self._means and self._means.compute_digest()):
            raise ValueError(
                "The circuit was found with other means than the explorer's. Call explore with them as ablation=."
            )
        layers = resolve_layers(self._dimensions, circuit.layers)
        members = self._parse_head_names(circuit, layers)
        return {"labels": circuit.labels, "layers": layers, "ablation": ablation, "members": members}

    def _check_ablation(self, ablation: str) -> None:
        """Raise a `ValueError` if the circuit cannot use `ablation`. An unpaired task has one for all measurements."""
        supported_names = PAIRED_ABLATIONS if self._task.is_paired else (self._task_ablation,)
        if ablation not in supported_names:
            raise ValueError(
                f"The ablation is {ablation!r}, but the explorer supports only {', '.join(map(repr, supported_names))} "
                "here. Select one with Circuit(circuit, ablation=...), or use evaluate."
            )

    def _parse_head_names(self, names: Any, layers: Collection[int] | None = None) -> list[str]:
        """Return the canonical form of `names`. Raise a `ValueError` unless each is a head in `layers`."""
        heads = parse_components(names, ("head",), "explored")
        self._dimensions.check_members(heads)
        if positional_heads := [head for head in heads if head.position]:
            raise ValueError(
                f"{positional_heads[0]} has a position, but the explorer toggles heads at all positions. "
                "Use circuit.nodes."
            )
        if layers is not None and (excluded_heads := [head for head in heads if head.layer not in layers]):
            raise ValueError(
                f"{excluded_heads[0]} is outside the circuit's layers {list(layers)}, so it is never ablated. "
                "Set explorer.circuit to a circuit whose layers include it."
            )
        return list(map(str, heads))

    def _refresh_measurements(self) -> None:
        self._view_builder.refresh_stale_states()

    def _build_view(self, deferred_fields: Collection[str]) -> dict[str, Any]:
        return self._view_builder.build_view(self._get_selection(), deferred_fields)

    def _apply_edit(self, edit: Mapping[str, Any]) -> None:
        """Apply `edit` to the traits. Its `members` and `labels` are deltas, so a stale page cannot overwrite state."""
        super()._apply_edit(edit)
        if "members" in edit:
            is_member = dict.fromkeys(self.members, True) | edit["members"]
            self.members = [name for name in is_member if is_member[name]]
        if "labels" in edit:
            self.labels = self.labels | edit["labels"]
