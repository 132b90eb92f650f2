"""Ranks one model's members on one task and computes their curves, by either protocol of `compare`.

1. Split the pairs into two halves, once per seed.
2. Rank the members on each half, by mask learning or by the magnitude of their effects.
3. Compute each ranking's curve on the opposite half.

With `ranking="prompt"` there is no split: each pair is ranked and evaluated separately.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from ..components import Direction, Level
from ..discovery.curves import Curve, build_size_grid, compute_curve
from ..discovery.mask_learner import TrainingSet
from ..discovery.ranking_methods import compute_initial_attributions, learn_member_rankings
from ..discovery.scoring import CircuitScorer
from ..engine import Scope, TaskRunner, allow_low_precision, get_task_runner
from ..patching.attribution import estimate_effects
from ..patching.component_selection import derive_positions, resolve_scope
from ..patching.sweep import get_base_and_source_runs, measure_component_effects
from ..prompts.splits import split_indices
from ..prompts.task import Task
from ..results.gap_validation import check_base_gap
from ..sites import LevelProperties, get_level_properties
from .size_ratios import Splits
from .split_curves import Bipartition, compute_split_curves


@dataclass(frozen=True)
class ComparisonProtocol:
    """The validated settings of one `compare` call."""

    level: Level
    method: str  # "mask" or "patching"
    ranking: str  # "task" or "prompt"
    direction: Direction  # of the patching that ranks heads and nodes
    split_count: int  # even, since each bipartition gives two splits
    seed: int

    @property
    def level_properties(self) -> LevelProperties:
        return get_level_properties(self.level)

    @property
    def description(self) -> str:
        """The name of the ranking method, as stored in `Comparison.method`."""
        if self.method == "mask":
            return "a learned mask"
        if self.level_properties.has_node_members:
            return f"exact patching ({self.direction})"
        return "integrated gradients" if self.level_properties.has_key_positions else "EAP-IG"

    def split_task(self, task: Task) -> list[Bipartition]:
        """Return one bipartition of `task` per seed: by template for `method="patching"`, and otherwise by pair."""
        if self.ranking == "prompt":
            return []
        by_template = self.method == "patching"
        seeds = range(self.seed, self.seed + self.split_count // 2)
        partitions = (split_indices(task.pairs, (1, 1), seed, by_template).partitions for seed in seeds)
        return [(first_half, second_half) for first_half, second_half in partitions]

    def derive_task_positions(self, model: Any, task: Task) -> Task:
        """Return `task` with the named positions that links require. Per-prompt rankings use token indices instead."""
        if self.ranking == "prompt":
            return task
        return derive_positions(model, task, self.level, False, is_search=True)[0]

    def measure_splits(self, model: Any, task: Task, bipartitions: list[Bipartition]) -> Splits:
        """Return two faithfulness curves for each of `bipartitions`. Raise `ZeroGapError` for a zero metric gap."""
        if self.method == "mask":
            with allow_low_precision():
                return self._compute_mask_learning_curves(get_task_runner(model, task), bipartitions)
        return self._compute_patching_curves(model, task, bipartitions)

    def _compute_mask_learning_curves(self, runner: TaskRunner, bipartitions: list[Bipartition]) -> Splits:
        """Learn a member ranking on each half of `bipartitions`, and compute its curve on the other half.

        All rankings use one `runner`, to reuse its base runs and attributions.
        """
        check_base_gap(runner)
        scope = self._resolve_scope(runner)
        scorer = CircuitScorer(runner, scope)
        sizes = build_size_grid(len(scorer.masks), 6, 1.35 if self.level_properties.has_node_members else 1.6)
        pools = runner.split_into_pools(range(len(runner)))
        searches = [
            (TrainingSet(half, pools, self.seed + offset), True)
            for offset, bipartition in enumerate(bipartitions)
            for half in bipartition
        ]
        orders = learn_member_rankings(scorer, compute_initial_attributions(runner, scope), searches)
        return compute_split_curves(scorer, bipartitions, orders, sizes, self.seed)

    def _compute_patching_curves(self, model: Any, task: Task, bipartitions: list[Bipartition]) -> Splits:
        """Rank members by absolute effect on each half of `bipartitions`, and compute each curve on the other half.

        If `ranking` is `"prompt"`, each pair is instead ranked and evaluated separately.
        """
        runner = get_task_runner(model, task)
        check_base_gap(runner)
        scope = self._resolve_scope(runner)
        changes = self._measure_metric_changes(runner, scope)
        members = scope.list_members(runner.dimensions)
        if self.ranking == "prompt":
            scorer = CircuitScorer(runner, scope, members)
            curve = compute_curve(scorer, _rank_members_by_magnitude(changes), "in-sample", self.seed)
            attribution = _compute_cumulative_fractions(changes) if self.level_properties.has_key_positions else None
            return Splits((curve,), (np.arange(len(task)),), runner.clusters, attribution)

        # The first split determines the size. The others only estimate its variance, so a coarse grid suffices.
        coarse_sizes = build_size_grid(len(members), 8, 1.15 if self.level_properties.has_node_members else 1.3)
        curves: list[Curve] = []
        evaluation_indices = []
        for bipartition in bipartitions:
            for ranking_half, evaluation_half in (bipartition, bipartition[::-1]):
                scorer = CircuitScorer(get_task_runner(model, task.select(evaluation_half)), scope, members)
                order = _rank_members_by_magnitude(changes[:, ranking_half].mean(1))
                curves.append(compute_curve(scorer, order, "held-out", self.seed, coarse_sizes if curves else None))
                evaluation_indices.append(np.array(evaluation_half))
        return Splits(tuple(curves), tuple(evaluation_indices), runner.clusters)

    def _resolve_scope(self, runner: TaskRunner) -> Scope:
        by_position = "tokens" if self.level_properties.has_key_positions and self.ranking == "prompt" else False
        return resolve_scope(runner, self.level, None, by_position)[0]

    def _measure_metric_changes(self, runner: TaskRunner, scope: Scope) -> Float[np.ndarray, "member pair"]:
        """Return each member's metric change: by exact patching for heads and nodes, and otherwise by attribution."""
        if not self.level_properties.has_node_members:
            return estimate_effects(runner, scope)
        nodes: Any = scope.list_members(runner.dimensions)
        return measure_component_effects(runner, nodes, *get_base_and_source_runs(self.direction, "corrupt"))


def _compute_cumulative_fractions(changes: Float[np.ndarray, "member pair"]) -> Float[np.ndarray, "size pair"]:
    """Return the fraction of each pair's total |`changes`| in its top k members, for k up to the last nonzero."""
    cumulative_sums = np.sort(np.abs(changes), 0)[::-1].cumsum(0, dtype=float)
    fractions = cumulative_sums / np.maximum(cumulative_sums[-1], 1e-30)
    return fractions[: np.count_nonzero(changes, 0).max()].astype(np.float32)


def _rank_members_by_magnitude(changes: Float[np.ndarray, "member *pair"]) -> Int[np.ndarray, "member *pair"]:
    return np.argsort(-np.abs(changes), axis=0, kind="stable")
