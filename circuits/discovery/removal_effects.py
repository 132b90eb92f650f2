"""Estimates each member's removal effect (the explained effect lost without it), with a 95% interval.

1. Estimate the removal effect and its pair-level interval on the held-out pairs.
2. Estimate the between-template variance by one-way analysis of variance over the held-out and validation pairs. The
   held-out pairs alone often span two templates: one degree of freedom, and a t-interval of 12.7 standard errors.
3. Add the between-template margin to the pair-level interval in quadrature.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

from ..metrics.circuit_statistics import compute_normalized_effect
from ..prompts.clusters import Clusters
from ..results.statistics import compute_ratio_interval
from .scoring import CircuitScorer, Indices


@dataclass(frozen=True)
class RemovalLosses:
    """The decrease in each pair's metric value when a single member is removed from a circuit."""

    losses: Float[np.ndarray, "member pair"]
    gaps: Float[np.ndarray, " pair"]
    clusters: Clusters

    @classmethod
    def from_circuit(cls, scorer: CircuitScorer, members: Indices) -> RemovalLosses:
        """Evaluate the circuit `members` and each of its leave-one-out subsets on the pairs of `scorer`."""
        subsets = [members, *(np.delete(members, index) for index in range(len(members)))]
        metric_values = scorer.evaluate_subsets(subsets)
        return cls(metric_values[:1] - metric_values[1:], scorer.gaps, scorer.runner.clusters)

    def compute_template_ranges(self) -> Float[np.ndarray, "bound member"]:
        """Return each member's minimum and maximum removal effect over templates, normalised per template."""
        masks = self.clusters.get_template_masks().values()
        costs = np.array([self.losses[:, mask].sum(1) / (self.gaps[mask].sum() or np.nan) for mask in masks])
        return np.stack([np.fmin.reduce(costs), np.fmax.reduce(costs)])


def measure_removal_effects(
    scorer: CircuitScorer, members: Indices, sizing: RemovalLosses | None, seed: int
) -> dict[str, Any]:
    """Measure the removal effect of each of `members` on the pairs of `scorer`, and return `Evidence` fields.

    The keys are `costs` and, if the validation-set losses `sizing` are not None, `cost_ranges`.
    """
    held_out = RemovalLosses.from_circuit(scorer, members)
    tables = {"costs": estimate_removal_effects(held_out, sizing, seed)}
    if sizing is not None:
        tables["cost_ranges"] = held_out.compute_template_ranges()
    keys = [scorer.members[index] for index in members]
    return {name: dict(zip(keys, map(tuple, table.T.tolist()), strict=True)) for name, table in tables.items()}


def estimate_removal_effects(
    held_out: RemovalLosses, sizing: RemovalLosses | None, seed: int
) -> Float[np.ndarray, "3 member"]:
    """Return each member's removal effect on `held_out`, with the lower and upper bound of its 95% interval.

    `sizing` holds the losses on the validation pairs. If it is None, templates are treated as fixed effects, and
    the interval covers only the sampling of pairs.
    """
    costs = compute_normalized_effect(held_out.losses, held_out.gaps)
    pair_clusters = replace(held_out.clusters, by_template=False)
    low, high = compute_ratio_interval(held_out.losses, held_out.gaps, seed, pair_clusters)
    if sizing is None:
        return np.stack([costs, low, high])
    variance, degrees_of_freedom = _estimate_template_variance([held_out, sizing])
    template_weights = np.bincount(held_out.clusters.templates) / len(held_out.gaps)
    margin = stdtrit(degrees_of_freedom, 0.975) * np.sqrt(variance * np.square(template_weights).sum())
    return np.stack([costs, costs - np.hypot(costs - low, margin), costs + np.hypot(high - costs, margin)])


def _estimate_template_variance(samples: list[RemovalLosses]) -> tuple[Float[np.ndarray, " member"], int]:
    """Return the between-template variance of each removal effect in `samples`, and its degrees of freedom."""
    losses = np.concatenate([sample.losses for sample in samples], 1)
    gaps = np.concatenate([sample.gaps for sample in samples])
    names = [sample.clusters.template_names[index] for sample in samples for index in sample.clusters.templates]
    membership = np.array([[name == template for template in dict.fromkeys(names)] for name in names], dtype=float)
    pair_count, template_count = membership.shape
    if not 1 < template_count < pair_count:  # with one pair per template, the pair-level interval includes it
        return np.zeros(len(losses)), 1
    template_sizes = membership.sum(0)
    residuals = (losses - np.outer(compute_normalized_effect(losses, gaps), gaps)) / gaps.mean()
    template_means = residuals @ membership / template_sizes
    mean_square_between = np.square(template_means) @ template_sizes / (template_count - 1)
    mean_square_within = np.square(residuals - template_means @ membership.T).sum(1) / (pair_count - template_count)
    effective_size = (pair_count - np.square(template_sizes).sum() / pair_count) / (template_count - 1)
    return np.maximum(mean_square_between - mean_square_within, 0) / effective_size, template_count - 1
