"""`AttentionExplanation`, the result type of `explain_attention`."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
lazy from plotly.graph_objects import Figure

from ..config.validation import check_count
from ..results.base import Result
from ..results.display import format_interval
from ..results.provenance import Provenance
lazy from ..plots.attention_terms import plot_attention_terms, plot_pair_terms

BIAS = "bias"
REMAINDER = "other"  # the writers that `pair_terms` does not list separately


def rank_writers(terms: Float[np.ndarray, "name pair"]) -> Int[np.ndarray, " name"]:
    """Return the row indices of `terms` in descending order of their absolute mean."""
    return np.argsort(-np.abs(terms.mean(1, dtype=float)), kind="stable")


@dataclass(frozen=True, repr=False, eq=False)
class SideTerms:
    """The per-pair values of the query side or of the key side.

    Attributes:
        names: The writers in execution order, followed by `bias`.
        terms: Each writer's term.
        table_names: The writers in `AttentionExplanation.pair_terms`.
        vectors: Their contributions to the query or key. The dot product of one from each side is a pair's term.
        ablated_names: The ablated writers: those with the largest absolute terms, and then the random controls.
        leading_count: The number of writers in `ablated_names` that are not controls.
        score_changes: The unablated score minus the score under each ablation.
        attention_changes: The same for the attention weight.
    """

    names: tuple[str, ...]
    terms: Float[np.ndarray, "name pair"]
    table_names: tuple[str, ...]
    vectors: Float[np.ndarray, "selected d_head pair"]
    ablated_names: tuple[str, ...]
    leading_count: int
    score_changes: Float[np.ndarray, "variant pair"]
    attention_changes: Float[np.ndarray, "variant pair"]

    def select_pairs(self, indices: list[int]) -> SideTerms:
        """Return the values of the pairs at `indices`, for the same writers."""
        array_names = ("terms", "vectors", "score_changes", "attention_changes")
        return replace(self, **{name: getattr(self, name)[..., indices] for name in array_names})

    def compute_means(self) -> pd.Series:
        """Return each writer's mean term."""
        return pd.Series(self.terms.mean(1, dtype=float), pd.Index(self.names, name="component"), name="term")


@dataclass(frozen=True, repr=False, eq=False)
class AttentionExplanation(Result):
    """A head's pre-softmax score, decomposed over the writers of its query, of its key, and their pairs.

    Terms are in the units of the score, so a term of 1 multiplies the ratio of the attention to `key` and to `versus`
    by e. `select` keeps the writers that were ablated, and those in `pair_terms`.

    Attributes:
        head: The head's name.
        query: The query position.
        key: The key position.
        versus: The position whose score is subtracted, or None.
        query_side: The per-pair terms and ablations of the query's writers.
        key_side: The same for the key's writers.
        attention_weights: The attention weight from `query` to `key` on each prompt, after any gate.
        provenance: The model, task and settings of the call.
        notes: Caveats and warnings of the call.

    Example:
        >>> explanation = circuits.explain_attention(model, task, "a1.h2", "end", 0, versus=1)
        >>> explanation.pair_terms.stack().idxmax()
        ('bias', 'input')
    """

    head: str
    query: str
    key: str
    versus: str | None
    query_side: SideTerms
    key_side: SideTerms
    attention_weights: Float[np.ndarray, " pair"]
    provenance: Provenance
    notes: tuple[str, ...] = ()
    PER_PAIR: ClassVar = ("attention_weights",)
    TERMS: ClassVar = (
        "head",
        "interval",
        ("writer", "The embedding, or an earlier head, MLP, neuron or feature, which adds to the residual stream."),
        (
            "term",
            "A writer's direct contribution to the pre-softmax attention score, through the query or the key, with "
            "each norm's scale frozen. The terms of each side sum to the score.",
        ),
    )

    def __len__(self) -> int:
        return len(self.query_side.names) + len(self.key_side.names)

    @property
    def scores(self) -> Float[np.ndarray, " pair"]:
        """The score from `query` to `key` on each prompt, minus that to `versus`."""
        return self.key_side.terms.sum(0, dtype=float)

    @property
    def score(self) -> float:
        """The mean of `scores`."""
        return float(self.scores.mean())

    @property
    def query_terms(self) -> pd.Series:
        """Each writer's mean contribution through the query, and `bias`. They sum to `score`."""
        return self.query_side.compute_means()

    @property
    def key_terms(self) -> pd.Series:
        """Each writer's mean contribution through the key, and `bias`. They sum to `score`."""
        return self.key_side.compute_means()

    @property
    def pair_terms(self) -> pd.DataFrame:
        """The mean term of each query writer (row) with each key writer (column). The table sums to `score`.

        With more than 256 neurons or features, those with the smaller terms are merged into `other`.
        """
        query_index = pd.Index(self.query_side.table_names, name="query")
        return pd.DataFrame(self._pair_means, query_index, pd.Index(self.key_side.table_names, name="key"))

    @property
    def ablations(self) -> pd.DataFrame:
        """One row per ablated writer, with its `term` beside the measured decrease in the score and in the attention.

        `low` and `high` are the 95% interval of `score_change`. `kind` is `"leading"`, or `"random"` for a control.
        """
        frames = {}
        for label, side in self._sides.items():
            low, high = self._compute_interval(side.score_changes)
            columns = {
                "kind": np.where(np.arange(len(low)) < side.leading_count, "leading", "random"),
                "term": side.compute_means()[list(side.ablated_names)].to_numpy(),
                "score_change": side.score_changes.mean(1, dtype=float),
                "low": low,
                "high": high,
                "attention_change": side.attention_changes.mean(1, dtype=float),
            }
            frames[label] = pd.DataFrame(columns, pd.Index(side.ablated_names, name="component"))
        return pd.concat(frames, names=["side"])

    def to_frame(self) -> pd.DataFrame:
        """Return one row per side and writer, with its mean term and 95% interval."""
        return self._build_frame(None)

    def top(self, k: int = 5) -> pd.DataFrame:
        """Return the `k` rows of each side with the largest absolute terms, in descending order.

        Args:
            k: The maximum number of rows per side.

        Returns:
            Rows of `to_frame()`.

        Raises:
            ValueError: If `k` is not a positive integer.

        Example:
            >>> circuits.explain_attention(model, task, "a1.h2", "end", 0, versus=1).top(1).index.tolist()
            [('query', 'bias'), ('key', 'input')]
        """
        check_count("k", k)
        return self._build_frame(k)

    def to_preview_frame(self) -> pd.DataFrame:
        return self.top()

    def plot(self) -> Figure:
        """Plot the largest terms of each side as bars, with the measured ablations as markers."""
        return plot_attention_terms(self)

    def plot_pairs(self) -> Figure:
        """Plot the rows and columns of `pair_terms` with the largest entries as a heat map."""
        return plot_pair_terms(self)

    def figures(self) -> list[Figure]:
        return [self.plot(), self.plot_pairs()]

    def describe_score(self) -> str:
        """Return a description of the score that names `head`, `query`, `key` and any `versus` position."""
        reference = "" if self.versus is None else f" minus that to {self.versus}"
        return f"{self.head}'s score from {self.query} to {self.key}{reference}"

    def findings(self) -> list[str]:
        low, high = self._compute_interval(self.scores[None])[:, 0]
        sentences = [
            f"{self.describe_score()} is {self.score:.2f} ({format_interval(low, high, '.2f')}). "
            f"Its attention weight on {self.key} is {self.attention_weights.mean():.2f}.",
            *(self._describe_side(label, side) for label, side in self._sides.items()),
        ]
        if self.versus is None:
            sentences.append("A term that is equal for all keys does not affect the attention. versus= removes it.")
        return [*sentences, f"{self.provenance}."]

    def _describe_side(self, label: str, side: SideTerms) -> str:
        """Return sentences on the three largest terms of `side`, and on its first ablation and its random controls."""
        means = side.compute_means()
        leading_terms = ", ".join(
            f"{name} {term:+.2f}" for name, term in means.iloc[rank_writers(side.terms)[:3]].items()
        )
        sentence = f"Largest {label} terms: {leading_terms}."
        if not side.leading_count:
            return sentence
        changes = -side.score_changes.mean(1, dtype=float)
        sentence += f" Ablating {side.ablated_names[0]} at the {label} tokens changes the score by {changes[0]:+.2f}"
        if len(controls := np.abs(changes[side.leading_count :])):
            sentence += f", and a random writer by at most {controls.max():.2f} (n={len(controls)})"
        return f"{sentence}."

    @property
    def _sides(self) -> dict[str, SideTerms]:
        return {"query": self.query_side, "key": self.key_side}

    @cached_property
    def _pair_means(self) -> Float[np.ndarray, "query key"]:
        queries, keys = (side.vectors.reshape(len(side.vectors), -1).astype(float) for side in self._sides.values())
        return queries @ keys.T / len(self.attention_weights)

    def _compute_interval(self, values: Float[np.ndarray, "item pair"]) -> Float[np.ndarray, "bound item"]:
        return self.provenance.compute_interval(values, np.ones(values.shape[1]))

    def _build_frame(self, max_row_count: int | None) -> pd.DataFrame:
        """Build the table of each side's `max_row_count` largest terms, or of all terms in execution order."""
        frames = {}
        for label, side in self._sides.items():
            indices = slice(None) if max_row_count is None else rank_writers(side.terms)[:max_row_count]
            low, high = self._compute_interval(side.terms[indices])
            frames[label] = side.compute_means().iloc[indices].to_frame().assign(low=low, high=high)
        return pd.concat(frames, names=["side"])

    def _select_indices(self, indices: list[int]) -> Self:
        query_side, key_side = (side.select_pairs(indices) for side in self._sides.values())
        return replace(super()._select_indices(indices), query_side=query_side, key_side=key_side)
