"""`Effects`, the result type of activation, path and attribution patching."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
lazy from plotly.graph_objects import Figure

from ..components import LEVELS, Member, parse_member
from ..model_dimensions import ModelDimensions
from ..prompts.overlap import compute_pair_digest
from ..results.base import Result
from ..results.columns import add_name_columns
from ..results.gap_validation import check_base_gap
from ..results.provenance import Provenance
from ..results.scoped_names import ScopedNames, attach_scope, build_scoped_index
from ..sites import get_site_properties
lazy from ..engine import TaskRunner
lazy from ..plots.effects import plot_effects


@dataclass(frozen=True, repr=False, eq=False)
class Effects(Result):
    """The effect of each component, as a fraction of the gap between the mean clean and the mean corrupt metric.

    A positive effect means that the component supports the task. Each component is patched alone, so effects need not
    sum to 1. `effects[name]` returns one effect.

    An unpaired task has no gap. Its effects are the unablated minus the ablated metric, in the metric's units.

    Attributes:
        site: A site of `patch`, a level of `attribute`, or `"path"`.
        names: The component name of each row.
        per_prompt: Each pair's metric change divided by the mean gap. `per_prompt[i].mean()` is the effect of
            `names[i]`.
        exact: Whether each row was measured by patching. The other rows are gradient estimates.
        estimates: The gradient estimate for every row, or None if the call used no gradients.
        clean: The metric on each clean prompt.
        corrupt: The metric on each corrupt prompt. It is NaN for an unpaired task.
        pairs: The digest of each pair.
        positions: The axis label of each position name.
        shape: The model's dimensions.
        provenance: The model, task and settings of the call.

    Example:
        >>> effects = circuits.patch(model, task, direction="noise")
        >>> round(effects["a0.h1"], 1), effects.per_prompt.shape
        (1.0, (8, 24))
    """

    site: str
    names: tuple[str, ...]
    per_prompt: Float[np.ndarray, "name pair"]
    exact: Bool[np.ndarray, " name"]
    estimates: Float[np.ndarray, " name"] | None
    clean: Float[np.ndarray, " pair"]
    corrupt: Float[np.ndarray, " pair"]
    pairs: tuple[str, ...]
    positions: dict[str, str]
    shape: ModelDimensions
    provenance: Provenance
    PER_PAIR: ClassVar = ("per_prompt", "clean", "corrupt", "pairs")
    TERMS = ("effect", "interval")

    def __post_init__(self) -> None:
        """Attach the sweep's scope to `names`, so that circuits inherit its layers, positions and ablation."""
        if self.site in LEVELS and not isinstance(self.names, ScopedNames):
            scope = self.provenance.build_sweep_scope(self.shape, self.site, self.names, self.positions)
            object.__setattr__(self, "names", attach_scope(self.names, scope))

    @classmethod
    def from_metric_changes(
        cls,
        runner: TaskRunner,
        site: str,
        names: Sequence[Any],
        changes: Float[np.ndarray, "name pair"],
        provenance: Provenance,
        *,
        exact: Bool[np.ndarray, " name"] | bool = True,
        estimates: Float[np.ndarray, " name"] | None = None,
        positions: dict[str, str] | None = None,
    ) -> Effects:
        """Divide `changes` (in place) and `estimates`, which are in the metric's units, by `runner.effect_scale`."""
        check_base_gap(runner)
        clean, corrupt = runner.get_baseline_metrics()
        gap = runner.effect_scale
        return cls(
            site=site,
            names=tuple(map(str, names)),
            per_prompt=np.divide(changes, gap, out=changes),
            exact=np.broadcast_to(exact, len(names)).copy(),
            estimates=None if estimates is None else estimates / gap,
            clean=clean,
            corrupt=corrupt,
            pairs=tuple(map(compute_pair_digest, runner.encoded_pairs)),
            positions=positions or {},
            shape=runner.dimensions,
            provenance=provenance,
        )

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, name: Any) -> float:
        """Return the effect of the component `name`, which can be in any supported name format."""
        return float(self.values[self.index(name)])

    def index(self, name: Any) -> int:
        """Return the row index of the component `name`. Raise ValueError if it has no row."""
        key = name if isinstance(name, str) and name in self._row_indices else str(parse_member(name))
        if get_site_properties(self.site).is_per_head:  # rows are named by head: a8.h6, and not a8.h6<v>
            key = key.replace(f"<{self.site}>", "")
        if key not in self._row_indices:
            raise ValueError(f"{key} is not among these effects, whose names have the form {self.names[-1]}.")
        return self._row_indices[key]

    @cached_property
    def values(self) -> Float[np.ndarray, " name"]:
        """The effect of each row: the mean of `per_prompt` over pairs."""
        return self.per_prompt.mean(1, dtype=np.float64)

    @cached_property
    def members(self) -> list[Member]:
        """The entries of `names`, parsed as components or edges."""
        return [parse_member(name) for name in self.names]

    @cached_property
    def _row_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    def to_frame(self) -> pd.DataFrame:
        """Return one row per component, with its effect and 95% interval.

        For a paired task, `change` is the effect in the metric's units. If the call used gradients, the table
        also has the columns `exact` and `estimate`.
        """
        return add_name_columns(self.build_row_frame(np.arange(len(self))))

    def top(self, k: int = 10) -> pd.DataFrame:
        """Return the `k` rows with the largest absolute effects, in descending order.

        Args:
            k: The maximum number of rows.

        Returns:
            Rows of `to_frame()`. The index stores the sweep's scope, so `Circuit(frame.index)` inherits it.

        Raises:
            ValueError: If `k` is negative.

        Example:
            >>> sorted(map(str, circuits.patch(model, task).top(2).index))
            ['a0.h1', 'a1.h2']
        """
        if k < 0:
            raise ValueError(f"k is {k}, but it must not be negative.")
        row_indices = np.argsort(-np.abs(self.values), kind="stable")[:k]
        frame = add_name_columns(self.build_row_frame(row_indices))
        return frame.set_axis(build_scoped_index(self.names, row_indices))

    def build_row_frame(self, row_indices: np.ndarray) -> pd.DataFrame:
        """Build the table for `row_indices` only, which avoids computing the other rows' intervals."""
        gaps = self.provenance.get_effect_gaps(self.clean, self.corrupt)
        low, high = self.provenance.compute_interval(self.per_prompt[row_indices], gaps / gaps.mean())
        columns = {"effect": self.values[row_indices], "low": low, "high": high}
        if self.provenance.is_paired:
            columns["change"] = self.values[row_indices] * gaps.mean()
        if self.estimates is not None:
            columns |= {"exact": self.exact[row_indices], "estimate": self.estimates[row_indices]}
        frame = pd.DataFrame(columns, index=pd.Index([self.names[index] for index in row_indices], name="component"))
        frame.attrs["direction"] = self.provenance.direction
        return frame.rename_axis(columns=self.provenance.method)

    def _select_indices(self, indices: list[int]) -> Effects:
        """Select the pairs at `indices`, and renormalise the effects by the gap of those pairs."""
        selection = super()._select_indices(indices)
        full_gap = self.provenance.get_effect_gaps(self.clean, self.corrupt).mean()
        selection_gap = self.provenance.get_effect_gaps(selection.clean, selection.corrupt).mean() or np.nan
        per_prompt = selection.per_prompt * (full_gap / selection_gap)
        # For an exact row, only the mean estimate over all pairs is stored, so the selection's estimate is unknown.
        estimates = None if self.estimates is None else np.where(self.exact, np.nan, per_prompt.mean(1))
        return replace(selection, per_prompt=per_prompt, estimates=estimates)

    def plot(self) -> Figure:
        """Plot the effects as a heat map over heads or positions, or as a bar chart."""
        return plot_effects(self)

    def to_preview_frame(self) -> pd.DataFrame:
        return self.top(10)

    def findings(self) -> list[str]:
        estimate_note = "" if self.exact.all() else f" ({self.exact.sum()} exact, the rest estimated by gradients)"
        baselines = f"Clean score {self.clean.mean():.4g}, corrupt {self.corrupt.mean():.4g}."
        if not self.provenance.is_paired:
            baselines = (
                f"Intact score {self.clean.mean():.4g}. There are no corrupt prompts, so an effect is the decrease in "
                f"the metric ({self.provenance.effect_unit})."
            )
        sentences = [
            f"{len(self):,} {self.site} effects{estimate_note}.",
            baselines,
            *self.provenance.describe_positions(self.positions),
        ]
        return [" ".join(sentences), f"{self.provenance}."]
