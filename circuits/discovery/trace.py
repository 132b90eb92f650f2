"""Finds a head circuit by iterated path patching, from the logits back to the input.

1. Path-patch each candidate sender into the current receivers, which are initially the logits.
2. Select the senders whose absolute effect is at least `threshold`.
3. Defer a sender to a later stage if its effect through the other new senders is larger.
4. Use the q, k and v inputs of the new heads with a positive effect as the next receivers, and repeat.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Float
lazy from plotly.graph_objects import Figure

from ..components import Component, Edge, Member
from ..engine import ActivationSource, Scope, TaskRunner, enforce_full_precision, get_task_runner
from ..patching.effects import Effects
from ..patching.paths import measure_path_effects
from ..patching.roles import get_head_role_labels
from ..prompts.task import Task
from ..results.base import Result
from ..results.gap_validation import check_significant_gap
from ..results.provenance import Provenance
from .circuit import Circuit
from .faithfulness import Faithfulness
from .scoring import CircuitScorer
lazy from ..plots.circuit import plot_trace

INPUT = Component("input")


@dataclass(frozen=True, repr=False, eq=False)
class Trace(Result):
    """The heads and paths that `trace_paths` selected.

    Attributes:
        circuit: The selected heads, with their in-sample faithfulness.
        stages: The heads by stage. `stages[0]` sends to the logits, `stages[1]` to those heads, and so on.
        paths: The noising effect of each edge. Such an edge includes paths through MLPs, but not through other heads.
        behaviour: Each head's type on random text, from `head_roles`.

    Example:
        >>> circuits.trace_paths(model, task, threshold=0.1).stages
        ((a1.h2,), (a0.h1,))
    """

    circuit: Circuit
    stages: tuple[tuple[Component, ...], ...]
    paths: Effects
    behaviour: dict[Member, str] = field(default_factory=dict)
    PER_PAIR: ClassVar = ("circuit", "paths")
    TERMS = ("head", "edge", "effect", "interval")

    @property
    def edges(self) -> list[Edge]:
        """The edges of `paths`."""
        return [member for member in self.paths.members if isinstance(member, Edge)]

    @property
    def provenance(self) -> Provenance:
        """The provenance of `paths`."""
        return self.paths.provenance

    def to_frame(self) -> pd.DataFrame:
        """Return one row per edge, with its effect and the stage of its source."""
        stage_by_head = {head: stage for stage, heads in enumerate(self.stages, 1) for head in heads}
        input_stage = len(self.stages) + 1
        return self.paths.to_frame().assign(stage=[stage_by_head.get(edge.source, input_stage) for edge in self.edges])

    def plot(self) -> Figure:
        """Plot the heads and edges as a graph."""
        return plot_trace(self)

    def findings(self) -> list[str]:
        """Return sentences that list each stage, and state the faithfulness and the setup."""
        labels = {head: f"{head} (on random text: {head_type})" for head, head_type in self.behaviour.items()}
        stage_sentences = [
            f"Stage {stage}: {', '.join(labels.get(head, str(head)) for head in heads)}."
            for stage, heads in enumerate(self.stages, 1)
        ]
        return [*stage_sentences, *self.circuit.findings()[:1], f"{self.provenance}."]


@enforce_full_precision
def trace_paths(model: Any, task: Task, *, threshold: float = 0.04, max_stages: int = 6, seed: int = 0) -> Trace:
    """Find heads by path patching into the logits, then into the q, k and v inputs of each stage's heads.

    Heads with a negative effect are selected but not used as receivers, since their paths would cancel those of the
    positive heads. Senders whose effects are individually below `threshold` are missed, as are backup heads.

    Args:
        model: A TransformerLens model.
        task: The pairs, all of which are used for both selection and evaluation.
        threshold: The minimum absolute noising effect through one input type (q, k or v), as a fraction of the gap.
        max_stages: The maximum number of stages.
        seed: The bootstrap seed.

    Returns:
        The stages, the edge effects, and the circuit with its in-sample faithfulness.

    Raises:
        ValueError: An argument is not positive, the gap is not significant, or no head reaches `threshold`.

    Example:
        >>> circuits.trace_paths(model, task, threshold=0.1).edges
        [a1.h2->logits, a0.h1->a1.h2<v>, input->a0.h1<v>]
    """
    if not (threshold > 0 and max_stages >= 1):
        raise ValueError(f"threshold is {threshold!r} and max_stages is {max_stages!r}, but both must be above 0.")
    runner = get_task_runner(model, task)
    task.require_pairs("trace_paths")
    task.require_logit_metric("trace_paths")
    check_significant_gap(runner)
    provenance = Provenance.from_runner(runner, "noise", "corrupt", seed, threshold=threshold)
    candidates = [INPUT, *runner.dimensions.list_components("head")]
    stages: list[tuple[Component, ...]] = []
    edge_changes: dict[Edge, np.ndarray] = {}
    peak_effects: dict[Component, float] = {}  # each sender's effect of largest magnitude
    receiver_groups = [[Component("logits")]]
    while receiver_groups and len(stages) < max_stages:
        for receivers in receiver_groups:
            sender_effects = _select_senders(runner, candidates, receivers, threshold)
            edge_changes |= _select_edges(runner, list(sender_effects), receivers, threshold)
            for sender, effect in sender_effects.items():
                if abs(effect) > abs(peak_effects.get(sender, 0)):
                    peak_effects[sender] = effect
        visited = {INPUT, *(head for stage in stages for head in stage)}
        new_heads = sorted(peak_effects.keys() - visited, key=lambda head: -abs(peak_effects[head]))
        new_heads = _drop_deferred_heads(runner, new_heads, peak_effects, threshold)
        if new_heads:
            stages.append(tuple(new_heads))
        receiver_groups = _build_receiver_groups(new_heads, peak_effects)

    heads = [head for stage in stages for head in stage]
    if not heads:
        raise ValueError(f"No head's path to the logits has an effect of at least {threshold}. Lower the threshold.")
    scorer = CircuitScorer(runner, Scope("head"), heads)
    faithfulness = Faithfulness.from_subset(scorer, range(len(heads)), "in-sample", seed)
    changes = np.array(list(edge_changes.values()))
    paths = Effects.from_metric_changes(runner, "path", list(edge_changes), changes, provenance)
    return Trace(Circuit(heads, "head", faithfulness), tuple(stages), paths, get_head_role_labels(model, heads))


def _drop_deferred_heads(
    runner: TaskRunner, heads: Sequence[Component], effects: dict[Component, float], threshold: float
) -> list[Component]:
    """Return `heads` without those whose indirect effect via the other `heads` exceeds their effect in `effects`."""
    indirect_effects = [
        _select_senders(runner, heads, receivers, threshold) for receivers in _build_receiver_groups(heads, effects)
    ]
    return [head for head in heads if all(abs(group.get(head, 0)) <= abs(effects[head]) for group in indirect_effects)]


def _build_receiver_groups(heads: Sequence[Component], effects: dict[Component, float]) -> list[list[Component]]:
    """Return the q inputs, the k inputs and the v inputs of the `heads` with positive `effects`."""
    positive_heads = [head for head in heads if effects[head] > 0]
    return [[Component(site, head.layer, head.index) for head in positive_heads] for site in "qkv" if positive_heads]


def _measure_noising_paths(runner: TaskRunner, paths: Sequence[Any]) -> Float[np.ndarray, "path pair"]:
    """Return the metric change from noising each (senders, receivers) tuple of `paths`, with MLPs recomputed."""
    return measure_path_effects(runner, paths, ActivationSource.CLEAN, ActivationSource.CORRUPT, True)


def _select_senders(
    runner: TaskRunner, candidates: Sequence[Component], receivers: Sequence[Component], threshold: float
) -> dict[Component, float]:
    """Return the `candidates` whose absolute path effect on `receivers` is at least `threshold`, with that effect."""
    dimensions = runner.dimensions
    upstream_count = max(map(dimensions.count_upstream_sources, receivers))
    senders = [source for source in candidates if dimensions.source_indices[source] < upstream_count]
    effects = _measure_noising_paths(runner, [([sender], receivers) for sender in senders]).mean(1) / runner.gap
    return {sender: float(effect) for sender, effect in zip(senders, effects, strict=True) if abs(effect) >= threshold}


def _select_edges(
    runner: TaskRunner, senders: Sequence[Component], receivers: Sequence[Component], threshold: float
) -> dict[Edge, np.ndarray]:
    """Return the per-pair metric changes of selected edges from `senders` to `receivers`.

    An edge is selected if it is its sender's strongest, or its absolute effect is at least `threshold` / 2.
    """
    dimensions = runner.dimensions
    edges = [
        Edge(sender, receiver)
        for sender in senders
        for receiver in receivers
        if dimensions.source_indices[sender] < dimensions.count_upstream_sources(receiver)
    ]
    changes = _measure_noising_paths(runner, [([edge.source], [edge.reader]) for edge in edges])
    magnitudes = dict(zip(edges, np.abs(changes.mean(1) / runner.gap), strict=True))
    max_magnitudes = {sender: max(magnitudes[edge] for edge in edges if edge.source == sender) for sender in senders}
    return {
        edge: change
        for edge, change in zip(edges, changes, strict=True)
        if magnitudes[edge] >= min(max_magnitudes[edge.source], threshold / 2)
    }
