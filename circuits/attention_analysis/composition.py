"""Provides `compute_composition`: how strongly a head's query, key and value read each earlier head's output."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Float
lazy from plotly.graph_objects import Figure

from ..config.validation import check_count
from ..engine import SequenceRunner, WeightCircuits, enforce_full_precision
from ..model_dimensions import ModelDimensions
from ..results.base import Result
from ..results.provenance import Provenance
from .arguments import parse_head
from .tables import ROTARY_NOTE
lazy from ..plots.head_weights import plot_composition

INPUTS = ("q", "k", "v")
DRAW_COUNT = 200  # random rotations in the baseline


@dataclass(frozen=True, repr=False, eq=False)
class Composition(Result):
    """The Q-, K- and V-composition scores of one head with each earlier head, and their random baseline.

    Attributes:
        head: The reading head.
        names: The earlier heads.
        values: The scores, from 0 to 1.
        baseline: The mean, the 2.5% quantile and the 97.5% quantile of each score under random rotations.
        provenance: The model and settings of the call.

    Example:
        >>> circuits.compute_composition(model, "a1.h2").top(1).index.tolist()
        [('v', 'a0.h1')]
    """

    head: str
    names: tuple[str, ...]
    values: Float[np.ndarray, "qkv name"]
    baseline: Float[np.ndarray, "statistic qkv name"]
    provenance: Provenance
    TERMS: ClassVar = (
        "head",
        (
            "composition score",
            "How much of an earlier head's output a head's query, key or value can read, from 0 to 1.",
        ),
    )

    @property
    def scores(self) -> pd.DataFrame:
        """One row per earlier head, with the columns `q`, `k` and `v`."""
        return pd.DataFrame(self.values.T, pd.Index(self.names, name="component"), list(INPUTS))

    def to_frame(self) -> pd.DataFrame:
        """Return one row per input and earlier head, with its score, and the mean and 95% range of its baseline."""
        tables = zip(("score", "baseline", "baseline_low", "baseline_high"), (self.values, *self.baseline), strict=True)
        index = pd.MultiIndex.from_product([INPUTS, self.names], names=["input", "component"])
        return pd.DataFrame({column: table.flatten() for column, table in tables}, index)

    def top(self, k: int = 10) -> pd.DataFrame:
        """Return the `k` rows with the largest scores, in descending order.

        Args:
            k: The maximum number of rows.

        Returns:
            Rows of `to_frame()`.

        Raises:
            ValueError: If `k` is not a positive integer.

        Example:
            >>> len(circuits.compute_composition(model, "a1.h2").top(3))
            3
        """
        check_count("k", k)
        return self.to_frame().nlargest(k, "score")

    def to_preview_frame(self) -> pd.DataFrame:
        return self.top()

    def plot(self) -> Figure:
        """Plot the scores of each input by layer, over the range of the random baseline."""
        return plot_composition(self)

    def findings(self) -> list[str]:
        largest = ", ".join(f"{name} {column.idxmax()} {column.max():.3f}" for name, column in self.scores.items())
        return [
            f"Largest composition scores of {self.head}: {largest}. A randomly rotated head scores "
            f"{self.baseline[0].mean():.3f}.",
            f"{self.provenance}.",
        ]


@enforce_full_precision
def compute_composition(model: Any, head: Any, *, seed: int = 0) -> Composition:
    """Compute the composition score ‖AB‖ / (‖A‖ ‖B‖) of `head` with each earlier head (Elhage et al., 2021).

    B is the earlier head's OV circuit. A is the QK circuit of `head`, read from its query or key side, or its OV
    circuit. The norms are Frobenius norms. The score uses only weights, so it does not show that a path is used.

    Args:
        model: A TransformerLens model.
        head: The reading head.
        seed: The seed of the baseline, which rotates each earlier head's output at random, 200 times.

    Returns:
        The scores, and the mean and 95% range of the baseline.

    Raises:
        ValueError: If no head precedes `head`, or the model's attention weights cannot be read.

    Example:
        >>> circuits.compute_composition(model, "a1.h2").scores["v"].idxmax()
        'a0.h1'
    """
    component = parse_head(model, head)
    check_count("seed", seed, 0, maximum=2**64 - 1)
    writers = ModelDimensions.from_model(model).list_components("head", range(component.layer))
    if not writers:
        raise ValueError(f"No head precedes {component}, so it composes with none. Use a head of a later layer.")
    example = [0] * min(4, model.cfg.n_ctx)
    runner = SequenceRunner.from_model(model, [example])
    circuits = WeightCircuits(runner, component)
    scores, random_scores = (values.numpy() for values in circuits.compute_composition(writers, DRAW_COUNT, seed))
    baseline = np.stack([random_scores.mean(2), *np.quantile(random_scores, [0.025, 0.975], axis=2)])
    notes = (ROTARY_NOTE,) if circuits.has_rotary else ()
    provenance = Provenance.from_sequences(
        runner, "its weights", [example], "weights", "composition score", seed, notes
    )
    provenance = replace(provenance, n_pairs=len(writers), unit="earlier heads", example="", bos=False)
    return Composition(str(component), tuple(map(str, writers)), scores, baseline, provenance)
