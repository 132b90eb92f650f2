"""Converts search results to `Circuit` objects, and computes their `faithfulness` and `evidence` fields."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ..components import Member
from ..config.notes import attach_notes
from ..patching.roles import get_head_role_labels
from ..prompts.position_rules import PositionRules
from ..results.circuit_scope import CircuitScope
from ..runtime.stopping import get_stop_reason, run_until_stopped
from .circuit import Circuit
from .connectivity import compute_connectivity
from .evidence import Evidence, measure_controls
from .faithfulness import Faithfulness
from .removal_effects import measure_removal_effects
from .scoring import CircuitScorer
from .selection import SearchResult


def build_circuits(
    scorer: CircuitScorer,
    results_by_criterion: Sequence[Sequence[SearchResult]],
    position_rules: PositionRules | None,
    method: str,
    sample: str,
    seed: int,
) -> list[Circuit]:
    """Return the first seed's circuit for each criterion, evaluated by `scorer`.

    The other seeds determine only `Evidence.stability`. On timeout or interrupt, `faithfulness` is still computed,
    but `evidence` is omitted because it requires many more forward passes.
    """
    runner = scorer.runner
    scope = scorer.scope
    build_circuit = partial(
        Circuit,
        layers=CircuitScope.from_dimensions(
            runner.dimensions, scope.level, scope.layers, runner.ablation, (), None
        ).layers,
        hosts=tuple(map(str, runner.dimensions.features)) if scope.level_properties.needs_dictionaries else (),
        ablation=runner.corpus_means or runner.ablation,
        position_rules=position_rules,
    )
    circuits = []
    for result, *other_results in results_by_criterion:
        notes = list(result.notes)
        for other_seed, other_result in enumerate(other_results, seed + 1):
            notes += [f"With seed {other_seed}: {note}" for note in other_result.notes]
        faithfulness = attach_notes(Faithfulness.from_subset(scorer, result.members, sample, seed), notes)
        members = [scorer.members[index] for index in result.members]
        circuits.append(build_circuit(members, scope.level, faithfulness))
    add_evidence = partial(_add_evidence, scorer, circuits, results_by_criterion, method, sample, seed)
    return run_until_stopped(add_evidence) or [replace(circuit, stop_reason=get_stop_reason()) for circuit in circuits]


def _add_evidence(
    scorer: CircuitScorer,
    circuits: Sequence[Circuit],
    results_by_criterion: Sequence[Sequence[SearchResult]],
    method: str,
    sample: str,
    seed: int,
) -> list[Circuit]:
    """Return `circuits` with `evidence` set: control experiments, removal effects, head types and connectivity."""
    runner = scorer.runner
    all_nodes = list(dict.fromkeys(node for circuit in circuits for node in circuit.nodes))
    head_types = get_head_role_labels(runner.model, all_nodes)
    connectivity = compute_connectivity(runner, scorer.scope, circuits)
    evaluated_circuits = []
    for results, circuit, connectivity_fields in zip(results_by_criterion, circuits, connectivity, strict=True):
        result = results[0]
        clusters = circuit.provenance and circuit.provenance.clusters
        sizing_losses = result.sizing_losses if clusters and clusters.by_template else None
        evidence = Evidence(
            method,
            behaviour={node: head_types[node] for node in circuit.nodes if node in head_types},
            stability=_compute_selection_frequencies(scorer, circuit, results),
            **result.evidence_fields,
            **measure_controls(scorer, result.members, result.order, result.attributions, sample, seed),
            **measure_removal_effects(scorer, result.members, sizing_losses, seed),
            **connectivity_fields,
        )
        evaluated_circuits.append(replace(circuit, evidence=evidence))
    return evaluated_circuits


def _compute_selection_frequencies(
    scorer: CircuitScorer, circuit: Circuit, results: Sequence[SearchResult]
) -> dict[Member, float]:
    """Return the fraction of `results` that contain each member of `circuit`, or an empty dict for a single seed."""
    if len(results) == 1:
        return {}
    counts = {scorer.members[index]: sum(index in result.members for result in results) for index in results[0].members}
    return {member: counts[member] / len(results) for member in circuit}
