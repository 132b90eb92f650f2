"""Confidence intervals and standard errors for a ratio of means, mean(changes) / mean(gaps).

The 95% interval is a paired cluster bootstrap:

1. Resample the independent units of `Clusters` with replacement, `RESAMPLE_COUNT` times.
2. Compute the ratio on each resample, with the same weights for the numerator and the denominator.
3. Take the union of the percentile interval and a Student's t interval, which is wider if there are few units.
4. If the templates are a random sample, repeat steps 1 to 3 with templates as units, and take the union.
"""

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

from ..prompts.clusters import Clusters

RESAMPLE_COUNT = 1000
MIN_PAIRS = 4  # the minimum number of independent units for an interval
BLOCK_SIZE = 4096  # the number of items whose resampled ratios are in memory at once


def sample_bootstrap_weights(item_count: int, seed: int) -> Float[np.ndarray, "resample item"]:
    """Draw multinomial bootstrap weights for `item_count` independent items. Each row sums to 1."""
    probabilities = np.full(item_count, 1 / item_count)
    counts = np.random.default_rng(seed).multinomial(item_count, probabilities, RESAMPLE_COUNT)
    return counts.astype(np.float32) / item_count


def sample_pair_weights(clusters: Clusters, seed: int) -> Float[np.ndarray, "resample pair"]:
    """Draw bootstrap weights for the pairs of `clusters`. A pair in two units gets the product of their weights."""
    unit_weights = sample_bootstrap_weights(clusters.unit_count, seed)
    first_units, second_units = clusters.units.T
    second_factors = np.where(first_units == second_units, 1, unit_weights[:, second_units] * clusters.unit_count)
    return unit_weights[:, first_units] * second_factors


def compute_critical_value(unit_count: int) -> float:
    """Return the half-width of a 95% interval over `unit_count` units, in bootstrap standard deviations.

    This is Student's t quantile, times a correction for the downward bias of the bootstrap variance.
    """
    return float(stdtrit(unit_count - 1, 0.975)) * (unit_count / (unit_count - 1)) ** 0.5


def compute_ratio_interval(
    changes: Float[np.ndarray, "item pair"], gaps: Float[np.ndarray, " pair"], seed: int, clusters: Clusters | None
) -> Float[np.ndarray, "bound item"]:
    """Compute the 95% confidence interval of mean(`changes`) / mean(`gaps`) for each item.

    Args:
        changes: The per-pair numerators of each item.
        gaps: The per-pair denominators.
        seed: The seed of the resampling.
        clusters: The independent units. None, as in a result of format version 1, selects the percentile interval
            over single pairs with which that result was saved.

    Returns:
        The lower and upper bounds, which are NaN for fewer than `MIN_PAIRS` units.
    """
    uses_t_interval = clusters is not None
    clusters = clusters or Clusters.from_pair_count(len(gaps))
    if clusters.unit_count < MIN_PAIRS:
        return np.full((2, len(changes)), np.nan)
    critical_value = compute_critical_value(clusters.unit_count) if uses_t_interval else 0.0
    bounds = _compute_bootstrap_bounds(changes, gaps, sample_pair_weights(clusters, seed), critical_value)
    if clusters.by_template:
        template_count = len(clusters.template_names)
        weights = sample_bootstrap_weights(template_count, seed)[:, clusters.templates]
        low, high = _compute_bootstrap_bounds(changes, gaps, weights, compute_critical_value(template_count))
        pair_low, pair_high = bounds
        low, high = np.minimum(pair_low, low), np.maximum(pair_high, high)
        bounds[:] = low, high
    return bounds


def _compute_bootstrap_bounds(
    changes: Float[np.ndarray, "item pair"],
    gaps: Float[np.ndarray, " pair"],
    weights: Float[np.ndarray, "resample pair"],
    critical_value: float,
) -> Float[np.ndarray, "bound item"]:
    """Compute the 95% percentile interval of mean(`changes`) / mean(`gaps`) under the bootstrap `weights`.

    If `critical_value` is nonzero, the interval is widened to include the estimate ± that many standard deviations.
    """
    resampled_gaps = weights @ gaps
    is_nonzero = resampled_gaps != 0
    weights = weights[is_nonzero] / resampled_gaps[is_nonzero, None].astype(changes.dtype)
    tail_count = len(weights) // 40  # 2.5% of the resamples
    bounds = np.empty((2, len(changes)))
    for start in range(0, len(changes), BLOCK_SIZE):
        block = slice(start, start + BLOCK_SIZE)
        ratios = np.sort(changes[block] @ weights.T, axis=1)
        low, high = ratios[:, tail_count], ratios[:, -1 - tail_count]
        if critical_value:
            estimates = changes[block].mean(1, dtype=float) / gaps.mean()
            half_widths = critical_value * ratios.std(1)
            low = np.minimum(low, estimates - half_widths)
            high = np.maximum(high, estimates + half_widths)
        bounds[:, block] = low, high
    return bounds


def compute_ratio_standard_error(
    changes: Float[np.ndarray, " pair"], gaps: Float[np.ndarray, " pair"], clusters: Clusters
) -> float:
    """Compute the cluster-robust standard error of mean(`changes`) / mean(`gaps`) by the delta method."""
    residuals = changes - gaps * changes.mean() / gaps.mean()
    first_units, second_units = clusters.units.T
    unit_count = clusters.unit_count
    first_sums = np.bincount(first_units, residuals, unit_count)
    second_sums = np.bincount(second_units, residuals * (first_units != second_units), unit_count)
    variance = np.square(first_sums + second_sums).sum() * unit_count / max(unit_count - 1, 1)
    return float(np.sqrt(variance) / abs(gaps.sum()))


def is_consistent_with_zero(gaps: Float[np.ndarray, " pair"], clusters: Clusters) -> bool:
    """Return whether a t-test fails to reject a zero mean of `gaps`. It is False with fewer than `MIN_PAIRS` units.

    The confidence level is 95% for a positive mean, which a task is designed to have, and 99.9% for a negative mean.
    """
    if clusters.unit_count < MIN_PAIRS:
        return False
    standard_error = compute_ratio_standard_error(gaps, np.ones(len(gaps)), clusters)
    quantile = 0.975 if gaps.mean() > 0 else 0.9995
    return bool(abs(gaps.mean()) <= stdtrit(clusters.unit_count - 1, quantile) * standard_error)
