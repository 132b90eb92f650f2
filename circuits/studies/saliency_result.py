"""The result types of `saliency`."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
lazy from plotly.graph_objects import Figure
lazy from sklearn.neighbors import KernelDensity

from ..results.base import Result
from ..results.display import format_interval
from ..results.provenance import Provenance
lazy from ..plots.saliency import plot_saliency

SALIENCY_LABELS = {"to_answer": "S(Eq→Ea)", "to_all": "S(Eq→*)"}
"""Maps the saliency fields of `Pathways` to the paper's notation."""


@dataclass(frozen=True, eq=False)
class Pathways:
    """The saliency of one model on one dataset. The per-question fields cover only the held-out questions.

    Attributes:
        model: The model's label.
        data: The dataset's name.
        right: The number of correct answers among all sampled questions.
        wrong: The number of incorrect answers among all sampled questions.
        problem: The reason why no probe could be fitted, or `""`. If it is set, the per-question fields are empty.
        layer: The layer whose output the probe reads, or None without a probe.
        auc: The probe's held-out AUC, and the bounds of its 95% interval.
        questions: The prompts.
        keys: The key text of each prompt.
        answers: The generated answers.
        correct: Whether each generated answer contains a reference answer.
        to_answer: The saliency from the key to the answer.
        to_all: The saliency from the key to all later tokens.
        before: The probe's logit, or without a probe the answer's log-probability.
        blocked: The same value with attention to the key blocked.
        provenance: The settings and environment of the run.
    """

    model: str
    data: str
    right: int
    wrong: int
    problem: str
    layer: int | None
    auc: tuple[float, float, float]
    questions: tuple[str, ...]
    keys: tuple[str, ...]
    answers: tuple[str, ...]
    correct: Bool[np.ndarray, " question"]
    to_answer: Float[np.ndarray, " question"]
    to_all: Float[np.ndarray, " question"]
    before: Float[np.ndarray, " question"]
    blocked: Float[np.ndarray, " question"]
    provenance: Provenance

    @property
    def at_chance(self) -> bool:
        """Whether there is a probe and the lower bound of its AUC does not exceed 0.5."""
        return self.layer is not None and not self.auc[1] > 0.5

    @property
    def anchored(self) -> Bool[np.ndarray, " question"] | None:
        """Whether blocking attention to the key changes the probe's predicted class. None without a probe."""
        return None if self.layer is None else (self.before > 0) != (self.blocked > 0)

    def format_summary(self) -> str:
        """Format the answer counts, the probe's AUC and the outcome of the attention knockout."""
        counts = f"{self.model} on {self.data}: {self.right} correct and {self.wrong} incorrect"
        if self.problem:
            return f"{counts}. No curve: {self.problem}"
        if self.anchored is None:
            changes = (self.blocked - self.before)[~np.isnan(self.blocked)]
            if not len(changes):
                return f"{counts}. Each key ends its prompt, so none can be blocked."
            effect = f"changes the answer's log-probability by {changes.mean():.2f}"
            return f"{counts}. On {len(changes)} questions, blocking the key {effect}."
        auc, low, high = self.auc
        if self.at_chance:
            conclusion = "AT CHANCE, so its saliency is uninformative"
        else:
            conclusion = f"{self.anchored.mean():.0%} question-anchored"
        interval = format_interval(low, high, ".2f")
        return f"{counts}. Probe: layer {self.layer}, AUC {auc:.2f} ({interval}); {conclusion}."


@dataclass(frozen=True, repr=False, eq=False)
class Saliency(Result):
    """The attention saliency of each model on each dataset.

    With `target="loss"`, saliency grows with the probe's error, so a bimodal density may only separate the probe's
    correct and incorrect predictions.

    Attributes:
        target: The differentiated scalar: `"logit"`, `"loss"` or `"logprob"`.
        runs: One `Pathways` per model and dataset.

    Example:
        >>> result = circuits.studies.saliency(text_model, [("w3 w4 w5", "w6", "w3")], target="logprob", max_tokens=2)
        >>> result.runs[0].keys
        ('w3',)
    """

    target: str
    runs: tuple[Pathways, ...]
    TERMS = ("saliency", "interval")

    @property
    def provenance(self) -> Provenance:
        """The provenance of the first run."""
        return self.runs[0].provenance

    def to_frame(self) -> pd.DataFrame:
        """Return one row per held-out question, indexed by model and dataset."""
        column_fields = {"question": "questions", "key": "keys", "answer": "answers"}
        column_fields |= {name: name for name in ("correct", *SALIENCY_LABELS, "before", "blocked", "anchored")}
        frames = []
        for run in self.runs:
            if not run.problem:
                columns = {column: getattr(run, name) for column, name in column_fields.items()}
                frames.append(pd.DataFrame({"model": run.model, "data": run.data} | columns))
        return pd.concat(frames).dropna(axis=1, how="all").set_index(["model", "data"])

    def checks(self) -> pd.DataFrame:
        """Return summary statistics, with one row per model and dataset.

        Returns:
            The counts of `right`, `wrong` and `held out` answers, and the median of both saliency scores. With a
            probe, also its `layer`, its `AUC`, and the fraction of questions that are `anchored`.

        Example:
            >>> result = circuits.studies.saliency(text_model, [("w3 w4 w5", "w6", "w3")], target="logprob")
            >>> list(result.checks().columns)
            ['right', 'wrong', 'held out', 'to_answer', 'to_all']
        """
        rows = []
        for run in self.runs:
            row: dict[str, object] = {"model": run.model, "data": run.data, "right": run.right, "wrong": run.wrong}
            if not run.problem:
                row["held out"] = len(run.correct)
                row |= {name: np.median(getattr(run, name)) for name in SALIENCY_LABELS}
            if run.anchored is not None:
                row |= {"layer": run.layer, "AUC": run.auc[0], "anchored": run.anchored.mean()}
            rows.append(row)
        frame = pd.DataFrame(rows).set_index(["model", "data"])
        return frame.astype({name: "Int64" for name in ("held out", "layer") if name in frame})

    def to_preview_frame(self) -> pd.DataFrame:
        """Return the `checks()` table, which printed output and reports show instead of the per-question rows."""
        return self.checks()

    def densities(self, model: str) -> pd.DataFrame:
        """Estimate the density of both saliency scores on each dataset, with a Gaussian kernel reflected at zero.

        The bandwidth follows Scott's rule. The grid ends at 1.2 times the largest 98th percentile, so it can exclude
        outliers.

        Args:
            model: A model's label. An unknown label gives no columns.

        Returns:
            A data frame of 400 saliency values, with one column per dataset and score.

        Example:
            >>> questions = [("w3 w4 w5", "w6", "w3")]
            >>> circuits.studies.saliency({"tiny": text_model}, questions, target="logprob").densities("tiny").shape
            (400, 2)
        """
        samples = {
            (run.data, name): getattr(run, name)
            for run in self.runs
            if run.model == model and not run.problem
            for name in SALIENCY_LABELS
        }
        grid_end = 1.2 * max((np.quantile(values, 0.98) for values in samples.values()), default=0) or 1.0
        grid = np.linspace(0, grid_end, 400)
        densities = {}
        for column, values in samples.items():
            bandwidth = max(values.std() * len(values) ** -0.2, grid_end / 200)
            reflected_values = np.concatenate([values, -values])[:, None]
            estimator = KernelDensity(bandwidth=bandwidth).fit(reflected_values)
            densities[column] = 2 * np.exp(estimator.score_samples(grid[:, None]))
        return pd.DataFrame(densities, pd.Index(grid, name="saliency"))

    def plot(self) -> Figure:
        """Plot the saliency densities of each model."""
        return plot_saliency(self)

    def findings(self) -> list[str]:
        """Return the summary of each run, followed by the provenance."""
        return [*(run.format_summary() for run in self.runs), f"{self.provenance}."]
