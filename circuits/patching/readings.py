"""`Readings`, the result type of the read-outs: the logit lens, logit attribution, attention and top tokens."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from jaxtyping import Float
lazy from plotly.graph_objects import Figure

from ..components import parse_member
from ..results.base import Result
from ..results.columns import add_name_columns
from ..results.provenance import Provenance
lazy from ..plots.readouts import plot_readings

SOFTMAX_ROW = "softmax"  # the last row of a logit attribution, if an answer has several tokens


@dataclass(frozen=True, repr=False, eq=False)
class Readings(Result):
    """One readout value per component or token on each clean prompt. `readings[name]` is the mean over prompts.

    Values are in the read-out's units, and are not divided by the clean-to-corrupt gap.

    Attributes:
        kind: The name of the function that computed the result.
        title: A description of the values.
        column: The name of the values' column in `to_frame()`.
        names: The component name or token text of each row.
        per_prompt: The values. `per_prompt[i].mean()` is the value of `names[i]`.
        provenance: The model, task and settings of the call.
        others: Additional columns. Each is `[name, pair]`, and contains numbers or strings.
        notes: Caveats and warnings of the call.

    Example:
        >>> readings = circuits.logit_attribution(model, task)
        >>> readings["a1.h2"] > 0 > readings["a1.h0"]
        True
    """

    kind: str
    title: str
    column: str
    names: tuple[str, ...]
    per_prompt: Float[np.ndarray, "name pair"]
    provenance: Provenance
    others: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    PER_PAIR: ClassVar = ("per_prompt", "others")
    TERMS = ("head", "MLP", "logit", "interval")

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, name: Any) -> float:
        """Return the mean value of the row `name`, which is a token's text or a component in any name format."""
        key = name if name in self.names else str(parse_member(name))
        if key not in self.names:
            raise ValueError(f"{key} is not among these rows, whose names have the form {self.names[0]}.")
        return float(self.values[self.names.index(key)])

    @property
    def values(self) -> Float[np.ndarray, " name"]:
        """The value of each row: the mean of `per_prompt` over pairs."""
        return self.per_prompt.mean(1, dtype=float)

    def to_frame(self) -> pd.DataFrame:
        """Return one row per name, with its mean and 95% interval. A string column contains the mode over pairs."""
        low, high = self.provenance.compute_interval(self.per_prompt, np.ones(self.per_prompt.shape[1]))
        columns: dict[str, Any] = {self.column: self.values, "low": low, "high": high}
        for name, table in self.others.items():
            columns[name] = table.mean(1) if isinstance(table, np.ndarray) else list(map(_find_mode, table))
        if self.kind == "top_tokens":
            return pd.DataFrame(columns, pd.Index(self.names, name="token"))
        return add_name_columns(pd.DataFrame(columns, pd.Index(self.names, name="component")))

    def _select_indices(self, indices: list[int]) -> Self:
        pair_count = self.per_prompt.shape[1]
        if self.kind == "top_tokens" and sorted(indices) != list(range(pair_count)):
            raise ValueError(f"top_tokens ranked its tokens on all {pair_count} pairs. Call it on task.select(pairs).")
        selection = super()._select_indices(indices)
        if self.kind == "logit_attribution" and self.names[-1] == SOFTMAX_ROW and not selection.per_prompt[-1].any():
            return replace(selection, names=self.names[:-1], per_prompt=selection.per_prompt[:-1])
        return selection

    def top(self, k: int = 10) -> pd.DataFrame:
        """Return the `k` rows with the largest absolute values, in descending order.

        Args:
            k: The maximum number of rows.

        Returns:
            Rows of `to_frame()`.

        Example:
            >>> circuits.logit_attribution(model, task).top(1).index.tolist()
            ['a1.h2']
        """
        return self.to_frame().iloc[np.argsort(-np.abs(self.values), kind="stable")[:k]]

    def to_preview_frame(self) -> pd.DataFrame:
        return self.to_frame() if self.kind in ("logit_lens", "top_tokens") else self.top()

    def plot(self) -> Figure:
        """Plot the mean values by layer, head or token."""
        return plot_readings(self)

    def findings(self) -> list[str]:
        is_attribution = self.kind == "logit_attribution"
        total = f" The effects sum to {self.values.sum():.4g}." if is_attribution else ""
        return [f"{self.title}.{total}", f"{self.provenance}."]


def _find_mode(texts: Sequence[str]) -> str:
    """Return the most frequent of `texts`. Ties are broken alphabetically, so the order of pairs has no effect."""
    counts = Counter(texts)
    return min(counts, key=lambda text: (-counts[text], text))
