"""Reduces a ranking to a locally minimal circuit.

1. Find the shortest prefix of the ranking, on a grid of sizes, that meets the criterion.
2. Remove members in batches, in the order that mask gradients predict. Each batch is verified exactly.
3. Remove single members until every removal from the final circuit has been evaluated and violates the criterion.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from jaxtyping import Float

from .. import config
from ..runtime.stopping import run_until_stopped
from .criteria import Criterion, ScoredCircuit
from .curves import build_size_grid
from .removal_effects import RemovalLosses
from .scoring import CircuitScorer, Indices

EvaluateFn = Callable[[Sequence[Indices]], list[ScoredCircuit]]
MetricChanges = Float[np.ndarray, "member pair"]
COARSE_STRIDE = 4  # in grid points
ALTERNATIVE_COUNT = 12  # substitutions, and removals, to evaluate when a member makes the circuit overshoot
REMOVAL_BATCH_SIZE = 16


def find_minimal_circuit(
    scorer: CircuitScorer, order: Indices, criterion: Criterion, max_size: int, in_sample: bool
) -> tuple[ScoredCircuit, RemovalLosses | None]:
    """Return a locally minimal circuit that meets `criterion`, and the metric loss from each single removal.

    A GPU evaluates circuits speculatively, which changes the number of forward passes but not the result.
    On timeout or interrupt, return the smallest circuit accepted so far, and None instead of the losses.

    Args:
        scorer: The scorer on the validation pairs.
        order: Member indices by descending rank.
        criterion: The acceptance criterion.
        max_size: The longest prefix of `order` to evaluate. If no prefix meets `criterion`, the one with the
            smallest violation is returned unpruned.
        in_sample: Whether the reported faithfulness is also measured on the validation pairs.
    """
    cache: dict[bytes, ScoredCircuit] = {}
    with config.create_progress_bar("Sizing and pruning", None) as progress_bar:

        def evaluate_circuits(subsets: Sequence[Indices]) -> list[ScoredCircuit]:
            keys = [subset.tobytes() for subset in subsets]
            pending = {
                key: scorer.drop_dangling_edges(subset)
                for key, subset in zip(keys, subsets, strict=True)
                if key not in cache
            }
            metric_table = scorer.evaluate_subsets(list(pending.values()))
            for (key, members), metric_values in zip(pending.items(), metric_table, strict=True):
                cache[key] = ScoredCircuit(members, metric_values, scorer, criterion, in_sample)
            progress_bar.update(len(pending))
            return [cache[key] for key in keys]

        dense_limit = 32 if scorer.level_properties.has_node_members else 8
        sizes = build_size_grid(min(len(order), max_size), dense_limit, growth=1.08)
        prefix = _find_accepted_prefix(scorer, evaluate_circuits, order, sizes)
        result = run_until_stopped(partial(_prune_prefix, evaluate_circuits, prefix))
    if result is not None:
        return result
    accepted_circuits = [circuit for circuit in cache.values() if circuit.violation <= 0]
    return min(accepted_circuits, key=lambda circuit: (len(circuit.members), circuit.violation), default=prefix), None


def _prune_prefix(evaluate: EvaluateFn, circuit: ScoredCircuit) -> tuple[ScoredCircuit, RemovalLosses]:
    """Prune `circuit` if it meets its criterion, and return it with the metric loss from each single removal."""
    if circuit.violation <= 0:
        circuit, predicted_changes = _prune_members_by_gradient(evaluate, circuit)
        circuit = _prune_single_members(evaluate, circuit, predicted_changes)
    removals = evaluate(_list_leave_one_out_subsets(circuit.members))
    losses = [circuit.metric_values - removal.metric_values for removal in removals]
    loss_table = np.reshape(losses, (-1, len(circuit.metric_values)))
    return circuit, RemovalLosses(loss_table, circuit.scorer.gaps, circuit.scorer.runner.clusters)


def _find_accepted_prefix(
    scorer: CircuitScorer, evaluate: EvaluateFn, order: Indices, sizes: list[int]
) -> ScoredCircuit:
    """Return the first top-k circuit of the ranking `order` that meets the criterion, for k in `sizes`.

    A strided scan finds the last k whose circuit is insufficient, and a linear scan continues from that k. If no
    circuit meets the criterion, the circuit with the smallest `violation` is returned.
    """
    coarse_sizes = [*sizes[::COARSE_STRIDE], sizes[-1]]
    insufficient = []
    for circuit in scorer.map_subsets_lazily(evaluate, (order[:size] for size in coarse_sizes)):
        if not circuit.is_insufficient:
            break
        insufficient.append(circuit)
    else:
        return _select_min_violation_circuit(insufficient)

    best = insufficient[-1] if insufficient else circuit
    start_size = coarse_sizes[max(len(insufficient) - 1, 0)]
    fine_sizes = [size for size in sizes if size > start_size]
    prefixes = scorer.map_subsets_lazily(evaluate, (order[:size] for size in fine_sizes))
    for size, circuit in zip(fine_sizes, prefixes, strict=True):
        candidates = [best, circuit]
        has_skipped_interval = circuit.criterion_value > circuit.acceptance_interval[1] > best.criterion_value
        if circuit.violation > 0 and has_skipped_interval:
            substitutions = [np.append(order[: size - 1], member) for member in order[size:][:ALTERNATIVE_COUNT]]
            removals = _list_leave_one_out_subsets(order[:size])[-ALTERNATIVE_COUNT:]
            candidates += evaluate([*substitutions, *removals])
        best = _select_min_violation_circuit(candidates)
        if best.violation <= 0:
            break
    return best


def _prune_members_by_gradient(evaluate: EvaluateFn, circuit: ScoredCircuit) -> tuple[ScoredCircuit, MetricChanges]:
    """Remove batches of members from `circuit`, halving a batch until the exact result meets the criterion.

    Returns:
        The pruned circuit, and the first-order prediction of the metric change from removing each of its members.
    """
    scorer = circuit.scorer
    max_batch_size = max(len(circuit.members) // 4, 1)
    while True:
        predicted_changes = -scorer.compute_mask_gradients(circuit.members)
        removable = _predict_removable_indices(circuit, predicted_changes)[:max_batch_size]
        batch_sizes = [len(removable) >> shift for shift in range(len(removable).bit_length())]
        subsets = [np.delete(circuit.members, removable[:batch_size]) for batch_size in batch_sizes]
        for batch_size, candidate in zip(batch_sizes, scorer.map_subsets_lazily(evaluate, subsets), strict=True):
            if candidate.violation <= 0:
                break
            max_batch_size = batch_size // 2
        else:
            return circuit, predicted_changes
        circuit = candidate


def _predict_removable_indices(circuit: ScoredCircuit, changes: MetricChanges) -> list[int]:
    """Return indices into `circuit.members` whose joint removal meets the criterion if `changes` are additive.

    The indices are sorted by the error increase per removed member, including edges that a removal disconnects.
    """
    removed_counts = [
        len(circuit.members) - len(circuit.scorer.drop_dangling_edges(subset))
        for subset in _list_leave_one_out_subsets(circuit.members)
    ]
    increases = np.array([_compute_error_increase(circuit, circuit.add_metric_change(change)) for change in changes])
    removable = []
    prediction = circuit
    for index in np.argsort(increases / removed_counts, kind="stable").tolist():
        prediction = prediction.add_metric_change(changes[index])
        if prediction.violation > 0:
            break
        removable.append(index)
    return removable


def _prune_single_members(
    evaluate: EvaluateFn, circuit: ScoredCircuit, predicted_changes: MetricChanges
) -> ScoredCircuit:
    """Remove members from `circuit` one at a time, until every further removal violates the criterion."""
    changes = dict(zip(circuit.members.tolist(), predicted_changes, strict=True))
    measured_members = set[int]()  # their `changes` are exact, but possibly for a larger circuit

    def compute_priority(member: int) -> tuple[bool, bool, float]:
        violation = circuit.add_metric_change(changes[member]).violation
        return violation > 0, member in measured_members, violation

    queue = sorted(circuit.members.tolist(), key=compute_priority)
    while queue:
        batch, queue = queue[:REMOVAL_BATCH_SIZE], queue[REMOVAL_BATCH_SIZE:]
        previous = circuit
        subsets = [previous.members[previous.members != member] for member in batch]
        removals = dict(zip(batch, evaluate(subsets), strict=True))
        changes |= {member: removal.metric_values - previous.metric_values for member, removal in removals.items()}
        measured_members.update(batch)
        batch.sort(key=lambda member: _compute_error_increase(previous, removals[member]))
        circuit = _remove_members_greedily(
            evaluate, previous, [member for member in batch if removals[member].violation <= 0]
        )
        if circuit is not previous:
            queue = sorted(circuit.members.tolist(), key=compute_priority)
    return circuit


def _remove_members_greedily(evaluate: EvaluateFn, circuit: ScoredCircuit, candidates: list[int]) -> ScoredCircuit:
    """Remove `candidates` from `circuit` in order, skipping each removal that violates the criterion."""
    while candidates := [member for member in candidates if member in circuit.members]:
        subsets = [circuit.members[circuit.members != member] for member in candidates]
        for index, removal in enumerate(circuit.scorer.map_subsets_lazily(evaluate, subsets)):
            if removal.violation <= 0:
                circuit = removal
                candidates = candidates[index + 1 :]
                break
        else:
            break
    return circuit


def _select_min_violation_circuit(circuits: Sequence[ScoredCircuit]) -> ScoredCircuit:
    return min(circuits, key=lambda circuit: circuit.violation)


def _compute_error_increase(before: ScoredCircuit, after: ScoredCircuit) -> float:
    """Return the per-prompt error of `after` minus that of `before`."""
    scorer = before.scorer
    return float(scorer.compute_prompt_error(after.metric_values) - scorer.compute_prompt_error(before.metric_values))


def _list_leave_one_out_subsets(members: Indices) -> list[Indices]:
    return [np.delete(members, index) for index in range(len(members))]
