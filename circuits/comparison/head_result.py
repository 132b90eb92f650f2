"""`HeadComparison`, the result type of `compare_heads`."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
lazy from plotly.graph_objects import Figure

from ..config.validation import check_count
from ..patching.effects import Effects
from ..results.base import Result
from ..results.columns import NAME_COLUMNS, add_name_columns
from ..results.provenance import Provenance
from .differences import MIN_DIFFERENCE
lazy from ..plots.head_comparison import plot_head_effects, plot_head_similarity

SIMILARITY_TOLERANCE = 1e-4  # a smaller difference in similarity can be rounding error
MEASURES = ("attention_distance", "output_cosine", "output_ratio")
RESERVED_COLUMNS = (
    *("difference", "low", "high", "similarity", "match", "match_similarity", "match_effect", "moved", "pairs"),
    *(measure + suffix for measure in MEASURES for suffix in ("", "_low", "_high")),
    *NAME_COLUMNS,
)


@dataclass(frozen=True, repr=False, eq=False)
class HeadComparison(Result):
    """Each head's effect in two models, the change in its attention and output, and its best match.

    A similarity is the mean of the output cosine and of 1 minus the attention distance. `select` does not recompute
    `match_indices`, `similarities` or the means that were subtracted from the outputs.

    Attributes:
        effects: The `Effects` of each model by label, with the baseline first.
        attention_distances: The total variation distance between each head's two patterns, from 0 to 1.
        output_cosines: The cosine between each head's two centred outputs.
        output_norms: The norm of each centred output, in each model.
        mean_similarities: The values of `similarities`.
        match_indices: For each head of the first model, the index of the most similar head of the second.
        match_similarities: The similarity to that head.
        notes: Caveats and warnings of the call.

    Example:
        >>> comparison = circuits.compare_heads({"original": model, "copy": model}, task)
        >>> float(comparison.to_frame()["difference"].abs().max()), comparison.moved
        (0.0, {})
    """

    effects: dict[str, Effects]
    attention_distances: Float[np.ndarray, "head pair"]
    output_cosines: Float[np.ndarray, "head pair"]
    output_norms: Float[np.ndarray, "2 head pair"]
    mean_similarities: Float[np.ndarray, "head head"]
    match_indices: Int[np.ndarray, " head"]
    match_similarities: Float[np.ndarray, "head pair"]
    notes: tuple[str, ...] = ()
    PER_PAIR: ClassVar = ("effects", "attention_distances", "output_cosines", "output_norms", "match_similarities")
    TERMS: ClassVar = (
        "head",
        "effect",
        "interval",
        ("attention distance", "The fraction of a head's attention that differs between the two models, from 0 to 1."),
        ("output cosine", "The cosine between a head's outputs in the two models, each without its mean over tokens."),
        ("moved head", "A head whose best match in the other model has another index, and matches it in return."),
    )

    def __len__(self) -> int:
        return len(self.match_indices)

    @property
    def provenance(self) -> Provenance:
        """The provenance of the first model's effects. Each of `effects` has its own."""
        return next(iter(self.effects.values())).provenance

    @property
    def names(self) -> list[str]:
        """The head names."""
        return list(map(str, next(iter(self.effects.values())).names))

    @property
    def similarities(self) -> pd.DataFrame:
        """The similarity of each head of the first model (row) to each head of the second (column)."""
        return pd.DataFrame(self.mean_similarities, *(pd.Index(self.names, name=label) for label in self.effects))

    @property
    def moved(self) -> dict[str, str]:
        """A mapping from each head of the first model to its best match in the second, if their indices differ.

        The match must be mutual, and significantly more similar (95% confidence) than the head at the same index.
        Requiring a mutual match excludes heads with zero output, whose best match is arbitrary.
        """
        frame = self.to_frame()
        return frame.loc[frame["moved"], "match"].to_dict()

    def to_frame(self) -> pd.DataFrame:
        """Return one row per head.

        The columns are its effect under each model's label, their `difference` with the paired 95% interval `low` to
        `high`, the three measures of attention and output with their intervals, and its best `match`.
        """
        first, second = self.effects.values()
        columns: dict[str, Any] = {label: effects.values for label, effects in self.effects.items()}
        columns["difference"] = second.values - first.values
        columns["low"], columns["high"] = self._compute_interval(_linearize_effects(second) - _linearize_effects(first))
        ratios = _linearize_ratio(self.output_norms[1], self.output_norms[0])
        for measure, values in zip(MEASURES, (self.attention_distances, self.output_cosines, ratios), strict=True):
            columns[measure] = values.mean(1, dtype=float)
            columns[f"{measure}_low"], columns[f"{measure}_high"] = self._compute_interval(values)
        similarities = (self.output_cosines + 1 - self.attention_distances) / 2
        is_closer = self._compute_interval(self.match_similarities - similarities)[0] > SIMILARITY_TOLERANCE
        is_mutual = self.mean_similarities >= self.mean_similarities.max(0) - SIMILARITY_TOLERANCE
        columns |= {
            "similarity": similarities.mean(1, dtype=float),
            "match": np.array(self.names)[self.match_indices],
            "match_similarity": self.match_similarities.mean(1, dtype=float),
            "match_effect": second.values[self.match_indices],
            "moved": is_closer & is_mutual[np.arange(len(self)), self.match_indices],
        }
        return add_name_columns(pd.DataFrame(columns, pd.Index(self.names, name="component")))

    def top(self, k: int = 10) -> pd.DataFrame:
        """Return the `k` rows with the largest absolute `difference`, in descending order.

        Args:
            k: The maximum number of rows.

        Returns:
            Rows of `to_frame()`.

        Raises:
            ValueError: If `k` is not a positive integer.

        Example:
            >>> len(circuits.compare_heads({"original": model, "copy": model}, task).top(3))
            3
        """
        check_count("k", k)
        return self.to_frame().sort_values("difference", key=np.abs, ascending=False, kind="stable").head(k)

    def to_preview_frame(self) -> pd.DataFrame:
        return self.top()[[*self.effects, "difference", "low", "high", *MEASURES, "match"]]

    def plot(self) -> Figure:
        """Plot each head's effect in the second model against that in the first."""
        return plot_head_effects(self)

    def plot_similarity(self) -> Figure:
        """Plot each head's output cosine against its attention distance."""
        return plot_head_similarity(self)

    def figures(self) -> list[Figure]:
        return [self.plot(), self.plot_similarity()]

    def findings(self) -> list[str]:
        (first_label, first), (second_label, second) = self.effects.items()
        frame = self.top(len(self))
        changed = frame[is_significant(frame)]
        if frame["low"].isna().all():
            sentence = f"There are too few independent pairs to test how {second_label} differs from {first_label}."
        else:
            sentence = (
                f"{len(changed)} of {len(self)} heads have another effect in {second_label} than in {first_label}, "
                "by paired 95% intervals that are not corrected for multiple comparisons."
            )
        if len(changed):
            largest = (
                f"{name} {row[first_label]:+.3f} to {row[second_label]:+.3f}" for name, row in changed[:3].iterrows()
            )
            sentence += f" Largest changes: {', '.join(largest)}."
        moved = frame[frame["moved"]].sort_values(first_label, key=np.abs, ascending=False, kind="stable")
        examples = ", ".join(f"{name} to {match}" for name, match in moved["match"][:3].items())
        return [
            sentence,
            f"The median similarity is {frame['similarity'].median():.2f} for the same head, and "
            f"{np.median(self.mean_similarities):.2f} for any two heads. Moved heads: {len(moved)}"
            + (f", such as {examples}." if examples else "."),
            f"{first_label}: {first.provenance}.",
            f"{second_label}: {second.provenance}.",
        ]

    def _compute_interval(self, values: Float[np.ndarray, "head pair"]) -> Float[np.ndarray, "bound head"]:
        return self.provenance.compute_interval(values, np.ones(values.shape[1]))


def is_significant(frame: pd.DataFrame) -> pd.Series:
    """Return a mask of the rows of `frame` whose interval [`low`, `high`] excludes 0 by over `MIN_DIFFERENCE`."""
    return (frame["low"] > MIN_DIFFERENCE) | (frame["high"] < -MIN_DIFFERENCE)


def _linearize_effects(effects: Effects) -> Float[np.ndarray, "head pair"]:
    """Return the delta-method linearization of `effects`, with one value per head and prompt pair.

    Each row's mean is the head's effect. Its variance includes the sampling variance of the normalization denominator
    from `get_effect_gaps`.
    """
    gaps = effects.provenance.get_effect_gaps(effects.clean, effects.corrupt)
    return _linearize_ratio(effects.per_prompt, np.broadcast_to(gaps / gaps.mean(), effects.per_prompt.shape))


def _linearize_ratio(
    numerators: Float[np.ndarray, "head pair"], denominators: Float[np.ndarray, "head pair"]
) -> Float[np.ndarray, "head pair"]:
    """Return the per-pair delta-method linearization of `mean(numerators) / mean(denominators)` for each head.

    Each row's mean equals the ratio. A row is NaN if its mean denominator is 0.
    """
    scales = denominators.mean(1, keepdims=True, dtype=float)
    scales[scales == 0] = np.nan
    ratios = numerators.mean(1, keepdims=True, dtype=float) / scales
    return ratios + (numerators - ratios * denominators) / scales
