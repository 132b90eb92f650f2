"""Defines `GraphVerification`, which compares a graph's predicted effects with ablations of the real model."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Float
lazy from plotly.graph_objects import Figure

from ..results.base import Result
from ..results.provenance import Provenance
from ..results.statistics import compute_ratio_interval, sample_bootstrap_weights

MIN_CORRELATION = 0.5
MAX_SCALE_ERROR = 3  # the largest factor by which the predicted effects may be too large or too small


@dataclass(frozen=True, eq=False, repr=False)
class GraphVerification(Result):
    """The effects of ablating a graph's most influential nodes, and random controls, in the unfrozen model.

    An effect is the decrease in the graph's logit if one node is set to zero. Intervals are 95% bootstrap intervals
    over the nodes.

    Attributes:
        names: The ablated nodes, in descending order of influence.
        predicted: Their effects according to the graph's edges. The criteria apply to these.
        predicted_all_units: Their first-order effects in the frozen model, including the paths through omitted units.
        measured: Their effects in the real model.
        control_names: For each of `names`, a random active unit from the same layer and position.
        control_measured: The controls' effects in the real model.
    """

    TERMS = ("logit",)

    names: tuple[str, ...]
    predicted: Float[np.ndarray, " node"]
    predicted_all_units: Float[np.ndarray, " node"]
    measured: Float[np.ndarray, " node"]
    control_names: tuple[str, ...]
    control_measured: Float[np.ndarray, " node"]
    provenance: Provenance

    @property
    def correlation(self) -> float:
        """The Pearson correlation of `predicted` and `measured`, or 0 if either is constant."""
        return float(self._compute_correlations(np.full((1, len(self.names)), 1 / len(self.names)))[0])

    @cached_property
    def correlation_interval(self) -> tuple[float, float]:
        """The lower and upper bound of `correlation`."""
        weights = sample_bootstrap_weights(len(self.names), self.provenance.seed).astype(float)
        low, high = np.quantile(self._compute_correlations(weights), [0.025, 0.975])
        return float(low), float(high)

    @property
    def scale(self) -> float:
        """The mean absolute measured effect, divided by the mean absolute predicted effect."""
        return float(np.abs(self.measured).sum() / max(np.abs(self.predicted).sum(), 1e-30))

    @property
    def control_ratio(self) -> float:
        """The mean absolute effect of the controls, divided by that of the nodes in `names`."""
        return float(np.abs(self.control_measured).sum() / max(np.abs(self.measured).sum(), 1e-30))

    @cached_property
    def control_ratio_interval(self) -> tuple[float, float]:
        """The lower and upper bound of `control_ratio`."""
        controls, effects = np.abs(self.control_measured), np.abs(self.measured).clip(1e-30)
        low, high = compute_ratio_interval(controls[None], effects, self.provenance.seed, None)[:, 0]
        return float(low), float(high)

    @cached_property
    def all_units(self) -> GraphVerification:
        """The verification of the graph that omits no unit. It isolates the error of freezing and linearising."""
        return replace(self, predicted=self.predicted_all_units)

    @property
    def failures(self) -> list[str]:
        """A description of each failed criterion: on `correlation`, on `scale` and on `control_ratio`."""
        criteria = {
            f"the correlation is below {MIN_CORRELATION}, or its interval includes 0": (
                self.correlation >= MIN_CORRELATION and self.correlation_interval[0] > 0
            ),
            f"the predicted effects are off by more than a factor of {MAX_SCALE_ERROR}": (
                1 / MAX_SCALE_ERROR <= self.scale <= MAX_SCALE_ERROR
            ),
            "the leading nodes' effects are not significantly larger than those of random nodes": (
                self.measured.any() and self.control_ratio_interval[1] < 1
            ),
        }
        return [failure for failure, is_met in criteria.items() if not is_met]

    @property
    def passed(self) -> bool:
        """Whether `correlation`, `scale` and `control_ratio` all meet their criteria, so that `failures` is empty."""
        return not self.failures

    def describe_verdict(self) -> str:
        """Report `self.passed`. For a failure, list `self.failures`, and state whether omitted units cause it."""
        if self.passed:
            return "The graph passes verification."
        if self.all_units.passed:
            advice = (
                "The units that it omits cause the failure, so its paths misstate their sources' effects. The effect "
                "column of nodes includes those units, and meets the criteria."
            )
        else:
            advice = "It fails with the omitted units included too. Do not rely on it as an explanation."
        return f"The graph fails verification: {'; '.join(self.failures)}. {advice}"

    def to_frame(self) -> pd.DataFrame:
        """Return one row per node in `names`, with its predicted and measured effects and its control's effect."""
        columns = {
            "predicted": self.predicted,
            "predicted_all_units": self.predicted_all_units,
            "measured": self.measured,
            "control": self.control_names,
            "control_measured": self.control_measured,
        }
        return pd.DataFrame(columns, pd.Index(self.names, name="node"))

    def findings(self) -> list[str]:
        """Return sentences that report `passed`, `correlation`, `scale`, `control_ratio` and the provenance."""
        return [
            self.describe_verdict(),
            "Over zero ablations of the {} most influential nodes, predicted and measured effects have a correlation "
            "of {:.2f} (95%: {:.2f} to {:.2f}). The measured effects are {:.2f} times as large.".format(
                len(self.names), self.correlation, *self.correlation_interval, self.scale
            ),
            "The mean absolute effect is {:.3f} logits. That of random nodes at the same layers and positions is "
            "{:.2f} times as large (95%: {:.2f} to {:.2f}).".format(
                np.abs(self.measured).mean(), self.control_ratio, *self.control_ratio_interval
            ),
            f"With the paths through the omitted units, the correlation is {self.all_units.correlation:.2f}, and the "
            f"measured effects are {self.all_units.scale:.2f} times as large.",
            str(self.provenance),
        ]

    def collect_notes(self) -> list[str]:
        """Return the result's notes, excluding the warning that duplicates `describe_verdict()`."""
        return [note for note in super().collect_notes() if note != self.describe_verdict()]

    def plot(self) -> Figure:
        """Plot `measured` and `control_measured` against `predicted`."""
        from ..plots.attribution_graph import plot_verification

        return plot_verification(self)

    def _compute_correlations(self, weights: Float[np.ndarray, "resample node"]) -> Float[np.ndarray, " resample"]:
        x, y = (values - (weights @ values / weights.sum(1))[:, None] for values in (self.predicted, self.measured))
        variance_products = (weights * x**2).sum(1) * (weights * y**2).sum(1)
        return (weights * x * y).sum(1) / np.sqrt(variance_products.clip(1e-40))
