"""Defines the acceptance criterion of a circuit search, and tests candidate circuits against it."""

from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real

import numpy as np
from jaxtyping import Float

from ..metrics.circuit_statistics import compute_error_terms
from ..results.statistics import compute_ratio_standard_error
from .scoring import CircuitScorer, Indices

DEFAULT_TARGET = 0.9
ERROR_MARGIN = 1.0  # subtracted from `max_error`, in standard errors
EFFECT_TOLERANCE = 1e-5  # for rounding error in the explained effect


@dataclass(frozen=True)
class Criterion:
    """The acceptance criterion of a circuit search.

    It requires a per-prompt error of at most `max_error` or, if `max_error` is None, an explained effect in [`target`,
    2 − `target`].
    """

    target: float
    max_error: float | None


def check_criterion(criterion: Criterion) -> None:
    """Raise `ValueError` if `target` or `max_error` is out of range, or if both are set."""
    if not 0 < criterion.target <= 1:
        raise ValueError(
            f"target is {criterion.target!r}, but it is a fraction of the effect. Pass a value above 0 and at most 1."
        )
    if criterion.max_error is None:
        return
    if not (isinstance(criterion.max_error, Real) and 0 < criterion.max_error < 1):
        raise ValueError(
            f"max_error is {criterion.max_error!r}, but it is a fraction of the effect. "
            "Pass a value above 0 and below 1."
        )
    if criterion.target != DEFAULT_TARGET:
        raise ValueError(
            f"target={criterion.target!r} and max_error={criterion.max_error!r} are mutually exclusive criteria. "
            "Give only one of them."
        )


@dataclass(frozen=True)
class ScoredCircuit:
    """A candidate circuit with its metric values on the validation pairs."""

    members: Indices
    metric_values: Float[np.ndarray, " pair"]
    scorer: CircuitScorer
    criterion: Criterion
    is_in_sample: bool  # whether the reported faithfulness is also measured on the validation pairs

    def add_metric_change(self, change: Float[np.ndarray, " pair"]) -> ScoredCircuit:
        """Return a copy with `change` added to `metric_values`, to predict the result of a removal."""
        return replace(self, metric_values=self.metric_values + change)

    @cached_property
    def criterion_value(self) -> float:
        """The per-prompt error if the criterion has a `max_error`, and otherwise the explained effect."""
        if self.criterion.max_error is None:
            return float(self.scorer.compute_explained_effect(self.metric_values))
        return float(self.scorer.compute_prompt_error(self.metric_values))

    @cached_property
    def acceptance_interval(self) -> tuple[float, float]:
        """The bounds on `criterion_value`: [0, max_error] or [target, 2 − target], narrowed for sampling error.

        Pruning moves a circuit to one bound and overfits the validation pairs, so new prompts score worse. The
        explained effect must therefore also exceed target − (1 − target) / 2 by three standard errors.
        """
        scorer = self.scorer
        clusters = scorer.runner.clusters
        if (max_error := self.criterion.max_error) is not None:
            if self.is_in_sample:
                return 0.0, max_error
            error_terms = compute_error_terms(self.metric_values, scorer.full_metric, scorer.empty_metric)
            standard_error = compute_ratio_standard_error(*error_terms, clusters)
            return 0.0, max_error - min(ERROR_MARGIN * standard_error, max_error / 3)
        target = self.criterion.target
        slack = 1 - target
        standard_error = compute_ratio_standard_error(self.metric_values - scorer.empty_metric, scorer.gaps, clusters)
        lower_margin = min(max(standard_error, 3 * standard_error - slack / 2), 1.3 * slack)
        upper_margin = min(standard_error, 0.1 * slack)
        return target + lower_margin, 2 - target - upper_margin

    @property
    def violation(self) -> float:
        """The signed distance of `criterion_value` from `acceptance_interval`. It is at most 0 inside the interval."""
        low, high = self.acceptance_interval
        tolerance = EFFECT_TOLERANCE if self.criterion.max_error is None else 0.0
        return max(low - self.criterion_value, self.criterion_value - high) - tolerance

    @property
    def is_insufficient(self) -> bool:
        """Whether the per-prompt error is above, or the explained effect is below, `acceptance_interval`."""
        if self.criterion.max_error is not None:
            return self.violation > 0
        return self.violation > 0 and self.criterion_value < self.acceptance_interval[0]

    @property
    def meets_criterion(self) -> bool:
        """Whether `violation` is at most 0, or the per-prompt error is at most `max_error`."""
        max_error = self.criterion.max_error
        return bool(self.violation <= 0 or (max_error is not None and self.criterion_value <= max_error))
