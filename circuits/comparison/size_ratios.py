"""Estimates the ratio of two circuit sizes, with an interval that covers the sampling of pairs and of rankings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy.special import stdtrit

from ..discovery.curves import Curve, interpolate_sizes_at_error
from ..metrics.circuit_statistics import compute_weighted_explained_effect, compute_weighted_prompt_error
from ..prompts.clusters import Clusters
from ..results.statistics import MIN_PAIRS, sample_pair_weights

ERROR_LEVELS = (0.1, 0.15, 0.2, 0.25, 0.3)  # the per-prompt errors whose circuit sizes are averaged
EFFECT_THRESHOLD = 0.9  # the explained effect that defines the circuit size for `method="patching"`
IntervalEstimate = tuple[float, float, float]
"""A point estimate, and the lower and upper bound of its 95% interval."""


@dataclass(frozen=True, eq=False)
class Splits:
    """The faithfulness curves of one model on one task, one per split into training and test pairs."""

    curves: tuple[Curve, ...]
    scored: tuple[Int[np.ndarray, " _"], ...]  # the evaluation pairs of each curve, as indices into the task
    clusters: Clusters  # of all pairs of the task
    attribution: Float[np.ndarray, "size pair"] | None = None  # for links: the cumulative fraction of |attribution|

    def count_links_for_fraction(self, fraction: float) -> int | None:
        """Return the link count at which the mean over pairs of `attribution` reaches `fraction`."""
        return None if self.attribution is None else int(np.searchsorted(self.attribution.mean(1), fraction)) + 1

    def compute_mean_size(self, error_levels: Sequence[float] = ERROR_LEVELS) -> float:
        """Return the geometric mean of the circuit sizes at `error_levels`, over all splits."""
        log_sizes = self.compute_log_sizes(None, error_levels)
        return round(float(np.exp(log_sizes.mean())), 9)  # removes rounding error from integer sizes

    def compute_log_sizes(
        self, weights: Float[np.ndarray, "resample pair"] | None = None, error_levels: Sequence[float] = ERROR_LEVELS
    ) -> Float[np.ndarray, "resample split"]:
        """Return each split's log circuit size, averaged over `error_levels`, for each row of the pair `weights`."""
        if weights is None:
            weights = np.ones((1, len(self.clusters.units)))
        log_sizes = []
        for curve, pair_indices in zip(self.curves, self.scored, strict=True):
            errors = compute_weighted_prompt_error(curve.scores, curve.full, curve.empty, weights[:, pair_indices])
            sizes = [interpolate_sizes_at_error(curve.sizes, errors, max_error) for max_error in error_levels]
            # The largest size is the full model, whose error is 0 up to rounding.
            finite_sizes: np.ndarray = np.nan_to_num(sizes, nan=float(curve.sizes[-1]))
            log_sizes.append(np.log(finite_sizes.clip(min=1)).mean(0))
        return np.stack(log_sizes, 1)

    def pool_curves(self) -> Curve:
        """Concatenate `curves` along the pair axis, for plotting. All must have the same `sizes` array."""
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(curve, name) for curve in self.curves], -1)
            for name in ("scores", "full", "empty")
        }
        provenance = replace(self.curves[0].provenance, clusters=self.clusters.select(np.concatenate(self.scored)))
        return replace(self.curves[0], order=(), provenance=provenance, **arrays)


def estimate_ratio_by_error(baseline: Splits, other: Splits, is_paired: bool) -> IntervalEstimate:
    """Estimate the geometric-mean circuit size of `baseline` divided by that of `other`, with a 95% interval.

    The variance of the log ratio is the bootstrap variance over pairs plus the variance of the mean over splits, with
    Welch–Satterthwaite degrees of freedom. If `is_paired`, both use the same pairs and the same resamples.
    """
    ratio = baseline.compute_mean_size() / other.compute_mean_size()
    seed = baseline.curves[0].provenance.seed
    unit_count = min(baseline.clusters.unit_count, other.clusters.unit_count)
    split_count = len(baseline.curves)
    resampled_log_ratios = baseline.compute_log_sizes(sample_pair_weights(baseline.clusters, seed))
    resampled_log_ratios -= other.compute_log_sizes(
        sample_pair_weights(other.clusters, seed if is_paired else seed + 1)
    )
    split_log_ratios = baseline.compute_log_sizes()[0] - other.compute_log_sizes()[0]
    pair_variance = resampled_log_ratios.mean(1).var() * unit_count / (unit_count - 1)
    ranking_variance = split_log_ratios.var(ddof=1) / split_count
    variance = pair_variance + ranking_variance
    if variance < 1e-12:
        return ratio, ratio, ratio
    degrees_of_freedom = variance**2 / (pair_variance**2 / (unit_count - 1) + ranking_variance**2 / (split_count - 1))
    margin_factor = float(np.exp(stdtrit(degrees_of_freedom, 0.975) * variance**0.5))
    return ratio, ratio / margin_factor, ratio * margin_factor


def estimate_ratio_by_threshold(baseline: Sequence[Curve], other: Sequence[Curve], is_paired: bool) -> IntervalEstimate:
    """Estimate the ratio of the circuit sizes at which `baseline[0]` and `other[0]` reach `EFFECT_THRESHOLD`.

    This is the protocol of Draye et al. The interval is the union of a bootstrap interval over the first split's
    pairs and a t-interval of the log ratio over all splits. If `is_paired`, both use the same resamples.
    """
    split_ratios = np.array(list(map(_get_threshold_size, baseline))) / list(map(_get_threshold_size, other))
    ratio = float(split_ratios[0])
    seed = baseline[0].provenance.seed
    if min(_get_clusters(baseline[0]).unit_count, _get_clusters(other[0]).unit_count) < MIN_PAIRS:
        return ratio, np.nan, np.nan
    baseline_sizes = _resample_threshold_sizes(baseline[0], seed)
    other_sizes = _resample_threshold_sizes(other[0], seed if is_paired else seed + 1)
    low, high = np.quantile(baseline_sizes / other_sizes, [0.025, 0.975])
    if len(split_ratios) > 1:
        margin_factor = np.exp(stdtrit(len(split_ratios) - 1, 0.975) * np.log(split_ratios).std(ddof=1))
        low = min(low, ratio / margin_factor)
        high = max(high, ratio * margin_factor)
    return ratio, float(low), float(high)


def _get_threshold_size(curve: Curve) -> int:
    """Return the smallest circuit size at which `curve` reaches `EFFECT_THRESHOLD`, or else `curve.sizes[-1]`."""
    return curve.find_first_size(EFFECT_THRESHOLD) or int(curve.sizes[-1])


def _get_clusters(curve: Curve) -> Clusters:
    return curve.provenance.clusters or Clusters.from_pair_count(len(curve.full))


def _resample_threshold_sizes(curve: Curve, seed: int) -> Int[np.ndarray, " resample"]:
    """Return the smallest circuit size at which `curve` reaches `EFFECT_THRESHOLD`, in each bootstrap resample."""
    weights = sample_pair_weights(_get_clusters(curve), seed)
    with np.errstate(invalid="ignore", divide="ignore"):  # a resample can have a zero gap
        is_above = compute_weighted_explained_effect(curve.scores, curve.full, curve.empty, weights) >= EFFECT_THRESHOLD
    return np.where(is_above.any(1), curve.sizes[is_above.argmax(1)], curve.sizes[-1])
