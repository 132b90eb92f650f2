"""A causal control for the studies: zero ablation of selected heads, compared with random sets of the same size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from ..components import Component
from ..engine import ActivationSource, Intervention, Replacement, build_node_masks, get_task_runner
from ..prompts.clusters import Clusters
from ..prompts.task import Task
from ..results.statistics import compute_ratio_interval

RANDOM_SET_COUNT = 10


@dataclass(frozen=True, eq=False)
class Masking:
    """The change in each answer's log-probability when `heads` are zero-ablated at the answer-predicting positions.

    Attributes:
        heads: The names of the selected heads.
        selected: The change when those heads are ablated.
        random: The change for each random set. It has no rows if the model has too few other heads.
        clusters: The independent units of the examples, for the confidence interval.
    """

    heads: tuple[str, ...]
    selected: Float[np.ndarray, " example"]
    random: Float[np.ndarray, "draw example"]
    clusters: Clusters | None = None

    def compute_statistics(self, seed: int) -> dict[str, float]:
        """Compute the mean change with its 95% interval, and the mean and minimum of the random sets' means."""
        low, high = compute_ratio_interval(self.selected[None], np.ones(len(self.selected)), seed, self.clusters)[:, 0]
        random_means = self.random.mean(1) if len(self.random) else np.array([np.nan])
        return {
            "masked": self.selected.mean(),
            "low": low,
            "high": high,
            "random": random_means.mean(),
            "worst": random_means.min(),
        }


def ablate_heads(model: Any, task: Task, heads: Sequence[Component], seed: int) -> Masking:
    """Measure the metric change on `task` from zero-ablating `heads`, and random sets of equally many other heads."""
    runner = get_task_runner(model, task)
    rng = np.random.default_rng(seed)
    other_heads = [head for head in runner.dimensions.list_components("head") if head not in heads]
    head_sets = [heads]
    if len(other_heads) >= len(heads):
        for _ in range(RANDOM_SET_COUNT):
            indices = rng.choice(len(other_heads), len(heads), replace=False)
            head_sets.append([other_heads[index] for index in indices])
    variants = [[head.at("end") for head in head_set] for head_set in head_sets]
    position_groups = runner.get_position_groups(variants[0])
    masks = build_node_masks(runner.dimensions, variants, position_groups)
    ablation = Replacement(masks, ActivationSource.ZERO, position_groups.table)
    ablated_values = runner.run_intervention(Intervention(ActivationSource.CLEAN, (ablation,)))
    changes = ablated_values - runner.get_baseline_metrics()[0]
    return Masking(tuple(map(str, heads)), changes[0], changes[1:], runner.clusters)
