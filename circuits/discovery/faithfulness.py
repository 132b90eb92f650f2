"""Defines `Faithfulness`, which measures how closely a circuit reproduces the full model."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Float
lazy from plotly.graph_objects import Figure

from ..components import Member, get_position_names
from ..metrics.circuit_statistics import compute_explained_effect, compute_prompt_error
from ..prompts.clusters import Clusters
from ..results.base import Result
from ..results.provenance import Provenance
from ..results.statistics import MIN_PAIRS
lazy from ..plots.curves import plot_faithfulness
lazy from .scoring import CircuitScorer, Subset


@dataclass(frozen=True, repr=False, eq=False)
class Faithfulness(Result):
    """The metric values of a circuit, the full model and the empty circuit on each pair.

    Errors of opposite sign cancel in `explained`, so report `error` and `kl` with it.

    Attributes:
        level: The level of the circuit's members.
        size: The number of distinct members. A head at several positions counts once.
        sample: `"held-out"`, `"in-sample"`, or `"given"` if the caller supplied the pairs.
        circuit: The metric values with everything outside the circuit ablated.
        full: The metric values of the full model.
        empty: The metric values with every member of the scope ablated.
        divergences: KL(full model ‖ circuit) at the answer positions, in nats. They are NaN for an internal metric.
        provenance: The model, task, scope and settings of the evaluation.
        placements: The number of members counted once per position, or None if that equals `size`.

    Example:
        >>> faithfulness = circuits.evaluate(model, task, ["a0.h1", "a1.h2"])
        >>> round(faithfulness.explained, 2), round(faithfulness.error, 2)
        (1.05, 0.05)
    """

    level: str
    size: int
    sample: str
    circuit: Float[np.ndarray, " pair"]
    full: Float[np.ndarray, " pair"]
    empty: Float[np.ndarray, " pair"]
    divergences: Float[np.ndarray, " pair"]
    provenance: Provenance
    placements: int | None = None
    PER_PAIR: ClassVar = ("circuit", "full", "empty", "divergences")
    TERMS = ("circuit", "explained effect", "error", "KL", "interval")

    @classmethod
    def from_subset(cls, scorer: CircuitScorer, subset: Subset, sample: str, seed: int) -> Faithfulness:
        """Evaluate the circuit with member indices `subset` on the pairs of `scorer`. `seed` is the bootstrap seed."""
        metric_values, divergences = scorer.evaluate_metric_and_kl(subset)
        empty = scorer.empty_metric
        members = [scorer.members[index] for index in subset]
        positions = get_position_names(members)
        provenance = Provenance.from_circuit_evaluation(
            scorer.runner, scorer.scope, positions, scorer.ablation, sample, seed
        )
        size = count_distinct_members(members)
        placements = len(subset) if len(subset) > size else None
        full = scorer.full_metric
        return cls(scorer.level, size, sample, metric_values, full, empty, divergences, provenance, placements)

    @property
    def explained(self) -> float:
        """The explained effect, mean(circuit − empty) / mean(full − empty). It is not clipped, and 1 is ideal."""
        return float(compute_explained_effect(self.circuit, self.full, self.empty))

    @property
    def low(self) -> float:
        """The lower bound of the 95% interval of `explained`."""
        return float(self._interval[0])

    @property
    def high(self) -> float:
        """The upper bound of the 95% interval of `explained`."""
        return float(self._interval[1])

    @property
    def error(self) -> float:
        """The per-prompt error, mean |circuit − full| / |mean(full − empty)|. Lower is better."""
        return float(compute_prompt_error(self.circuit, self.full, self.empty))

    @property
    def kl(self) -> float:
        """The mean KL(full model ‖ circuit) at the answer positions, in nats. Lower is better."""
        return float(self.divergences.mean())

    @cached_property
    def _interval(self) -> Float[np.ndarray, " bound"]:
        return self.provenance.compute_interval((self.circuit - self.empty)[None], self.full - self.empty)[:, 0]

    def by_template(self) -> pd.DataFrame:
        """Return the explained effect and the per-prompt error for each template.

        Returns:
            One row per template, with the pair count and both statistics as fractions of that template's gap. They
            are NaN where that gap is 0.

        Example:
            >>> circuits.evaluate(model, task, ["a0.h1", "a1.h2"]).by_template().columns.tolist()
            ['pairs', 'explained', 'error']
        """
        clusters = self.provenance.clusters or Clusters.from_pair_count(len(self.full))
        rows = {}
        for template, mask in clusters.get_template_masks().items():
            circuit, full, empty = self.circuit[mask], self.full[mask], self.empty[mask]
            if not (full - empty).mean():
                full = np.full_like(full, np.nan)
            rows[template] = {
                "pairs": int(mask.sum()),
                "explained": compute_explained_effect(circuit, full, empty),
                "error": compute_prompt_error(circuit, full, empty),
            }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("template")

    def to_frame(self) -> pd.DataFrame:
        """Return one row with the circuit size, the statistics, and the means of `circuit`, `full` and `empty`."""
        row = {name: getattr(self, name) for name in ("size", "explained", "low", "high", "error", "kl")}
        row |= {name: getattr(self, name).mean() for name in ("circuit", "full", "empty")}
        frame = pd.DataFrame(row, index=pd.Index([self.sample], name="prompts"))
        return frame.rename_axis(columns=self.provenance.method)

    def plot(self) -> Figure:
        """Plot the circuit's metric values against the full model's."""
        return plot_faithfulness(self)

    def findings(self) -> list[str]:
        """Return sentences that state the statistics, the scope and the setup."""
        summary = " ".join([self.sentence(), *self.provenance.describe_scope()])
        return [summary, *self._describe_template_range(), f"{self.provenance.describe_setup()}."]

    def sentence(self) -> str:
        """Return the explained effect, its interval, the per-prompt error and the KL divergence as text."""
        pair_count = len(self.full)
        unit_count = pair_count if self.provenance.clusters is None else self.provenance.clusters.unit_count
        pairs = f"{pair_count} {self.sample} {self.provenance.unit}"
        if unit_count < pair_count:
            pairs += f" ({unit_count} independent)"
        interval = f"95% interval {self.low:.3f} to {self.high:.3f}"
        if unit_count < MIN_PAIRS:
            interval = "too few distinct pairs for an interval"
        subject = format_member_count(self.size, self.level, self.placements)
        verb = "explains" if self.size == 1 else "explain"
        kl = "" if np.isnan(self.kl) else f", and the KL from the full model is {self.kl:.3f}"
        return (
            f"{subject} {verb} {self.explained:.3f} of the effect ({interval}) on {pairs}. "
            f"The per-prompt error is {self.error:.3f}{kl}."
        )

    def _describe_template_range(self) -> list[str]:
        """Return a sentence on the range of the explained effect, if the interval resamples templates."""
        if self.provenance.clusters is None or not self.provenance.clusters.by_template:
            return []
        explained = self.by_template()["explained"]
        return [
            f"By template the explained effect ranges from {explained.min():.2f} to {explained.max():.2f}, and the "
            f"interval resamples those {len(explained)} templates."
        ]


def count_distinct_members(members: Iterable[Member]) -> int:
    """Return the number of distinct `members`, ignoring positions. Links at different positions are distinct."""
    return len({member if getattr(member, "key", None) else member.at(None) for member in members})


def format_member_count(size: int, level: str, position_count: int | None) -> str:
    """Return text such as "11 heads", or "1 head at 2 positions" if `position_count` is set."""
    text = f"{size} {level}{'' if size == 1 else 's'}"
    return f"{text} at {position_count} positions" if position_count else text
