"""Selects circuit members: ranks them on the training pairs, then prunes the ranking on the validation pairs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float

from ..components import Ablation
from ..config import emit_warning
from ..engine import Scope, TaskRunner
from ..prompts.pairs import PromptPair
from ..prompts.task import Task
from ..results.gap_validation import check_base_gap, check_significant_gap, has_significant_gap
from ..results.statistics import is_consistent_with_zero
from ..runtime.stopping import run_until_stopped
from .criteria import Criterion, ScoredCircuit
from .evidence import find_opposing_members
from .pruning import find_minimal_circuit
from .ranking_methods import (
    build_training_set,
    compute_initial_attributions,
    learn_member_rankings,
    rank_members_by_acdc,
    rank_members_by_gradient,
)
from .removal_effects import RemovalLosses
from .scoring import CircuitScorer, Indices

DEFAULT_MAX_SIZE = 1000  # head and node circuits have no default limit
RankedMembers = tuple[list[Indices], Float[np.ndarray, " member"]]
"""One member ranking per criterion, and each member's mean attribution."""


@dataclass(frozen=True)
class SearchResult:
    """The circuit for one criterion on one split. `members` and `order` index the members of the scope."""

    members: Indices
    order: Indices
    attributions: Float[np.ndarray, " member"]
    evidence_fields: dict[str, Any]  # the fields of `Evidence` that are measured on the validation pairs
    sizing_losses: RemovalLosses | None  # None after a timeout or interrupt
    notes: tuple[str, ...] = ()  # the warnings that apply only to this circuit


@dataclass(frozen=True)
class CircuitSearch:
    """The settings that all splits and criteria of one `find_circuits` call have in common."""

    get_runner: Callable[[Task], TaskRunner]
    task: Task  # before splitting
    scope: Scope
    method: str
    max_size: int | None
    is_in_sample: bool
    ablation: Ablation

    def run_splits(
        self, criteria: Sequence[Criterion], splits: Sequence[Sequence[Task]], seed: int
    ) -> list[list[SearchResult]]:
        """Run the search on each of `splits`, and return the results indexed by split and then by criterion.

        The first two tasks of a split are its training and validation sets. On timeout or interrupt, splits after the
        first can be omitted.
        """
        rankings = self._rank_members(criteria, [split[0] for split in splits], seed)
        prune_first_split, *prune_other_splits = (
            partial(self._prune_rankings, criteria, split[1], *ranking)
            for split, ranking in zip(splits, rankings, strict=False)
        )
        return [prune_first_split(), *filter(None, map(run_until_stopped, prune_other_splits))]

    def _rank_members(self, criteria: Sequence[Criterion], tasks: Sequence[Task], seed: int) -> list[RankedMembers]:
        """Return the member rankings for each of `tasks`, using the seed `seed + i` for the task at index `i`."""
        # A mean or a resampled activation depends on all pairs of the runner, so a union would change it.
        if self.method == "mask" and self.ablation in ("corrupt", "zero"):
            return self._rank_by_mask(criteria, tasks, seed)
        rank_first_task, *rank_other_tasks = (
            partial(self._rank_task, criteria, task, seed + offset) for offset, task in enumerate(tasks)
        )
        return [rank_first_task(), *filter(None, map(run_until_stopped, rank_other_tasks))]

    def _rank_by_mask(self, criteria: Sequence[Criterion], tasks: Sequence[Task], seed: int) -> list[RankedMembers]:
        """Learn member rankings for all `tasks` with one scorer, to reuse base runs and batch forward passes."""
        merged_task, indices_by_task = _merge_tasks(tasks)
        scorer = self._build_scorer(merged_task)
        attributions = compute_initial_attributions(scorer.runner, self.scope)
        searches = [
            (build_training_set(scorer.runner, seed + offset, pair_indices), criterion.max_error is not None)
            for offset, pair_indices in enumerate(indices_by_task)
            for criterion in criteria
        ]
        orders = iter(learn_member_rankings(scorer, attributions, searches))
        return [
            ([next(orders) for _ in criteria], attributions[:, pair_indices].mean(1, dtype=float))
            for pair_indices in indices_by_task
        ]

    def _rank_task(self, criteria: Sequence[Criterion], task: Task, seed: int) -> RankedMembers:
        """Return one member ranking per criterion for `task`. EAP-IG and ACDC rankings are criterion-independent."""
        if self.method == "mask":
            return self._rank_by_mask(criteria, [task], seed)[0]
        scorer = self._build_scorer(task)
        attributions = compute_initial_attributions(scorer.runner, self.scope, self.method)
        order = rank_members_by_gradient(attributions) if self.method == "gradient" else rank_members_by_acdc(scorer)
        return [order] * len(criteria), attributions.mean(1, dtype=float)

    def _build_scorer(self, ranking_task: Task) -> CircuitScorer:
        """Return a scorer on `ranking_task`, or raise `ZeroGapError` if the task has no significant gap."""
        runner = self.get_runner(ranking_task)
        scorer = CircuitScorer(runner, self.scope)
        _ = scorer.full_metric  # records the required hook sites during the first base runs
        if self.ablation != "corrupt":
            check_ablation_gap(scorer)
            return scorer
        if not has_significant_gap(runner):  # the gap may still be significant on all pairs
            check_significant_gap(self.get_runner(self.task))
        check_base_gap(runner)
        return scorer

    def _prune_rankings(
        self,
        criteria: Sequence[Criterion],
        sizing_task: Task,
        orders: list[Indices],
        attributions: Float[np.ndarray, " member"],
    ) -> list[SearchResult]:
        """Prune each ranking in `orders` to a locally minimal circuit, on the validation set `sizing_task`."""
        scorer = CircuitScorer(self.get_runner(sizing_task), self.scope)
        max_size = self.max_size or (
            len(attributions) if scorer.level_properties.has_node_members else DEFAULT_MAX_SIZE
        )
        results = []
        for criterion, order in zip(criteria, orders, strict=True):
            circuit, sizing_losses = find_minimal_circuit(scorer, order, criterion, max_size, self.is_in_sample)
            notes = () if circuit.meets_criterion else (_describe_unmet_criterion(circuit, max_size),)
            for note in notes:
                emit_warning(note)
            evidence_fields = {
                **asdict(criterion),
                "band": circuit.acceptance_interval,
                "sizing": circuit.criterion_value,
                "reached": circuit.meets_criterion,
                "opposing": run_until_stopped(partial(find_opposing_members, scorer, circuit.members, attributions)),
            }
            results.append(SearchResult(circuit.members, order, attributions, evidence_fields, sizing_losses, notes))
        return results


def check_ablation_gap(scorer: CircuitScorer) -> None:
    """Check the gap between the full model and the empty circuit, for an ablation other than the corrupt prompts.

    A gap within rounding error raises `ZeroGapError`, and one within sampling error emits a warning.
    """
    if is_consistent_with_zero(scorer.gaps, scorer.runner.clusters):
        emit_warning(
            f"With ablation={scorer.ablation!r}, the gap between the full model and the empty circuit is not "
            f"significantly different from 0 on {len(scorer.runner)} ranking pairs, so the search may fit noise. "
            "Add pairs, or use another ablation."
        )


def _merge_tasks(tasks: Sequence[Task]) -> tuple[Task, list[list[int]]]:
    """Return the multiset union of `tasks`, and the indices of each task's pairs in it."""
    if len(tasks) == 1:
        return tasks[0], [list(range(len(tasks[0])))]
    pairs: list[PromptPair] = []
    indices_by_prompts: dict[object, list[int]] = defaultdict(list)
    indices_by_task = []
    for task in tasks:
        task_indices: dict[int, None] = {}  # an ordered set
        for pair in task:
            candidates = indices_by_prompts[pair.clean, pair.corrupt]
            matches = (index for index in candidates if index not in task_indices and pairs[index] == pair)
            pair_index = next(matches, len(pairs))
            if pair_index == len(pairs):
                candidates.append(pair_index)
                pairs.append(pair)
            task_indices[pair_index] = None
        indices_by_task.append(list(task_indices))
    return tasks[0].replace(pairs=pairs, position_rules=tasks[0].position_rules), indices_by_task


def _describe_unmet_criterion(circuit: ScoredCircuit, max_size: int) -> str:
    """Return the warning for a search whose best `circuit` does not meet its criterion."""
    criterion = circuit.criterion
    prefix = f"No circuit of at most {max_size} {circuit.scorer.level}s reached"
    if criterion.max_error is None:
        return (
            f"{prefix} the target {criterion.target}. The closest circuit is returned, with an explained effect of "
            f"{circuit.criterion_value:.3f}. Increase max_size, or decrease target."
        )
    return (
        f"{prefix} an error of {criterion.max_error}. The closest circuit is returned, with a per-prompt error of "
        f"{circuit.criterion_value:.3g}. Increase max_size or max_error."
    )
