"""`Intervened`, the result type of `intervene`."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
lazy from plotly.graph_objects import Figure

from ..metrics.circuit_statistics import compute_normalized_effect
from ..results.base import Result
from ..results.display import format_interval
from ..results.provenance import Provenance
lazy from ..plots.readouts import plot_intervention


@dataclass(frozen=True, repr=False, eq=False)
class Intervened(Result):
    """The metric on each pair under a set of edits, and its change as a fraction of the clean-to-corrupt gap.

    With no corrupt prompts, `corrupt` is NaN, and an effect is the decrease in the metric, in the metric's units.
    With variants, `scores`, `effect`, `low` and `high` have a leading axis with one entry per label.

    Attributes:
        labels: The label of each variant. It is empty for a single set of edits.
        edits: The description of each variant's edits.
        scores: The metric on each pair under the edits.
        clean: The metric on each unedited clean prompt.
        corrupt: The metric on each unedited corrupt prompt.
        prompt: The prompt whose predictions are stored.
        top: The top (token, probability) predictions on `prompt`: for the unedited run, and then for each variant.
        provenance: The model, task and settings of the call.
        shown: The index of the pair that contains `prompt`.

    Example:
        >>> result = circuits.intervene(model, task, [{"a0.h1": "corrupt"}, {"a0.h0": "corrupt"}])
        >>> abs(result.effect).round(1).tolist()
        [1.0, 0.0]
    """

    labels: tuple[Any, ...]
    edits: tuple[str, ...]
    scores: Float[Tensor, "*variant pair"]
    clean: Float[np.ndarray, " pair"]
    corrupt: Float[np.ndarray, " pair"]
    prompt: str
    top: tuple[tuple[tuple[str, float], ...], ...]
    provenance: Provenance
    shown: int | None = None
    PER_PAIR: ClassVar = ("scores", "clean", "corrupt")
    TERMS = ("effect", "interval")

    @property
    def effect(self) -> Any:
        """The mean metric change divided by the gap. It is a tensor if it requires a gradient.

        It is positive if noising lowers the metric, or if denoising raises it.
        """
        effect = compute_normalized_effect(self._signed_changes, self._gaps)
        return effect if effect.requires_grad else self._squeeze_variant_axis(effect.numpy())

    @property
    def low(self) -> Any:
        """The lower bound of the 95% interval of `effect`."""
        return self._squeeze_variant_axis(self._interval[0])

    @property
    def high(self) -> Any:
        """The upper bound of the 95% interval of `effect`."""
        return self._squeeze_variant_axis(self._interval[1])

    @property
    def per_prompt(self) -> Float[np.ndarray, "*variant pair"]:
        """Each pair's signed metric change, divided by the mean gap."""
        return self._signed_changes.detach().numpy() / self._gaps.mean()

    def predictions(self) -> pd.DataFrame:
        """Return the most probable next tokens on the pair `shown`, before and after the edits.

        Returns:
            One row per run and one column per rank. Each cell has a token and its probability.

        Raises:
            ValueError: If `select` removed the pair `shown`.

        Example:
            >>> circuits.intervene(model, task, ["a0.h1"]).predictions().index.tolist()
            ['before', 'after']
        """
        if not self.top:
            raise ValueError(
                "The pair whose predictions were stored is not among the selected pairs. Call intervene with shown= "
                "set to one of them."
            )
        rows = [[f"{token!r} {probability:.1%}" for token, probability in predictions] for predictions in self.top]
        index = pd.Index(["before", *(self.labels or ["after"])], name="run")
        return pd.DataFrame(rows, index, range(1, len(rows[0]) + 1))

    def to_frame(self) -> pd.DataFrame:
        """Return one row per variant, with its effect, 95% interval, mean metric and top prediction.

        For a paired task, `change` is the effect in the metric's units.
        """
        low, high = self._interval
        columns: dict[str, Any] = {"effect": np.atleast_2d(self.per_prompt).mean(1), "low": low, "high": high}
        if self.provenance.is_paired:
            columns["change"] = columns["effect"] * self._gaps.mean()
        columns["score"] = np.atleast_2d(self.scores.detach().numpy()).mean(1)
        if self.top:
            columns["top token"] = [predictions[0][0] for predictions in self.top[1:]]
        frame = pd.DataFrame(columns, pd.Index(self.labels or self.edits, name="variant"))
        return frame.rename_axis(columns=self.provenance.method)

    def to_group_frame(self) -> pd.DataFrame:
        return self.to_frame().drop(columns="top token", errors="ignore")  # that column describes only one pair

    def plot(self) -> Figure:
        """Plot the result of each variant, as a curve if the labels are numbers."""
        return plot_intervention(self)

    def findings(self) -> list[str]:
        baselines = f"Clean score {self.clean.mean():.4g}, corrupt {self.corrupt.mean():.4g}."
        if not self.provenance.is_paired:
            unit = self.provenance.effect_unit
            baselines = f"Intact score {self.clean.mean():.4g}. An effect is the decrease in the metric ({unit})."
        if self.labels:
            summary = f"{len(self.labels)} variants, such as {self.edits[-1]}."
        else:
            summary = f"{self.edits[0]}. Effect {self.per_prompt.mean():.3f} ({format_interval(self.low, self.high)})."
        return [f"{summary} {baselines}", *self._describe_predictions(), f"{self.provenance}."]

    def _describe_predictions(self) -> list[str]:
        if not self.top:
            return []
        before, after, *_ = (", ".join(row) for row in self.predictions().to_numpy())
        return [f"On {self.prompt!r}, before: {before}.", *([] if self.labels else [f"After: {after}."])]

    def _select_indices(self, indices: list[int]) -> Intervened:
        """Select the pairs at `indices`, and drop the predictions if the pair index `shown` is not in `indices`."""
        selection = super()._select_indices(indices)
        if self.shown is None:
            return selection
        if self.shown in indices:
            return replace(selection, shown=indices.index(self.shown))
        return replace(selection, shown=None, prompt="", top=())

    def _uses_mean_ablation(self) -> bool:
        # `provenance.ablation` is "none" if the edits are of several kinds, so the descriptions are parsed.
        suffixes = (": mean", ": resample") if self.provenance.corpus else (": mean", ": resample", ": corpus_mean")
        return any(edit.endswith(suffixes) for variant in self.edits for edit in variant.split("; "))

    @property
    def _gaps(self) -> Float[np.ndarray, " pair"]:
        return self.provenance.get_effect_gaps(self.clean, self.corrupt)

    @property
    def _signed_changes(self) -> Float[Tensor, "*variant pair"]:
        if self.provenance.direction == "noise":
            return torch.from_numpy(self.clean) - self.scores
        return self.scores - torch.from_numpy(self.corrupt)

    @cached_property
    def _interval(self) -> Float[np.ndarray, "bound variant"]:
        changes = np.atleast_2d(self._signed_changes.detach().numpy())
        return self.provenance.compute_interval(changes, self._gaps)

    def _squeeze_variant_axis(self, values: np.ndarray) -> Any:
        """Return `values` unchanged if the result has variants, and otherwise as a scalar."""
        return values if self.labels else values.item()
