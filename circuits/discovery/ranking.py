"""Defines `Ranking`, the result of `learn_ranking`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Float
lazy from plotly.graph_objects import Figure

from ..components import Level, Member, parse_member
from ..model_dimensions import ModelDimensions
from ..results.base import Result
from ..results.circuit_scope import CircuitScope
from ..results.columns import add_name_columns
from ..results.completion import Stoppable
from ..results.provenance import Provenance
from ..results.scoped_names import attach_scope, build_scoped_index
lazy from ..plots.circuit import plot_ranking


@dataclass(frozen=True, repr=False, eq=False)
class Ranking(Result, Stoppable):
    """A learned ranking of all members of a level, by descending importance. It holds no effect sizes.

    Attributes:
        level: The level of the members.
        names: The member names in rank order. They store `scope`, so `Circuit(ranking.names[:k])` has the ranking's
            layers and positions.
        pairs: The digests of the training pairs.
        shape: The dimensions of the model.
        provenance: The model, task and settings of the training run.
        layers: The ranked layers, or None for all layers.
        stop_reason: `"timeout"` or `"interrupt"` if training terminated early, in which case `is_finished` is False.

    Example:
        >>> ranking = circuits.learn_ranking(model, task[:8])
        >>> circuits.Circuit(ranking.names[:2]).names
        ('a0.h1', 'a1.h2')
    """

    level: Level
    names: tuple[str, ...]
    pairs: tuple[str, ...]
    shape: ModelDimensions
    provenance: Provenance
    layers: tuple[int, ...] | None = None
    stop_reason: str | None = None
    TERMS = ("circuit", "error")

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", attach_scope(self.names, self.scope))

    def __len__(self) -> int:
        return len(self.names)

    @property
    def scope(self) -> CircuitScope:
        """The scope of circuits built from this ranking. If `provenance` records none, it is derived from `layers`."""
        return self.provenance.scope or CircuitScope.from_dimensions(
            self.shape, self.level, self.layers, "corrupt", (), None
        )

    @property
    def order(self) -> tuple[str, ...]:
        """An alias of `names` that matches `Curve.order`."""
        return self.names

    @cached_property
    def members(self) -> list[Member]:
        """The parsed `names`."""
        return [parse_member(name) for name in self.names]

    @property
    def values(self) -> Float[np.ndarray, " name"]:
        """The reciprocal ranks, for formats that require scores. They are not effect sizes."""
        return 1 / np.arange(1, len(self) + 1)

    def to_frame(self) -> pd.DataFrame:
        """Return one row per member, with its rank."""
        return _build_rank_frame(pd.Index(self.names, dtype="str", name="component"))

    def top(self, k: int = 10) -> pd.DataFrame:
        """Return the first `k` rows of `to_frame`.

        Args:
            k: The number of members.

        Returns:
            A table whose index stores `scope`, and can be passed to `Circuit`.

        Example:
            >>> circuits.learn_ranking(model, task[:8]).top(2)["rank"].tolist()
            [1, 2]
        """
        return _build_rank_frame(build_scoped_index(self.names, range(len(self))[:k]))

    def to_preview_frame(self) -> pd.DataFrame:
        return self.top()

    def plot(self) -> Figure:
        """Plot the ranks of the members."""
        return plot_ranking(self)

    def findings(self) -> list[str]:
        """Return sentences that state the member count, the scope and the setup."""
        description = f"A learned ranking of {len(self):,} {self.level}s, for circuits of every size."
        return self._mark_findings([f"{description} {self.scope.describe()}", f"{self.provenance.describe_setup()}."])


def _build_rank_frame(index: pd.Index) -> pd.DataFrame:
    return add_name_columns(pd.DataFrame({"rank": np.arange(1, len(index) + 1)}, index))
